//! Which rows can be retained, and whether they can stand once all else is gone.

use std::time::Duration;

use super::{Claim, Model, Reference, TableId};
use crate::config::{Link, Retain, Tenants};

fn mentions(sql: &str, column: &str) -> bool {
    sql.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word.eq_ignore_ascii_case(column))
}

impl Model {
    /// The table's rule, unless its period is over.
    pub fn retention(&self, table: TableId, served: Duration) -> Option<&Retain> {
        self.tables[table].rule.retain.as_ref().filter(|retain| retain.period > served)
    }

    /// The references through which retained rows would keep the tenant's own.
    pub fn ties_to_root(&self, served: Duration) -> impl Iterator<Item = &Reference> {
        let inbound = self.root.iter().flat_map(|root| &self.tables[*root].inbound).map(|id| &self.references[*id]);
        inbound.filter(move |tie| self.retention(tie.child, served).is_some() && !self.is_stripped(tie))
    }

    /// Whether stripping a row has it let go of what it refers to in this way.
    pub fn is_stripped(&self, reference: &Reference) -> bool {
        let strip = &self.tables[reference.child].strip;
        reference.child_columns().iter().any(|column| strip.get(*column).is_some_and(Option::is_none))
    }

    /// The claims by which a row is still the tenant's once it is stripped and the saved keys are forgotten.
    pub fn lasting_claims(&self, id: TableId) -> impl Iterator<Item = &Claim> {
        self.tables[id].claims.iter().filter(|claim| match claim {
            Claim::Via(by, _) => !self.is_stripped(&self.references[*by]),
            other => !other.uses_saved_keys(),
        })
    }

    /// The links to `via` parents of which only some are retained. A row goes with such a parent.
    pub fn deciding_links(&self, id: TableId) -> impl Iterator<Item = &Reference> {
        let links = self.lasting_claims(id).filter_map(|claim| match claim {
            Claim::Via(by, _) => Some(&self.references[*by]),
            _ => None,
        });
        links.filter(|to| self.tables[to.parent].rule.retain.is_some() && self.retains_only_some(to.parent))
    }

    fn retains_only_some(&self, id: TableId) -> bool {
        let table = &self.tables[id];
        table.rule.retain.iter().any(|retain| retain.condition.is_some() || !retain.filter.is_empty())
            || table.is_by_reference()
            || table
                .claims
                .iter()
                .any(|claim| matches!(claim, Claim::Via(by, _) if self.is_stripped(&self.references[*by])))
            || self.deciding_links(id).next().is_some()
    }

    /// The references from retained rows to tables of which rows go sooner.
    fn loose_ends(&self) -> impl Iterator<Item = (&Reference, &Retain)> {
        let from_retained =
            self.references.iter().filter_map(|to| Some((to, self.tables[to.child].rule.retain.as_ref()?)));
        from_retained.filter(|(to, retain)| {
            let outlasts = self.outlasts(to.parent, retain.period);
            let is_this = |other: &Reference| std::ptr::eq(*to, other);
            let is_followed = matches!(self.deciding_links(to.child).collect::<Vec<_>>()[..], [only] if is_this(only))
                || (self.tables[to.parent].claims.iter())
                    .any(|claim| matches!(claim, Claim::Referred(id) if is_this(&self.references[*id])));
            let has_own_condition =
                self.tables[to.parent].rule.retain.iter().any(|own| own.condition.is_some() || !own.filter.is_empty());
            let is_safe = outlasts
                && (!self.retains_only_some(to.parent)
                    || (is_followed && !(has_own_condition && self.tables[to.parent].is_by_reference())));
            !is_safe && !to.trails && !self.is_stripped(to) && self.root != Some(to.parent)
        })
    }

    pub fn outlasts(&self, table: TableId, period: Duration) -> bool {
        self.tables[table].rule.retain.as_ref().is_some_and(|retain| retain.period >= period)
    }

    /// Those loose ends of which only the rows can tell whether one refers to a row that would go.
    pub fn doubtful_ends(&self) -> impl Iterator<Item = &Reference> {
        let is_doubtful = |(to, retain): &(&Reference, &Retain)| {
            self.retains_only_some(to.child) || self.outlasts(to.parent, retain.period)
        };
        self.loose_ends().filter(is_doubtful).map(|(reference, _)| reference)
    }

    pub(super) fn check_retention(&mut self, tenants: Option<&Tenants>) {
        if let Some((root, tenants)) = self.root.zip(tenants) {
            let checked = tenants.strip().and_then(|strip| {
                self.tables[root].strip = strip;
                self.check_strip(root, &tenants.fingerprint)
            });
            if let Err(problem) = checked {
                self.problem("wrong_rule", format!("[tenants]: {problem}"), None);
            }
        }
        let mut problems = Vec::new();
        for (id, table) in self.tables.iter().enumerate() {
            let Some(retain) = &table.rule.retain else { continue };
            problems.extend(
                self.check_strip(id, &[]).and_then(|()| self.check_where(id, retain)).err().map(|why| (id, why)),
            );
        }
        let doubtful: Vec<&Reference> = self.doubtful_ends().collect();
        for (to, _) in self.loose_ends().filter(|(to, _)| !doubtful.iter().any(|other| std::ptr::eq(*other, *to))) {
            problems.push((to.child, self.describe_loose_end(to, "its retained rows refer")));
        }
        // The tenant's row stays as long as any row that keeps it, and cannot let go of what it pins.
        let periods = self.ties_to_root(Duration::ZERO).filter_map(|tie| self.tables[tie.child].rule.retain.as_ref());
        if let Some((root, longest)) = self.root.zip(periods.map(|retain| retain.period).max()) {
            let pins = self.tables[root].outbound.iter().map(|id| &self.references[*id]).filter(|to| to.pins);
            for to in pins.filter(|to| self.parent != Some(to.parent) && !self.outlasts(to.parent, longest)) {
                let problem = format!(
                    "retained rows keep the tenant's row, which refers to this table through {}; retain it for as long",
                    to.name
                );
                problems.push((to.parent, problem));
            }
        }
        problems.into_iter().for_each(|(table, problem)| self.wrong_rule(table, problem));
    }

    pub fn describe_loose_end(&self, to: &Reference, subject: &str) -> String {
        let nullable = to.pairs.iter().find(|pair| !pair.child.not_null);
        let or_strip = nullable.map(|pair| format!(", or add {} to `set_null` beside `retain`", pair.child.name));
        format!(
            "{subject} through {} to rows of {} that would go sooner; retain those for as long, leave these out with `where`{}",
            to.name,
            self.tables[to.parent].name,
            or_strip.unwrap_or_default()
        )
    }

    fn check_strip(&self, id: TableId, fingerprint: &[String]) -> Result<(), String> {
        let table = &self.tables[id];
        // One link may be let go if another keeps the row the tenant's.
        let has_spare = !table.rule.remove_shared
            && self.lasting_claims(id).any(|claim| matches!(claim, Claim::Column { .. } | Claim::Via(..)));
        let needed: Vec<Claim> =
            if has_spare { self.lasting_claims(id).cloned().collect() } else { table.claims.clone() };
        for (name, value) in &table.strip {
            let column = self.column(id, name)?;
            let selects = table.rule.retain.iter().any(|retain| {
                retain.filter.contains_key(name) || retain.condition.iter().any(|sql| mentions(sql, name))
            });
            let has_key = self.catalog.keys.iter().any(|key| {
                self.table_of[&key.child] == id && self.catalog.pairs(key).iter().any(|(child, _)| child.name == *name)
            });
            let why = match self.may_change(id, name, &needed) {
                _ if fingerprint.contains(name) => {
                    "is part of the fingerprint, by which a restored tenant is recognised"
                }
                _ if column.generated => "is generated",
                _ if column.not_null && value.is_none() => "is NOT NULL; give it a value with `set`",
                Err(why) => why,
                _ if selects => "decides which rows are retained",
                _ if has_key && value.is_some() => "is part of a foreign key, and can only be set to NULL",
                _ if table.rule.delete_with.is_some() => "is protected history",
                Ok(()) => continue,
            };
            return Err(format!("cannot strip {name}, which {why}"));
        }
        Ok(())
    }

    /// Beside a link, a table of values usually says whose a row is. Only a foreign key rules that out.
    fn check_where(&self, id: TableId, retain: &Retain) -> Result<(), String> {
        retain.filter.keys().try_for_each(|name| self.column(id, name).map(drop))?;
        let mut read = retain.condition.iter().flat_map(|sql| self.tables_read(id, sql));
        if let Some(sooner) = read.find(|read| !self.outlasts(*read, retain.period)) {
            let sooner = &self.tables[sooner].name;
            return Err(format!("`where` reads {sooner}, whose rows go sooner, and would then answer otherwise"));
        }
        let table = &self.tables[id];
        let is_enforced = |claim: &Claim, link: &Link| match (claim, link) {
            (Claim::Column { column, enforced, .. }, Link::Column { column: name, .. }) => {
                *enforced && column.name == *name
            }
            (Claim::Via(by, _), Link::Via { parent, on, .. }) => {
                let by = &self.references[*by];
                by.key.is_some()
                    && self.tables[by.parent].name == *parent
                    && on.keys().all(|column| by.child_columns().contains(&column.as_str()))
            }
            _ => false,
        };
        match retain.beside.and_then(|link| table.rule.links.get(link)) {
            Some(link) if !table.claims.iter().any(|claim| is_enforced(claim, link)) => Err(
                "`where` could say which rows are retained, or which are the tenant's. For the first, write it as SQL: \
                 where = \"status = 'paid'\". For the second, give `retain` an entry of its own: [{ … }, { retain = … }]"
                    .into(),
            ),
            _ => Ok(()),
        }
    }
}

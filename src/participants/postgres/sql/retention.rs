//! The conditions that say which of a tenant's rows are retained, and the statement that strips them.

use super::ownership::{Parents, filtered};
use super::{Row, Sql, all, any};
use crate::config::Replacement;
use crate::database::{literal, quote};
use crate::participants::postgres::model::{Claim, Leaf, Reference, TableId};

/// Which of the tenant's rows the statements that find, count and lock rows are about.
#[derive(Clone, Copy, PartialEq)]
pub enum Aim {
    Removal,
    Stripping,
    /// All that is still to be done.
    Both,
    /// Stripped or not.
    Retained,
}

impl Sql<'_> {
    pub fn aiming_at(self, aim: Aim) -> Self {
        Self { aim, ..self }
    }

    /// For a row that is the tenant's. Its own row is left to finalization, which decides what becomes of it.
    pub(super) fn wanted(&self, row: &Row) -> String {
        let retained = if self.model.root == Some(row.table) { "false".to_owned() } else { self.retained(row) };
        let goes = if retained == "false" { "true".to_owned() } else { format!("NOT {retained}") };
        match self.aim {
            Aim::Removal => goes,
            Aim::Stripping => all([retained, self.unstripped(row)]),
            Aim::Both if goes == "true" => goes,
            Aim::Both => any([goes, self.unstripped(row)]),
            Aim::Retained => retained,
        }
    }

    /// The tenant's, and wanted.
    pub(super) fn in_aim(&self, row: &Row, parents: Parents) -> String {
        all([self.owned(row, parents), self.wanted(row)])
    }

    /// Another's, or retained.
    pub(super) fn stays(&self, row: &Row) -> String {
        format!("({}) IS NOT TRUE", self.aiming_at(Aim::Removal).in_aim(row, Parents::Free))
    }

    pub(super) fn picked(&self, row: &Row, claim: &Claim, parents: Parents) -> String {
        all([self.claimed(row, claim, parents), self.wanted(row)])
    }

    /// Never NULL. A row goes with a `via` parent of which only some are retained, unless another such
    /// parent stays: then it stays too, and blocks. A row that is the tenant's by reference stays only
    /// for the sake of a retained one.
    pub(super) fn retained(&self, row: &Row) -> String {
        self.retained_for(row, &[])
    }

    /// `askers` are the tables whose answer waits for this one.
    fn retained_for(&self, row: &Row, askers: &[TableId]) -> String {
        let (model, table) = (self.model, &self.model.tables[row.table]);
        // Rows that are only retained for each other's sake go.
        if askers.contains(&row.table) {
            return "false".to_owned();
        }
        let askers = [askers, &[row.table]].concat();
        let ask = |other: &Row| self.retained_for(other, &askers);
        let kept_by = |reference: &Reference| match ask(&self.row(reference.child, Some(row))).as_str() {
            "false" => "false".to_owned(),
            _ => self.has_child(row, reference, ask),
        };
        if model.root == Some(row.table) {
            return any(model.ties_to_root(self.served).map(kept_by));
        }
        let Some(retain) = model.retention(row.table, self.served) else { return "false".to_owned() };
        let own = all(retain.condition.iter().map(|sql| format!("({sql}\n)")).chain([filtered(row, &retain.filter)]));
        let mut conditions = vec![if own == "true" { own } else { format!("({own}) IS TRUE") }];
        let links: Vec<&Reference> =
            model.deciding_links(row.table).filter(|to| model.outlasts(to.parent, retain.period)).collect();
        let goes = |parent: &Row| format!("NOT {}", ask(parent));
        let none_goes = all(links.iter().map(|to| format!("NOT {}", self.has_parent(row, to, goes))));
        conditions.push(match links.len() {
            0 | 1 => none_goes,
            _ => any([none_goes].into_iter().chain(links.iter().map(|to| self.has_parent(row, to, ask)))),
        });
        let lasting: Vec<&Claim> = model.lasting_claims(row.table).collect();
        let referrer = |claim: &Claim| if let Claim::Referred(id) = claim { Some(*id) } else { None };
        match lasting.iter().map(|claim| referrer(claim)).collect::<Option<Vec<_>>>() {
            Some(referrers) => conditions.push(any(referrers.into_iter().map(|id| kept_by(&model.references[id])))),
            // No later purge would find a row that only a passing claim gives to its tenant.
            None if lasting.len() < table.claims.len() => {
                let ours = lasting.iter().map(|claim| self.claimed(row, claim, Parents::Free));
                let anothers = self.rival_by(row, lasting.iter().copied());
                conditions.push(format!("({}) IS TRUE", any(ours.chain([anothers]))));
            }
            None => {}
        }
        match all(conditions) {
            plain if plain == "true" || plain == "false" => plain,
            condition => format!("({condition})"),
        }
    }

    /// Each column with its new value, which has no type of its own.
    pub(super) fn replacements(&self, row: &Row) -> Vec<(&String, Option<String>)> {
        let tenant = self.key.map(ToString::to_string).unwrap_or_default();
        let value = |replacement: &Replacement| match replacement {
            Replacement::Text(text) => literal(&text.replace("{tenant}", &tenant)),
            Replacement::Sql(sql) => format!("({sql}\n)"),
        };
        self.model.tables[row.table].strip.iter().map(|(name, to)| (name, to.as_ref().map(value))).collect()
    }

    fn unstripped(&self, row: &Row) -> String {
        any(self.replacements(row).into_iter().map(|(name, value)| {
            let (column, known) = (row.column(name), self.model.relation(row.table).column(name));
            match value {
                None => format!("num_nonnulls({column}) > 0"),
                Some(value) if known.is_some_and(|known| known.has_no_equality()) => {
                    format!(
                        "{column}::text IS DISTINCT FROM {value}::{}::text",
                        known.map_or("text", |known| &known.base_type)
                    )
                }
                Some(value) => format!("{column} IS DISTINCT FROM {value}"),
            }
        }))
    }

    /// Strips the given rows, which are locked. Returns how many now are as they should be.
    pub fn strip(&self, leaf: &Leaf) -> String {
        let row = self.row(leaf.table, None);
        let set = |(name, value): (&String, Option<String>)| {
            format!("{} = {}", quote(name), value.as_deref().unwrap_or("NULL"))
        };
        let (relation, only) = self.leaf(leaf, &row);
        format!(
            "WITH tenant_purge_stripped AS (
                 UPDATE {relation} SET {} WHERE {only} AND {} RETURNING {} AS unstripped)
             SELECT count(*) FILTER (WHERE NOT unstripped) FROM tenant_purge_stripped",
            self.replacements(&row).into_iter().map(set).collect::<Vec<_>>().join(", "),
            Self::is_given(&row),
            self.unstripped(&row)
        )
    }

    /// 1 if retained rows keep the tenant's own, and then 1 if that is stripped too.
    pub fn count_remnant(&self, root: TableId) -> [String; 2] {
        let row = self.row(root, None);
        let kept = format!(
            "SELECT count(*) {} AND {} AND {}",
            self.all_of(&row),
            self.owned(&row, Parents::Free),
            self.retained(&row)
        );
        let stripped = format!("{kept} AND NOT ({})", self.unstripped(&row));
        [kept, stripped]
    }

    /// Any tenant's retained rows that refer in this way to a row that would go sooner.
    pub fn count_loose_ends(&self, reference: &Reference) -> String {
        let child = self.row(reference.child, None);
        let period = self.model.tables[reference.child].rule.retain.as_ref().map(|retain| retain.period);
        let outlasts = period.is_some_and(|period| self.model.outlasts(reference.parent, period));
        let goes = |parent: &Row| if outlasts { format!("NOT {}", self.retained(parent)) } else { "true".to_owned() };
        let refers = self.has_parent(&child, reference, goes);
        format!("SELECT count(*) {} AND {} AND {refers}", self.all_of(&child), self.retained(&child))
    }
}

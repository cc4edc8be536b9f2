//! Gives each table its rule, and finds tables without one and rules without a table.

use std::collections::{BTreeMap, BTreeSet};

use wildmatch::WildMatchPattern;

use super::{Filter, Model, Table, View};
use crate::config::{Link, Parent, Rule, Tenants};
use crate::domain::text::{list, nearest};
use crate::participants::postgres::catalog::{A_FUNCTION, Oid, Relation, RelationKind};

/// The names of the rules that apply to a table: its own, or else each pattern that matches.
pub fn rule_for<'a>(rules: &'a BTreeMap<String, Rule>, table: &str) -> Vec<&'a String> {
    let matches =
        |pattern: &&String| pattern.contains('*') && WildMatchPattern::<'*', '\0'>::new(pattern).matches(table);
    rules.get_key_value(table).map_or_else(|| rules.keys().filter(matches).collect(), |(name, _)| vec![name])
}

impl Model {
    pub(super) fn match_rules(&mut self, rules: &BTreeMap<String, Rule>, tenants: Option<&Tenants>) {
        let mut named: Vec<(String, Oid)> = self.catalog.relations.values().map(|r| (r.name.clone(), r.oid)).collect();
        named.sort();
        let (mut used, mut without_rule, mut for_review) = (BTreeSet::new(), Vec::new(), Vec::new());
        for (name, oid) in &named {
            let relation = &self.catalog[*oid];
            if relation.is_partition || relation.kind == RelationKind::View {
                continue;
            }
            let applicable = rule_for(rules, name);
            used.extend(applicable.iter().copied());
            // A pattern for TimescaleDB's own schema must not take a chunk away from its hypertable's rule.
            if relation.is_chunk {
                continue;
            }
            let is_parent =
                tenants.and_then(|tenants| tenants.parent.as_ref()).is_some_and(|parent| parent.table == *name);
            let tenants = tenants.filter(|tenants| tenants.table == *name);
            let exact = rules.get(name);
            let mut rule =
                if tenants.is_some() { exact.cloned() } else { applicable.first().map(|name| rules[*name].clone()) };
            if let Some(reason) = rule.as_ref().and_then(|rule| rule.review.as_ref()) {
                for_review.push(format!("{name} ({reason})"));
            }
            // A table that inherits follows its parent, unless it has a rule of its own.
            let follows = rule.is_none() && tenants.is_none() && !relation.parents.is_empty();
            if follows || relation.kind == RelationKind::Materialized {
                continue;
            }
            if rule.is_none() && tenants.is_none() && !is_parent && !relation.from_extension {
                without_rule.push(name.clone());
            }
            let problem = match (tenants, &mut rule) {
                (Some(tenants), rule) => make_root(rule.get_or_insert_default(), tenants),
                (None, Some(_)) if applicable.len() > 1 => {
                    Some(format!("the patterns {} all match; give it its own rule", list(applicable)))
                }
                (None, Some(rule)) if !is_parent => misfit(rule, relation),
                (None, _) => None,
            };
            let id = self.tables.len();
            self.root = self.root.or(tenants.map(|_| id));
            self.table_of.insert(*oid, id);
            self.tables.push(Table::new(name, *oid, rule.unwrap_or_default()));
            problem.into_iter().for_each(|problem| self.wrong_rule(id, problem));
        }
        self.gather_leaves();
        if let Some(tenants) = tenants.filter(|_| self.root.is_none()) {
            self.problem("no_table", format!("the tenant table {} is gone", tenants.table), None);
        }
        if let Some(pair) = named.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            self.problem("wrong_rule", format!("two tables are both spelt {}; rename one", pair[0].0), None);
        }
        for (name, rule) in rules.iter().filter(|(name, rule)| !used.contains(name) && !rule.optional) {
            let problem = match self.catalog.relations.values().find(|relation| relation.name == *name) {
                Some(relation) if relation.is_partition => {
                    format!("{name} is a partition, and follows its parent's rule")
                }
                Some(_) => format!("{name} is a view, which holds no rows and takes no rule"),
                None => format!(
                    "there is no table {name}{}",
                    nearest(name, self.tables.iter().map(|table| table.name.as_str()))
                ),
            };
            self.problem("no_table", format!("{}: {problem}", rule.place), None);
        }
        self.lack_rules(&without_rule);
        for table in for_review {
            self.problem("review", format!("{table} is marked for review; replace `review` with a rule"), None);
        }
    }

    /// The parent is a table that the tenant's own row refers to, like any other of that kind.
    pub(super) fn adopt_parent(&mut self, tenants: Option<&Tenants>) {
        let Some((root, Parent { table, column, .. })) =
            self.root.zip(tenants.and_then(|tenants| tenants.parent.as_ref()))
        else {
            return;
        };
        let link = |model: &Self| {
            let id = model.table_named(table)?;
            model.column(root, column)?;
            let keys = model
                .catalog
                .keys
                .iter()
                .filter(|key| model.table_of[&key.child] == root && model.table_of[&key.parent] == id);
            let by_key =
                keys.flat_map(|key| model.catalog.pairs(key)).find(|(from, _)| from.name == *column).map(|(_, to)| to);
            match (by_key, model.relation(id).primary_key().as_slice()) {
                _ if model.is_purged(id) => {
                    Err(format!("{table} goes only with --with-parent, so its rule must be `keep`"))
                }
                (Some(target), _) | (None, &[target]) => Ok((id, [(column.clone(), target.name.clone())].into())),
                _ => Err(format!("no foreign key or primary key says what {column} refers to in {table}")),
            }
        };
        match link(self) {
            Ok((id, on)) => {
                let referrer = self.tables[root].name.clone();
                let rule = &mut self.tables[id].rule;
                (rule.links, rule.keep, self.parent) = (vec![Link::ReferencedBy { referrer, on }], false, Some(id));
            }
            Err(problem) => self.problem("wrong_rule", format!("[tenants]: parent: {problem}"), None),
        }
    }

    fn lack_rules(&mut self, names: &[String]) {
        for name in names {
            self.problem("no_rule", format!("{name} has no rule; `tenant-purge init --update` proposes one"), None);
        }
    }

    fn gather_leaves(&mut self) {
        let heads = self.table_of.clone();
        for relation in self.catalog.relations.values() {
            let Some(&id) = self.catalog.lineage(relation.oid).find_map(|up| heads.get(&up.oid)) else { continue };
            self.table_of.insert(relation.oid, id);
            if relation.kind != RelationKind::Partitioned {
                self.tables[id].leaves.push(relation.oid);
            }
        }
    }

    pub(super) fn add_views(&mut self, rules: &BTreeMap<String, Rule>) {
        let views = self.catalog.relations.values().filter(|relation| relation.kind == RelationKind::Materialized);
        let mut views: Vec<(BTreeSet<Oid>, String, Oid)> =
            views.map(|view| (self.catalog.reads(view.oid), view.name.clone(), view.oid)).collect();
        // A view reads more than any view that it reads.
        views.sort_by_key(|(reads, name, _)| (reads.len(), name.clone()));
        for (reads, name, oid) in views {
            let tables = || reads.iter().filter_map(|oid| self.table_of.get(oid).copied());
            let opaque = reads.contains(&A_FUNCTION);
            let shows_tenants = opaque || tables().any(|table| self.is_purged(table));
            let last = self.root.is_some() && (opaque || tables().any(|table| self.tables[table].pinnable));
            match rule_for(rules, &name).first().map(|name| &rules[*name]) {
                None if shows_tenants && !self.catalog[oid].from_extension => self.lack_rules(&[name]),
                Some(rule) if rule.refresh && !self.catalog[oid].is_ours => {
                    let fix = format!(
                        "ALTER MATERIALIZED VIEW {} OWNER TO {};",
                        self.catalog[oid].sql, self.catalog.server.role
                    );
                    self.problem("rights", format!("only its owner may refresh {name}"), Some(fix));
                }
                Some(rule) if rule.refresh => self.views.push(View { oid, last }),
                Some(rule) if !rule.keep && rule.review.is_none() => {
                    let message =
                        format!("{}: {name} is a materialized view; say `refresh = true` or `keep`", rule.place);
                    self.problem("wrong_rule", message, None);
                }
                _ => {}
            }
        }
    }
}

/// The tenant table's rule may carry options, but `[tenants]` says which row is the tenant.
fn make_root(rule: &mut Rule, tenants: &Tenants) -> Option<String> {
    let by_key =
        |link: &Link| matches!(link, Link::Column { column, filter } if *column == tenants.key && filter.is_empty());
    let fits = rule.links.iter().all(by_key) && !rule.keep && !rule.refresh && rule.retain.is_none();
    rule.links = vec![Link::Column { column: tenants.key.clone(), filter: Filter::new() }];
    (!fits).then(|| "this is the tenant table, whose row always goes last; its rule may only have options".to_owned())
}

fn misfit(rule: &Rule, relation: &Relation) -> Option<String> {
    let problem = if rule.refresh {
        "`refresh` is for materialized views"
    } else if rule.links.is_empty() && !rule.keep && rule.review.is_none() {
        "the rule needs one of `column`, `via`, `match`, `referenced_by` and `keep`"
    } else if relation.kind == RelationKind::Foreign && !rule.links.is_empty() {
        "this is a foreign table; `keep` it here, and make its own database a participant"
    } else {
        return None;
    };
    Some(problem.to_owned())
}

impl Table {
    fn new(name: &str, oid: Oid, rule: Rule) -> Self {
        Self {
            name: name.to_owned(),
            oid,
            leaves: Vec::new(),
            claims: Vec::new(),
            witnesses: Vec::new(),
            inbound: Vec::new(),
            outbound: Vec::new(),
            depends_on: BTreeSet::new(),
            contestable: false,
            knotted: false,
            pinnable: false,
            clearable_keys: Vec::new(),
            strip: rule.retain.iter().flat_map(|retain| retain.strip.clone()).collect(),
            rides: false,
            hitch: None,
            escorts: Vec::new(),
            load: 0.0,
            rule,
        }
    }
}

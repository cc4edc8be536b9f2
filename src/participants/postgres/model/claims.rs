//! Turns each rule's links into claims, and works out what depends on what.

use std::collections::{BTreeMap, BTreeSet};

use super::order::{children_first, graph};
use super::{Claim, Filter, Model, Pair, Reference, ReferenceId, TableId};
use crate::config::Link;
use crate::domain::text::{list, nearest};
use crate::participants::postgres::catalog::Column;

/// Every path from a table to a tenant column becomes a subquery of each statement on that table.
const MAX_PATHS: usize = 256;
const MAX_HOPS: usize = 64;

type Outcome<T> = Result<T, String>;

impl Model {
    pub(super) fn add_claims(&mut self) {
        for table in 0..self.tables.len() {
            let links = self.tables[table].rule.links.clone();
            let problems = self.problems.len();
            for link in &links {
                match self.claims_of(table, link) {
                    Ok(claims) => self.tables[table].claims.extend(claims),
                    Err(problem) => self.wrong_rule(table, problem),
                }
            }
            if !links.is_empty() && self.tables[table].claims.is_empty() && self.problems.len() == problems {
                self.wrong_rule(table, "`referenced_by` names no table that has tenant data".into());
            }
            self.tables[table].witnesses = self.witnesses(table);
        }
    }

    fn witnesses(&self, id: TableId) -> Vec<Claim> {
        let table = &self.tables[id];
        let Some(Link::Column { column: key, .. }) = self.root.and_then(|root| self.tables[root].rule.links.first())
        else {
            return Vec::new();
        };
        let to_root = table
            .outbound
            .iter()
            .map(|id| &self.references[*id])
            .filter(|to| self.root == Some(to.parent) && to.key.is_some());
        let columns: Vec<&Column> =
            to_root.filter(|to| to.parent_columns() == [key]).map(|to| &to.pairs[0].child).collect();
        let is_heeded = table.claims.iter().any(|claim| match claim {
            Claim::Column { column, enforced, .. } => {
                *enforced || columns.iter().any(|other| other.name == column.name)
            }
            Claim::Via(id, _) => self.root == Some(self.references[*id].parent),
            Claim::Referred(_) => true,
            _ => false,
        });
        let unheeded = columns.into_iter().filter(|column| column.not_null && !is_heeded);
        unheeded.map(|column| Claim::Column { column: column.clone(), filter: Filter::new(), enforced: true }).collect()
    }

    fn claims_of(&mut self, table: TableId, link: &Link) -> Outcome<Vec<Claim>> {
        match link {
            Link::Match { sql } => Ok(vec![Claim::Match(sql.clone())]),
            Link::Column { column, filter } => {
                filter.keys().try_for_each(|name| self.column(table, name).map(drop))?;
                let column = self.column(table, column)?;
                let enforced = self.check_tenant_column(table, &column, filter)?;
                Ok(vec![Claim::Column { column, filter: filter.clone(), enforced }])
            }
            Link::Via { parent, on, filter } => {
                filter.keys().try_for_each(|name| self.column(table, name).map(drop))?;
                let parent = self.table_named(parent)?;
                if !self.is_purged(parent) {
                    return Err(format!("`via` names {}, which is not purged", self.tables[parent].name));
                }
                let id = self.link(table, parent, self.one_way(table, parent, on)?, filter);
                let orphans = self.references[id].key.is_none().then_some(Claim::Orphan(id));
                Ok([Claim::Via(id, filter.clone())].into_iter().chain(orphans).collect())
            }
            Link::ReferencedBy { referrer, on } => {
                let referrer = self.table_named(referrer)?;
                let ways = self.ways(referrer, table, on)?;
                let ids: Vec<ReferenceId> =
                    ways.into_iter().map(|pairs| self.link(referrer, table, pairs, &Filter::new())).collect();
                let claiming = ids.into_iter().filter(|_| self.is_purged(referrer));
                Ok(claiming.flat_map(|id| [Claim::Referred(id), Claim::Released(id)]).collect())
            }
        }
    }

    /// A column that is known to hold something else would select other tenants' rows. Returns
    /// whether a foreign key ties it to the tenant's row.
    fn check_tenant_column(&self, table: TableId, column: &Column, filter: &Filter) -> Outcome<bool> {
        let is_for_other_rows = |key: &&Reference| {
            key.filter.iter().any(|(name, value)| filter.get(name).is_some_and(|ours| ours != value))
        };
        let keys =
            self.tables[table].outbound.iter().map(|id| &self.references[*id]).filter(|key| !is_for_other_rows(key));
        let mut enforced = self.root == Some(table);
        for key in keys.filter(|key| key.child_columns() == [&column.name] && self.root != Some(table)) {
            let (parent, target) = (&self.tables[key.parent], &key.pairs[0].parent.name);
            if !parent.rule.links.iter().any(|link| matches!(link, Link::Column { column, .. } if column == target)) {
                let (column, parent) = (&column.name, &parent.name);
                return Err(format!(
                    "{column} refers to {parent}.{target}, which is not the tenant's key; use via = \"{parent}\""
                ));
            }
            enforced |= self.root == Some(key.parent) && key.key.is_some_and(|key| key.enforced);
        }
        Ok(enforced)
    }

    pub(super) fn column(&self, table: TableId, name: &str) -> Outcome<Column> {
        let relation = self.relation(table);
        relation.column(name).cloned().ok_or_else(|| {
            let hint = nearest(name, relation.columns.iter().map(|column| column.name.as_str()));
            format!("{} has no column `{name}`{hint}", relation.name)
        })
    }

    pub fn table_named(&self, name: &str) -> Outcome<TableId> {
        self.tables.binary_search_by(|table| table.name.as_str().cmp(name)).map_err(|_| {
            format!("there is no table `{name}`{}", nearest(name, self.tables.iter().map(|table| table.name.as_str())))
        })
    }

    /// The columns that `on` names, or else those of each foreign key between the two tables.
    fn ways(&self, child: TableId, parent: TableId, on: &BTreeMap<String, String>) -> Outcome<Vec<Vec<Pair>>> {
        let pair = |(from, to): (&String, &String)| {
            Ok(Pair { child: self.column(child, from)?, parent: self.column(parent, to)?, operator: None })
        };
        if !on.is_empty() {
            return Ok(vec![on.iter().map(pair).collect::<Outcome<_>>()?]);
        }
        let keys = self.tables[child]
            .outbound
            .iter()
            .map(|id| &self.references[*id])
            .filter(|key| key.parent == parent && key.key.is_some());
        let distinct: BTreeSet<BTreeMap<String, String>> = keys.map(|key| columns_of(&key.pairs)).collect();
        if distinct.is_empty() {
            let (child, parent) = (&self.tables[child].name, &self.tables[parent].name);
            return Err(format!(
                "no foreign key leads from {child} to {parent}; say how with on = {{ its_column = \"id\" }}"
            ));
        }
        distinct.iter().map(|on| on.iter().map(pair).collect()).collect()
    }

    fn one_way(&self, child: TableId, parent: TableId, on: &BTreeMap<String, String>) -> Outcome<Vec<Pair>> {
        let mut ways = self.ways(child, parent, on)?;
        match ways.len() {
            1 => Ok(ways.remove(0)),
            _ => Err(format!("several foreign keys lead to {}; choose one with `on`", self.tables[parent].name)),
        }
    }

    /// The foreign key that enforces this link for every row, or else a new, declared reference.
    fn link(&mut self, child: TableId, parent: TableId, pairs: Vec<Pair>, filter: &Filter) -> ReferenceId {
        let enforces = |id: &&ReferenceId| {
            let reference = &self.references[**id];
            reference.parent == parent
                && reference.key.is_some_and(|key| key.enforced)
                && columns_of(&reference.pairs) == columns_of(&pairs)
        };
        match self.tables[child].outbound.iter().find(enforces) {
            Some(id) => *id,
            None => self.declare(child, parent, pairs, filter.clone()),
        }
    }

    /// A table may belong to the rows that it gives to the tenant, as an attachment does to a file whose
    /// preview it is. No statement can ask that of live rows, but each removal tells of the next.
    pub(super) fn open_circles(&mut self) {
        for circle in self.dependency_groups().into_iter().filter(|group| group.len() > 1) {
            let referrers =
                circle.iter().flat_map(|table| &self.tables[*table].claims).filter_map(|claim| match claim {
                    Claim::Referred(id) => Some(self.references[*id].child),
                    _ => None,
                });
            for table in referrers.filter(|table| circle.contains(table)).collect::<Vec<_>>() {
                let closes = |claim: &Claim| {
                    let Claim::Via(id, _) = claim else { return false };
                    self.references[*id].key.is_none() && circle.contains(&self.references[*id].parent)
                };
                let (closing, others): (Vec<Claim>, Vec<Claim>) =
                    self.tables[table].claims.iter().cloned().partition(closes);
                if !others.iter().all(Claim::uses_saved_keys) {
                    closing.iter().filter_map(Claim::reference).for_each(|id| self.references[id].trails = true);
                    self.tables[table].claims = others;
                }
            }
        }
    }

    /// Each table comes after those that it depends on, and with those that depend on each other.
    fn dependency_groups(&self) -> Vec<Vec<TableId>> {
        let edges = (0..self.tables.len()).flat_map(|table| self.sources(table).map(move |source| (source, table)));
        children_first(&graph(self.tables.len(), edges))
    }

    pub(super) fn trace_dependencies(&mut self) {
        let mut size = vec![(0, 0); self.tables.len()];
        for group in self.dependency_groups() {
            let table = group[0];
            let sources: Vec<TableId> = self.sources(table).collect();
            let own = self.tables[table].claims.iter().filter(|claim| claim.reference().is_none()).count();
            let paths = own + sources.iter().map(|source| size[*source].0).sum::<usize>();
            let hops = sources.iter().map(|source| size[*source].1 + 1).max().unwrap_or(0);
            let problem = if group.len() > 1 || sources.contains(&table) {
                let names = list(group.iter().map(|table| &self.tables[*table].name));
                format!("the rules of {names} lead in a circle; each must lead to a tenant column")
            } else if paths > MAX_PATHS || hops > MAX_HOPS {
                format!("its rule leads to a tenant column by more than {MAX_PATHS} paths or {MAX_HOPS} hops")
            } else {
                size[table] = (paths, hops);
                let inherited: Vec<TableId> =
                    sources.iter().flat_map(|source| self.tables[*source].depends_on.clone()).collect();
                self.tables[table].depends_on = sources.into_iter().chain(inherited).collect();
                self.tables[table].contestable = self.is_contestable(table);
                continue;
            };
            self.wrong_rule(table, problem);
            group.iter().for_each(|table| self.tables[*table].claims.clear());
        }
    }

    /// The tables whose live rows a table's claims look at.
    fn sources(&self, table: TableId) -> impl Iterator<Item = TableId> {
        self.tables[table].claims.iter().filter_map(|claim| match claim {
            Claim::Via(id, _) => Some(self.references[*id].parent),
            Claim::Referred(id) => Some(self.references[*id].child),
            _ => None,
        })
    }

    /// Whether this claim alone can give a row to two tenants: it has several parents, or one that has two owners.
    pub fn may_name_two_owners(&self, claim: &Claim) -> bool {
        let Claim::Via(id, _) = claim else { return false };
        let reference = &self.references[*id];
        let is_unique =
            reference.key.is_some() || self.relation(reference.parent).is_unique(&reference.parent_columns());
        !is_unique || self.tables[reference.parent].contestable
    }

    fn is_contestable(&self, table: TableId) -> bool {
        let table = &self.tables[table];
        let can_name_another = table.claims.iter().any(|claim| matches!(claim, Claim::Column { .. } | Claim::Via(..)));
        let several = table.claims.iter().filter(|claim| !claim.uses_saved_keys()).count() > 1;
        let has_unclear_parent = table.claims.iter().any(|claim| self.may_name_two_owners(claim));
        !table.rule.remove_shared
            && (!table.witnesses.is_empty() || (can_name_another && (several || has_unclear_parent)))
    }
}

pub(super) fn columns_of(pairs: &[Pair]) -> BTreeMap<String, String> {
    pairs.iter().map(|pair| (pair.child.name.clone(), pair.parent.name.clone())).collect()
}

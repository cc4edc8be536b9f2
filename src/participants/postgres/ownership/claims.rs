//! Turns each rule's links into claims, and works out which tables' ownership depends on which.

use std::collections::BTreeSet;

use super::references::{add_declared_link, column_names};
use super::{Claim, ColumnPair, Model, Reference, ReferenceId, TableId, graph, sorted_groups};
use crate::config::{Columns, Filter, Link};
use crate::database::catalog::Column;
use crate::domain::text::list;
use crate::participants::postgres::problems::Problems;

/// Every path from a table to a tenant column becomes a subquery of each statement on that table.
const MAX_PATHS: usize = 256;
const MAX_HOPS: usize = 64;

pub fn add_claims(model: &mut Model, problems: &mut Problems) {
    for table in 0..model.tables.len() {
        let mut are_links_valid = true;
        for link in model.tables[table].rule.links.clone() {
            match claims_of(model, table, &link) {
                Ok(claims) => model.tables[table].claims.extend(claims),
                Err(problem) => {
                    problems.add_wrong_rule(&model.tables[table], &problem);
                    are_links_valid = false;
                }
            }
        }
        if are_links_valid && model.is_purged(table) && model.tables[table].claims.is_empty() {
            problems.add_wrong_rule(&model.tables[table], "`referenced_by` names no table that has tenant data");
        }
        model.tables[table].other_owner_links = other_owner_links(model, table);
    }
    break_rule_cycles(model);
    trace_dependencies(model, problems);
}

fn claims_of(model: &mut Model, table: TableId, link: &Link) -> Result<Vec<Claim>, String> {
    if let Link::Column { filter, .. } | Link::Via { filter, .. } = link {
        for name in filter.keys() {
            model.column(table, name)?;
        }
    }
    match link {
        Link::Match { sql } => Ok(vec![Claim::Match(sql.clone())]),
        Link::Column { column, filter } => {
            let column = model.column(table, column)?;
            let enforced = model.is_tenant_table(table) || check_tenant_column(model, table, &column, filter)?;
            Ok(vec![Claim::Column { column, filter: filter.clone(), enforced }])
        }
        Link::Via { parent: name, on, filter } => {
            let parent = model.table_named(name)?;
            if !model.is_purged(parent) {
                return Err(format!("`via` names {name}, which is not purged"));
            }
            let Ok([pairs]) = <[_; 1]>::try_from(joins(model, table, parent, on)?) else {
                return Err(format!("several foreign keys lead to {name}; choose one with `on`"));
            };
            let id = reference_for(model, table, parent, pairs, filter);
            let mut claims = vec![Claim::Via(id, filter.clone())];
            if model.references[id].foreign_key.is_none() {
                claims.push(Claim::Orphan(id));
            }
            Ok(claims)
        }
        Link::ReferencedBy { referrer, on } => {
            let referrer = model.table_named(referrer)?;
            let mut claims = Vec::new();
            for pairs in joins(model, referrer, table, on)? {
                let id = reference_for(model, referrer, table, pairs, &Filter::new());
                if model.is_purged(referrer) {
                    claims.extend([Claim::ReferencedBy(id), Claim::WasReferencedBy(id)]);
                }
            }
            Ok(claims)
        }
    }
}

/// Refuses a tenant column that refers to something other than the tenant key, since it would select other tenants'
/// rows. Returns whether a foreign key ties the column to the tenant's row.
fn check_tenant_column(model: &Model, table: TableId, column: &Column, filter: &Filter) -> Result<bool, String> {
    let is_for_other_rows = |reference: &Reference| {
        reference.filter.iter().any(|(name, value)| filter.get(name).is_some_and(|ours| ours != value))
    };
    let mut enforced = false;
    for reference in model.outbound(table).filter(|to| to.child_columns() == [&column.name] && !is_for_other_rows(to)) {
        let target = &reference.pairs[0].parent.name;
        let links = &model.tables[reference.parent].rule.links;
        if !links.iter().any(|link| matches!(link, Link::Column { column, .. } if column == target)) {
            let parent = model.name(reference.parent);
            return Err(format!(
                "{} refers to {parent}.{target}, which is not the tenant's key; use via = \"{parent}\"",
                column.name
            ));
        }
        enforced |= model.is_tenant_table(reference.parent) && reference.is_enforced();
    }
    Ok(enforced)
}

/// The column pairs that `on` names, or else those of each foreign key between the two tables.
fn joins(model: &Model, child: TableId, parent: TableId, on: &Columns) -> Result<Vec<Vec<ColumnPair>>, String> {
    let mut joins = BTreeSet::from([on.clone()]);
    if on.is_empty() {
        let keys = model.outbound(child).filter(|key| key.parent == parent && key.foreign_key.is_some());
        joins = keys.map(|key| column_names(&key.pairs)).collect();
    }
    if joins.is_empty() {
        return Err(format!(
            "no foreign key leads from {} to {}; say how with on = {{ its_column = \"id\" }}",
            model.name(child),
            model.name(parent)
        ));
    }
    let pair = |(from, to): (&String, &String)| {
        Ok(ColumnPair { child: model.column(child, from)?, parent: model.column(parent, to)?, operator: None })
    };
    joins.iter().map(|on| on.iter().map(pair).collect()).collect()
}

/// The foreign key that enforces this link for every row, or else a new declared link.
fn reference_for(
    model: &mut Model,
    child: TableId,
    parent: TableId,
    pairs: Vec<ColumnPair>,
    filter: &Filter,
) -> ReferenceId {
    let enforces = |key: &&Reference| {
        key.parent == parent && key.is_enforced() && column_names(&key.pairs) == column_names(&pairs)
    };
    let foreign_key = model.outbound(child).find(enforces).map(|key| key.id);
    foreign_key.unwrap_or_else(|| add_declared_link(model, child, parent, pairs, filter.clone()))
}

/// The table's NOT NULL foreign keys to the tenant table, if its rule uses no foreign key to that table.
fn other_owner_links(model: &Model, table: TableId) -> Vec<Claim> {
    let tenant_link = model.tenant_table.and_then(|id| model.tables[id].rule.links.first());
    let Some(Link::Column { column: tenant_key, .. }) = tenant_link else { return Vec::new() };
    let to_tenant = model.outbound(table).filter(|to| model.is_tenant_table(to.parent) && to.foreign_key.is_some());
    let mut columns: Vec<&Column> =
        to_tenant.filter(|to| to.parent_columns() == [tenant_key]).map(|to| &to.pairs[0].child).collect();
    let rule_decides_owner = model.tables[table].claims.iter().any(|claim| match claim {
        Claim::Column { column, enforced, .. } => *enforced || columns.iter().any(|other| other.name == column.name),
        Claim::Via(id, _) => model.is_tenant_table(model.references[*id].parent),
        Claim::ReferencedBy(_) => true,
        _ => false,
    });
    columns.retain(|column| column.not_null && !rule_decides_owner);
    let claim = |column: &Column| Claim::Column { column: column.clone(), filter: Filter::new(), enforced: true };
    columns.into_iter().map(claim).collect()
}

/// In Rails, a blob is `referenced_by` attachments, and the attachment of a preview belongs to a blob by `via`. No
/// query on live rows can follow such a cycle. So its `via` claim is dropped, which leaves the `Orphan` claim: once
/// the blob has been deleted, its saved key finds the attachment.
fn break_rule_cycles(model: &mut Model) {
    for cycle in dependency_groups(model).into_iter().filter(|group| group.len() > 1) {
        let claims = cycle.iter().flat_map(|table| &model.tables[*table].claims);
        let referrers = claims.filter_map(|claim| match claim {
            Claim::ReferencedBy(id) => Some(model.references[*id].child),
            _ => None,
        });
        for table in referrers.filter(|table| cycle.contains(table)).collect::<Vec<_>>() {
            let closes_cycle = |claim: &Claim| {
                model.via(claim).is_some_and(|via| via.foreign_key.is_none() && cycle.contains(&via.parent))
            };
            let (closing, others): (Vec<_>, Vec<_>) =
                model.tables[table].claims.iter().cloned().partition(closes_cycle);
            if !others.iter().all(Claim::uses_saved_keys) {
                for id in closing.iter().filter_map(Claim::reference) {
                    model.references[id].closes_rule_cycle = true;
                }
                model.tables[table].claims = others;
            }
        }
    }
}

/// Sets each table's `depends_on` and `may_have_two_owners`, and refuses rules that are circular or too complex.
fn trace_dependencies(model: &mut Model, problems: &mut Problems) {
    let mut paths = vec![0; model.tables.len()];
    let mut hops = vec![0; model.tables.len()];
    for group in dependency_groups(model) {
        let table = group[0];
        let sources: Vec<TableId> = direct_dependencies(model, table).collect();
        let direct_paths = model.tables[table].claims.iter().filter(|claim| claim.reference().is_none()).count();
        let own_paths = direct_paths + sources.iter().map(|source| paths[*source]).sum::<usize>();
        let own_hops = sources.iter().map(|source| hops[*source] + 1).max().unwrap_or(0);
        let problem = if group.len() > 1 || sources.contains(&table) {
            let names = list(group.iter().map(|table| model.name(*table)));
            format!("the rules of {names} lead in a circle; each must lead to a tenant column")
        } else if own_paths > MAX_PATHS || own_hops > MAX_HOPS {
            format!("its rule leads to a tenant column by more than {MAX_PATHS} paths or {MAX_HOPS} hops")
        } else {
            paths[table] = own_paths;
            hops[table] = own_hops;
            let indirect = sources.iter().flat_map(|source| &model.tables[*source].depends_on);
            model.tables[table].depends_on = sources.iter().chain(indirect).copied().collect();
            model.tables[table].may_have_two_owners = may_have_two_owners(model, table);
            continue;
        };
        problems.add_wrong_rule(&model.tables[table], &problem);
        for table in group {
            model.tables[table].claims.clear();
        }
    }
}

/// Each table comes after the tables that it depends on. Tables that depend on each other share a group.
fn dependency_groups(model: &Model) -> Vec<Vec<TableId>> {
    let edges = |table| direct_dependencies(model, table).map(move |source| (source, table));
    sorted_groups(&graph(model.tables.len(), (0..model.tables.len()).flat_map(edges)))
}

/// The tables whose live rows a table's claims look at.
fn direct_dependencies(model: &Model, table: TableId) -> impl Iterator<Item = TableId> {
    model.tables[table].claims.iter().filter_map(|claim| match claim {
        Claim::Via(id, _) => Some(model.references[*id].parent),
        Claim::ReferencedBy(id) => Some(model.references[*id].child),
        _ => None,
    })
}

fn may_have_two_owners(model: &Model, table: TableId) -> bool {
    let table = &model.tables[table];
    let can_name_another = table.claims.iter().any(|claim| matches!(claim, Claim::Column { .. } | Claim::Via(..)));
    let has_several_claims = table.claims.iter().filter(|claim| !claim.uses_saved_keys()).count() > 1;
    let has_unclear_parent = table.claims.iter().any(|claim| model.may_give_two_owners(claim));
    let can_disagree = can_name_another && (has_several_claims || has_unclear_parent);
    !table.rule.remove_shared && (can_disagree || !table.other_owner_links.is_empty())
}

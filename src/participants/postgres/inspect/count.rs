//! Counts a tenant's rows, for verification and for `plan`.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::reader::Count;
use super::{Reader, retained};
use crate::domain::counts::Counts;
use crate::domain::fault::Result;
use crate::participants::postgres::ownership::{Claim, Table, TableId};
use crate::participants::postgres::plan::DeletePlan;
use crate::participants::postgres::sql::saved_keys::{LARGE_OBJECTS, unused_large_objects};
use crate::participants::postgres::sql::{self, RowFilter, Scope};
use crate::participants::{Inventory, Ownership, Preview};
use crate::store::tallies;

pub async fn inventory(reader: &Reader<'_>) -> Result<Inventory> {
    let subject = reader.subject;
    let all = count_rows(reader, RowFilter::ToDeleteOrStrip).await?;
    let pinned = reader.count_pinned().await?;
    // The tally is read after the counts, because once those are zero, every batch that deleted a row has committed.
    let tally = match subject.request {
        Some(request) => Some(tallies::read(&mut *reader.postgres.database.begin().await?, request).await?),
        None => None,
    };
    let mut claims = reader.plan.purged_tables().flat_map(|table| &table.claims);
    Ok(Inventory {
        is_incomplete: subject.has_lost_its_keys() && claims.any(|claim| matches!(claim, Claim::Orphan(_))),
        left: all.iter().map(|(table, count)| (table, count.saturating_sub(pinned.get(table)))).collect(),
        spared: if subject.is_recount { Counts::default() } else { count_spared(reader).await? },
        tally,
    })
}

pub async fn preview(reader: &Reader<'_>) -> Result<Preview> {
    let plan = &*reader.plan;
    let all = count_rows(reader, RowFilter::ToDelete).await?;
    let retained = retained::list(reader).await?;
    let tenant_table = plan.model.tenant_table.map(|table| plan.model.name(table));
    let retained_tenant_table = tenant_table.filter(|name| retained.iter().any(|kept| kept.resource == *name));
    Ok(Preview {
        order: plan.manifest.resources.clone(),
        strategies: plan.purged_tables().map(|table| (table.name.clone(), plan.describe_strategy(table.id))).collect(),
        counts: all.iter().filter(|(table, _)| Some(*table) != retained_tenant_table).collect(),
        stays: count_spared(reader).await?,
        retained,
        owners: owners(plan),
    })
}

/// Counts parents before their children, since a tenant that has no parent in a table can have no row `via` that table.
async fn count_rows(reader: &Reader<'_>, filter: RowFilter) -> Result<Counts> {
    let scope = reader.scope();
    let model = scope.model;
    let mut counts = Counts::default();
    // A large object that the purge spared has been another tenant's since, so a recount leaves it alone.
    if reader.subject.request.is_some() && !reader.subject.is_recount && model.has_large_objects() {
        let count =
            Count { table: LARGE_OBJECTS, query: unused_large_objects(model).count(), relations: BTreeSet::new() };
        counts.add(LARGE_OBJECTS, reader.sums(&[vec![count]]).await?[0]);
    }
    let mut uncounted: Vec<&Table> = scope.plan.purged_tables().collect();
    while !uncounted.is_empty() {
        let ids: HashSet<TableId> = uncounted.iter().map(|table| table.id).collect();
        let has_uncounted_parent = |table: &mut &Table| {
            table.claims.iter().filter_map(|claim| model.via(claim)).any(|via| ids.contains(&via.parent))
        };
        let mut queries = BTreeMap::new();
        for table in uncounted.extract_if(.., |table| !has_uncounted_parent(table)) {
            let may_find_rows = |claim: &&Claim| {
                let parent = model.via(claim).map(|via| &model.tables[via.parent]);
                parent.is_none_or(|parent| counts.get(&parent.name) > 0 || parent.rule.retain.is_some())
            };
            let claims: Vec<&Claim> = table.claims.iter().filter(may_find_rows).collect();
            if !claims.is_empty() {
                let query = |scope: Scope| sql::count::rows(scope, table.id, claims.clone(), filter);
                queries.insert(&table.name, Count::parts(scope, table.id, query));
            }
        }
        let (names, queries): (Vec<_>, Vec<_>) = queries.into_iter().unzip();
        for (name, count) in names.into_iter().zip(reader.sums(&queries).await?) {
            counts.add(name, count);
        }
    }
    Ok(counts)
}

/// The `referenced_by` rows that the tenant refers to, or did, and that stay because others do too.
async fn count_spared(reader: &Reader<'_>) -> Result<Counts> {
    let scope = reader.scope();
    let is_requested = |table: &Table| scope.model.tenant_parent != Some(table.id) || reader.subject.with_parent;
    let tables: Vec<&Table> =
        scope.plan.purged_tables().filter(|table| table.is_shareable() && is_requested(table)).collect();
    let queries: Vec<_> =
        tables.iter().map(|table| Count::parts(scope, table.id, |scope| sql::count::spared(scope, table.id))).collect();
    let counts = reader.sums(&queries).await?;
    Ok(tables.iter().map(|table| &table.name).zip(counts).collect())
}

/// The edges of the diagram that `plan --graph` prints.
fn owners(plan: &DeletePlan) -> Vec<Ownership> {
    let model = &plan.model;
    let claims = plan.purged_tables().flat_map(|table| table.claims.iter().map(move |claim| (table, claim)));
    let edges = claims.filter_map(|(table, claim)| {
        let columns = |id: usize| model.references[id].child_columns().join(", ");
        let (owner, how) = match claim {
            Claim::Column { column, .. } => (None, column.name.clone()),
            Claim::Match(_) => (None, "match".to_owned()),
            Claim::Via(id, _) => (Some(model.references[*id].parent), columns(*id)),
            Claim::ReferencedBy(id) => (Some(model.references[*id].child), columns(*id)),
            Claim::Orphan(_) | Claim::WasReferencedBy(_) => return None,
        };
        let owner = owner.map(|owner| model.name(owner).to_owned());
        Some(Ownership { resource: table.name.clone(), owner, how, shared: matches!(claim, Claim::ReferencedBy(_)) })
    });
    edges.collect()
}

//! The command `check`: finds what would stop, slow or surprise a purge of any tenant.

use std::collections::BTreeSet;
use std::iter::repeat;
use std::sync::Arc;
use std::time::Duration;

use sqlx::Row;

use super::Reader;
use crate::config::Replacement;
use crate::database::catalog::{Oid, Relation};
use crate::database::{SqlClass, quote};
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::tenant::Subject;
use crate::domain::text::list;
use crate::participants::postgres::ownership::retention::{self, Dangling};
use crate::participants::postgres::ownership::{Claim, Model, Table, TableId};
use crate::participants::postgres::plan::{DeletePlan, indexes};
use crate::participants::postgres::problems::Problems;
use crate::participants::postgres::sql::objects::Whose;
use crate::participants::postgres::sql::{self, RowFilter};
use crate::participants::postgres::{Postgres, messages, plan_cache};
use crate::participants::{Finding, FindingKind};

const WITHOUT_REPLICA_IDENTITY: &str = "
    SELECT DISTINCT c.oid::int8
    FROM pg_publication p, pg_get_publication_tables(p.pubname::text) t,
         LATERAL (SELECT t.relid UNION SELECT relid::oid FROM pg_partition_tree(t.relid)) family, pg_class c
    WHERE p.pubdelete AND c.oid = family.relid AND c.relkind = 'r' AND c.relreplident <> 'f'
      AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate
                      AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)";

pub async fn findings(postgres: &Postgres) -> Result<Vec<Finding>> {
    let (plan, Problems(mut findings)) = plan_cache::make_plan(postgres).await?;
    let reader = Reader { postgres, plan: Arc::new(plan), subject: &Subject::of(postgres.tenants.placeholder_key()) };
    let plan = &*reader.plan;
    let rules_can_run = |findings: &[Finding]| {
        use FindingKind::{Rights, RowSecurity, Storage, WrongRule};
        !findings.iter().any(|finding| matches!(finding.kind, WrongRule | Rights | RowSecurity | Storage))
    };
    findings.extend(without_replica_identity(&reader).await?.into_iter().map(|(_, finding)| finding));
    if rules_can_run(&findings) {
        findings.extend(invalid_sql(&reader).await?);
    }
    if rules_can_run(&findings) {
        findings.extend(leftovers(&reader).await?);
        findings.extend(retention_findings(&reader).await?);
    }
    findings.extend(delete_triggers(plan));
    findings.extend(missing_indexes(plan));
    findings.extend(matches_that_read_other_tables(&plan.model));
    findings.extend(suspect_kept_tables(plan));
    Ok(findings)
}

pub(super) async fn without_replica_identity(reader: &Reader<'_>) -> Result<Vec<(TableId, Finding)>> {
    let mut tx = reader.postgres.database.begin().await?;
    let oids: Vec<Oid> = sqlx::query_scalar(WITHOUT_REPLICA_IDENTITY).fetch_all(&mut *tx).await?;
    let findings = oids.iter().filter_map(|oid| reader.plan.leaves.get(oid)).map(|leaf| {
        let Relation { name, sql, .. } = &reader.plan.model.catalog[leaf.oid];
        let message =
            format!("{name} is published and has no replica identity, so PostgreSQL refuses to delete from it");
        let fix = Some(format!("ALTER TABLE {sql} REPLICA IDENTITY FULL;"));
        (leaf.table, Finding { fix, ..Finding::error(FindingKind::ReplicaIdentity, message) })
    });
    Ok(findings.collect())
}

/// Has the server parse the SQL and the values that the rules supply, without running anything.
pub async fn invalid_sql(reader: &Reader<'_>) -> Result<Vec<Finding>> {
    let scope = reader.scope();
    let may_be_invalid = |claim: &Claim| match claim {
        // The tenant table's collation may be missing in another database.
        Claim::Column { .. } if indexes::expression_for(scope.model, claim).is_some() => true,
        Claim::Column { filter, .. } | Claim::Via(_, filter) => !filter.is_empty(),
        _ => matches!(claim, Claim::Match(_)),
    };
    let mut findings = Vec::new();
    for table in &scope.model.tables {
        let mut queries = Vec::new();
        if table.claims.iter().any(may_be_invalid) || table.rule.retain.is_some() {
            queries.push(sql::count::rows(scope, table.id, &table.claims, RowFilter::ToDeleteOrStrip));
        }
        if scope.model.is_tenant_table(table.id) && !table.strip.is_empty() {
            queries.extend(sql::retention::count_retained_tenant_row(scope, table.id));
        }
        for rule in &table.rule.objects {
            queries.push(sql::objects::count_keys(scope, table.id, rule, Whose::Removed));
        }
        for query in queries {
            let mut tx = reader.postgres.database.begin().await?;
            let query = scope.query(format!("SELECT WHERE false AND EXISTS ({query})"));
            let Err(error) = reader.session(&mut tx).await?.execute(query).await else { continue };
            let class = SqlClass::of(&error);
            if !matches!(class, Some(SqlClass::DataException | SqlClass::SyntaxErrorOrAccessRuleViolation)) {
                return Err(error).within(&table.name);
            }
            let fault = Fault::from(error);
            let cause = fault.diagnostics.unwrap_or(fault.summary);
            let message = format!("{}: {}: {cause}", table.rule.place, table.name);
            findings.push(Finding::error(FindingKind::WrongRule, message));
        }
    }
    Ok(findings)
}

/// Finds rows that lead to no tenant. Either earlier deletions left them behind, or the rule is wrong.
async fn leftovers(reader: &Reader<'_>) -> Result<Vec<Finding>> {
    let scope = reader.scope();
    let Postgres { tenants, control, .. } = reader.postgres;
    let Some(keys) = tenants.all_keys(control).await?.filter(|_| !scope.model.relies_on_row_security) else {
        return Ok(Vec::new());
    };
    let mut findings = Vec::new();
    for table in scope.plan.purged_tables() {
        for claim in &table.claims {
            let (count, parent) = match claim {
                Claim::Column { column, filter, enforced: false } => {
                    let query = scope.query(sql::count::unknown_tenants(scope, table.id, column, filter)).bind(&keys);
                    let count: i64 = reader.rows(&table.name, query).await?[0].try_get(0)?;
                    (count as u64, tenants.config.table.as_str())
                }
                Claim::Orphan(id) => {
                    let count = reader.count(table.id, sql::count::ownerless(scope, table.id, claim).count()).await?;
                    (count, scope.model.name(scope.model.references[*id].parent))
                }
                _ => continue,
            };
            if count > 0 {
                let message = format!(
                    "{} has {} whose {} matches no row of {parent}. Either earlier deletions left them behind, or the rule is wrong",
                    table.name,
                    messages::rows(count),
                    scope.model.lookup_columns(claim).join(", ")
                );
                findings.push(Finding::warning(FindingKind::Leftovers, message));
            }
        }
    }
    Ok(findings)
}

async fn retention_findings(reader: &Reader<'_>) -> Result<Vec<Finding>> {
    let model = &reader.plan.model;
    let mut findings = Vec::new();
    for reference in model.references.iter().filter(|to| retention::dangling(model, to) == Dangling::Possibly) {
        let count = reader.count(reference.child, sql::retention::count_dangling(reader.scope(), reference)).await?;
        if count > 0 {
            let rows = format!("{} would retain {}, pointing", model.name(reference.child), messages::rows(count));
            let message = retention::describe_dangling(model, reference, &rows);
            findings.push(Finding::error(FindingKind::Retention, message));
        }
    }
    findings.extend(model.tables.iter().filter_map(|table| unique_violation_by_set(model, table)));
    let tenants = &reader.postgres.tenants.config;
    if let Some(label) = tenants.label.as_ref().filter(|label| **label != tenants.key)
        && let Some(reference) = retention::keeping_tenant_row(model, Duration::ZERO).next()
        && !model.tables[reference.parent].strip.contains_key(label)
    {
        let message = format!(
            "retained rows keep the tenant's row, and with it {label}; strip that with `set` or `set_null` under [tenants]"
        );
        findings.push(Finding::warning(FindingKind::Retention, message));
    }
    Ok(findings)
}

/// Finds a unique index over nothing but the tenant column and columns that `set` gives one value in every row.
fn unique_violation_by_set(model: &Model, table: &Table) -> Option<Finding> {
    let is_tenant_table = model.is_tenant_table(table.id);
    let constant = table.strip.iter().filter_map(|(name, value)| match value {
        Some(Replacement::Text(text)) if !(is_tenant_table && text.contains("{tenant}")) => Some(name.as_str()),
        _ => None,
    });
    let constant: Vec<&str> = constant.collect();
    let tenant = tenant_columns(model, table);
    let relation = model.relation(table.id);
    (relation.is_unique(&[&constant[..], &tenant[..]].concat()) && !relation.is_unique(&tenant)).then(|| {
        let message = format!(
            "`set` gives every row of {} the same {}, which a unique index allows once; use {{ sql = \"'erased-' || id\" }}",
            table.name,
            list(&constant)
        );
        Finding::error(FindingKind::Retention, message)
    })
}

/// The columns that the table's `column` links name. The tenant table has none, since its own key does not count.
fn tenant_columns<'a>(model: &'a Model, table: &'a Table) -> Vec<&'a str> {
    let by_column =
        table.claims.iter().filter(|claim| !model.is_tenant_table(table.id) && matches!(claim, Claim::Column { .. }));
    by_column.flat_map(|claim| model.lookup_columns(claim)).collect()
}

fn delete_triggers(plan: &DeletePlan) -> impl Iterator<Item = Finding> {
    plan.purged_tables().filter(|table| !table.is_guarded()).filter_map(|table| {
        let names: BTreeSet<&String> = table.leaves.iter().flat_map(|oid| &plan.leaves[oid].triggers).collect();
        let message = format!(
            "deleting from {} runs {}. If that copies or deletes rows that are kept, turn it off with `settings` or `skip_delete_triggers`",
            table.name,
            list(&names)
        );
        (!names.is_empty()).then(|| Finding::warning(FindingKind::Triggers, message))
    })
}

fn missing_indexes(plan: &DeletePlan) -> Vec<Finding> {
    let model = &plan.model;
    let mut lookups: BTreeSet<(TableId, Vec<&str>)> =
        model.references.iter().map(|to| (to.child, to.child_columns())).collect();
    let mut on_expressions = Vec::new();
    for table in &model.tables {
        let object_keys = table.rule.objects.iter().filter_map(|rule| model.relation(table.id).column(&rule.key));
        lookups.extend(object_keys.map(|column| (table.id, vec![column.name.as_str()])));
        for claim in table.claims.iter().filter(|claim| !matches!(claim, Claim::Match(_))) {
            let Some(expression) = indexes::expression_for(model, claim) else {
                lookups.insert((table.id, model.lookup_columns(claim)));
                continue;
            };
            let leaves = table.leaves.iter().map(|oid| &model.catalog[*oid]);
            let unindexed = leaves.filter(|leaf| !indexes::finds_claim(model, leaf, claim)).collect();
            let shown = format!("{} that compares as the tenant's key does", model.lookup_columns(claim)[0]);
            on_expressions.extend(missing_index(table, unindexed, &shown, &format!("({expression})")));
        }
    }
    let on_columns = lookups.into_iter().filter_map(|(table, columns)| {
        let quoted = columns.iter().map(|name| quote(name)).collect::<Vec<_>>().join(", ");
        let unindexed = indexes::leaves_without(model, table, &columns);
        missing_index(&model.tables[table], unindexed, &columns.join(", "), &quoted)
    });
    on_columns.chain(on_expressions).collect()
}

/// The warning for unindexed `leaves`. Its fix names each, since a partitioned table cannot be indexed concurrently.
fn missing_index(table: &Table, leaves: Vec<&Relation>, shown: &str, definition: &str) -> Option<Finding> {
    let fixes: Vec<String> =
        leaves.iter().map(|leaf| format!("CREATE INDEX CONCURRENTLY ON {} ({definition});", leaf.sql)).collect();
    let message = format!("{} has no index on {shown}, so a purge scans all of it", table.name);
    (!fixes.is_empty()).then(|| Finding {
        fix: Some(fixes.join("\n")),
        unindexed_table: Some(table.name.clone()),
        ..Finding::warning(FindingKind::Index, message)
    })
}

fn matches_that_read_other_tables(model: &Model) -> impl Iterator<Item = Finding> {
    let reads = model.tables.iter().flat_map(|table| repeat(table).zip(model.tables_read_by_match(table.id)));
    reads.map(|(table, read)| {
        let message = format!(
            "the `match` of {} reads {}, so it cannot find a row that is written once those rows have gone; `via` can",
            table.name,
            model.name(read)
        );
        Finding::warning(FindingKind::Match, message)
    })
}

/// Finds kept tables that refer to tenant data, or that have a column which other rules use as a tenant column.
fn suspect_kept_tables(plan: &DeletePlan) -> Vec<Finding> {
    let model = &plan.model;
    let mut findings = Vec::new();
    for reference in model.references.iter().filter(|reference| model.tables[reference.child].rule.keep) {
        if reference.set_null.is_empty() && !model.keeps_shared_row(reference) {
            let (child, parent) = (model.name(reference.child), model.name(reference.parent));
            let message = format!(
                "{child} is kept and refers to {parent} through {}; any such row will block a purge",
                reference.name
            );
            findings.push(Finding::warning(FindingKind::KeptReference, message));
        }
    }
    let usual: BTreeSet<&str> =
        plan.purged_tables().flat_map(|table| tenant_columns(model, table)).filter(|name| *name != "id").collect();
    for table in model.tables.iter().filter(|table| table.rule.keep) {
        let mut names = model.relation(table.id).columns.iter().map(|column| &column.name);
        if let Some(column) = names.find(|name| usual.contains(name.as_str()) && !table.rule.set_null.contains(name)) {
            let message = format!("{} is kept, though it has {column}", table.name);
            findings.push(Finding::warning(FindingKind::KeptTenantColumn, message));
        }
    }
    findings
}

//! `check`: what would stop, slow or surprise a purge of any tenant.

use std::collections::BTreeSet;

use sqlx::Row;

use super::catalog::{Oid, Relation};
use super::model::{Claim, Leaf, Model, Table, TableId};
use super::removal::Work;
use super::sql::{Aim, Sql};
use super::{COUNT_TIMEOUT, Postgres, wording};
use crate::database::{self, quote};
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::tenant::Subject;
use crate::domain::text::list;
use crate::participants::Finding;

const WITHOUT_REPLICA_IDENTITY: &str = "
    SELECT DISTINCT c.oid::int8
    FROM pg_publication p, pg_get_publication_tables(p.pubname::text) t,
         LATERAL (SELECT t.relid UNION SELECT relid::oid FROM pg_partition_tree(t.relid)) family, pg_class c
    WHERE p.pubdelete AND c.oid = family.relid AND c.relkind = 'r' AND c.relreplident <> 'f'
      AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate
                      AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)";

fn warning(kind: &'static str, message: String, fix: Option<String>) -> Finding {
    Finding { error: false, kind, message, fix, unindexed_table: None }
}

impl Postgres {
    pub(super) async fn examine(&self) -> Result<Vec<Finding>> {
        let mut model = self.read_model().await?;
        let mut findings = std::mem::take(&mut model.problems);
        let is_readable = |findings: &[Finding]| {
            !findings.iter().any(|finding| matches!(finding.kind, "wrong_rule" | "rights" | "row_security" | "storage"))
        };
        findings.extend(self.without_replica_identity(&model).await?.into_iter().map(|(_, finding)| finding));
        if is_readable(&findings) {
            findings.extend(self.try_rules(&model).await?);
        }
        if is_readable(&findings) {
            findings.extend(self.leftovers(&model).await?);
            findings.extend(self.examine_retention(&model).await?);
        }
        findings.extend(delete_triggers(&model));
        findings.extend(missing_indexes(&model));
        findings.extend(model.readers.iter().map(|(reader, read)| {
            let (reader, read) = (&model.tables[*reader].name, &model.tables[*read].name);
            warning("match", format!("the `match` of {reader} reads {read}, so it cannot find a row that is written once those have gone; `via` can"), None)
        }));
        findings.extend(kept_but_tied(&model));
        findings.extend(kept_with_a_tenant_column(&model));
        Ok(findings)
    }

    pub(super) async fn without_replica_identity(&self, model: &Model) -> Result<Vec<(TableId, Finding)>> {
        let oids: Vec<Oid> =
            sqlx::query_scalar(WITHOUT_REPLICA_IDENTITY).fetch_all(&mut *self.database.begin().await?).await?;
        let describe = |leaf: &Leaf| {
            let relation = &model.catalog[leaf.oid];
            let message = format!(
                "{} is published and has no replica identity, so PostgreSQL refuses to delete from it",
                relation.name
            );
            let fix = Some(format!("ALTER TABLE {} REPLICA IDENTITY FULL;", relation.sql));
            (leaf.table, Finding { fix, ..Finding::error("replica_identity", message) })
        };
        Ok(oids.iter().filter_map(|oid| model.leaves.get(oid)).map(describe).collect())
    }

    /// Has the server read the SQL and the values that rules bring along, without running anything.
    pub(super) async fn try_rules(&self, model: &Model) -> Result<Vec<Finding>> {
        let (subject, mut findings) = (Subject::of(self.tenants.nobody()), Vec::new());
        let sql = Sql::new(model, &subject);
        let brings_sql = |claim: &Claim| match claim {
            // The tenant table's collation may be missing in another database.
            Claim::Column { .. } if model.index_expression(claim).is_some() => true,
            Claim::Column { filter, .. } | Claim::Via(_, filter) => !filter.is_empty(),
            _ => matches!(claim, Claim::Match(_)),
        };
        let mut queries = Vec::new();
        for (id, table) in model.tables.iter().enumerate() {
            let brings_sql = table.claims.iter().any(brings_sql) || table.rule.retain.is_some();
            queries.extend(brings_sql.then(|| (table, sql.aiming_at(Aim::Both).count(id, &table.claims))));
            if model.root == Some(id) && !table.strip.is_empty() {
                queries.extend(sql.count_remnant(id).map(|query| (table, query)));
            }
            queries.extend(table.rule.objects.iter().map(|objects| (table, sql.count_keys(id, objects))));
        }
        for (table, query) in queries {
            let mut tx = self.database.begin().await?;
            let mut work = Work::begin(&mut tx, model, &subject, &self.config.settings, COUNT_TIMEOUT).await?;
            match sql
                .query(format!("SELECT WHERE false AND EXISTS ({query})"))
                .execute(work.connection.ready().await?)
                .await
            {
                Err(error) if ["22", "42"].iter().any(|class| database::code(&error).starts_with(class)) => {
                    let fault = Fault::from(error);
                    let cause = fault.diagnostics.unwrap_or(fault.summary);
                    findings
                        .push(Finding::error("wrong_rule", format!("{}: {}: {cause}", table.rule.place, table.name)));
                }
                other => _ = other.within(&table.name)?,
            }
        }
        Ok(findings)
    }

    /// Rows that earlier deletions left where no foreign key stopped them.
    async fn leftovers(&self, model: &Model) -> Result<Vec<Finding>> {
        let Some(keys) = self.tenants.all_keys(&self.control).await?.filter(|_| model.row_security() == "off") else {
            return Ok(Vec::new());
        };
        let (subject, mut findings) = (Subject::of(self.tenants.nobody()), Vec::new());
        let sql = Sql::new(model, &subject);
        let claims = model.order.iter().flat_map(|id| model.tables[*id].claims.iter().map(move |claim| (*id, claim)));
        let loose: Vec<(TableId, &Claim)> = claims
            .filter(|(_, claim)| matches!(claim, Claim::Column { enforced: false, .. } | Claim::Orphan(_)))
            .collect();
        for (id, claim) in loose {
            let (name, mut tx) = (&model.tables[id].name, self.database.begin().await?);
            let mut work = Work::begin(&mut tx, model, &subject, &self.config.settings, COUNT_TIMEOUT).await?;
            let (count, whose) = match sql.unknown_tenants(id, claim) {
                Some(query) => {
                    let row =
                        sql.query(query).bind(&keys).fetch_one(work.connection.ready().await?).await.within(name)?;
                    let (tenants, rows): (i64, i64) = (row.try_get(0)?, row.try_get(1)?);
                    (rows as u64, format!("of tenants that no longer exist ({tenants} of them)"))
                }
                None => (
                    work.count(&sql.ownerless(id, claim)).await.within(name)?,
                    "whose parent no longer exists".to_owned(),
                ),
            };
            tx.commit().await?;
            findings.extend(
                (count > 0).then(|| warning("leftovers", format!("{name} has {} {whose}", wording::rows(count)), None)),
            );
        }
        Ok(findings)
    }
}

fn delete_triggers(model: &Model) -> impl Iterator<Item = Finding> {
    let unguarded = model.order.iter().map(|id| &model.tables[*id]).filter(|table| table.rule.delete_with.is_none());
    unguarded.filter_map(|table| {
        let names: BTreeSet<&String> = table.leaves.iter().flat_map(|oid| &model.leaves[oid].triggers).collect();
        let message = format!(
            "deleting from {} runs {}. If that copies or deletes rows that are kept, turn it off with `settings` or `skip_delete_triggers`",
            table.name,
            list(&names)
        );
        (!names.is_empty()).then(|| warning("triggers", message, None))
    })
}

fn missing_indexes(model: &Model) -> Vec<Finding> {
    let claims = model.order.iter().flat_map(|id| model.tables[*id].claims.iter().map(|claim| (*id, claim)));
    let (folding, plain): (Vec<_>, Vec<_>) = claims.partition(|(_, claim)| model.index_expression(claim).is_some());
    let claims = plain.into_iter().map(|(id, claim)| (id, model.lookup_columns(claim)));
    let referring = model.references.iter().map(|reference| (reference.child, reference.child_columns()));
    let keys = model
        .tables
        .iter()
        .enumerate()
        .flat_map(|(id, table)| table.rule.objects.iter().map(move |objects| (id, objects.key.as_str())));
    let referring = referring
        .chain(keys.filter(|(id, key)| model.relation(*id).column(key).is_some()).map(|(id, key)| (id, vec![key])));
    let lookups: BTreeSet<(TableId, Vec<&str>)> =
        claims.chain(referring).filter(|(_, columns)| !columns.is_empty()).collect();
    let on_columns = lookups.into_iter().filter_map(|(table, columns)| {
        let quoted = columns.iter().map(|name| quote(name)).collect::<Vec<_>>().join(", ");
        missing_index(&model.tables[table], model.unindexed(table, &columns), &columns.join(", "), &quoted)
    });
    let on_expressions = folding.into_iter().filter_map(|(id, claim)| {
        let (table, expression) = (&model.tables[id], model.index_expression(claim)?);
        let leaves = table.leaves.iter().filter(|oid| !model.has_index(&model.leaves[oid], claim));
        let shown = format!("{} that compares as the tenant's key does", model.lookup_columns(claim)[0]);
        missing_index(table, leaves.map(|oid| &model.catalog[*oid]).collect(), &shown, &format!("({expression})"))
    });
    on_columns.chain(on_expressions).collect()
}

/// A partitioned table cannot be indexed concurrently, but each of its `leaves` can.
fn missing_index(table: &Table, leaves: Vec<&Relation>, shown: &str, definition: &str) -> Option<Finding> {
    let fixes: Vec<String> =
        leaves.iter().map(|leaf| format!("CREATE INDEX CONCURRENTLY ON {} ({definition});", leaf.sql)).collect();
    let message = format!("{} has no index on {shown}, so a purge scans all of it", table.name);
    let unindexed_table = Some(table.name.clone());
    (!fixes.is_empty()).then(|| Finding { unindexed_table, ..warning("index", message, Some(fixes.join("\n"))) })
}

fn kept_but_tied(model: &Model) -> impl Iterator<Item = Finding> {
    let kept = model
        .references
        .iter()
        .filter(|reference| model.tables[reference.child].rule.keep && reference.set_null.is_empty());
    kept.filter(|reference| !model.keeps_shared_row(reference)).map(|reference| {
        let (child, parent) = (&model.tables[reference.child].name, &model.tables[reference.parent].name);
        warning(
            "kept_reference",
            format!(
                "{child} is kept and refers to {parent} through {}; any such row will block a purge",
                reference.name
            ),
            None,
        )
    })
}

fn kept_with_a_tenant_column(model: &Model) -> Vec<Finding> {
    let claims = model.order.iter().filter(|id| model.root != Some(**id)).flat_map(|id| &model.tables[*id].claims);
    let mut names: BTreeSet<&str> = claims
        .filter(|claim| matches!(claim, Claim::Column { .. }))
        .flat_map(|claim| model.lookup_columns(claim))
        .collect();
    names.remove("id");
    let finding = |(id, table): (TableId, &Table)| {
        let is_suspect = |name: &&String| names.contains(name.as_str()) && !table.rule.set_null.contains(name);
        let column = model.relation(id).columns.iter().map(|column| &column.name).find(is_suspect)?;
        Some(warning("kept_tenant_column", format!("{} is kept, though it has {column}", table.name), None))
    };
    model.tables.iter().enumerate().filter(|(_, table)| table.rule.keep).filter_map(finding).collect()
}

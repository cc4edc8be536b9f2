//! Counts what the `retain` rules keep of a tenant.

use super::Reader;
use crate::domain::fault::Result;
use crate::participants::RetainedRows;
use crate::participants::postgres::ownership::retention;
use crate::participants::postgres::sql::objects::Whose;
use crate::participants::postgres::sql::{self, RowFilter};

pub async fn list(reader: &Reader<'_>) -> Result<Vec<RetainedRows>> {
    let scope = reader.scope();
    let model = scope.model;
    let mut kept = Vec::new();
    for table in &model.tables {
        let Some(retain) = retention::in_force(model, table.id, scope.retained_for()) else { continue };
        let rows =
            reader.count(table.id, sql::count::rows(scope, table.id, &table.claims, RowFilter::Retained)).await?;
        if rows == 0 {
            continue;
        }
        let mut objects = 0;
        for rule in &table.rule.objects {
            objects += reader.count(table.id, sql::objects::count_keys(scope, table.id, rule, Whose::Retained)).await?;
        }
        kept.push(RetainedRows {
            resource: table.name.clone(),
            rows,
            objects,
            why: retain.why.clone(),
            period: retain.period,
        });
    }
    let keeping: Vec<_> = retention::keeping_tenant_row(model, scope.retained_for()).collect();
    let Some(tenant_table) = keeping.first().map(|reference| reference.parent) else { return Ok(kept) };
    let [is_retained, _] = sql::retention::count_retained_tenant_row(scope, tenant_table);
    if reader.count(tenant_table, is_retained).await? > 0 {
        let keeps_row =
            |kept: &&RetainedRows| keeping.iter().any(|reference| model.name(reference.child) == kept.resource);
        let period = kept.iter().filter(keeps_row).map(|kept| kept.period).max().unwrap_or_default();
        let why = "retained rows refer to it".to_owned();
        kept.push(RetainedRows { resource: model.name(tenant_table).to_owned(), rows: 1, objects: 0, why, period });
    }
    Ok(kept)
}

/// Whether the tenant's row is there, stripped as a purge leaves it for retained rows.
pub async fn has_stripped_tenant_row(reader: &Reader<'_>) -> Result<bool> {
    let scope = reader.scope();
    let Some(reference) = retention::keeping_tenant_row(scope.model, scope.retained_for()).next() else {
        return Ok(false);
    };
    let [_, is_stripped] = sql::retention::count_retained_tenant_row(scope, reference.parent);
    Ok(reader.count(reference.parent, is_stripped).await? > 0)
}

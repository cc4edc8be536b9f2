//! Fences: optional triggers that refuse writes for a tenant that is being deleted, or is gone.

use super::{Row, Scope, all, any, dollar_quote};
use crate::database::catalog::{Column, KeyEquality, Oid};
use crate::database::literal;
use crate::domain::text::digest;
use crate::participants::postgres::ownership::{Claim, Table};
use crate::participants::postgres::plan::DeletePlan;

/// A setting that the purge's own transactions turn on, so that the fences let their updates and triggers pass.
pub const BYPASS: &str = "tenant_purge.working";
const RUNNING_REQUESTS: &str = "ANY (ARRAY(SELECT request_id FROM tenant_purge.authority WHERE open))";

/// Writes the fences of all purged tables but the tenant table. `key` is the name of the tenant table's key column.
pub fn write(plan: &DeletePlan, key: &str) -> String {
    let fenced = plan.purged_tables().filter(|table| !plan.model.is_tenant_table(table.id));
    fenced.map(|table| fence(Scope::for_any_tenant(plan), table, key)).collect::<Vec<_>>().join("\n")
}

fn fence(scope: Scope, table: &Table, key: &str) -> String {
    let is_refused = leads_to_purged_tenant(&Row { alias: "NEW".to_owned(), ..scope.row(table.id) }, key);
    if is_refused == "false" {
        let name = literal(&table.name).replace(['\n', '\r'], " ");
        return format!("-- No column leads from {name} to a tenant, so it has no fence.\n");
    }
    let function = format!("tenant_purge.fence_{}", &digest(&table.name)[..16]);
    let body = format!(
        "
BEGIN
    IF {is_refused} AND current_setting('{BYPASS}', true) IS DISTINCT FROM 'on' THEN
        RAISE EXCEPTION USING MESSAGE = {}, ERRCODE = 'TP001';
    END IF;
    RETURN NEW;
END
",
        literal(&format!("the tenant of this row of {} is being deleted, or is gone", table.name))
    );
    // A partition gets its parent's trigger automatically. A table that inherits does not.
    let inheriting = table.leaves.iter().filter(|oid| **oid != table.oid && !scope.model.catalog[**oid].is_partition);
    let trigger = |oid: &Oid| {
        format!(
            "CREATE OR REPLACE TRIGGER tenant_purge_fence BEFORE INSERT OR UPDATE ON {}\nFOR EACH ROW EXECUTE FUNCTION {function}();\n",
            scope.model.catalog[*oid].sql
        )
    };
    format!(
        "CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
AS {};
{}",
        dollar_quote(&body),
        [&table.oid].into_iter().chain(inheriting).map(trigger).collect::<String>()
    )
}

fn leads_to_purged_tenant(row: &Row, key: &str) -> String {
    any(row.table().claims.iter().map(|claim| match claim {
        Claim::Column { column, filter, .. } => all([row.has_values(filter), names_purged_tenant(row, column, key)]),
        Claim::Via(id, filter) => {
            let reference = &row.scope.model.references[*id];
            match leads_to_purged_tenant(&row.nested(reference.parent), key).as_str() {
                "false" => "false".to_owned(),
                condition => all([row.has_values(filter), row.has_parent(reference, |_| condition.to_owned())]),
            }
        }
        Claim::Orphan(_) => row.is_orphan(claim, RUNNING_REQUESTS),
        Claim::Match(_) | Claim::ReferencedBy(_) | Claim::WasReferencedBy(_) => "false".to_owned(),
    }))
}

fn names_purged_tenant(row: &Row, column: &Column, key: &str) -> String {
    let model = row.scope.model;
    let equality = if column.is_string() { &model.key_equality } else { &KeyEquality::Exact };
    let has_entry = |table: &str, alias: &str, condition: &str| {
        let stored = equality.normalize_printed(&format!("{alias}.tenant"));
        let written = equality.normalize(&row.column(&column.name));
        format!("EXISTS (SELECT FROM tenant_purge.{table} AS {alias} WHERE {stored} = {written}{condition})")
    };
    let Some(tenant_table) = model.tenant_table else { return has_entry("authority", "tenant_purge_a", "") };
    // The control database knows of the boundary at once, and can see whether a new tenant has taken a purged one's key.
    let new_tenant = row.nested(tenant_table);
    let key_type = model.relation(tenant_table).column(key).map_or("text", |column| &column.base_type);
    let with_this_key =
        new_tenant.select_all().and(format!("{} = tenant_purge_a.tenant::{key_type}", new_tenant.column(key)));
    any([
        has_entry("tenants", "tenant_purge_t", " AND standing = 'deleting'"),
        has_entry("authority", "tenant_purge_a", &format!(" AND NOT EXISTS (SELECT {with_this_key})")),
    ])
}

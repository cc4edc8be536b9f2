//! Optional triggers that refuse writes for a tenant that is being deleted, or is gone.

use super::ownership::filtered;
use super::{Row, Sql, all, any};
use crate::database::literal;
use crate::domain::text::digest;
use crate::participants::postgres::catalog::{Column, KeyEquality};
use crate::participants::postgres::model::{Claim, Model, TableId};

/// On in the purge's own transactions, whose updates and triggers must pass.
pub const PASS: &str = "tenant_purge.working";

pub fn write(model: &Model, key: &str) -> String {
    let sql = Sql::for_any_tenant(model);
    let fenced = model.order.iter().filter(|table| model.root != Some(**table));
    fenced.map(|table| sql.fence(*table, key)).collect::<Vec<_>>().join("\n")
}

impl Sql<'_> {
    fn fence(&self, id: TableId, key: &str) -> String {
        let table = &self.model.tables[id];
        let closed = self.closed(&Row { table: id, alias: "NEW".to_owned(), outer: None, asked_by: None }, key);
        if closed == "false" {
            return format!(
                "-- No column leads from {} to a tenant, so it has no fence.\n",
                literal(&table.name).replace(['\n', '\r'], " ")
            );
        }
        let function = format!("tenant_purge.fence_{}", &digest(&table.name)[..16]);
        let body = format!(
            "
BEGIN
    IF {closed} AND current_setting('{PASS}', true) IS DISTINCT FROM 'on' THEN
        RAISE EXCEPTION USING MESSAGE = {}, ERRCODE = 'TP001';
    END IF;
    RETURN NEW;
END
",
            literal(&format!("the tenant of this row of {} is being deleted, or is gone", table.name))
        );
        let mark = super::dollar_quote(&body);
        // A partition gets its parent's trigger by itself. A table that inherits does not.
        let heirs = table.leaves.iter().filter(|oid| **oid != table.oid && !self.model.catalog[**oid].is_partition);
        let trigger = |oid: &i64| {
            let relation = &self.model.catalog[*oid].sql;
            format!(
                "CREATE OR REPLACE TRIGGER tenant_purge_fence BEFORE INSERT OR UPDATE ON {relation}\nFOR EACH ROW EXECUTE FUNCTION {function}();\n"
            )
        };
        format!(
            "CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
AS {mark}{body}{mark};
{}",
            [&table.oid].into_iter().chain(heirs).map(trigger).collect::<String>()
        )
    }

    /// Whether a row leads to a tenant that takes no writes.
    fn closed(&self, row: &Row, key: &str) -> String {
        any(self.model.tables[row.table].claims.iter().map(|claim| match claim {
            Claim::Column { column, filter, .. } => all([filtered(row, filter), self.is_closed(column, row, key)]),
            Claim::Via(id, filter) => {
                let reference = &self.model.references[*id];
                match self.closed(&self.row(reference.parent, Some(row)), key).as_str() {
                    "false" => "false".to_owned(),
                    _ => {
                        all([filtered(row, filter), self.has_parent(row, reference, |parent| self.closed(parent, key))])
                    }
                }
            }
            // The parent is gone, but its key is kept while the purge runs.
            Claim::Orphan(id) => {
                let reference = &self.model.references[*id];
                let running = "ANY (ARRAY(SELECT request_id FROM tenant_purge.authority WHERE open))";
                let lives = self.has_parent(row, reference, |_| "true".to_owned());
                all([
                    filtered(row, &reference.filter),
                    self.is_saved(row, claim).replacen("$2", running, 1),
                    format!("NOT {lives}"),
                ])
            }
            Claim::Match(_) | Claim::Referred(_) | Claim::Released(_) => "false".to_owned(),
        }))
    }

    fn is_closed(&self, column: &Column, row: &Row, key: &str) -> String {
        let equality = if column.is_string() { &self.model.key_equality } else { &KeyEquality::Exact };
        let names_it = |alias: &str| {
            let stored = equality.normalize_printed(&format!("{alias}.tenant"));
            format!("{stored} = {}", equality.normalize(&row.column(&column.name)))
        };
        let purged = |condition: &str| {
            format!(
                "EXISTS (SELECT FROM tenant_purge.authority AS tenant_purge_a WHERE {}{condition})",
                names_it("tenant_purge_a")
            )
        };
        let Some(root) = self.model.root else { return purged("") };
        // Beside the tenant table we know of the boundary at once, and of a new tenant with an old key.
        let successor = self.row(root, Some(row));
        let key_type = self.model.relation(root).column(key).map_or("text", |column| &column.base_type);
        any([
            format!(
                "EXISTS (SELECT FROM tenant_purge.tenants AS tenant_purge_t WHERE {} AND standing = 'deleting')",
                names_it("tenant_purge_t")
            ),
            purged(&format!(
                " AND NOT EXISTS (SELECT {} AND {} = tenant_purge_a.tenant::{key_type})",
                self.all_of(&successor),
                successor.column(key)
            )),
        ])
    }
}

//! Functions through which protected history is removed, for the application's migrations.
//!
//! A guard runs with its owner's rights and past the table's delete triggers, so it trusts nothing
//! of its caller: it checks the tenant's standing, whose each row is, and what refers to it.

use super::compare::matches;
use super::ownership::Parents;
use super::writing::function_name;
use super::{Sql, all, key_columns};
use crate::database::literal;
use crate::domain::tenant::KeyType;
use crate::participants::postgres::model::{Model, Reference, TableId};

/// A guard changes the setting in its body, since hosted services allow the statement but refuse a function's `SET`
/// clause. An error undoes the change by itself.
const CALLERS_ROLE: &str = "callers_role text := current_setting('session_replication_role');";
const SKIP_TRIGGERS: &str = "    SET LOCAL session_replication_role = replica;\n";
const RESTORE_TRIGGERS: &str = "    EXECUTE format('SET LOCAL session_replication_role = %L', callers_role);\n";

/// Fails the migration, and not a later purge, if the guard's creator may not change the setting.
fn trial_of_the_right() -> String {
    format!("DO $$\nDECLARE\n    {CALLERS_ROLE}\nBEGIN\n{SKIP_TRIGGERS}{RESTORE_TRIGGERS}END\n$$;\n")
}

/// One function for each name that `delete_with` gives. Several tables may share a name.
pub fn write(model: &Model, key_type: KeyType, loading_if: Option<&str>) -> String {
    let sql = Sql::for_any_tenant(model);
    let guarded = |table: &TableId| model.tables[*table].rule.delete_with.as_deref().map(function_name);
    let mut functions: Vec<String> = model.order.iter().filter_map(guarded).collect();
    functions.sort();
    functions.dedup();
    let write = |function: &String| {
        let tables: Vec<TableId> =
            model.order.iter().copied().filter(|table| guarded(table).as_ref() == Some(function)).collect();
        sql.guard(function, &tables, key_type, loading_if)
    };
    functions.iter().map(write).collect::<Vec<_>>().join("\n")
}

fn refuse(message: &str, code: &str) -> String {
    format!(
        "RAISE EXCEPTION USING MESSAGE = {}, ERRCODE = '{code}', CONSTRAINT = 'tenant_purge_guard';",
        literal(message)
    )
}

impl Sql<'_> {
    fn guard(&self, function: &str, tables: &[TableId], key_type: KeyType, loading_if: Option<&str>) -> String {
        let key = format!("tenant::{}", key_type.sql());
        let loading = loading_if
            .map_or("false".to_owned(), |query| format!("EXISTS ({}\n)", query.trim_end().trim_end_matches(';')));
        let removals: String = tables.iter().map(|table| self.guarded_removal(*table, &key)).collect();
        // A cascade, too, must not act before the check for referrers has run.
        let sets_anything_off = tables.iter().map(|table| &self.model.tables[*table]).any(|table| {
            let mut triggers =
                table.leaves.iter().chain([&table.oid]).flat_map(|oid| &self.model.catalog[*oid].triggers);
            let mut keys = table.inbound.iter().filter_map(|id| self.model.references[*id].key);
            triggers.any(|trigger| trigger.on_delete) || keys.any(|key| key.acts)
        });
        let [skip_triggers, restore_triggers, trial] = match sets_anything_off {
            true => [SKIP_TRIGGERS.to_owned(), RESTORE_TRIGGERS.to_owned(), trial_of_the_right()],
            false => Default::default(),
        };
        let body = format!(
            "
DECLARE
    {CALLERS_ROLE}
    request uuid;
    admitted boolean;
    removed bigint := 0;
    count bigint;
    keys text[];
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        {}
    END IF;
    SELECT a.request_id INTO request FROM tenant_purge.authority AS a WHERE a.tenant = $1 AND a.open FOR SHARE;
    IF request IS NULL THEN
        EXECUTE {} INTO admitted USING {key};
        IF NOT admitted THEN
            {}
        END IF;
    END IF;
{skip_triggers}{removals}{restore_triggers}    RETURN removed;
END
",
            refuse("protected history is removed only under READ COMMITTED", "25000"),
            literal(&format!("SELECT {loading}")),
            refuse(
                "protected history is removed only for a tenant that is being deleted, or is still loading",
                "42501"
            ),
        );
        let signature = format!("{function}(text, integer, oid, tid[])");
        let mark = super::dollar_quote(&body);
        format!(
            "{trial}CREATE OR REPLACE FUNCTION {function}(tenant text, max_rows integer, only_relation oid DEFAULT NULL, only_rows tid[] DEFAULT NULL)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET row_security = off SET extra_float_digits = 3
AS {mark}{body}{mark};
REVOKE ALL ON FUNCTION {signature} FROM PUBLIC;
GRANT EXECUTE ON FUNCTION {signature} TO {};
",
            self.model.catalog.server.role
        )
    }

    /// `$3` is the addresses or NULL, `$4` their relation, and `$5` the most rows to remove.
    fn guarded_removal(&self, id: TableId, key: &str) -> String {
        let (table, row) = (&self.model.tables[id], self.row(id, None));
        let (relation, alias) = (&self.model.relation(id).sql, &row.alias);
        let keys: Vec<_> = table
            .inbound
            .iter()
            .map(|id| &self.model.references[*id])
            .filter(|reference| reference.key.is_some())
            .collect();
        let columns = key_columns(&keys);
        let family = format!(
            "WITH RECURSIVE family(oid) AS (SELECT {}::regclass::oid UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid)",
            literal(relation)
        );
        let known: Vec<String> = keys.iter().map(|reference| literal(&reference.name)).collect();
        let owned = format!("({} AND NOT {}) IS TRUE", self.owned(&row, Parents::Locked), self.contested(&row));
        // The newest rows first, since history mostly refers to older history.
        let pick = format!(
            "SELECT {alias}.tableoid AS relation, {alias}.ctid AS place {} AND ($3 IS NULL OR ({alias}.tableoid = $4 AND {alias}.ctid = ANY ($3))) AND {} ORDER BY 2 DESC LIMIT $5",
            self.all_of(&row),
            self.owned(&row, Parents::Free)
        );
        let values: Vec<String> = columns.iter().map(|name| format!("{}::text", row.column(name))).collect();
        let delete = format!(
            "WITH tenant_purge_picked AS MATERIALIZED ({pick}), tenant_purge_gone AS (
                DELETE FROM {relation} AS {alias} WHERE {alias}.ctid = ANY (ARRAY(SELECT place FROM tenant_purge_picked))
                AND (({alias}.tableoid, {alias}.ctid) IN (SELECT * FROM tenant_purge_picked)) IS TRUE AND {owned}
                RETURNING ARRAY[{}]::text[]::text AS keys)
            SELECT count(*), array_agg(keys) FROM tenant_purge_gone",
            values.join(", ")
        );
        let check = |reference: &&Reference| {
            let child = self.row(reference.child, None);
            let equal = reference.pairs.iter().map(|pair| {
                let position = columns.iter().position(|name| *name == pair.parent.name).unwrap_or_default() + 1;
                matches(
                    pair,
                    &format!("(tenant_purge_gone.keys::text[])[{position}]::{}", pair.parent.base_type),
                    &child.column(&pair.child.name),
                )
            });
            let query = format!(
                "SELECT count(*) {} AND EXISTS (SELECT FROM unnest($1) AS tenant_purge_gone(keys) WHERE {})",
                self.children_of(reference, &child),
                all(equal)
            );
            let refusal = refuse(
                &format!(
                    "rows of {} still refer to {} through {}",
                    self.model.tables[reference.child].name, table.name, reference.name
                ),
                "23503",
            );
            format!(
                "        EXECUTE {} INTO count USING keys;\n        IF count > 0 THEN\n            {refusal}\n        END IF;\n",
                literal(&query)
            )
        };
        let checks: String = keys.iter().map(check).collect();
        format!(
            "    IF only_relation IS NULL OR only_relation IN ({family} SELECT oid FROM family) THEN
        LOCK TABLE {relation} IN ROW EXCLUSIVE MODE;
        IF EXISTS ({family} SELECT FROM pg_constraint JOIN family ON confrelid = family.oid
                   WHERE conparentid = 0 AND conname <> ALL (ARRAY[{}]::name[])) THEN
            {}
        END IF;
        EXECUTE {} INTO count, keys
        USING {key}, request, only_rows, only_relation, greatest(max_rows - removed, 0);
        removed := removed + count;
{checks}    END IF;
",
            known.join(", "),
            refuse(
                &format!("a new foreign key refers to {}; apply `tenant-purge sql guards` again", table.name),
                "55000"
            ),
            literal(&delete),
        )
    }
}

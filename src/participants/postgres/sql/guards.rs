//! Guards: the functions through which protected history is deleted, for the application's migrations.
//!
//! A guard runs with its owner's rights and skips the table's delete triggers, so it trusts nothing that its caller
//! says: it checks the tenant's standing, who owns each row, and what refers to it.

use std::collections::BTreeMap;

use super::delete_first::key_columns;
use super::ownership::Parents;
use super::{Scope, all, commas, compare, dollar_quote};
use crate::database::{literal, quote};
use crate::domain::tenant::KeyType;
use crate::participants::postgres::ownership::{Reference, Table};
use crate::participants::postgres::plan::{DeletePlan, pruning, qualified_function};

/// A guard changes `session_replication_role` in its body, since hosted services allow the statement but refuse a
/// function's `SET` clause. An error undoes the change by itself.
const CALLERS_ROLE: &str = "callers_role text := current_setting('session_replication_role');";
const SKIP_TRIGGERS: &str = "    SET LOCAL session_replication_role = replica;\n";
const RESTORE_TRIGGERS: &str = "    EXECUTE format('SET LOCAL session_replication_role = %L', callers_role);\n";

pub(super) fn quoted_name(function: &str) -> String {
    qualified_function(function).splitn(2, '.').map(quote).collect::<Vec<_>>().join(".")
}

/// Writes one function for each name that `delete_with` gives. Several tables may share a name.
pub fn write(plan: &DeletePlan, key_type: KeyType, loading_if: Option<&str>) -> String {
    let mut functions: BTreeMap<String, Vec<&Table>> = BTreeMap::new();
    for table in plan.purged_tables() {
        if let Some(function) = &table.rule.delete_with {
            functions.entry(quoted_name(function)).or_default().push(table);
        }
    }
    let guards =
        functions.iter().map(|(name, tables)| guard(Scope::for_any_tenant(plan), name, tables, key_type, loading_if));
    guards.collect::<Vec<_>>().join("\n")
}

fn refuse(message: &str, code: &str) -> String {
    format!(
        "RAISE EXCEPTION USING MESSAGE = {}, ERRCODE = '{code}', CONSTRAINT = 'tenant_purge_guard';",
        literal(message)
    )
}

fn guard(scope: Scope, function: &str, tables: &[&Table], key_type: KeyType, loading_if: Option<&str>) -> String {
    let model = scope.model;
    let key = format!("tenant::{}", key_type.sql());
    let is_loading =
        loading_if.map_or("false".to_owned(), |query| format!("EXISTS ({}\n)", query.trim_end().trim_end_matches(';')));
    let mut deletes: String = tables.iter().map(|table| delete_from(scope, table, &key)).collect();
    // Like a trigger, a cascade must not run before the guard has looked for referring rows.
    let has_side_effects = tables.iter().any(|table| {
        model.relations(table.id).flat_map(|relation| &relation.triggers).any(|trigger| trigger.on_delete)
            || model.inbound(table.id).filter_map(|reference| reference.foreign_key).any(|key| key.changes_children)
    });
    let mut privilege_check = String::new();
    if has_side_effects {
        deletes = format!("{SKIP_TRIGGERS}{deletes}{RESTORE_TRIGGERS}");
        // This fails the migration, and not a later purge, if the guard's creator may not change the setting.
        privilege_check =
            format!("DO $$\nDECLARE\n    {CALLERS_ROLE}\nBEGIN\n{SKIP_TRIGGERS}{RESTORE_TRIGGERS}END\n$$;\n");
    }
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
{deletes}    RETURN removed;
END
",
        refuse("protected history is removed only under READ COMMITTED", "25000"),
        literal(&format!("SELECT {is_loading}")),
        refuse("protected history is removed only for a tenant that is being deleted, or is still loading", "42501"),
    );
    // This does not depend on the server's version, since the function outlives an upgrade.
    let forbids_pruning = tables.iter().any(|table| pruning::is_unsafe_for(model, table));
    let no_pruning = if forbids_pruning { " SET enable_partition_pruning = off" } else { "" };
    let signature = format!("{function}(text, integer, oid, tid[])");
    format!(
        "{privilege_check}CREATE OR REPLACE FUNCTION {function}(tenant text, max_rows integer, only_relation oid DEFAULT NULL, only_rows tid[] DEFAULT NULL)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET row_security = off SET extra_float_digits = 3{no_pruning}
AS {};
REVOKE ALL ON FUNCTION {signature} FROM PUBLIC;
GRANT EXECUTE ON FUNCTION {signature} TO {};
",
        dollar_quote(&body),
        model.catalog.server.role
    )
}

/// The part of a guard's body that deletes from one table.
/// In its DELETE, `$3` is a list of ctids or NULL, `$4` their leaf, and `$5` the most rows to delete.
fn delete_from(scope: Scope, table: &Table, key: &str) -> String {
    let row = scope.row(table.id);
    let alias = &row.alias;
    let relation = &scope.model.relation(table.id).sql;
    let foreign_keys: Vec<&Reference> = scope.model.inbound(table.id).filter(|key| key.foreign_key.is_some()).collect();
    let columns = key_columns(&foreign_keys);
    let family = format!(
        "WITH RECURSIVE family(oid) AS (SELECT {}::regclass::oid UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid)",
        literal(relation)
    );
    let is_given = format!("($3 IS NULL OR ({alias}.tableoid = $4 AND {alias}.ctid = ANY ($3)))");
    // The newest rows go first, since history mostly refers to older history.
    let delete = format!(
        "WITH tenant_purge_picked AS MATERIALIZED (SELECT {alias}.tableoid AS relation, {alias}.ctid AS place {} ORDER BY 2 DESC LIMIT $5), tenant_purge_gone AS (
                DELETE FROM {relation} AS {alias} WHERE {alias}.ctid = ANY (ARRAY(SELECT place FROM tenant_purge_picked))
                AND (({alias}.tableoid, {alias}.ctid) IN (SELECT * FROM tenant_purge_picked)) IS TRUE AND ({} AND NOT {}) IS TRUE
                RETURNING ARRAY[{}]::text[]::text AS keys)
            SELECT count(*), array_agg(keys) FROM tenant_purge_gone",
        row.select_all().and(is_given).and(row.is_owned(Parents::Unlocked)),
        row.is_owned(Parents::Locked),
        row.has_second_owner(),
        commas(columns.iter().map(|name| format!("{}::text", row.column(name))))
    );
    let checks: String =
        foreign_keys.iter().map(|reference| refuse_if_referred_to(scope, reference, &columns)).collect();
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
        commas(foreign_keys.iter().map(|reference| literal(&reference.name))),
        refuse(&format!("a new foreign key refers to {}; apply `tenant-purge sql guards` again", table.name), "55000"),
        literal(&delete),
    )
}

/// The part of a guard's body that raises an error if any row still has this reference to a deleted one.
/// The variable `keys` has, for each deleted row, the text of an array with the values of these `columns`.
fn refuse_if_referred_to(scope: Scope, reference: &Reference, columns: &[&str]) -> String {
    let child = scope.row(reference.child);
    let equal = reference.pairs.iter().map(|pair| {
        let position = 1 + columns.iter().position(|name| *name == pair.parent.name).unwrap_or_default();
        let key = format!("(tenant_purge_gone.keys::text[])[{position}]::{}", pair.parent.base_type);
        compare::equal(pair, &key, &child.column(&pair.child.name))
    });
    let refers = format!("EXISTS (SELECT FROM unnest($1) AS tenant_purge_gone(keys) WHERE {})", all(equal));
    let message = format!(
        "rows of {} still refer to {} through {}",
        child.table().name,
        scope.model.name(reference.parent),
        reference.name
    );
    format!(
        "        EXECUTE {} INTO count USING keys;\n        IF count > 0 THEN\n            {}\n        END IF;\n",
        literal(&child.select_children(reference).and(refers).count()),
        refuse(&message, "23503")
    )
}

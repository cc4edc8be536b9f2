//! Statements that lock, change and delete rows. Each repeats the test of ownership, because an
//! address may have come to hold another row since it was read.

use super::Sql;
use super::compare::as_parent;
use super::ownership::{Parents, filtered};
use crate::database::{literal, quote};
use crate::participants::postgres::catalog::Oid;
use crate::participants::postgres::model::{Claim, LARGE_OBJECTS, Leaf, Pair, Reference, objects_list, qualified};

impl Sql<'_> {
    /// Keeps keys, triggers and rules from changing.
    pub fn lock_table(&self, leaf: &Leaf) -> String {
        let only = if leaf.through == leaf.oid { "ONLY " } else { "" };
        // For a guarded table, the function takes the stronger lock, which our role may not.
        let mode = if self.is_guarded(leaf) { "ACCESS SHARE" } else { "ROW EXCLUSIVE" };
        format!("LOCK TABLE {only}{} IN {mode} MODE", self.model.catalog[leaf.through].sql)
    }

    fn is_guarded(&self, leaf: &Leaf) -> bool {
        self.model.tables[leaf.table].rule.delete_with.is_some()
    }

    /// Locks those of the given rows that are the tenant's, and returns their addresses.
    pub fn lock_rows(&self, leaf: &Leaf) -> String {
        let row = self.row(leaf.table, None);
        let lock = if self.is_guarded(leaf) { "" } else { " FOR UPDATE" };
        format!(
            "SELECT ARRAY(SELECT {}.ctid {} AND ({}) IS TRUE{lock})::text",
            row.alias,
            self.given(leaf, &row),
            self.in_aim(&row, Parents::Locked)
        )
    }

    /// Deletes rows that are locked and checked. A plain statement, since rules work in no other.
    pub fn delete_locked(&self, leaf: &Leaf) -> String {
        format!("DELETE {}", self.given(leaf, &self.row(leaf.table, None)))
    }

    /// The same for rows that refer to each other, whose keys hold only if they go in one statement.
    /// Takes a list of addresses for each leaf from `$3` on, and returns a count for each.
    pub fn delete_together(&self, leaves: &[&Leaf]) -> String {
        let delete = |(at, leaf): (usize, &&Leaf)| {
            format!(
                "tenant_purge_{at} AS ({} RETURNING 1)",
                self.delete_locked(leaf).replace("$3::tid[]", &format!("${}::tid[]", at + 3))
            )
        };
        let deletes: Vec<String> = leaves.iter().enumerate().map(delete).collect();
        let counts: Vec<String> =
            (0..leaves.len()).map(|at| format!("(SELECT count(*) FROM tenant_purge_{at})")).collect();
        format!("WITH {} SELECT {}", deletes.join(", "), counts.join(", "))
    }

    pub fn delete_guarded(&self, leaf: &Leaf, function: &str) -> String {
        format!("SELECT {}($1::text, cardinality($3::tid[]), {}::oid, $3::tid[])", function_name(function), leaf.oid)
    }

    /// For each list that needs keys of the given rows: its name, and the statement that saves them.
    pub fn saves(&self, leaf: &Leaf) -> Vec<(String, String)> {
        let row = self.row(leaf.table, None);
        let for_claim = |claim: &Claim| {
            let reference = &self.model.references[claim.reference().expect("keys are saved for references")];
            let value = |pair: &Pair| match claim {
                Claim::Released(_) => as_parent(pair, &row.column(&pair.child.name)),
                _ => row.column(&pair.parent.name),
            };
            (self.list(claim), reference.pairs.iter().map(value).collect())
        };
        let large = self.model.catalog[leaf.oid].columns.iter().filter(|column| column.holds_large_objects());
        let large = large.map(|column| (LARGE_OBJECTS.to_owned(), vec![row.column(&column.name)]));
        let objects = self.model.tables[leaf.table].rule.objects.iter();
        let objects = objects.map(|objects| (objects_list(&objects.store), vec![self.named_key(&row, objects)]));
        let mut lists: Vec<(String, Vec<String>)> =
            self.model.saved_with(leaf.table).into_iter().map(for_claim).chain(large).chain(objects).collect();
        lists.sort();
        lists.dedup();
        let save = |(list, values): (String, Vec<String>)| {
            let texts: Vec<String> = values.iter().map(|value| format!("({value})::text COLLATE \"C\"")).collect();
            let sql = format!(
                "INSERT INTO tenant_purge.saved_keys (request_id, list, key) SELECT $2, {}, ARRAY[{texts}] {} AND num_nulls({texts}) = 0 ON CONFLICT DO NOTHING",
                literal(&list),
                self.given(leaf, &row),
                texts = texts.join(", ")
            );
            (list, sql)
        };
        lists.into_iter().map(save).collect()
    }

    /// Sets `columns` to NULL in the given rows of the relation `holder`, where they still refer to
    /// the tenant's rows. Returns how many now have the NULL, which a trigger may have undone.
    pub fn clear(&self, reference: &Reference, holder: Oid, columns: &[String], own_rows_only: bool) -> String {
        let child = self.row(reference.child, None);
        let relation = &self.model.catalog[self.model.tables[reference.child].oid].sql;
        let nulls: Vec<String> = columns.iter().map(|name| format!("{} = NULL", quote(name))).collect();
        let owned = if own_rows_only { self.owned(&child, Parents::Locked) } else { "true".to_owned() };
        format!(
            "WITH tenant_purge_cleared AS (
                 UPDATE {relation} AS {alias} SET {} WHERE {alias}.tableoid = {holder} AND {} AND ({} AND {} AND {owned} AND NOT {}) IS TRUE
                 RETURNING {} IS NULL AS cleared)
             SELECT count(*) FILTER (WHERE cleared) FROM tenant_purge_cleared",
            nulls.join(", "),
            Self::is_given(&child),
            filtered(&child, &reference.filter),
            self.has_parent(&child, reference, |parent| self.owned(parent, Parents::Free)),
            if own_rows_only { self.contested(&child) } else { "false".to_owned() },
            child.column(&columns[0]),
            alias = child.alias
        )
    }

    /// Lists where up to `limit` of a claim's rows lie, in chunks from `first` on. Returns how many it found.
    pub fn fill_worklist(&self, leaf: &Leaf, claim: &Claim, first: i64, chunk: usize, limit: usize) -> String {
        format!(
            "WITH tenant_purge_listed AS (
                 INSERT INTO tenant_purge.worklists (request_id, chunk, places)
                 SELECT $2, {first} + n / {chunk}, places[n + 1 : n + {chunk}]
                 FROM (SELECT ARRAY(SELECT place FROM ({} LIMIT {limit}) AS found(place) ORDER BY 1) OFFSET 0) AS sorted(places),
                      generate_series(0, cardinality(places) - 1, {chunk}) AS n
                 ON CONFLICT (request_id, chunk) DO UPDATE SET places = excluded.places
                 RETURNING cardinality(places) AS size)
             SELECT coalesce(sum(size), 0)::int8 FROM tenant_purge_listed",
            self.addresses(leaf, claim)
        )
    }

    /// Returns how many it unlinked.
    pub fn unlink_large_objects(&self, limit: usize) -> String {
        format!(
            "WITH forgotten AS (DELETE FROM tenant_purge.saved_keys WHERE ctid = ANY (ARRAY(SELECT s.ctid {} LIMIT {limit})) RETURNING key)
             SELECT count(lo_unlink(key[1]::oid)) FROM forgotten",
            self.loose_large_objects()
        )
    }

    pub fn refresh(&self, view: Oid) -> Option<String> {
        let view = &self.model.catalog[view];
        let all: Vec<&str> = view.columns.iter().map(|column| column.name.as_str()).collect();
        // Readers need not wait where a unique index allows it.
        let concurrently = if view.is_unique(&all) { " CONCURRENTLY" } else { "" };
        view.populated.then(|| format!("REFRESH MATERIALIZED VIEW{concurrently} {}", view.sql))
    }
}

pub(super) fn function_name(function: &str) -> String {
    qualified(function).splitn(2, '.').map(quote).collect::<Vec<_>>().join(".")
}

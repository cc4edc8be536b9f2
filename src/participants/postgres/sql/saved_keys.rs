//! Statements about saved keys. Where only a row says that something is the tenant's, such as a child with no foreign
//! key or an object, its key is saved in the transaction that deletes the row. Keys are saved as text, in named lists.

use super::compare::{self, as_parent_type, wide_type};
use super::{Row, Scope, Selection, all, commas, objects};
use crate::database::{literal, quote};
use crate::participants::postgres::ownership::{Claim, ColumnPair, Model, Reference};
use crate::participants::postgres::plan::Leaf;

/// The name of the list of PostgreSQL's large objects, and of their count.
pub const LARGE_OBJECTS: &str = "large objects";

pub fn list_for_store(store: &str) -> String {
    format!("objects in {store}")
}

pub fn list_for_claim(model: &Model, claim: &Claim) -> String {
    let reference = reference_of(model, claim);
    let parent = format!("{}({})", model.name(reference.parent), reference.parent_columns().join(", "));
    match claim {
        Claim::WasReferencedBy(_) => {
            format!("{}({}) > {parent}", model.name(reference.child), reference.child_columns().join(", "))
        }
        _ => parent,
    }
}

/// The reference of a claim that uses saved keys. Panics for a claim that has none.
pub fn reference_of<'a>(model: &'a Model, claim: &Claim) -> &'a Reference {
    &model.references[claim.reference().expect("a claim that uses saved keys has a reference")]
}

/// Whether this row's key is in the claim's list of saved keys. `request` is SQL for the id of the list's request.
pub(super) fn contain(row: &Row, claim: &Claim, request: &str) -> String {
    if row.scope.subject.is_some_and(|subject| subject.request.is_none()) {
        return "false".to_owned();
    }
    let list = literal(&list_for_claim(row.scope.model, claim));
    // The saved key takes the parent's place in each pair, and this row the child's.
    let compared = |pair: &ColumnPair| {
        let own_column = if matches!(claim, Claim::WasReferencedBy(_)) { &pair.parent } else { &pair.child };
        ColumnPair { child: own_column.clone(), parent: pair.parent.clone(), operator: None }
    };
    let pairs: Vec<ColumnPair> = reference_of(row.scope.model, claim).pairs.iter().map(compared).collect();
    let mut saved = Selection::of("tenant_purge.saved_keys AS tenant_purge_saved")
        .and(format!("tenant_purge_saved.request_id = {request} AND tenant_purge_saved.list = {list}"));
    for (position, pair) in (1..).zip(&pairs) {
        let key = format!("tenant_purge_saved.key[{position}]::{}", wide_type(&pair.parent));
        let collate = pair.parent.collation.as_ref().map(|name| format!(" COLLATE {name}")).unwrap_or_default();
        // The CASE keeps the cast away from the keys of other lists.
        let key = format!("(CASE WHEN tenant_purge_saved.list = {list} THEN {key} END{collate})");
        saved = saved.and(compare::equal(pair, &key, &row.column(&pair.child.name)));
    }
    // Where comparing as text gives the same answer, that is added so that the index on the saved keys can serve.
    if pairs.iter().all(|pair| pair.parent.has_one_spelling() && pair.child.has_one_spelling()) {
        let texts = as_text(pairs.iter().map(|pair| as_parent_type(pair, &row.column(&pair.child.name))));
        saved = saved.and(format!("tenant_purge_saved.key = ARRAY[{texts}]"));
    }
    format!("EXISTS (SELECT {saved})")
}

fn as_text(values: impl IntoIterator<Item = String>) -> String {
    commas(values.into_iter().map(|value| format!("({value})::text COLLATE \"C\"")))
}

/// For each list that needs keys from the rows in `$3`: its name, and the statement that saves them.
pub fn save(scope: Scope, leaf: &Leaf) -> Vec<(String, String)> {
    let model = scope.model;
    let row = scope.row(leaf.table);
    let mut lists: Vec<(String, Vec<String>)> = Vec::new();
    for claim in model.claims_needing_keys_of(leaf.table) {
        let value = |pair: &ColumnPair| match claim {
            Claim::WasReferencedBy(_) => as_parent_type(pair, &row.column(&pair.child.name)),
            _ => row.column(&pair.parent.name),
        };
        lists.push((list_for_claim(model, claim), reference_of(model, claim).pairs.iter().map(value).collect()));
    }
    for column in model.catalog[leaf.oid].columns.iter().filter(|column| column.holds_large_objects()) {
        lists.push((LARGE_OBJECTS.to_owned(), vec![row.column(&column.name)]));
    }
    for rule in &row.table().rule.objects {
        lists.push((list_for_store(&rule.store), vec![objects::named_key(&row, rule)]));
    }
    lists.sort();
    lists.dedup();
    let insert = |(list, values): (String, Vec<String>)| {
        let texts = as_text(values);
        let statement = format!(
            "INSERT INTO tenant_purge.saved_keys (request_id, list, key) SELECT $2, {}, ARRAY[{texts}] {} ON CONFLICT DO NOTHING",
            literal(&list),
            row.select_given(leaf).and(format!("num_nulls({texts}) = 0"))
        );
        (list, statement)
    };
    lists.into_iter().map(insert).collect()
}

/// The large objects that deleted rows named, and that no row names any more.
pub fn unused_large_objects(model: &Model) -> Selection {
    let list = literal(LARGE_OBJECTS);
    let relations = model.table_of.keys().map(|oid| &model.catalog[*oid]).filter(|relation| !relation.is_partition);
    let is_unused = relations.flat_map(|relation| {
        relation.columns.iter().filter(|column| column.holds_large_objects()).map(|column| {
            format!("NOT EXISTS (SELECT FROM {} AS h WHERE h.{} = o.oid)", relation.own_rows(), quote(&column.name))
        })
    });
    let object_id = format!("CASE WHEN s.list = {list} THEN s.key[1]::oid END");
    Selection::of(format!("tenant_purge.saved_keys AS s JOIN pg_largeobject_metadata AS o ON o.oid = {object_id}"))
        .and(format!("s.request_id = $2 AND s.list = {list}"))
        .and(all(is_unused))
}

/// Unlinks up to `limit` of the `unused_large_objects`, and returns how many it unlinked.
pub fn unlink_large_objects(model: &Model, limit: usize) -> String {
    format!(
        "WITH forgotten AS (DELETE FROM tenant_purge.saved_keys WHERE ctid = ANY (ARRAY(SELECT s.ctid {} LIMIT {limit})) RETURNING key)
         SELECT count(lo_unlink(key[1]::oid)) FROM forgotten",
        unused_large_objects(model)
    )
}

//! Statements that delete rows without locking them first, and that then look for what still refers to them.

use std::collections::BTreeSet;

use super::find::Window;
use super::ownership::Parents;
use super::{Row, RowFilter, Scope, all, any, commas, compare};
use crate::database::catalog::Column;
use crate::database::quote;
use crate::participants::postgres::ownership::{Claim, ColumnPair, Reference};
use crate::participants::postgres::plan::{Leaf, indexes};

/// Which rows of a leaf a statement deletes, provided that they are the tenant's.
#[derive(Clone, Copy)]
pub enum Pick<'a> {
    /// The rows whose ctids are in `$3`.
    Ctids,
    /// The claim's rows in the window that `$3` and `$4` bound.
    Window(&'a Window, &'a Claim),
    /// The children of deleted rows. The deleted rows' keys are bound from `$3` on, as one array for each column.
    Children(&'a Reference),
}

/// The parent columns of these references, each once.
pub fn key_columns<'a>(references: &[&'a Reference]) -> Vec<&'a str> {
    let columns: BTreeSet<&str> = references.iter().flat_map(|reference| reference.parent_columns()).collect();
    columns.into_iter().collect()
}

/// Deletes the picked rows of the leaf, and their children in the other `leaves_in_statement`. The parameter after
/// those of the pick is the row budget.
///
/// A parent may have any number of children, and a DELETE has no LIMIT. So a statement that deletes children first
/// selects all of its rows, with a LIMIT, and deletes them only if they fit into the budget. It returns:
///
/// 1. for each leaf, how many rows it selected;
/// 2. whether it deleted exactly those, and not fewer or newer versions of them;
/// 3. whether any deleted row is a multi-owner row;
/// 4. an array for each of the `key_columns` of the leaf's `references_to_check`.
pub fn delete(scope: Scope, leaf: &Leaf, pick: Pick) -> String {
    let row = scope.for_batch().row(leaf.table);
    let (location, budget_parameter) = match pick {
        Pick::Ctids => (row.has_ctid_in(3), 4),
        Pick::Window(window, _) => (window.contains(&row), 5),
        Pick::Children(reference) => {
            (refers_to_keys(&row, reference, &reference.parent_columns()), 3 + reference.pairs.len())
        }
    };
    let leaves = scope.plan.leaves_in_statement(leaf).len();
    let selects_first = leaves > 1 || matches!(pick, Pick::Children(_));
    let counted = if selects_first { "selected" } else { "deleted" };
    let counts = (0..leaves).map(|number| format!("(SELECT count(*) FROM tenant_purge_{counted}_{number})")).collect();
    let mut statement = Statement {
        scope,
        budget_parameter,
        selects_first,
        counts,
        selects: Vec::new(),
        deletes: Vec::new(),
        second_owners: Vec::new(),
    };
    statement.add_leaf(leaf, pick, location);

    let ctids = |kind: &str, number: usize| format!("ARRAY(SELECT ctid FROM tenant_purge_{kind}_{number} ORDER BY 1)");
    let is_exact = (0..statement.selects.len())
        .map(|number| format!("{} = {}", ctids("selected", number), ctids("deleted", number)));
    let keys = key_columns(&scope.plan.references_to_check(leaf)).into_iter().map(|name| {
        // Integers and uuids keep their type, since printing and parsing them is slow. Other keys become text, because
        // a key that is itself an array could not be an element of this one.
        let column = scope.model.relation(leaf.table).column(name).filter(|column| column.has_one_spelling());
        format!(
            "ARRAY(SELECT {}::{} FROM tenant_purge_deleted_0)",
            quote(name),
            column.map_or("text", |column| &column.base_type)
        )
    });
    let answers = [format!("ARRAY[{}]", commas(statement.counts)), all(is_exact), any(statement.second_owners)];
    format!(
        "WITH {} SELECT {}",
        commas([statement.selects, statement.deletes].concat()),
        commas(answers.into_iter().chain(keys))
    )
}

/// The parts of one `delete`. Each list has an entry for each leaf, but `selects` is empty unless it `selects_first`.
struct Statement<'a> {
    scope: Scope<'a>,
    budget_parameter: usize,
    selects_first: bool,
    counts: Vec<String>,
    selects: Vec<String>,
    deletes: Vec<String>,
    second_owners: Vec<String>,
}

impl Statement<'_> {
    /// Adds the DELETE of the rows for which `location` holds, and then those of their children in the same statement.
    fn add_leaf(&mut self, leaf: &Leaf, pick: Pick, location: String) {
        let Self { scope, budget_parameter: budget, .. } = *self;
        let row = scope.for_batch().row(leaf.table);
        let number = self.deletes.len();
        // A parent that we have deleted was the tenant's alone, and we hold its lock, so that link needs no test.
        let needs_no_test =
            |claim: &Claim| matches!(pick, Pick::Children(reference) if claim.takes_all_children_of(reference));
        let is_ours = |parents| match pick {
            _ if row.table().claims.iter().any(needs_no_test) => "true".to_owned(),
            Pick::Window(_, claim) => row.is_target_of(claim, RowFilter::ToDelete, parents),
            _ => row.is_target(RowFilter::ToDelete, parents),
        };
        let children = scope.plan.children_in_statement(leaf);
        let with_ctid = |columns: Vec<&str>| commas(["ctid"].into_iter().chain(columns).map(|name| row.column(name)));

        let mut rows = row.select_leaf(leaf).and(location);
        if self.selects_first {
            let columns = with_ctid(key_columns(&children.iter().map(|(reference, _)| *reference).collect::<Vec<_>>()));
            let select = match pick {
                Pick::Children(reference) if indexes::finds_children(scope.model, reference) => {
                    format!("{rows} LIMIT (SELECT ${budget} + 1)")
                }
                // The caller has counted these rows. A LIMIT would favour a plan that is fast only if they come early.
                Pick::Children(_) => rows.to_string(),
                _ => rows.and_row_by_row(is_ours(Parents::Unlocked)).to_string(),
            };
            self.selects.push(format!("tenant_purge_selected_{number} AS MATERIALIZED (SELECT {columns} {select})"));
            let is_selected =
                format!("{}.ctid = ANY (ARRAY(SELECT ctid FROM tenant_purge_selected_{number}))", row.alias);
            rows = row.select_leaf(leaf).and(is_selected).and(format!("{} <= ${budget}", self.counts.join(" + ")));
        }
        let links: Vec<&Claim> =
            row.table().owner_links().filter(|link| row.table().may_have_two_owners && !needs_no_test(link)).collect();
        let link_columns = columns_read_by(scope, &links);
        let mut returned = link_columns.clone();
        returned.extend(key_columns(&scope.plan.references_to_check(leaf)));
        let deleted = format!("tenant_purge_deleted_{number}");
        let rows = rows.and_row_by_row(is_ours(Parents::Locked));
        self.deletes
            .push(format!("{deleted} AS (DELETE {rows} RETURNING {})", with_ctid(returned.into_iter().collect())));
        self.second_owners.push(any_has_other_owner(&row, &deleted, &links, link_columns));

        for (reference, child_leaf) in children {
            let ColumnPair { child, parent, .. } = &reference.pairs[0];
            let keys =
                format!("SELECT {}::{} FROM tenant_purge_selected_{number}", quote(&parent.name), parent.base_type);
            let location = format!("{} = ANY (ARRAY({keys}))", scope.row(reference.child).column(&child.name));
            self.add_leaf(child_leaf, Pick::Children(reference), location);
        }
    }
}

/// The columns of a row that `Row::has_other_owner_by` reads for these links.
fn columns_read_by<'a>(scope: Scope<'a>, links: &[&'a Claim]) -> BTreeSet<&'a str> {
    let mut columns = BTreeSet::new();
    for link in links {
        let (Claim::Column { filter, .. } | Claim::Via(_, filter)) = link else { continue };
        let reference_filter = scope.model.via(link).into_iter().flat_map(|reference| reference.filter.keys());
        columns.extend(filter.keys().chain(reference_filter).map(String::as_str));
        columns.extend(scope.model.lookup_columns(link));
    }
    columns
}

/// Whether one of the links gives any row of the WITH query `deleted` to another tenant.
fn any_has_other_owner(row: &Row, deleted: &str, links: &[&Claim], columns: BTreeSet<&str>) -> String {
    if columns.is_empty() {
        return "false".to_owned();
    }
    // DISTINCT saves lookups, since many rows of a join table share a parent. It is unsafe for a type such as `citext`,
    // in which two equal values may refer to different parents.
    let has_one_spelling =
        |name: &&str| row.scope.model.relation(row.table).column(name).is_some_and(Column::has_one_spelling);
    let distinct = if columns.iter().all(has_one_spelling) { "DISTINCT " } else { "" };
    format!(
        "EXISTS (SELECT FROM (SELECT {distinct}{} FROM {deleted} OFFSET 0) AS {} WHERE ({}) IS TRUE)",
        commas(columns.into_iter().map(quote)),
        row.alias,
        row.has_other_owner_by(links.iter().copied())
    )
}

/// Returns an array that says for each reference how many rows refer to deleted ones. Takes an array for each of the
/// references' `key_columns` from `$3` on, and then the number at which counting may stop.
pub fn count_children(scope: Scope, references: &[&Reference]) -> String {
    let columns = key_columns(references);
    let count = |reference: &&Reference| {
        let child = scope.row(reference.child);
        let rows = child.select_children(reference).and(refers_to_keys(&child, reference, &columns));
        if indexes::finds_children(scope.model, reference) {
            format!("(SELECT count(*) FROM (SELECT {rows} LIMIT (SELECT ${})) AS found)", 3 + columns.len())
        } else {
            format!("({})", rows.count())
        }
    };
    format!("SELECT ARRAY[{}]", commas(references.iter().map(count)))
}

/// `columns` are the parent's columns whose arrays of keys are bound from `$3` on.
fn refers_to_keys(child: &Row, reference: &Reference, columns: &[&str]) -> String {
    let parameter = |pair: &ColumnPair| {
        3 + columns.iter().position(|name| *name == pair.parent.name).expect("each column is bound")
    };
    // One pass over an index for a whole array is several times as fast as a join.
    if let [pair] = &reference.pairs[..]
        && indexes::finds_children(child.scope.model, reference)
    {
        let array = format!("{}[]", pair.parent.base_type);
        return format!("{} = ANY ((SELECT ${}::{array})::{array})", child.column(&pair.child.name), parameter(pair));
    }
    let equal = reference.pairs.iter().enumerate().map(|(number, pair)| {
        compare::equal(
            pair,
            &format!("tenant_purge_keys.k{number}::{}", pair.parent.base_type),
            &child.column(&pair.child.name),
        )
    });
    format!(
        "EXISTS (SELECT FROM unnest({}) AS tenant_purge_keys({}) WHERE {})",
        commas(reference.pairs.iter().map(|pair| format!("${}", parameter(pair)))),
        commas((0..reference.pairs.len()).map(|number| format!("k{number}"))),
        all(equal)
    )
}

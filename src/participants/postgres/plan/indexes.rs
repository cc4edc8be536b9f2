//! Whether an index can find the rows that a purge looks for.

use crate::database::catalog::Relation;
use crate::database::quote;
use crate::database::tokens::Names;
use crate::participants::postgres::ownership::{Claim, ColumnPair, Model, Reference, TableId};

/// The leaves of a table in which no index starts with one of these columns.
pub fn leaves_without<'a>(model: &'a Model, table: TableId, columns: &[&str]) -> Vec<&'a Relation> {
    let leaves = model.tables[table].leaves.iter().map(|oid| &model.catalog[*oid]);
    leaves.filter(|leaf| !leaf.is_indexed(columns)).collect()
}

/// Whether an index is sure to find the children of given parents. Only then may the planner be forced to use one,
/// since it would otherwise compare each row with every parent.
pub fn finds_children(model: &Model, reference: &Reference) -> bool {
    let needs_no_cast = |ColumnPair { child, parent, .. }: &ColumnPair| {
        let is_same_type = child.base_type == parent.base_type && child.collation == parent.collation;
        child.has_one_spelling() && (is_same_type || (child.is_integer() && parent.is_integer()))
    };
    let columns = reference.child_columns();
    reference.pairs.iter().all(needs_no_cast)
        && model.tables[reference.child].leaves.iter().all(|oid| model.catalog[*oid].has_plain_index(&columns))
}

/// The expression that an index must be on to find a claim's rows, where an index on the bare column does not serve.
pub fn expression_for(model: &Model, claim: &Claim) -> Option<String> {
    let Claim::Column { column, .. } = claim else { return None };
    model.key_equality.for_column(column).index_expression(&quote(&column.name))
}

/// Whether the leaf has an index that is likely to find a claim's rows.
pub fn finds_claim(model: &Model, leaf: &Relation, claim: &Claim) -> bool {
    let mut columns = model.lookup_columns(claim);
    match claim {
        Claim::Match(sql) if !leaf.has_expression_index() => {
            let names = Names::in_sql(sql);
            leaf.columns.iter().any(|column| names.may_read_column(&column.name) && leaf.is_indexed(&[&column.name]))
        }
        Claim::Match(_) => true,
        Claim::Column { column, .. } if expression_for(model, claim).is_some() => {
            model.key_equality.is_indexed(leaf, &column.name)
        }
        Claim::Via(_, filter) => {
            columns.extend(filter.keys().map(String::as_str));
            leaf.is_indexed(&columns)
        }
        _ => leaf.is_indexed(&columns),
    }
}

//! The tenant table's entry in the catalog, and which spellings of a tenant key that table treats as equal.

use super::{Column, Index, Relation, RelationKind, begin_snapshot, read_relations};
use crate::database::{Database, tokens};
use crate::domain::fault::{Fault, Result};
use crate::domain::text::nearest;

/// Reads only the tenant table, since every command needs it and most need no more of the catalog.
pub async fn read_tenant_table(control: &Database, name: &str) -> Result<Relation> {
    let is_table = |relation: &Relation| matches!(relation.kind, RelationKind::Table | RelationKind::Partitioned);
    let mut tx = begin_snapshot(control).await?;
    if let Some(table) = read_relations(&mut tx, Some(name)).await?.into_values().find(is_table) {
        tx.commit().await?;
        return Ok(table);
    }
    let all = read_relations(&mut tx, None).await?;
    let hint = nearest(name, all.values().filter(|relation| is_table(relation)).map(|table| table.name.as_str()));
    Err(Fault::blocked(format!("[tenants]: {} has no table `{name}`{hint}", control.address)))
}

/// How the tenant table compares keys. A `text` or `varchar` tenant column must be compared likewise, not by its `=`.
#[derive(Clone, PartialEq)]
pub enum KeyEquality {
    Exact,
    /// Applications write a uuid in either case.
    Uuid,
    /// `char(n)`, which applications read padded to that length.
    Padded(i32),
    /// `citext`
    IgnoresCase,
    /// A nondeterministic collation, by its qualified name.
    Collation(String),
}

impl KeyEquality {
    /// `key` is the tenant table's key column.
    pub fn of(key: &Column) -> Self {
        match (&key.collation, key.padded_length) {
            _ if key.is_uuid() => Self::Uuid,
            _ if has_type(key, "citext") => Self::IgnoresCase,
            (Some(collation), _) if !key.deterministic => Self::Collation(collation.clone()),
            (_, Some(length @ 1..)) => Self::Padded(length),
            _ => Self::Exact,
        }
    }

    /// How a tenant column is compared with the key: `Exact` where the column's own `=` is right.
    pub fn for_column(&self, column: &Column) -> &Self {
        match self {
            _ if !column.is_string() => &Self::Exact,
            Self::IgnoresCase if has_type(column, "citext") => &Self::Exact,
            Self::Padded(_) if has_type(column, "bpchar") => &Self::Exact,
            Self::Collation(name) if column.collation.as_ref() == Some(name) => &Self::Exact,
            _ => self,
        }
    }

    /// The expression that an index needs to serve this comparison, if a plain index on the column does not.
    pub fn index_expression(&self, column: &str) -> Option<String> {
        matches!(self, Self::IgnoresCase | Self::Collation(_)).then(|| self.normalize(column))
    }

    /// Whether the relation has an index on the `index_expression` of this column.
    pub fn is_indexed(&self, relation: &Relation, column: &str) -> bool {
        let lowers_it = |sql: &String| tokens::identifiers(sql).take(2).eq(["lower".into(), column.to_lowercase()]);
        let serves = |index: &Index| match self {
            Self::Collation(name) => {
                index.first_collation.as_ref() == Some(name) && relation.are_among(&index.columns[..1], &[column])
            }
            _ => index.first_expression.as_ref().is_some_and(lowers_it),
        };
        relation.indexes.iter().any(|index| !index.is_partial && serves(index))
    }

    /// SQL for a value as text that is equal for all spellings of one key.
    pub fn normalize(&self, value: &str) -> String {
        let text = format!("{value}::text COLLATE \"default\"");
        match self {
            Self::Exact => text,
            Self::Uuid | Self::IgnoresCase => format!("lower({text})"),
            Self::Padded(_) => format!("rtrim({text})"),
            Self::Collation(name) => format!("{value}::text COLLATE {name}"),
        }
    }

    /// Like `normalize`, for a tenant key as its own row prints it. Most need no change, and can then use an index.
    pub fn normalize_printed(&self, key: &str) -> String {
        if *self == Self::IgnoresCase { self.normalize(key) } else { key.to_owned() }
    }
}

fn has_type(column: &Column, name: &str) -> bool {
    column.base_type.rsplit('.').next() == Some(name)
}

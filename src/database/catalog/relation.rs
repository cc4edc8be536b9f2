//! One table or view, with its columns, indexes, triggers and CHECK constraints.

use sqlx::FromRow;

use super::{Oid, Storage};
use crate::domain::tenant::KeyType;

#[derive(Clone, Copy, PartialEq, sqlx::Type)]
#[sqlx(type_name = "text")]
pub enum RelationKind {
    #[sqlx(rename = "r")]
    Table,
    #[sqlx(rename = "p")]
    Partitioned,
    #[sqlx(rename = "f")]
    Foreign,
    #[sqlx(rename = "m")]
    Materialized,
    #[sqlx(rename = "v")]
    View,
}

#[derive(FromRow)]
pub struct Relation {
    pub oid: Oid,
    /// The name as the configuration spells it: with its schema, unless that is `public`.
    pub name: String,
    pub bare_name: String,
    /// The name for use in SQL: quoted, and with its schema.
    pub sql: String,
    pub kind: RelationKind,
    pub is_partition: bool,
    pub parents: Vec<Oid>,
    /// `pages` and `rows` are the planner's estimates.
    pub pages: i64,
    pub rows: f64,
    pub populated: bool,
    /// True if row security applies to our role.
    pub has_row_security: bool,
    pub may_select: bool,
    pub may_delete: bool,
    pub may_update: bool,
    pub is_owned_by_our_role: bool,
    pub from_extension: bool,
    /// For a view, the relations that its query reads.
    pub reads: Vec<Oid>,
    /// The table's access method, unless that is `heap`.
    pub(super) access_method: Option<String>,
    /// Set where our statements may not see all of its rows, or delete them safely.
    #[sqlx(skip)]
    pub unsupported_storage: Option<Storage>,
    /// TimescaleDB's counterparts of a partitioned table and a partition. To PostgreSQL, a chunk only inherits.
    #[sqlx(skip)]
    pub(super) is_hypertable: bool,
    #[sqlx(skip)]
    pub is_chunk: bool,
    #[sqlx(skip)]
    pub children: Vec<Oid>,
    #[sqlx(skip)]
    pub columns: Vec<Column>,
    #[sqlx(skip)]
    pub triggers: Vec<Trigger>,
    #[sqlx(skip)]
    pub indexes: Vec<Index>,
    #[sqlx(skip)]
    pub checks: Vec<CheckConstraint>,
}

#[derive(Clone, FromRow)]
pub struct Column {
    pub(super) relation: Oid,
    number: i16,
    pub name: String,
    /// The type beneath any domain, without its length, so that a cast to it never cuts a value short.
    pub base_type: String,
    /// The `base_type` by its name in `pg_type`, such as `pg_catalog.int8` for `bigint`.
    pub internal_type: String,
    /// The length of a `char(n)`.
    pub(super) padded_length: Option<i32>,
    category: String,
    /// The schema that has the type's `=`.
    pub operators: String,
    pub not_null: bool,
    pub generated: bool,
    pub collation: Option<String>,
    /// False if its collation takes some different strings for equal.
    pub(super) deterministic: bool,
    /// True if a CHECK constraint reads it.
    pub has_check: bool,
}

#[derive(FromRow)]
pub struct Trigger {
    pub(super) relation: Oid,
    pub name: String,
    pub on_delete: bool,
    /// True if it may change the row that an UPDATE writes, which our own fence never does.
    pub before_update: bool,
    pub per_statement: bool,
    /// True for ALWAYS and REPLICA triggers, which fire under the replica role too.
    pub for_replicas: bool,
}

#[derive(FromRow)]
pub struct Index {
    pub(super) relation: Oid,
    /// 0 stands for an expression.
    pub(super) columns: Vec<i16>,
    is_unique: bool,
    is_primary: bool,
    pub(super) is_partial: bool,
    pub(super) first_expression: Option<String>,
    pub(super) first_collation: Option<String>,
    /// True for a B-tree that is not partial, and that serves the first column's own `=`.
    is_plain: bool,
}

#[derive(FromRow)]
pub struct CheckConstraint {
    pub(super) relation: Oid,
    pub name: String,
    /// SQL that names `columns` without their table.
    pub condition: String,
    pub columns: Vec<String>,
}

impl Relation {
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub(super) fn numbered(&self, number: i16) -> &Column {
        self.columns.iter().find(|column| column.number == number).expect("the catalog was read in one snapshot")
    }

    /// SQL for the rows that the relation's foreign keys cover: its own and its partitions', but no inheriting table's.
    pub fn own_rows(&self) -> String {
        if self.has_partitions() { self.sql.clone() } else { format!("ONLY {}", self.sql) }
    }

    /// Whether its foreign keys, in either direction, cover its children's rows too.
    pub fn has_partitions(&self) -> bool {
        self.kind == RelationKind::Partitioned || self.is_hypertable
    }

    /// The entries in the server's lock table that a query on it takes, without those for its partitions.
    pub fn locks(&self) -> usize {
        1 + self.indexes.len()
    }

    pub(super) fn are_among(&self, index_columns: &[i16], names: &[&str]) -> bool {
        index_columns.iter().all(|number| *number != 0 && names.contains(&self.numbered(*number).name.as_str()))
    }

    pub fn is_unique(&self, names: &[&str]) -> bool {
        self.indexes.iter().any(|index| index.is_unique && self.are_among(&index.columns, names))
    }

    /// Whether an index starts with one of these columns. A partial index counts only if it has no other column.
    pub fn is_indexed(&self, names: &[&str]) -> bool {
        self.indexes
            .iter()
            .any(|index| self.are_among(&index.columns[..1], names) && !(index.is_partial && index.columns.len() > 1))
    }

    /// Whether an index is sure to find the rows that have given values in all of these columns.
    pub fn has_plain_index(&self, names: &[&str]) -> bool {
        let leads = |index: &Index| index.columns.get(..names.len()).is_some_and(|first| self.are_among(first, names));
        self.indexes.iter().any(|index| index.is_plain && leads(index))
    }

    /// Whether an index may serve a condition on an expression. An index on a `jsonb` column counts too.
    pub fn has_expression_index(&self) -> bool {
        self.indexes
            .iter()
            .any(|index| index.columns.contains(&0) || self.numbered(index.columns[0]).base_type == "jsonb")
    }

    pub fn names_large_objects(&self) -> bool {
        self.columns.iter().any(Column::holds_large_objects)
    }

    pub fn primary_key(&self) -> Vec<&Column> {
        let numbers = self.indexes.iter().filter(|index| index.is_primary).flat_map(|index| &index.columns);
        numbers.map(|number| self.numbered(*number)).collect()
    }
}

impl Column {
    pub fn is_integer(&self) -> bool {
        matches!(KeyType::of(&self.base_type), KeyType::Int2 | KeyType::Int4 | KeyType::Int8)
    }

    pub fn is_number(&self) -> bool {
        self.category == "N"
    }

    pub fn is_uuid(&self) -> bool {
        self.base_type == "uuid"
    }

    pub fn is_string(&self) -> bool {
        self.category == "S"
    }

    pub fn is_time(&self) -> bool {
        self.category == "D"
    }

    /// Whether values that are equal also print alike, unlike `citext`, `char(n)` or `numeric`.
    pub fn has_one_spelling(&self) -> bool {
        self.is_integer()
            || self.is_uuid()
            || (self.deterministic && matches!(self.base_type.as_str(), "text" | "character varying"))
    }

    pub fn has_no_equality(&self) -> bool {
        self.category == "G" || matches!(self.base_type.trim_end_matches("[]"), "json" | "xml")
    }

    pub fn holds_large_objects(&self) -> bool {
        self.base_type == "oid"
    }
}

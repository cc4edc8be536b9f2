//! What PostgreSQL says of its own tables. From `pg_catalog`, since `information_schema` hides
//! what our role has no rights on.

mod server;
mod storage;
mod tenant_key;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use serde::Deserialize;
use sqlx::{FromRow, PgConnection};

pub use self::server::Server;
use self::storage::Extensions;
pub use self::storage::Storage;
pub use self::tenant_key::KeyEquality;
use crate::database::{self, Database};
use crate::domain::fault::Result;
use crate::domain::tenant::KeyType;

pub type Oid = i64;

/// Stands for any function among what a view reads.
pub const A_FUNCTION: Oid = 0;

const STAMP: &str = include_str!("stamp.sql");
static RELATIONS: LazyLock<String> = LazyLock::new(|| include_str!("relations.sql").replace("/* stamp */", STAMP));
/// The subquery hides the list from the planner, which then keeps one plan for all.
static STAMPS: LazyLock<String> = LazyLock::new(|| {
    format!("SELECT c.oid::int8, {STAMP} FROM pg_class c WHERE c.oid = ANY ((SELECT $1::int8[]::oid[])::oid[])")
});

const VERSION: &str = include_str!("version.sql");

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
    /// As the configuration spells it.
    pub name: String,
    pub bare_name: String,
    /// Quoted, with its schema.
    pub sql: String,
    pub kind: RelationKind,
    pub is_partition: bool,
    pub parents: Vec<Oid>,
    /// Both are estimates.
    pub pages: i64,
    pub rows: f64,
    pub populated: bool,
    /// Row security applies to our role.
    pub filtered: bool,
    pub may_select: bool,
    pub may_delete: bool,
    pub may_update: bool,
    pub is_ours: bool,
    pub from_extension: bool,
    pub reads: Vec<Oid>,
    stamp: String,
    /// The table's access method, unless that is `heap`.
    access_method: Option<String>,
    /// Set where our statements may not see all of its rows, or delete them safely.
    #[sqlx(skip)]
    pub unsupported_storage: Option<Storage>,
    /// TimescaleDB's counterparts of a partitioned table and a partition. To PostgreSQL, a chunk only inherits.
    #[sqlx(skip)]
    is_hypertable: bool,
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
    relation: Oid,
    number: i16,
    pub name: String,
    /// Beneath any domain, and without a length: a cast to it never cuts a value short.
    pub base_type: String,
    category: String,
    /// The schema that has the type's `=`.
    pub operators: String,
    pub not_null: bool,
    pub generated: bool,
    pub collation: Option<String>,
    deterministic: bool,
    /// A CHECK constraint mentions it.
    pub checked: bool,
}

#[derive(FromRow)]
pub struct Trigger {
    relation: Oid,
    pub name: String,
    pub on_delete: bool,
    /// It may change the row that an UPDATE writes. Our own fence does not.
    pub before_update: bool,
    pub per_statement: bool,
    /// ALWAYS or REPLICA: it fires where foreign keys do not.
    pub for_replicas: bool,
}

#[derive(FromRow)]
pub struct Index {
    relation: Oid,
    /// 0 stands for an expression.
    columns: Vec<i16>,
    is_unique: bool,
    is_primary: bool,
    is_partial: bool,
    first_expression: Option<String>,
    first_collation: Option<String>,
    /// A whole B-tree that serves the first column's own `=`.
    is_plain: bool,
}

#[derive(FromRow)]
pub struct CheckConstraint {
    relation: Oid,
    pub name: String,
    /// SQL that names `columns` without their table.
    pub condition: String,
    pub columns: Vec<String>,
}

#[derive(FromRow)]
pub struct ForeignKey {
    pub name: String,
    pub child: Oid,
    pub parent: Oid,
    child_columns: Vec<i16>,
    parent_columns: Vec<i16>,
    /// It cascades or sets a value.
    pub acts: bool,
    /// ON DELETE SET NULL or SET DEFAULT: the referring row is meant to outlive its parent.
    pub keeps_child: bool,
    pub validated: bool,
    pub match_full: bool,
    #[sqlx(json)]
    pub operators: Vec<Operator>,
}

/// A key's own equality: parent on the left. A polymorphic side has no type to cast to.
#[derive(Clone, Deserialize)]
pub struct Operator {
    pub name: String,
    pub left: Option<String>,
    pub right: Option<String>,
}

/// Of the tables, and the `deadlock_timeout` that our lock waits are sized by.
type Version = (String, String);

pub struct Catalog {
    pub relations: BTreeMap<Oid, Relation>,
    pub keys: Vec<ForeignKey>,
    pub server: Server,
    /// Whether our role may run each function that could be a guard, by its qualified name.
    pub guards: BTreeMap<String, bool>,
    version: Version,
    extensions: Extensions,
}

impl Catalog {
    pub async fn read(database: &Database) -> Result<Self> {
        let mut tx = database.begin().await?;
        // One snapshot for all of it, and every name with its schema.
        let setup = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; SET LOCAL search_path = pg_catalog; \
                     SET LOCAL statement_timeout = '5min'";
        database::run(&mut tx, setup).await?;
        let version = sqlx::query_as(VERSION).fetch_one(&mut *tx).await?;
        let rows: Vec<Relation> = sqlx::query_as(RELATIONS.as_str()).fetch_all(&mut *tx).await?;
        let oids: Vec<Oid> =
            rows.iter().filter(|relation| relation.kind != RelationKind::View).map(|relation| relation.oid).collect();
        let columns: Vec<Column> = sqlx::query_as(include_str!("columns.sql")).bind(&oids).fetch_all(&mut *tx).await?;
        let indexes: Vec<Index> = sqlx::query_as(include_str!("indexes.sql")).bind(&oids).fetch_all(&mut *tx).await?;
        let checks: Vec<CheckConstraint> =
            sqlx::query_as(include_str!("checks.sql")).bind(&oids).fetch_all(&mut *tx).await?;
        let triggers: Vec<Trigger> = sqlx::query_as(include_str!("triggers.sql")).fetch_all(&mut *tx).await?;
        let mut keys: Vec<ForeignKey> = sqlx::query_as(include_str!("keys.sql")).fetch_all(&mut *tx).await?;
        let server = Server::read(&mut tx).await?;
        let extensions = Extensions::read(&mut tx).await?;
        let guards = "SELECT nspname || '.' || proname, has_schema_privilege(n.oid, 'USAGE') AND has_function_privilege(p.oid, 'EXECUTE')
                      FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
                      WHERE proargtypes = format('%s %s %s %s', 'text'::regtype::oid, 'int4'::regtype::oid,
                                                 'oid'::regtype::oid, 'tid[]'::regtype::oid)::oidvector";
        let guards: Vec<(String, bool)> = sqlx::query_as(guards).fetch_all(&mut *tx).await?;
        tx.commit().await?;

        let mut relations: BTreeMap<Oid, Relation> =
            rows.into_iter().map(|relation| (relation.oid, relation)).collect();
        let known: BTreeSet<Oid> = relations.keys().copied().collect();
        relations.values_mut().for_each(|relation| relation.parents.retain(|parent| known.contains(parent)));
        keys.retain(|key| known.contains(&key.child) && known.contains(&key.parent));
        let lineage: Vec<(Oid, Oid)> =
            relations.values().flat_map(|r| r.parents.iter().map(|parent| (*parent, r.oid))).collect();
        attach(&mut relations, lineage, |pair| pair.0, |relation, pair| relation.children.push(pair.1));
        attach(&mut relations, columns, |column| column.relation, |relation, column| relation.columns.push(column));
        attach(&mut relations, checks, |check| check.relation, |relation, check| relation.checks.push(check));
        attach(&mut relations, indexes, |index| index.relation, |relation, index| relation.indexes.push(index));
        attach(
            &mut relations,
            triggers,
            |trigger| trigger.relation,
            |relation, trigger| relation.triggers.push(trigger),
        );
        let mut catalog = Self { relations, keys, server, guards: guards.into_iter().collect(), version, extensions };
        catalog.note_storage();
        Ok(catalog)
    }

    /// Whether the tables, their columns, keys and storage are still as they were read.
    pub async fn is_current(&self, connection: &mut PgConnection) -> sqlx::Result<bool> {
        let version: Version = sqlx::query_as(VERSION).fetch_one(&mut *connection).await?;
        Ok(version == self.version && self.extensions.are_current(connection).await?)
    }

    /// Part of that, for a transaction that has changed its own settings.
    pub async fn has_same_tables(&self, connection: &mut PgConnection) -> sqlx::Result<bool> {
        Ok(sqlx::query_scalar::<_, String>(VERSION).fetch_one(connection).await? == self.version.0)
    }

    /// Whether what was read of these relations still holds. Ask only while they are locked.
    pub async fn still_holds(&self, connection: &mut PgConnection, oids: &[Oid]) -> sqlx::Result<bool> {
        let live: Vec<(Oid, String)> = sqlx::query_as(STAMPS.as_str()).bind(oids).fetch_all(connection).await?;
        Ok(live.len() == oids.len() && live.iter().all(|(oid, stamp)| self[*oid].stamp == *stamp))
    }

    /// The relation, then its parent, and so on up.
    pub fn lineage(&self, oid: Oid) -> impl Iterator<Item = &Relation> {
        std::iter::successors(Some(&self[oid]), |relation| relation.parents.first().map(|parent| &self[*parent]))
    }

    /// Whether a foreign key from or to `holder` applies to the rows of `leaf`.
    pub fn covers(&self, holder: Oid, leaf: Oid) -> bool {
        self.lineage(leaf).any(|up| up.oid == holder && (up.oid == leaf || up.has_partitions()))
    }

    /// All that a view reads, through other views too.
    pub fn reads(&self, view: Oid) -> BTreeSet<Oid> {
        let (mut found, mut open) = (BTreeSet::new(), vec![view]);
        while let Some(oid) = open.pop() {
            let reads = self.relations.get(&oid).map_or(&[][..], |relation| &relation.reads);
            open.extend(reads.iter().filter(|read| found.insert(**read)));
        }
        found
    }

    /// Each referring column of a key, with the column that it refers to.
    pub fn pairs(&self, key: &ForeignKey) -> Vec<(&Column, &Column)> {
        let pair =
            |(child, parent): (&i16, &i16)| (self[key.child].numbered(*child), self[key.parent].numbered(*parent));
        key.child_columns.iter().zip(&key.parent_columns).map(pair).collect()
    }
}

fn attach<T>(
    relations: &mut BTreeMap<Oid, Relation>,
    items: Vec<T>,
    owner: impl Fn(&T) -> Oid,
    add: impl Fn(&mut Relation, T),
) {
    for item in items {
        if let Some(relation) = relations.get_mut(&owner(&item)) {
            add(relation, item);
        }
    }
}

impl std::ops::Index<Oid> for Catalog {
    type Output = Relation;

    fn index(&self, oid: Oid) -> &Relation {
        &self.relations[&oid]
    }
}

impl Relation {
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    fn numbered(&self, number: i16) -> &Column {
        self.columns.iter().find(|column| column.number == number).expect("the catalog was read in one snapshot")
    }

    /// The rows that a foreign key on it covers: a partitioned table's, but no inheriting table's.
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

    fn covers(&self, index_columns: &[i16], names: &[&str]) -> bool {
        index_columns.iter().all(|number| *number != 0 && names.contains(&self.numbered(*number).name.as_str()))
    }

    pub fn is_unique(&self, names: &[&str]) -> bool {
        self.indexes.iter().any(|index| index.is_unique && self.covers(&index.columns, names))
    }

    /// Whether an index starts with one of these columns.
    pub fn is_indexed(&self, names: &[&str]) -> bool {
        self.indexes
            .iter()
            .any(|index| self.covers(&index.columns[..1], names) && !(index.is_partial && index.columns.len() > 1))
    }

    /// Whether an index is sure to find the rows that have given values in all of these columns.
    pub fn has_plain_index(&self, names: &[&str]) -> bool {
        let leads = |index: &Index| index.columns.get(..names.len()).is_some_and(|first| self.covers(first, names));
        self.indexes.iter().any(|index| index.is_plain && leads(index))
    }

    pub fn has_expression_index(&self) -> bool {
        self.indexes
            .iter()
            .any(|index| index.columns.contains(&0) || self.numbered(index.columns[0]).base_type == "jsonb")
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

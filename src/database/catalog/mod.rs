//! What PostgreSQL says of the application's tables. This reads `pg_catalog`, because `information_schema` hides the
//! tables that our role has no rights on.

mod relation;
mod server;
mod storage;
mod tenant_key;

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use sqlx::postgres::PgRow;
use sqlx::{FromRow, PgConnection};

pub use self::relation::{CheckConstraint, Column, Index, Relation, RelationKind, Trigger};
pub use self::server::Server;
use self::storage::Extensions;
pub use self::storage::Storage;
pub use self::tenant_key::{KeyEquality, read_tenant_table};
use super::{Database, Transaction, run};
use crate::domain::fault::Result;

pub type Oid = i64;

/// Stands for any function in the list of what a view reads.
pub const A_FUNCTION: Oid = 0;

const VERSION: &str = include_str!("version.sql");
const HASHES: &str = include_str!("hashes.sql");
const GUARDS: &str = "
    SELECT nspname || '.' || proname, has_schema_privilege(n.oid, 'USAGE') AND has_function_privilege(p.oid, 'EXECUTE')
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
    WHERE proargtypes = format('%s %s %s %s', 'text'::regtype::oid, 'int4'::regtype::oid,
                               'oid'::regtype::oid, 'tid[]'::regtype::oid)::oidvector";

#[derive(FromRow)]
pub struct ForeignKey {
    pub name: String,
    pub child: Oid,
    pub parent: Oid,
    child_columns: Vec<i16>,
    parent_columns: Vec<i16>,
    /// True for ON DELETE CASCADE, SET NULL and SET DEFAULT.
    pub changes_children: bool,
    /// True for ON DELETE SET NULL and SET DEFAULT, where the child is meant to outlive its parent.
    pub keeps_child: bool,
    pub validated: bool,
    pub match_full: bool,
    #[sqlx(json)]
    pub operators: Vec<Operator>,
}

/// The equality that a foreign key uses, with the parent on the left. A polymorphic side has no type to cast to.
#[derive(Clone, Deserialize)]
pub struct Operator {
    pub name: String,
    pub left: Option<String>,
    pub right: Option<String>,
}

#[derive(FromRow, PartialEq)]
struct Version {
    tables: String,
    /// Our lock timeouts are derived from this setting.
    deadlock_timeout: String,
}

pub struct Catalog {
    pub relations: BTreeMap<Oid, Relation>,
    pub foreign_keys: Vec<ForeignKey>,
    pub server: Server,
    /// Each function with a guard's signature, by its qualified name, and whether our role may run it.
    pub guards: BTreeMap<String, bool>,
    version: Version,
    /// For each relation, a hash of all that a delete from it relies on.
    hashes: BTreeMap<Oid, String>,
    extensions: Extensions,
}

impl Catalog {
    pub async fn read(database: &Database) -> Result<Self> {
        let mut tx = begin_snapshot(database).await?;
        let version = sqlx::query_as(VERSION).fetch_one(&mut *tx).await?;
        let mut relations = read_relations(&mut tx, None).await?;
        let oids: Vec<Oid> = relations.keys().copied().collect();
        let hashes = fetch(&mut tx, HASHES, &oids).await?.into_iter().collect();
        for check in fetch::<CheckConstraint>(&mut tx, include_str!("checks.sql"), &oids).await? {
            relations.entry(check.relation).and_modify(|relation| relation.checks.push(check));
        }
        for trigger in sqlx::query_as::<_, Trigger>(include_str!("triggers.sql")).fetch_all(&mut *tx).await? {
            relations.entry(trigger.relation).and_modify(|relation| relation.triggers.push(trigger));
        }
        let mut foreign_keys: Vec<ForeignKey> = sqlx::query_as(include_str!("keys.sql")).fetch_all(&mut *tx).await?;
        let server = Server::read(&mut tx).await?;
        let extensions = Extensions::read(&mut tx).await?;
        let guards = sqlx::query_as(GUARDS).fetch_all(&mut *tx).await?.into_iter().collect();
        tx.commit().await?;

        foreign_keys.retain(|key| relations.contains_key(&key.child) && relations.contains_key(&key.parent));
        for child in &oids {
            let was_read = |parent: &Oid| oids.binary_search(parent).is_ok();
            relations.entry(*child).and_modify(|child| child.parents.retain(was_read));
            for parent in relations[child].parents.clone() {
                relations.entry(parent).and_modify(|parent| parent.children.push(*child));
            }
        }
        let mut catalog = Self { relations, foreign_keys, server, guards, version, hashes, extensions };
        catalog.apply_extensions();
        Ok(catalog)
    }

    /// Whether the tables, and their columns, foreign keys and storage, are still as they were read.
    pub async fn is_current(&self, connection: &mut PgConnection) -> sqlx::Result<bool> {
        let version: Version = sqlx::query_as(VERSION).fetch_one(&mut *connection).await?;
        Ok(version == self.version && self.extensions.are_current(connection).await?)
    }

    /// Like `is_current`, but compares only the tables, so that it serves a transaction that has changed its settings.
    pub async fn has_same_tables(&self, connection: &mut PgConnection) -> sqlx::Result<bool> {
        Ok(sqlx::query_as::<_, Version>(VERSION).fetch_one(connection).await?.tables == self.version.tables)
    }

    /// Whether these relations still have the foreign keys and triggers that were read. The caller must have locked
    /// them.
    pub async fn are_unchanged(&self, connection: &mut PgConnection, oids: &[Oid]) -> sqlx::Result<bool> {
        let live: Vec<(Oid, String)> = fetch(connection, HASHES, oids).await?;
        Ok(live.len() == oids.len() && live.iter().all(|(oid, hash)| self.hashes[oid] == *hash))
    }

    /// The relation, then its parent, and so on up.
    pub fn lineage(&self, oid: Oid) -> impl Iterator<Item = &Relation> {
        std::iter::successors(Some(&self[oid]), |relation| relation.parents.first().map(|parent| &self[*parent]))
    }

    pub fn inherits(&self, oid: Oid, ancestor: Oid) -> bool {
        self[oid].parents.iter().any(|parent| *parent == ancestor || self.inherits(*parent, ancestor))
    }

    /// Whether a foreign key from or to the relation `holder` applies to the rows of `leaf`.
    pub fn covers(&self, holder: Oid, leaf: Oid) -> bool {
        self.lineage(leaf).any(|up| up.oid == holder && (up.oid == leaf || up.has_partitions()))
    }

    /// All relations that a view reads, directly or through other views.
    pub fn reads(&self, view: Oid) -> BTreeSet<Oid> {
        let mut found = BTreeSet::new();
        let mut open = vec![view];
        while let Some(oid) = open.pop() {
            let reads = self.relations.get(&oid).map_or(&[][..], |relation| &relation.reads);
            open.extend(reads.iter().filter(|read| found.insert(**read)));
        }
        found
    }

    /// Each referring column of a foreign key, with the column that it refers to.
    pub fn pairs(&self, key: &ForeignKey) -> Vec<(&Column, &Column)> {
        let pair =
            |(child, parent): (&i16, &i16)| (self[key.child].numbered(*child), self[key.parent].numbered(*parent));
        key.child_columns.iter().zip(&key.parent_columns).map(pair).collect()
    }
}

impl std::ops::Index<Oid> for Catalog {
    type Output = Relation;

    fn index(&self, oid: Oid) -> &Relation {
        &self.relations[&oid]
    }
}

/// Begins a read-only transaction whose queries all see one snapshot, and print every name with its schema.
async fn begin_snapshot(database: &Database) -> Result<Transaction> {
    let mut tx = database.begin().await?;
    let setup = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; SET LOCAL search_path = pg_catalog; \
                 SET LOCAL statement_timeout = '5min'";
    run(&mut tx, setup).await?;
    Ok(tx)
}

/// Reads the relation of this name, or else all, with their columns and indexes.
async fn read_relations(tx: &mut PgConnection, name: Option<&str>) -> sqlx::Result<BTreeMap<Oid, Relation>> {
    let rows: Vec<Relation> = sqlx::query_as(include_str!("relations.sql")).bind(name).fetch_all(&mut *tx).await?;
    let oids: Vec<Oid> = rows.iter().filter(|row| row.kind != RelationKind::View).map(|row| row.oid).collect();
    let mut relations: BTreeMap<Oid, Relation> = rows.into_iter().map(|row| (row.oid, row)).collect();
    for column in fetch::<Column>(tx, include_str!("columns.sql"), &oids).await? {
        relations.entry(column.relation).and_modify(|relation| relation.columns.push(column));
    }
    for index in fetch::<Index>(tx, include_str!("indexes.sql"), &oids).await? {
        relations.entry(index.relation).and_modify(|relation| relation.indexes.push(index));
    }
    Ok(relations)
}

async fn fetch<T>(connection: &mut PgConnection, sql: &'static str, oids: &[Oid]) -> sqlx::Result<Vec<T>>
where
    T: for<'r> FromRow<'r, PgRow> + Send + Unpin,
{
    sqlx::query_as(sql).bind(oids).fetch_all(connection).await
}

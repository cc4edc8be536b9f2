//! Tables whose rows an extension stores in its own way, which `pg_catalog` does not show.

use std::collections::BTreeSet;

use sqlx::PgConnection;

use super::{Catalog, ForeignKey, Oid};

const INSTALLED: &str = "
    SELECT coalesce(bool_or(nspname = 'timescaledb_information'), false), coalesce(bool_or(nspname = 'pg_catalog'), false)
    FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE (relname = 'chunks' AND nspname = 'timescaledb_information') OR (relname = 'pg_dist_partition' AND nspname = 'pg_catalog')";

/// From TimescaleDB's documented view, since its own catalog changes between releases.
const CHUNKS: &str = "
    SELECT c.oid::int8, is_compressed
    FROM timescaledb_information.chunks
    JOIN pg_catalog.pg_namespace n ON nspname = chunk_schema
    JOIN pg_catalog.pg_class c ON relname = chunk_name AND relnamespace = n.oid ORDER BY 1";

const CITUS_TABLES: &str = "SELECT logicalrelid::oid::int8 FROM pg_catalog.pg_dist_partition ORDER BY 1";

/// The kinds of storage that a purge does not support.
#[derive(Clone, PartialEq)]
pub enum Storage {
    /// A query on `ONLY` a TimescaleDB chunk misses its compressed rows, which have no `ctid` either.
    CompressedChunk,
    /// The rows are in shards, where our locks and row addresses mean nothing.
    Citus,
    AccessMethod(String),
}

/// What the extensions' own catalogs say. Each is `None` where that extension is not installed.
#[derive(PartialEq)]
pub(super) struct Extensions {
    /// Each of TimescaleDB's chunks, and whether it is compressed.
    chunks: Option<Vec<(Oid, bool)>>,
    citus_tables: Option<Vec<Oid>>,
}

impl Extensions {
    pub(super) async fn read(connection: &mut PgConnection) -> sqlx::Result<Self> {
        let (has_timescale, has_citus) = sqlx::query_as(INSTALLED).fetch_one(&mut *connection).await?;
        Self::read_installed(connection, has_timescale, has_citus).await
    }

    /// Installing an extension adds tables, which the catalog's version shows.
    pub(super) async fn are_current(&self, connection: &mut PgConnection) -> sqlx::Result<bool> {
        Ok(*self == Self::read_installed(connection, self.chunks.is_some(), self.citus_tables.is_some()).await?)
    }

    async fn read_installed(connection: &mut PgConnection, has_timescale: bool, has_citus: bool) -> sqlx::Result<Self> {
        let mut found = Self { chunks: None, citus_tables: None };
        if has_timescale {
            found.chunks = Some(sqlx::query_as(CHUNKS).fetch_all(&mut *connection).await?);
        }
        if has_citus {
            found.citus_tables = Some(sqlx::query_scalar(CITUS_TABLES).fetch_all(connection).await?);
        }
        Ok(found)
    }
}

impl Catalog {
    /// Writes what the extensions say into the relations.
    pub(super) fn apply_extensions(&mut self) {
        let mut hypertables = BTreeSet::new();
        for (oid, is_compressed) in self.extensions.chunks.iter().flatten() {
            let Some(chunk) = self.relations.get_mut(oid) else { continue };
            chunk.is_chunk = true;
            chunk.unsupported_storage = is_compressed.then_some(Storage::CompressedChunk);
            hypertables.extend(chunk.parents.iter().copied());
        }
        for relation in self.relations.values_mut() {
            let is_sharded = self.extensions.citus_tables.iter().any(|all| all.binary_search(&relation.oid).is_ok());
            let access_method = relation.access_method.clone().map(Storage::AccessMethod);
            relation.unsupported_storage =
                relation.unsupported_storage.take().or(is_sharded.then_some(Storage::Citus)).or(access_method);
            relation.is_hypertable = hypertables.contains(&relation.oid);
            relation.from_extension |= holds_compressed_rows(&relation.name);
        }
        let is_copy: Vec<bool> = self.foreign_keys.iter().map(|key| self.is_copy_on_a_chunk(key)).collect();
        let mut is_copy = is_copy.into_iter();
        self.foreign_keys.retain(|_| is_copy.next() == Some(false));
    }

    /// Whether this is a chunk's copy of its hypertable's foreign key. We check only the original, because a query on
    /// the hypertable also sees the rows of a chunk that was added or compressed a moment ago.
    fn is_copy_on_a_chunk(&self, key: &ForeignKey) -> bool {
        let names = |key: &ForeignKey| -> Vec<(&String, &String)> {
            self.pairs(key).into_iter().map(|(child, parent)| (&child.name, &parent.name)).collect()
        };
        let is_original = |other: &ForeignKey| {
            self[key.child].parents.contains(&other.child) && other.parent == key.parent && names(other) == names(key)
        };
        self[key.child].is_chunk && self.foreign_keys.iter().any(is_original)
    }
}

/// Whether TimescaleDB keeps compressed rows in this table, which is then part of a chunk and needs no rule.
fn holds_compressed_rows(name: &str) -> bool {
    name.strip_prefix("_timescaledb_internal.").is_some_and(|name| {
        name.starts_with("compress_hyper_")
            || name.starts_with("_compressed_hypertable_")
            || name.ends_with("_compressed")
    })
}

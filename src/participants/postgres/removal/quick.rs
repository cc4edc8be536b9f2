//! The set-based check: delete a batch, then look once for any row that still refers to it.
//!
//! PostgreSQL's own check runs a query for each deleted row and key, which is nine tenths of the
//! cost of a purge. This is as strict: a writer that holds a row makes our DELETE wait, and the
//! check, being a later statement, then sees what it wrote.

use std::time::Instant;

use sqlx::Row;

use super::places::{self, Place};
use super::{Attempt, Trouble, Work};
use crate::database;
use crate::participants::postgres::model::{Leaf, Reference};

const MANY_KEYS: usize = 100;

impl Work<'_> {
    /// Returns false, with nothing changed, if these rows need more care.
    pub(super) async fn remove_quickly(&mut self, leaf: &Leaf, places: &[Place]) -> Attempt<bool> {
        self.trust(leaf.oid).await?;
        self.run(format!("SAVEPOINT quick; {}", self.triggers(leaf.silent))).await?;
        let clean = match self.delete_and_check(leaf, places).await {
            Err(Trouble::Sql(error)) if matches!(database::code(&error), "23503" | "23001") => false,
            other => other?,
        };
        if clean {
            self.run(format!("RELEASE quick; SET LOCAL row_security = {}", self.model.row_security())).await?;
            self.tally(leaf.table, places.len(), Vec::new(), false).await?;
        } else {
            self.run("ROLLBACK TO quick; RELEASE quick").await?;
        }
        Ok(clean)
    }

    async fn delete_and_check(&mut self, leaf: &Leaf, places: &[Place]) -> Attempt<bool> {
        // With triggers on, PostgreSQL checks the keys itself, and `quick` means that none cascades.
        let keys: Vec<&Reference> =
            leaf.inbound.iter().filter(|_| leaf.silent).map(|id| &self.model.references[*id]).collect();
        let mut columns: Vec<&str> = keys.iter().flat_map(|key| key.parent_columns()).collect();
        columns.sort_unstable();
        columns.dedup();
        let delete = self.sql.query(self.sql.delete_returning(leaf, &columns)).bind(places::print(places));
        let gone = delete.fetch_one(&mut *self.connection).await?;
        if gone.try_get::<i64, _>(0)? != places.len() as i64 {
            return Ok(false);
        }
        if !leaf.silent {
            // A deferred key would otherwise fail the whole batch at its commit.
            self.run("SET CONSTRAINTS ALL IMMEDIATE").await?;
        } else if self.model.row_security() == "on" {
            self.run("SET LOCAL row_security = off").await?;
        }
        for key in keys {
            let as_array = places.len() >= MANY_KEYS && self.model.takes_key_array(key);
            let mut check =
                self.sql.query(if as_array { self.sql.refers_to_key_array(key) } else { self.sql.refers_to_keys(key) });
            for name in key.parent_columns() {
                let position =
                    columns.iter().position(|column| *column == name).expect("each key's columns are returned");
                check = check.bind(gone.try_get::<&str, _>(position + 1)?);
            }
            let started = Instant::now();
            let is_referred_to = if as_array { self.by_index(check).await? } else { self.value(check).await? };
            if is_referred_to {
                return Ok(false);
            }
            self.note_scan(key, started);
        }
        Ok(true)
    }

    pub(super) fn note_scan(&mut self, reference: &Reference, started: Instant) {
        if !self.model.unindexed(reference.child, &reference.child_columns()).is_empty() {
            self.scanning += started.elapsed();
        }
    }
}

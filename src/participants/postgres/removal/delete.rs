//! Deletes rows that are locked and checked, and records that in the same transaction.

use std::collections::BTreeSet;

use sqlx::Row;

use super::places::{self, Place, Rows};
use super::session::Access;
use super::strategy::Strategy;
use super::{Attempt, Outcome, Trouble, Work};
use crate::database::set_local;
use crate::domain::counts::Counts;
use crate::domain::fault::Fault;
use crate::participants::postgres::catalog::Oid;
use crate::participants::postgres::model::{LARGE_OBJECTS, Leaf, TableId};
use crate::participants::postgres::wording;
use crate::store::tallies::{self, Tally};

/// Each unlinked object keeps a slot in the server's shared lock table until the commit.
const LARGE_OBJECTS_AT_ONCE: usize = 500;

type Part<'a> = (&'a Leaf, &'a BTreeSet<Place>);

impl Work<'_> {
    pub(super) async fn delete(&mut self, rows: &Rows) -> Attempt<Outcome> {
        let model = self.model;
        let parts: Vec<Part> = rows.leaves().map(|(oid, places)| (&model.leaves[&oid], places)).collect();
        let mut triggers_ran = false;
        for group in model.groups(&parts.iter().map(|(leaf, _)| leaf.table).collect()) {
            if triggers_ran {
                // They may have updated the remaining rows, which then have other addresses.
                return Ok(Outcome::Again);
            }
            let parts: Vec<Part> = parts.iter().copied().filter(|(leaf, _)| group.contains(&leaf.table)).collect();
            triggers_ran = self.delete_group(&parts).await?;
        }
        Ok(Outcome::Gone)
    }

    /// Returns whether the application's triggers ran.
    async fn delete_group(&mut self, parts: &[Part<'_>]) -> Attempt<bool> {
        let silent = parts.iter().all(|(leaf, _)| leaf.silent);
        let mut lists = Vec::new();
        for (leaf, places) in parts {
            lists.push(self.save_keys(leaf, places).await?);
        }
        self.silence(silent);
        let running = parts.iter().filter(|_| !silent).flat_map(|(leaf, _)| self.model.triggers_of(leaf));
        let running: BTreeSet<String> = running.collect();
        let table = &self.model.tables[parts[0].0.table].name;
        let explain = |fault: Fault| wording::refused_with_triggers(fault, &running).within(table);
        let counts = self.delete_parts(parts).await.map_err(|trouble| trouble.explained(explain))?;
        self.triggers_run.extend(running);
        let mut triggers_ran = false;
        for (((leaf, places), count), lists) in parts.iter().zip(counts).zip(lists) {
            if count != places.len() as u64 {
                return Err(wording::swallowed(self.model, leaf).into());
            }
            let needs_rescan =
                !silent && (!leaf.triggers.is_empty() || self.model.tables[leaf.table].rule.skip_delete_triggers);
            self.tally(leaf.table, places.len(), lists, needs_rescan || self.model.is_trailed(leaf.table));
            self.note_strategy(Strategy::LockThenDelete, leaf.table, places.len());
            triggers_ran |= needs_rescan;
        }
        Ok(triggers_ran)
    }

    /// Constraint triggers, and the keys of rows that triggers wrote, would otherwise fail the commit.
    pub(super) async fn run_deferred_triggers(&mut self) -> Attempt<()> {
        if self.triggers_run.is_empty() {
            return Ok(());
        }
        self.limit_wait();
        let checked = self.run("SET CONSTRAINTS ALL IMMEDIATE").await;
        let explain = |fault| wording::refused_with_triggers(fault, &self.triggers_run);
        checked.map_err(|error| Trouble::from(error).explained(explain))
    }

    /// Returns the names of the lists.
    pub(super) async fn save_keys(&mut self, leaf: &Leaf, places: &BTreeSet<Place>) -> Attempt<Vec<String>> {
        let (names, saves): (Vec<String>, Vec<String>) = self.sql.saves(leaf).into_iter().unzip();
        for save in saves {
            self.saved_keys += self.execute(self.sql.query(save).bind(places::print(places))).await?;
        }
        Ok(names)
    }

    async fn delete_parts(&mut self, parts: &[Part<'_>]) -> Attempt<Vec<u64>> {
        let guard = |leaf: &Leaf| self.model.tables[leaf.table].rule.delete_with.clone();
        if parts.len() > 1 && parts.iter().all(|(leaf, _)| guard(leaf).is_none()) {
            let leaves: Vec<&Leaf> = parts.iter().map(|(leaf, _)| *leaf).collect();
            let query = parts.iter().fold(self.sql.query(self.sql.delete_together(&leaves)), |query, (_, places)| {
                query.bind(places::print(*places))
            });
            let counts = self.row(Access::Any, query).await?;
            return Ok((0..parts.len())
                .map(|at| counts.try_get::<i64, _>(at).map(|count| count as u64))
                .collect::<Result<_, _>>()?);
        }
        let mut counts = Vec::new();
        for (leaf, places) in parts {
            let given = places::print(*places);
            counts.push(match &self.model.tables[leaf.table].rule.delete_with {
                Some(function) => {
                    self.value::<i64>(self.sql.query(self.sql.delete_guarded(leaf, function)).bind(given)).await? as u64
                }
                None => self.execute(self.sql.query(self.sql.delete_locked(leaf)).bind(given)).await?,
            });
        }
        Ok(counts)
    }

    /// Returns whether there may be more.
    pub(super) async fn unlink_large_objects(&mut self) -> Attempt<bool> {
        let count =
            self.value::<i64>(self.sql.query(self.sql.unlink_large_objects(LARGE_OBJECTS_AT_ONCE))).await? as usize;
        self.record(Tally {
            resource: LARGE_OBJECTS.to_owned(),
            removed: count as u64,
            lists: Vec::new(),
            needs_rescan: false,
        });
        Ok(count == LARGE_OBJECTS_AT_ONCE)
    }

    /// Leaves the transaction without the tenant's settings, under which the view might lose every
    /// other tenant's rows.
    pub(super) async fn refresh(&mut self, view: Oid) -> Attempt<()> {
        let Some(refresh) = self.sql.refresh(view) else { return Ok(()) };
        set_local(self.connection.ready().await?, self.settings, None).await?;
        // The `settings` may have had one.
        self.in_force.lock_timeout = None;
        self.allow(Access::Any);
        self.run("SET LOCAL row_security TO DEFAULT; SET LOCAL statement_timeout = 0").await?;
        Ok(self.run(refresh).await?)
    }

    pub(super) fn tally(&mut self, table: TableId, removed: usize, lists: Vec<String>, needs_rescan: bool) {
        self.record(Tally {
            resource: self.model.tables[table].name.clone(),
            removed: removed as u64,
            lists,
            needs_rescan,
        });
    }

    fn record(&mut self, tally: Tally) {
        self.touched += tally.removed as usize;
        self.tallies.push(tally);
    }

    /// Whether triggers have run or rows have moved since this was last asked, in any batch.
    pub(super) async fn take_needs_rescan(&mut self) -> Attempt<bool> {
        let request = self.request()?;
        let earlier = tallies::take_needs_rescan(self.connection.ready().await?, request).await?;
        Ok(self.tallies.iter_mut().fold(earlier, |any, tally| std::mem::take(&mut tally.needs_rescan) | any))
    }

    /// Must precede the commit. Returns how much this transaction has removed, and the whole request.
    pub async fn finish(mut self) -> Attempt<(u64, Counts)> {
        self.log_strategies();
        let (request, connection) = (self.request()?, self.connection.ready().await?);
        tallies::add(connection, request, &self.tallies).await?;
        Ok((self.tallies.iter().map(|tally| tally.removed).sum(), tallies::read(connection, request).await?))
    }

    /// Instead of `finish`, where the request completes with this commit. Returns all that it has removed.
    pub async fn total(mut self) -> Attempt<Counts> {
        let request = self.request()?;
        let mut total = tallies::read(self.connection.ready().await?, request).await?;
        self.tallies.iter().for_each(|tally| total.add(&tally.resource, tally.removed));
        Ok(total)
    }

    pub(super) fn request(&self) -> Result<uuid::Uuid, Fault> {
        self.subject.request.ok_or_else(Fault::superseded)
    }
}

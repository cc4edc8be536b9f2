//! The set-based check: delete a batch, then look once for any row that still refers to it.
//!
//! PostgreSQL's own check runs a query for each deleted row and key, which is nine tenths of the
//! cost of a purge. This is as strict: a writer that holds a row makes our DELETE wait, and the
//! check, being a later statement, then sees what it wrote. From then on no referrer can be added,
//! so the tenant's own can be deleted in turn, and checked in the same way. Where a rule makes all
//! referrers the tenant's, deleting them is that later statement.
//!
//! Where PostgreSQL's own check cannot be turned off it does the looking, and such referrers go in
//! their parents' statement.

use std::collections::VecDeque;
use std::time::Instant;

use sqlx::Row;

use super::careful::{FEW_HOPS, FEW_ROWS};
use super::places::{self, Place};
use super::session::Access;
use super::strategy::Strategy;
use super::{Attempt, Trouble, Work};
use crate::database::{self, Opaque, Query};
use crate::participants::postgres::model::{Claim, Leaf, Reference};
use crate::participants::postgres::sql::{Pick, STRANGER, TOO_MANY, Window, key_columns};

/// From here on, looking keys up all at once is worth the setting up.
const MANY_KEYS: usize = 256;

pub(super) enum Seed<'a> {
    Places(&'a [Place]),
    Window(&'a Window, &'a Claim),
}

/// In all but the first case, nothing has changed.
#[derive(PartialEq)]
pub(super) enum Quick {
    /// With how many of the seed's rows there were.
    Gone(usize),
    NeedsCare,
    /// More rows would ride along than there is room for.
    Overloaded,
}

/// Rows that are deleted, and whose referrers are yet to be looked for.
struct Deleted<'a> {
    leaf: &'a Leaf,
    count: usize,
    /// An array for each of the `key_columns` of the leaf's checked keys.
    keys: Vec<Opaque>,
    /// Over references that no rule expected to follow.
    hops: usize,
}

impl<'a> Work<'a> {
    /// Deletes at most `room` rows in all. The caller has begun a step, and written nothing in it.
    pub(super) async fn remove_quickly(&mut self, leaf: &'a Leaf, seed: Seed<'_>, room: usize) -> Attempt<Quick> {
        let outcome = match self.delete_and_check(leaf, seed, room).await {
            Err(Trouble::Sql(error)) if matches!(database::code(&error), "23503" | "23001" | STRANGER) => {
                Quick::NeedsCare
            }
            Err(Trouble::Sql(error)) if database::code(&error) == TOO_MANY => Quick::Overloaded,
            other => other?,
        };
        match outcome {
            Quick::Gone(_) if self.model.relies_on_row_security => self.connection.defer("SET LOCAL row_security = on"),
            Quick::Gone(_) => {}
            Quick::NeedsCare | Quick::Overloaded => {
                self.undo_step().await?;
                // The rollback has also given up the right to exceed the lock budget.
                self.reserve_locks(self.model.locked_by_delete(leaf));
            }
        }
        Ok(outcome)
    }

    async fn delete_and_check(&mut self, leaf: &'a Leaf, seed: Seed<'_>, room: usize) -> Attempt<Quick> {
        let (is_escorted, before) = (!self.model.escorts(leaf).is_empty(), self.touched);
        let (delete, access) = match seed {
            Seed::Places(places) => (
                self.sql.prepared(self.sql.delete_returning(leaf, Pick::Given)).bind(places::print(places)),
                self.access_by_address(leaf),
            ),
            Seed::Window(window, claim) => {
                let delete = self.sql.delete_returning(leaf, Pick::Within(window, claim));
                match self.access_by_address(leaf) {
                    // It needs no index, and the statements that follow it want this.
                    Access::Lookups if !is_escorted => (window.bind(self.sql.prepared(delete)), Access::Bitmaps),
                    _ => (window.bind(self.sql.query(delete)), Access::Any),
                }
            }
        };
        let access = if is_escorted && access == Access::Any { Access::Indexes } else { access };
        self.silence(leaf.silent);
        self.trust(&self.model.retinue(leaf, &self.hitching)).await?;
        let Some(first) = self.delete_unchecked(leaf, delete, access, room, 0).await? else {
            return Ok(Quick::NeedsCare);
        };
        let count = first.count;
        self.note_strategy(Strategy::SetChecked, leaf.table, count);
        if count > room || matches!(seed, Seed::Places(places) if places.len() != count) {
            return Ok(Quick::NeedsCare);
        }
        if self.touched - before > room {
            return Ok(Quick::Overloaded);
        }
        if !leaf.silent {
            // A deferred key would otherwise fail the whole batch at its commit.
            self.run("SET CONSTRAINTS ALL IMMEDIATE").await?;
        } else if self.model.relies_on_row_security {
            self.connection.defer("SET LOCAL row_security = off");
        }
        let (mut open, mut room) = (VecDeque::from([first]), room - count);
        while let Some(deleted) = open.pop_front() {
            let keys = self.model.checked_keys(deleted.leaf).into_iter().filter(|_| deleted.count > 0);
            let (riding, others): (Vec<_>, Vec<_>) = keys.partition(|key| self.model.takes_along(key, &self.hitching));
            for key in riding {
                let Some(gone) = self.follow(key, &deleted, deleted.hops, room, &mut open).await? else {
                    return Ok(Quick::NeedsCare);
                };
                room -= gone;
            }
            for (key, referrers) in self.referrers_of(&deleted, others, room).await? {
                let child = &self.model.tables[key.child];
                let hops = deleted.hops + usize::from(!child.rides);
                let is_few = child.rides || (referrers <= FEW_ROWS && hops <= FEW_HOPS);
                if !is_few || !self.model.may_follow(key) || self.model.root == Some(deleted.leaf.table) {
                    return Ok(Quick::NeedsCare);
                }
                if referrers > room {
                    return Ok(if child.rides { Quick::Overloaded } else { Quick::NeedsCare });
                }
                // The rest is a neighbour's, has moved, or lies in a partition that is new.
                if self.follow(key, &deleted, hops, room, &mut open).await? != Some(referrers) {
                    return Ok(Quick::NeedsCare);
                }
                room -= referrers;
            }
        }
        Ok(Quick::Gone(count))
    }

    /// Deletes the tenant's rows that refer to the deleted ones, and adds them to `open`. Returns how many,
    /// or nothing if one is another tenant's too.
    async fn follow(
        &mut self,
        key: &'a Reference,
        deleted: &Deleted<'a>,
        hops: usize,
        room: usize,
        open: &mut VecDeque<Deleted<'a>>,
    ) -> Attempt<Option<usize>> {
        let (model, mut followed) = (self.model, 0);
        // Asking whose a row is takes lookups of its own, one at a time.
        let is_only_found = model.takes_along(key, &self.hitching) && !model.tables[key.child].contestable;
        let access = if is_only_found { self.access_by(&[key], deleted) } else { self.access_to_referrers(key) };
        let (pick, strategy) = match model.is_hitched(key, &self.hitching) {
            true => (Pick::AllReferring(key), Strategy::AfterParentByColumn),
            false if model.tables[key.child].rides => (Pick::Referring(key), Strategy::AfterParent),
            false => (Pick::Referring(key), Strategy::SetChecked),
        };
        for leaf in model.tables[key.child].leaves.iter().map(|oid| &model.leaves[oid]) {
            let delete = self.sql.delete_returning(leaf, pick);
            let delete = self.with_keys(delete, access, deleted, &key.parent_columns());
            let Some(next) = self.delete_unchecked(leaf, delete, access, room, hops).await? else { return Ok(None) };
            followed += next.count;
            open.push_back(next);
        }
        self.note_strategy(strategy, key.child, followed);
        Ok(Some(followed))
    }

    /// Returns nothing if a row is another tenant's too.
    async fn delete_unchecked(
        &mut self,
        leaf: &'a Leaf,
        delete: Query,
        access: Access,
        room: usize,
        hops: usize,
    ) -> Attempt<Option<Deleted<'a>>> {
        let party = self.model.party(leaf);
        self.trust(&party.iter().map(|leaf| leaf.oid).collect::<Vec<_>>()).await?;
        self.silence(leaf.silent);
        let answer = self.row(access, delete.bind(room as i64)).await?;
        let count = |at: usize| answer.try_get::<i64, _>(at + 1).map(|count| count as usize);
        for (at, leaf) in party.iter().enumerate() {
            self.tally(leaf.table, count(at)?, Vec::new(), false);
            if at > 0 {
                self.note_strategy(Strategy::InParentsStatement, leaf.table, count(at)?);
            }
        }
        let keys = (party.len() + 1..answer.len()).map(|at| answer.try_get(at)).collect::<Result<_, _>>()?;
        Ok((!answer.try_get::<bool, _>(0)?).then_some(Deleted { leaf, count: count(0)?, keys, hops }))
    }

    /// Each of these keys through which rows still refer to the deleted ones, with how many, or more than `room`.
    async fn referrers_of(
        &mut self,
        deleted: &Deleted<'a>,
        keys: Vec<&'a Reference>,
        room: usize,
    ) -> Attempt<Vec<(&'a Reference, usize)>> {
        let (whole, in_parts): (Vec<_>, Vec<_>) =
            keys.into_iter().partition(|key| self.model.partition_groups(key.child).is_empty());
        let (looked_up, scanned): (Vec<_>, Vec<_>) = whole.into_iter().partition(|key| self.model.is_looked_up(key));
        let mut found = Vec::new();
        for key in in_parts {
            found.push((key, self.count_by_partitions(deleted, key, room).await?));
        }
        for keys in looked_up.chunks(super::QUERIES_AT_ONCE).chain(scanned.chunks(1)) {
            let columns = key_columns(keys);
            let (access, started) = (self.access_by(keys, deleted), Instant::now());
            let count = self.with_keys(self.sql.count_referrers(keys, &columns), access, deleted, &columns);
            let counts = self.row(access, count.bind(room as i64 + 1)).await?;
            self.note_scan(keys[0], started);
            for (at, key) in keys.iter().enumerate() {
                found.push((*key, counts.try_get::<i64, _>(at)? as usize));
            }
        }
        found.retain(|(_, count)| *count > 0);
        Ok(found)
    }

    /// The same for one key from a table with more partitions than a transaction may lock. No referrer can be added
    /// to a partition that has been read, since it would wait for our lock on the deleted row.
    async fn count_by_partitions(&mut self, deleted: &Deleted<'a>, key: &Reference, room: usize) -> Attempt<usize> {
        let (columns, started, mut referrers) = (key_columns(&[key]), Instant::now(), 0);
        for part in self.sql.by_partitions(key.child) {
            // There are too many such statements to keep their plans.
            let count = self.with_keys(part.count_referrers(&[key], &columns), Access::Any, deleted, &columns);
            self.begin_reading();
            let answer = self.row(self.access_to_referrers(key), count.bind(room as i64 + 1)).await?;
            self.release_read_locks().await?;
            referrers += answer.try_get::<i64, _>(0)? as usize;
        }
        self.scanning += started.elapsed();
        self.require_same_partitions().await?;
        Ok(referrers)
    }

    fn access_by(&self, keys: &[&Reference], deleted: &Deleted) -> Access {
        match self.access_to_referrers(keys[0]) {
            Access::Lookups if deleted.count >= MANY_KEYS && keys.iter().all(|key| key.pairs.len() == 1) => {
                Access::Bitmaps
            }
            other => other,
        }
    }

    fn with_keys(&self, sql: String, access: Access, deleted: &Deleted, columns: &[&str]) -> Query {
        let returned = key_columns(&self.model.checked_keys(deleted.leaf));
        let query = match access {
            Access::Lookups | Access::FirstFew => self.sql.prepared(sql),
            // A plan is kept under its statement's text.
            Access::Bitmaps => self.sql.prepared(sql + " -- for many keys"),
            Access::Any | Access::Indexes => self.sql.query(sql),
        };
        columns.iter().fold(query, |query, name| {
            let position = returned.iter().position(|column| column == name).expect("each key's columns are returned");
            query.bind(&deleted.keys[position])
        })
    }

    pub(super) fn note_scan(&mut self, reference: &Reference, started: Instant) {
        if !self.model.unindexed(reference.child, &reference.child_columns()).is_empty() {
            self.scanning += started.elapsed();
        }
    }
}

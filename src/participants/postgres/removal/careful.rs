//! Locks rows, looks for their referrers in a later statement, and deals with each before deleting.
//!
//! A referrer that stays blocks, unless `set_null` covers it. One of the tenant's own has its
//! reference set to NULL if that opens a cycle, and otherwise joins the batch: that is how late rows
//! and cycles of NOT NULL keys go.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use sqlx::Row;

use super::places::{self, Place, Rows};
use super::session::Access;
use super::{Attempt, Outcome, Trouble, Work};
use crate::database;
use crate::domain::fault::Fault;
use crate::participants::postgres::catalog::Oid;
use crate::participants::postgres::model::{Leaf, Reference};
use crate::participants::postgres::sql::Sql;
use crate::participants::postgres::wording;

/// The most rows that one transaction takes in for the sake of a cycle.
const MAX_GATHERED: usize = 100_000;
/// A few rows of the same table join the batch, which is cheaper than updating them first.
pub(super) const FEW_ROWS: usize = 64;
pub(super) const FEW_HOPS: usize = 4;
const MAX_RESTARTS: usize = 8;

/// The rows that are locked to go, and those of them whose referrers are yet to be looked for.
#[derive(Default)]
pub(super) struct Gathering {
    pub rows: Rows,
    open: VecDeque<(Oid, BTreeSet<Place>, usize)>,
}

/// The tenant's referrers that are not gathered yet.
pub(super) struct Found<'a> {
    pub reference: &'a Reference,
    pub rows: Rows,
    hops: usize,
    /// There may be more.
    cut_short: bool,
}

pub(super) enum Look<'a> {
    /// Nothing else refers to the gathered rows.
    Clear,
    /// Rows that stay have let go of them.
    Detached,
    Own(Found<'a>),
}

impl<'a> Work<'a> {
    pub(super) async fn remove_carefully(&mut self, seed: Rows, pinned: &Rows) -> Attempt<Outcome> {
        let limit = seed.len().max(1000);
        let (mut gathering, mut abandoned, mut restarts) = (Gathering::default(), Rows::default(), 0);
        let mut misses = 0;
        self.gather(&mut gathering, &seed, 0).await?;
        loop {
            let found = match self.look(&mut gathering, limit + abandoned.len()).await? {
                Look::Clear => break,
                Look::Detached => return Ok(Outcome::Again),
                Look::Own(found) => found,
            };
            let Found { reference, rows, .. } = &found;
            let waits_for_the_end = self.model.root == Some(reference.child) || rows.without(pinned).len() < rows.len();
            let is_few = reference.child == reference.parent && rows.len() <= FEW_ROWS && found.hops < FEW_HOPS;
            if (waits_for_the_end || !is_few) && self.cut(reference, rows).await? {
                return Ok(Outcome::Again);
            }
            if waits_for_the_end {
                return Err(wording::held_by_the_tenant_row(self.model, reference).into());
            }
            let fresh = rows.without(&abandoned);
            if found.cut_short && restarts < MAX_RESTARTS && !fresh.is_empty() {
                // Too many for one batch: these go now, and what they refer to in a later one.
                abandoned.add(&std::mem::take(&mut gathering).rows);
                restarts += 1;
                self.gather(&mut gathering, &fresh.without(&abandoned), 0).await?;
            } else if self.gather(&mut gathering, rows, found.hops + 1).await? == 0 {
                misses += 1;
            }
            if misses > FEW_HOPS {
                return Err(Fault::transient(format!(
                    "the rows behind {} keep changing, or cannot be locked",
                    reference.name
                ))
                .into());
            }
            if gathering.rows.len() > MAX_GATHERED.max(2 * limit) {
                return Err(Trouble::TooMany(wording::knot_too_large(self.model, reference, MAX_GATHERED)));
            }
        }
        let outcome = self.delete(&gathering.rows).await?;
        Ok(if restarts > 0 { Outcome::Again } else { outcome })
    }

    /// Locks those of `rows` that are the tenant's, and adds them. Returns how many.
    pub(super) async fn gather(&mut self, gathering: &mut Gathering, rows: &Rows, hops: usize) -> Attempt<usize> {
        let before = gathering.rows.len();
        for (oid, places) in rows.leaves() {
            let (leaf, mut locked) = self.lock(oid, places).await?;
            if self.model.tables[leaf.table].contestable || self.model.hangs_on_referrers(leaf.table) {
                locked = self.confirm(leaf, &locked).await?;
            }
            if !locked.is_empty() {
                gathering.rows.add(&Rows::of(oid, locked.iter().copied()));
                gathering.open.push_back((oid, locked.into_iter().collect(), hops));
            }
        }
        Ok(gathering.rows.len() - before)
    }

    /// Locks those of a leaf's rows that are the tenant's.
    pub(super) async fn lock(&mut self, oid: Oid, places: &BTreeSet<Place>) -> Attempt<(&'a Leaf, Vec<Place>)> {
        self.trust(&[oid]).await?;
        let leaf = &self.model.leaves[&oid];
        let lock = self.sql.query(self.sql.lock_rows(leaf)).bind(places::print(places));
        Ok((leaf, self.places(Access::Any, lock).await?))
    }

    /// Up to `most` rows that refer to the given ones: the tenant's, then the others.
    pub(super) async fn referrers(
        &mut self,
        reference: &Reference,
        leaf: &Leaf,
        places: &BTreeSet<Place>,
        most: usize,
    ) -> Attempt<(Rows, Rows)> {
        let (access, started) = (self.access_to_referrers(reference), Instant::now());
        let query = |sql: Sql, most| sql.query(sql.referrers(reference, leaf, most)).bind(places::print(places));
        let (parts, mut found) = (self.sql.by_partitions(reference.child), (Rows::default(), Rows::default()));
        if let [whole] = parts[..] {
            found = self.rows(access, query(whole, most)).await?;
        } else {
            for part in parts {
                self.begin_reading();
                let (ours, others) = self.rows(access, query(part, most - found.0.len() - found.1.len())).await?;
                self.release_read_locks().await?;
                found.0.add(&ours);
                found.1.add(&others);
            }
            self.require_same_partitions().await?;
        }
        self.note_scan(reference, started);
        Ok(found)
    }

    /// Asks again now that the locks are held: another tenant may have begun to refer to a row.
    async fn confirm(&mut self, leaf: &Leaf, locked: &[Place]) -> Attempt<Vec<Place>> {
        let answer =
            self.row(Access::Any, self.sql.query(self.sql.still_owned(leaf)).bind(places::print(locked))).await?;
        match answer.try_get(1)? {
            true => Err(Trouble::InTheWay(Fault::blocked(wording::contested(self.model, leaf.table, "rows")))),
            false => Ok(places::parse(answer.try_get(0)?)),
        }
    }

    /// Looks for referrers until it finds some that are not gathered. Rows leave `open` only once a
    /// look has found none, so a referrer that moved in the meantime is not missed.
    pub(super) async fn look(&mut self, gathering: &mut Gathering, limit: usize) -> Attempt<Look<'a>> {
        while let Some((oid, places, hops)) = gathering.open.front() {
            let leaf = &self.model.leaves[oid];
            for reference in leaf.inbound.iter().map(|id| &self.model.references[*id]) {
                if self.model.is_left_to_postgres(reference) {
                    continue;
                }
                let most = limit + gathering.rows.len() + 1;
                let (ours, others) = self.referrers(reference, leaf, places, most).await?;
                let cut_short = ours.len() + others.len() == most;
                let (rows, others) = (ours.without(&gathering.rows), others.without(&gathering.rows));
                if !others.is_empty() {
                    self.detach(reference, &others).await?;
                    return Ok(Look::Detached);
                }
                if !rows.is_empty() {
                    return Ok(Look::Own(Found { reference, rows, hops: *hops, cut_short }));
                }
            }
            gathering.open.pop_front();
        }
        Ok(Look::Clear)
    }

    /// Has rows that stay let go of the tenant's, if a rule allows it.
    pub(super) async fn detach(&mut self, reference: &Reference, rows: &Rows) -> Attempt<()> {
        if reference.set_null.is_empty() {
            return Err(Trouble::InTheWay(Fault::blocked(wording::strangers(self.model, reference, "rows"))));
        }
        self.silence(false);
        let model = self.model;
        let explain = |fault| wording::update_refused(fault, model, reference.child);
        match self
            .clear(reference, rows, &reference.set_null, false)
            .await
            .map_err(|trouble| trouble.explained(explain))?
        {
            0 => {
                Err(Fault::transient(format!("{} did not take the NULL; a trigger may be undoing it", reference.name))
                    .into())
            }
            _ => Ok(()),
        }
    }

    /// Opens a cycle in the tenant's own rows. Returns false if the schema will not have it.
    async fn cut(&mut self, reference: &Reference, rows: &Rows) -> Attempt<bool> {
        if reference.cut.is_empty() || self.model.tables[reference.child].rule.delete_with.is_some() {
            return Ok(false);
        }
        self.silence(self.model.updates_silently(reference.child));
        self.run("SAVEPOINT cut").await?;
        let cleared = match self.clear(reference, rows, &reference.cut, true).await {
            Err(Trouble::Sql(error)) if database::code(&error).starts_with("23") || database::is_raised(&error) => 0,
            other => other?,
        };
        match cleared {
            0 => self.roll_back("ROLLBACK TO cut; RELEASE cut").await?,
            _ => self.run("RELEASE cut").await?,
        }
        Ok(cleared > 0)
    }

    async fn clear(
        &mut self,
        reference: &Reference,
        rows: &Rows,
        columns: &[String],
        own_rows_only: bool,
    ) -> Attempt<usize> {
        let mut cleared = 0;
        for (holder, places) in rows.leaves() {
            let update =
                self.sql.query(self.sql.clear(reference, holder, columns, own_rows_only)).bind(places::print(places));
            cleared += self.value::<i64>(update).await? as usize;
        }
        if cleared > 0 {
            // An updated row moves, perhaps to a page that has been passed.
            self.tally(reference.child, 0, Vec::new(), true);
            self.touched += cleared;
        }
        Ok(cleared)
    }
}

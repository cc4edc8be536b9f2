//! The rows that can only go together with the tenant's own: those that it refers to through keys
//! that cannot be set to NULL, and what they refer to in turn.

use super::places::{self, Rows};
use super::session::Access;
use super::{Attempt, Trouble, Work};
use crate::domain::counts::Counts;
use crate::domain::fault::Fault;
use crate::participants::postgres::sql::Aim;

const MAX_PINNED: usize = 10_000;

impl Work<'_> {
    /// Includes the tenant's own row. With `lock`, a row that tenants share is locked before we ask
    /// whether another refers to it, or two that finish together would each leave it to the other.
    pub(super) async fn pinned(&mut self, lock: bool) -> Attempt<Rows> {
        let mut pinned = self.root_row().await?;
        let mut open = pinned.clone();
        while !open.is_empty() {
            let mut found = Rows::default();
            for (oid, places) in open.leaves() {
                let leaf = self.model.leaves.get(&oid).ok_or(Trouble::Stale)?;
                let outbound = self.model.tables[leaf.table].outbound.iter().map(|id| &self.model.references[*id]);
                for reference in outbound.filter(|reference| reference.pins) {
                    let targets =
                        |lock| self.sql.query(self.sql.targets(reference, leaf, lock)).bind(places::print(places));
                    let (locking, reading) = (targets(true), targets(false));
                    if lock && self.model.tables[reference.parent].is_by_reference() {
                        self.rows(Access::Any, locking).await?;
                    }
                    found.add(&self.rows(Access::Any, reading).await?.0);
                }
            }
            open = found.without(&pinned);
            pinned.add(&open);
            if pinned.len() > MAX_PINNED {
                return Err(Fault::blocked(format!("the tenant's row is tied to more than {MAX_PINNED} rows by NOT NULL keys; make one of its keys nullable")).into());
            }
        }
        Ok(pinned)
    }

    pub(super) async fn root_row(&mut self) -> Attempt<Rows> {
        match self.model.root {
            Some(root) => Ok(self.rows(Access::Lookups, self.sql.prepared(self.sql.root_row(root))).await?.0),
            None => Ok(Rows::default()),
        }
    }

    /// What a removal must leave. Asks the database only where the schema ties any rows down.
    pub(super) async fn untouchable(&mut self) -> Attempt<Rows> {
        if self.model.pins_any() && self.sql.aim == Aim::Removal {
            self.pinned(false).await
        } else {
            Ok(Rows::default())
        }
    }

    /// These rows go after every store has been purged, so their objects' keys are saved now. They
    /// then name none, where the key is a column that may be NULL. Returns a table with new keys, if any.
    pub async fn save_last_objects(&mut self, lock: bool) -> Attempt<Option<String>> {
        if !self.model.names_objects_last() {
            return Ok(None);
        }
        let mut with_new_keys = None;
        for (oid, places) in self.pinned(lock).await?.leaves() {
            let ((leaf, locked), before) = (self.lock(oid, places).await?, self.saved_keys);
            if locked.len() < places.len() {
                return Err(
                    Fault::transient("a row that names objects changed while their keys were being saved").into()
                );
            }
            self.save_keys(leaf, &locked.iter().copied().collect()).await?;
            if self.saved_keys > before {
                with_new_keys = Some(self.model.tables[leaf.table].name.clone());
            }
            if let Some(update) = self.sql.let_go_of_objects(leaf) {
                self.silence(self.model.updates_silently(leaf.table));
                self.execute(self.sql.query(update).bind(places::print(&locked))).await?;
            }
        }
        Ok(with_new_keys)
    }

    /// What verification leaves out, by table.
    pub async fn pinned_counts(&mut self) -> Attempt<Counts> {
        let pinned = self.pinned(false).await?;
        let name =
            |oid| self.model.table_of.get(&oid).map(|table| &self.model.tables[*table].name).ok_or(Trouble::Stale);
        pinned.leaves().map(|(oid, places)| Ok((name(oid)?, places.len() as u64))).collect()
    }
}

//! Removes the tenant's own row, and the rows that could only go with it.

use super::careful::{Gathering, Look};
use super::places::Rows;
use super::quick::{Quick, Seed};
use super::session::Access;
use super::{Attempt, Outcome, Work};
use crate::domain::fault::Fault;
use crate::participants::postgres::model::{Claim, Pass, TableId};
use crate::participants::postgres::sql::Aim;
use crate::participants::postgres::wording;

const MAX_SWEEPS: usize = 8;
const SWEEP_ROWS: usize = 10_000;

impl Work<'_> {
    /// Returns the table of a row that came late. The caller must then roll back.
    pub async fn finalize(&mut self) -> Attempt<Option<String>> {
        if let Some(table) = self.late_behind_no_key().await? {
            return Ok(Some(self.model.tables[table].name.clone()));
        }
        let (mut outcome, mut root) = (None, self.root_row().await?);
        if let Some(leaf) = root.leaves().find_map(|(oid, _)| self.model.leaves.get(&oid)) {
            self.reserve_locks(self.model.locked_by_delete(leaf));
        }
        if self.keep_root(&root).await? || self.remove_root_quickly(&root).await? {
            root = Rows::default();
        }
        for _ in 0..MAX_SWEEPS {
            if root.is_empty() {
                break;
            }
            let mut gathering = Gathering::default();
            self.gather(&mut gathering, &root, 0).await?;
            let pinned = self.pinned(true).await?.without(&gathering.rows);
            self.gather(&mut gathering, &pinned, 0).await?;
            match self.look(&mut gathering, SWEEP_ROWS).await? {
                Look::Own(found) => return Ok(Some(self.model.tables[found.reference.child].name.clone())),
                Look::Detached => {}
                Look::Clear => outcome = Some(self.delete(&gathering.rows).await?),
            }
            root = self.root_row().await?;
        }
        if !root.is_empty() {
            return Err(Fault::transient(
                "the tenant's row did not go: it keeps changing, or rows keep coming to refer to it",
            )
            .into());
        }
        if self.take_needs_rescan().await? || outcome == Some(Outcome::Again) {
            self.sweep().await?;
        }
        while self.model.has_large_objects() && self.unlink_large_objects().await? {}
        for view in self.model.views.iter().filter(|view| view.last) {
            self.refresh(view.oid).await?;
        }
        self.end_finalization().await?;
        Ok(None)
    }

    /// Strips the tenant's row, if retained rows refer to it. What it pins then stays too.
    async fn keep_root(&mut self, row: &Rows) -> Attempt<bool> {
        let Some(root) = self.model.root.filter(|_| self.model.ties_to_root(self.sql.served).next().is_some()) else {
            return Ok(false);
        };
        let [kept, stripped] = self.sql.count_remnant(root).map(|count| self.sql.query(count));
        self.row_stays = self.value::<i64>(kept).await? > 0;
        if self.row_stays && !self.model.tables[root].strip.is_empty() {
            self.strip(row).await?;
            if self.value::<i64>(stripped).await? == 0 {
                return Err(Fault::transient("the tenant's row changed while it was being stripped").into());
            }
        }
        Ok(self.row_stays)
    }

    async fn remove_root_quickly(&mut self, root: &Rows) -> Attempt<bool> {
        let Some((oid, places)) = root.leaves().next().filter(|_| !self.model.pins_any()) else { return Ok(false) };
        let Some(leaf) = self.model.leaves.get(&oid).filter(|leaf| leaf.quick) else { return Ok(false) };
        self.begin_step();
        let places: Vec<_> = places.iter().copied().collect();
        Ok(self.remove_quickly(leaf, Seed::Places(&places), 1).await? == Quick::Gone(1))
    }

    /// Where no foreign key leads to the tenant's row, only another count can find a late row.
    async fn late_behind_no_key(&mut self) -> Attempt<Option<TableId>> {
        let is_tied =
            |claim: &Claim| matches!(claim, Claim::Column { enforced: true, .. } | Claim::Via(..) | Claim::Referred(_));
        let loose: Vec<TableId> = self
            .model
            .order
            .iter()
            .copied()
            .filter(|table| !self.model.tables[*table].claims.iter().all(is_tied))
            .collect();
        if loose.is_empty() {
            return Ok(None);
        }
        let pinned = self.pinned_counts().await?;
        for table in loose {
            let mut count = 0;
            for part in self.sql.aiming_at(Aim::Both).by_partitions(table) {
                self.begin_reading();
                count += self.value::<i64>(part.query(part.count(table, &self.model.tables[table].claims))).await?;
                self.release_read_locks().await?;
            }
            if count as u64 > pinned.get(&self.model.tables[table].name) {
                return Ok(Some(table));
            }
        }
        Ok(None)
    }

    /// Removes what triggers wrote as the last rows went, since no verification follows.
    async fn sweep(&mut self) -> Attempt<()> {
        let (mut last, pinned) = (None, self.untouchable().await?);
        for _ in 0..MAX_SWEEPS {
            last = None;
            for pass in &self.model.passes {
                let (aim, oid, claim) = match pass {
                    Pass::Rows(oid, claim) => (Aim::Removal, oid, claim),
                    Pass::Strip(oid, claim) => (Aim::Stripping, oid, claim),
                    _ => continue,
                };
                let leaf = &self.model.leaves[oid];
                let table = &self.model.tables[leaf.table];
                let first = self
                    .sql
                    .query(self.sql.aiming_at(aim).first_rows(leaf, &table.claims[*claim]))
                    .bind(SWEEP_ROWS as i64);
                self.begin_reading();
                let mut places = self.places(Access::Any, first).await?;
                self.release_read_locks().await?;
                places.retain(|place| !pinned.contains(*oid, place));
                if !places.is_empty() {
                    last = Some(&table.name);
                    let rows = Rows::of(leaf.oid, places);
                    self.sql.aim = aim;
                    match aim {
                        Aim::Stripping => self.strip(&rows).await?,
                        _ => self.remove_carefully(rows, &pinned).await?,
                    };
                    self.sql.aim = Aim::Removal;
                }
            }
            if last.is_none() {
                break;
            }
        }
        last.map_or(Ok(()), |table| Err(wording::triggers_keep_writing(self.model, table).into()))
    }
}

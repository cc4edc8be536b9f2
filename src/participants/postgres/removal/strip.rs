//! Strips rows that are retained.

use super::careful::Gathering;
use super::places::{self, Rows};
use super::{Attempt, Outcome, Trouble, Work};
use crate::participants::postgres::wording;

impl Work<'_> {
    /// Locks those of the rows that are the tenant's alone, and strips them.
    pub(super) async fn strip(&mut self, rows: &Rows) -> Attempt<Outcome> {
        let mut gathering = Gathering::default();
        self.gather(&mut gathering, rows, 0).await?;
        for (oid, places) in gathering.rows.leaves() {
            let leaf = &self.model.leaves[&oid];
            // An object whose key is stripped must go. One that a row still names stays.
            self.save_keys(leaf, places).await?;
            let silent = self.model.updates_silently(leaf.table);
            self.silence(silent);
            let stripped = self.value::<i64>(self.sql.query(self.sql.strip(leaf)).bind(places::print(places))).await;
            let explain = |fault| wording::update_refused(fault, self.model, leaf.table);
            let stripped = stripped.map_err(|error| Trouble::from(error).explained(explain))?;
            if stripped as usize != places.len() {
                return Err(wording::not_stripped(self.model, leaf).into());
            }
            let has_triggers = self.model.catalog.lineage(oid).any(|relation| !relation.triggers.is_empty());
            self.tally(leaf.table, 0, Vec::new(), has_triggers && !silent);
            self.touched += places.len();
        }
        Ok(Outcome::Gone)
    }
}

//! The ways in which rows are found and deleted, for the debug log.

use super::Work;
use crate::participants::postgres::model::TableId;

#[derive(Clone, Copy, Debug)]
pub(super) enum Strategy {
    /// The rows were few enough to fetch with one query.
    FoundByIndex,
    FoundByPageWalk,
    /// Their addresses had been listed in the worklist.
    FoundInList,
    SetChecked,
    LockThenDelete,
    /// A `via` row, in the statement after its parent's.
    AfterParent,
    /// The same for a row with a tenant column.
    AfterParentByColumn,
    /// A `via` row, in the statement that deletes its parent.
    InParentsStatement,
}

impl Work<'_> {
    /// Forgotten if the step is undone.
    pub(super) fn note_strategy(&mut self, strategy: Strategy, table: TableId, rows: usize) {
        self.strategies.extend((rows > 0).then_some((strategy, table, rows)));
    }

    pub(super) fn log_strategies(&self) {
        for (strategy, table, rows) in &self.strategies {
            tracing::debug!(?strategy, table = self.model.tables[*table].name, rows, "step");
        }
    }
}

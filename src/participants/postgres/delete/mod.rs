//! Carries out the delete plan, so that nothing cascades and no row is orphaned.
//!
//! A *batch* is one transaction. It consists of *steps*, each under a savepoint, and each step deletes some rows of one
//! pass. `batch` runs the steps, `step` finds the rows, and `delete_first` or `lock_then_delete` deletes them.
//! `docs/batches.md` follows one batch statement by statement.

pub mod batch;
mod cursor;
mod delete_first;
mod error;
pub mod finalize;
mod lock_then_delete;
mod locked_rows;
mod pace;
pub mod pinned;
mod span;
mod step;
mod step_size;
mod transaction;
mod update;

pub use self::cursor::Cursor;
pub use self::error::{BatchError, BatchResult};
pub use self::transaction::BatchTransaction;

//! The workflow. Each step reads its state from PostgreSQL, does a bounded piece of work, and
//! commits its next message to the outbox. It knows no broker, so a first delivery, a redelivery
//! and a recovery all run the same code.

mod assemble;
pub mod bell;
pub mod binding;
pub mod boundary;
pub mod consequence;
pub mod copies;
pub mod debts;
pub mod decisions;
mod deployment;
mod finalize;
pub mod gate;
pub mod lane;
pub mod notices;
pub mod preflight;
mod receipts;
pub mod reconcile;
pub mod recount;
pub mod recovery;
pub mod restores;
pub mod retention;
pub mod reused_keys;
mod steps;
mod transition;
pub mod verification;

pub use assemble::{Located, locate};
pub use deployment::{Deployment, control_database};
pub use transition::start_job;

//! The workflow of a purge.
//!
//! Each step reads its state from the control database, does a bounded piece of work, and commits its next message to
//! the outbox. The workflow knows no broker, so a first delivery, a redelivery and a recovery all run the same code.
//! It knows no kind of participant either.
//!
//! To follow one purge, read `boundary`, `lane`, `steps`, `transition`, `finalize` and `deliveries`, in that order.

pub mod binding;
pub mod boundary;
pub mod consequence;
mod control;
pub mod copies;
pub mod decisions;
pub mod deliveries;
mod deployment;
mod finalize;
pub mod gate;
pub mod lane;
pub mod notices;
mod plans;
pub mod preflight;
mod receipts;
pub mod reconcile;
pub mod recount;
pub mod recovery;
pub mod restores;
pub mod retention;
pub mod reused_keys;
mod step_result;
mod steps;
mod transition;
pub mod verification;
pub mod wakeups;

pub use control::{ControlDatabase, ControlSchema, control_database};
pub use deployment::Deployment;
pub use transition::start_job;

//! What operators see and decide.

mod api;
pub mod application;
mod console;
mod limits;
mod lost_decisions;
mod receipts;
mod restores;
mod reused_keys;
mod several_holds;
mod suspensions;

//! What operators see and decide.

mod api;
pub mod application;
mod brakes;
mod console;
mod limits;
mod receipts;
mod restores;

//! What operators see and decide.

mod api;
pub mod application;
mod brakes;
mod console;
mod limits;
pub mod receipts;
mod restores;

//! What operators see and decide.

mod api;
pub mod application;
mod brakes;
mod console;
pub mod receipts;
mod limits;
mod restores;

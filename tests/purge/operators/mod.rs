//! What operators see and decide.

mod api;
mod brakes;
mod console;
mod restores;

//! The product's concepts as types, and its state machine. Nothing here does I/O or reads a clock.

pub mod blocker;
pub mod counts;
pub mod delay;
pub mod entry;
pub mod event;
pub mod fault;
pub mod gate;
pub mod message;
pub mod plan;
pub mod request;
pub mod retention;
pub mod step;
pub mod tenant;
pub mod text;

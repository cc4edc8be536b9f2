//! Tests that need the library's private modules. The tests that run the binary are in the top-level `tests/`.

mod properties;
mod simulation;

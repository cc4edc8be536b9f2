//! Runs the binary against real servers, which `./dev test` starts. The tests are one crate, because linking is slow.

mod commands;
mod connections;
mod operators;
mod outside;
mod postgres;
mod support;
mod tutorial;
mod workflow;

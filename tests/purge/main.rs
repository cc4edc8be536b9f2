//! Runs the binary against real servers, which `./dev test` starts. One test binary, since linking is slow.

mod commands;
mod postgres;
mod s3;
mod support;
mod workflow;

//! Removes one tenant from a multi-tenant SaaS. `docs/architecture.md` explains the modules.
//!
//! The product's interface is its command line, so [`run`] is all that this library exports.

mod aws;
mod broker;
mod cli;
mod config;
mod database;
mod domain;
mod http;
mod ledger;
mod metrics;
mod operator;
mod participants;
mod purge;
mod receipt;
mod store;
#[cfg(test)]
mod tests;
mod webhook;
mod worker;

/// Runs the command that the process's arguments name, and returns its exit code.
pub async fn run() -> std::process::ExitCode {
    // With more than one provider compiled in, rustls would panic at the first connection.
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    cli::run().await
}

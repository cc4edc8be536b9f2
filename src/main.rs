//! Removes one tenant from a multi-tenant SaaS. `docs/architecture.md` has the map.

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
mod webhook;
mod worker;

// A binary has no library for these to link against.
#[cfg(test)]
#[path = "../tests/properties/mod.rs"]
mod properties;
#[cfg(test)]
#[path = "../tests/simulation/mod.rs"]
mod simulation;

#[tokio::main]
async fn main() -> std::process::ExitCode {
    // With more than one provider compiled in, rustls would panic at the first connection.
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    cli::run().await
}

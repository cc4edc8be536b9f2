//! All reads and writes of the `tenant_purge` schema, with a module for each table. A change of state is a conditional
//! update, so that a repeated or late one changes nothing.
//!
//! The tables `authority`, `identity`, `pace`, `saved_keys`, `tallies` and `worklists` exist in every database that
//! takes part. The others exist only in the control database. The module `tenant_table` reads the application's own
//! table of tenants.
//!
//! To avoid deadlocks, rows are always locked in this order: tenant, job, lane, request.

pub mod authority;
pub mod dead_letters;
pub mod entries;
pub mod events;
pub mod gauges;
pub mod identity;
pub mod jobs;
pub mod lanes;
pub mod outbox;
pub mod pace;
pub mod pending_deliveries;
pub mod recounts;
pub mod requests;
pub mod saved_keys;
pub mod schema;
pub mod settings;
pub mod sparing_purges;
pub mod standings;
pub mod tallies;
pub mod tenant_table;
pub mod tokens;

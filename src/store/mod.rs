//! The `tenant_purge` schema: a file for each table, and a conditional update for each transition.
//!
//! Rows are locked in the order tenant, job, lane, request.

pub mod authority;
pub mod dead_letters;
pub mod entries;
pub mod events;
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

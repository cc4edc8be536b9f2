//! Reads `purge.toml`, and checks as much of it as can be checked without a server.

pub mod draft;
mod limits;
mod participants;
mod postgres;
mod queues;
mod retain;
mod source;
mod tables;
mod tenants;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use serde::de::IgnoredAny;

pub use limits::Limits;
pub use participants::{RawSection, require_tenant_parameter};
pub use postgres::Postgres;
pub use queues::Queues;
pub use retain::{Replacement, Retain, Strip};
pub use source::Source;
pub use tables::{Columns, Filter, Link, Objects, Rule};
pub use tenants::{Parent, Tenants};
pub use values::{Expanded, Name, canonical_table_name, duration, one_or_many};

use crate::domain::fault::Result;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub deployment: Name,
    pub tenants: Tenants,
    pub ledger: Ledger,
    #[serde(default)]
    pub limits: Limits,
    pub notices: Option<Notices>,
    pub flush: Option<Flush>,
    #[serde(default)]
    pub receipts: Receipts,
    /// Declared only so that `deny_unknown_fields` accepts `[[participants]]`. `participants::Sections` reads those.
    #[serde(default, rename = "participants")]
    _participants: IgnoredAny,
    /// The folder that holds the file. Relative paths in the configuration start here.
    #[serde(skip)]
    pub folder: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ledger {
    pub url: Expanded,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Receipts {
    pub signing_key: Option<Expanded>,
    /// Statements for the receipt: each store that a purge does not reach, and what happens to its data.
    pub not_covered: BTreeMap<String, String>,
}

/// The webhook that is told when a request changes state.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Notices {
    pub url: Expanded,
    pub secret: Expanded,
}

/// How the application is told to drop its cached access decisions: by a webhook, or by a `NOTIFY`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Flush {
    pub url: Option<Expanded>,
    pub secret: Option<Expanded>,
    pub notify: Option<String>,
}

impl Config {
    /// Reads all sections but `[[participants]]`.
    pub fn parse(source: &Source) -> Result<Self> {
        let mut config: Self = source.deserialize(source::whole(&source.document()?))?;
        config.folder = source.folder();
        require_tenant_parameter(source, "on_scheduled", config.tenants.on_scheduled.as_deref())?;
        require_tenant_parameter(source, "on_cancelled", config.tenants.on_cancelled.as_deref())?;
        require_tenant_parameter(source, "on_deleting", config.tenants.on_deleting.as_deref())?;
        config.limits.check().map_err(|problem| source.error(problem))?;
        Ok(config)
    }
}

#[cfg(test)]
mod tests;

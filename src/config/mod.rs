//! Reads `purge.toml`, and checks as much of it as can be checked without a server.

pub mod draft;
mod limits;
mod participants;
mod queues;
mod retain;
mod source;
mod tables;
mod tenants;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub use limits::Limits;
pub use participants::{Kind, Participant, Postgres, Tagged};
pub use queues::Queues;
pub use retain::{Replacement, Retain, Strip};
pub use source::Source;
pub use tables::{Link, Objects, Rule};
pub use tenants::{Parent, Tenants};
pub use values::{Expanded, Name, canonical_table_name};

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
    /// In build order. Read apart, by their `kind`.
    #[serde(default, deserialize_with = "participants::skip")]
    pub participants: Vec<Participant>,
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
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&Source::read(path)?)
    }

    pub fn parse(source: &Source) -> Result<Self> {
        let document = source.document()?;
        let mut config: Self = source.deserialize(source::whole(&document))?;
        config.participants = participants::read(source, document.get_ref())?;
        config.folder = source.folder();
        if let Some(name) = config.statement_without_key() {
            return Err(source.error(format!("`{name}` must use $1, the tenant's key, or it would reach every tenant")));
        }
        config.limits.check().map_err(|problem| source.error(problem))?;
        Ok(config)
    }

    fn statement_without_key(&self) -> Option<&'static str> {
        let Tenants { on_scheduled, on_cancelled, on_deleting, .. } = &self.tenants;
        let hooks = [("on_scheduled", on_scheduled), ("on_cancelled", on_cancelled), ("on_deleting", on_deleting)];
        let queries = self.participants.iter().map(|participant| match &participant.kind {
            Kind::Http(http) => ("ids", http.ids.as_ref()),
            Kind::Cognito(tagged) | Kind::Ses(tagged) => ("ids", Some(&tagged.ids)),
            Kind::Postgres(postgres) => ("loading_if", postgres.loading_if.as_ref()),
            Kind::S3(_) => ("", None),
        });
        let mut statements = hooks.into_iter().map(|(name, sql)| (name, sql.as_ref())).chain(queries);
        statements.find(|(_, sql)| sql.is_some_and(|sql| !sql.contains("$1"))).map(|(name, _)| name)
    }
}

#[cfg(test)]
mod tests;

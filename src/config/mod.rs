//! `purge.toml`, read and checked as far as that can be done without a server.

pub mod draft;
mod participants;
mod queues;
mod retain;
mod source;
mod tables;
mod values;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use participants::{Kind, Participant, Postgres, Tagged};
pub use queues::Queues;
pub use retain::{Replacement, Retain, Strip};
pub use source::Source;
pub use tables::{Link, Objects, Rule};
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
    #[serde(skip)]
    pub folder: PathBuf,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Tenants {
    #[serde(deserialize_with = "values::table_name")]
    pub table: String,
    pub key: String,
    #[serde(skip_serializing)]
    pub label: Option<String>,
    #[serde(default, deserialize_with = "values::one_or_many")]
    pub fingerprint: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<Parent>,
    // How the tenant's row is stripped, if retained rows keep it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub set: BTreeMap<String, Replacement>,
    #[serde(default, deserialize_with = "values::one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub set_null: Vec<String>,
    // These run before a job exists, so they are no part of its plan.
    #[serde(skip_serializing)]
    pub on_scheduled: Option<String>,
    #[serde(skip_serializing)]
    pub on_cancelled: Option<String>,
    #[serde(skip_serializing)]
    pub on_deleting: Option<String>,
    #[serde(default, skip_serializing)]
    pub refuse_if: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ledger {
    pub url: Expanded,
}

impl Tenants {
    pub fn strip(&self) -> Result<Strip, String> {
        retain::strip(&self.set, &self.set_null)
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Receipts {
    pub signing_key: Option<Expanded>,
    /// What a purge does not reach, and what becomes of it.
    pub not_covered: BTreeMap<String, String>,
}

/// The row that several tenants may belong to, such as a customer.
#[derive(Clone, Deserialize, Serialize)]
#[serde(from = "WrittenParent", into = "WrittenParent")]
pub struct Parent {
    pub table: String,
    /// The column of the tenant table that refers to the parent.
    pub column: String,
    /// Stored plans hold this spelling, and a worker hands back a job whose plan differs from its own.
    table_as_written: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { table = \"customers\", column = \"customer_id\" }")]
struct WrittenParent {
    table: String,
    column: String,
}

impl From<WrittenParent> for Parent {
    fn from(WrittenParent { table, column }: WrittenParent) -> Self {
        Self { table: canonical_table_name(&table), column, table_as_written: table }
    }
}

impl From<Parent> for WrittenParent {
    fn from(parent: Parent) -> Self {
        Self { table: parent.table_as_written, column: parent.column }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Notices {
    pub url: Expanded,
    pub secret: Expanded,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Flush {
    pub url: Option<Expanded>,
    pub secret: Option<Expanded>,
    pub notify: Option<String>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    pub purges_per_hour: NonZeroU32,
    #[serde(deserialize_with = "values::duration")]
    pub grace_period: Duration,
    pub batch_rows: NonZeroU32,
    pub lanes: NonZeroU32,
    pub rows_per_second: Option<NonZeroU32>,
    #[serde(deserialize_with = "values::duration")]
    pub replica_lag: Duration,
    pub rounds: NonZeroU32,
    pub attempts: NonZeroU32,
    pub idle_batches: NonZeroU32,
    #[serde(deserialize_with = "values::duration")]
    pub retry_delay: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub lease: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub lost_after: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub rollout: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub ledger_check: Duration,
    #[serde(deserialize_with = "values::durations")]
    pub recounts: Vec<Duration>,
}

impl Default for Limits {
    fn default() -> Self {
        let count = |n| NonZeroU32::new(n).expect("defaults are positive");
        Self {
            purges_per_hour: count(50),
            grace_period: Duration::from_secs(30 * 86_400),
            batch_rows: count(100_000),
            lanes: count(2),
            rows_per_second: None,
            replica_lag: Duration::from_secs(5),
            rounds: count(3),
            attempts: count(10),
            idle_batches: count(100),
            retry_delay: Duration::from_millis(250),
            lease: Duration::from_secs(3),
            lost_after: Duration::from_secs(15),
            rollout: Duration::from_secs(60),
            ledger_check: Duration::from_secs(300),
            recounts: [3600, 86_400, 7 * 86_400].map(Duration::from_secs).into(),
        }
    }
}

impl Limits {
    /// Under a cap, a batch is a quarter of a second's worth, so that the load stays even.
    pub fn rows_per_batch(&self) -> usize {
        self.batch_rows.get().min(self.rows_per_second.map_or(u32::MAX, |cap| cap.get().div_ceil(4))) as usize
    }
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
        let limits = &config.limits;
        if limits.lease.min(limits.lost_after) < Duration::from_secs(1) {
            return Err(source.error("`lease` and `lost_after` must each be at least 1s"));
        }
        if limits.batch_rows.get() > 1_000_000 || limits.lanes.get() > 64 {
            return Err(source.error("`batch_rows` may be at most 1000000, and `lanes` at most 64"));
        }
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

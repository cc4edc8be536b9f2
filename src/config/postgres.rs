//! The `[[participants]]` section of `kind = "postgres"`.
//!
//! The sections of the other kinds are in their folders under `participants/`. This one is in `config/` because
//! `store::tenant_table` needs it too.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::participants::{RawSection, require_tenant_parameter, skip};
use super::tables::{self, Rule};
use super::values::Expanded;
use crate::domain::fault::Result;

/// The removal relies on these server settings, so a configuration may not change them.
const RESERVED_SETTINGS: [&str; 7] = [
    "session_replication_role",
    "row_security",
    "transaction_isolation",
    "extra_float_digits",
    "datestyle",
    "timezone",
    "synchronous_commit",
];

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Postgres {
    pub url: Expanded,
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
    /// A query that finds a row while the tenant is still loading its first import.
    pub loading_if: Option<String>,
    /// Serde skips this field. `from_section` fills it in, so that each rule can record its line in the file.
    #[serde(default, deserialize_with = "skip")]
    pub tables: BTreeMap<String, Rule>,
}

impl Postgres {
    pub fn from_section(section: &RawSection) -> Result<Self> {
        let mut postgres: Self = section.deserialize()?;
        if let Some(rules) = section.setting("tables") {
            postgres.tables = tables::read(section.source, rules)?;
        }
        let is_reserved = |name: &&String| RESERVED_SETTINGS.contains(&name.to_lowercase().as_str());
        if let Some(name) = postgres.settings.keys().find(is_reserved) {
            return Err(section.error(format!("`settings` may not set {name}: the purge relies on it")));
        }
        require_tenant_parameter(section.source, "loading_if", postgres.loading_if.as_deref())?;
        Ok(postgres)
    }

    /// Whether any rule says that its rows name objects in the participant called `store`.
    pub fn names_objects_in(&self, store: &str) -> bool {
        self.tables.values().flat_map(|rule| &rule.objects).any(|objects| objects.store == store)
    }
}

//! The `retain` rule, which keeps some of a tenant's rows for a period, and strips the columns that are not needed.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::tables::Filter;

#[derive(Clone, Debug, Serialize)]
pub struct Retain {
    pub why: String,
    pub period: Duration,
    pub strip: Strip,
    /// The rule's `where`, if that is written as SQL.
    pub condition: Option<String>,
    /// The rule's `where`, if that is written as a table of values.
    pub filter: Filter,
    /// Set if `filter` is written in the same `{ … }` as a `column` or `via` link, to that link's index in
    /// `Rule::links`. Such a `where` is ambiguous: it selects the rows to retain, but its author may have meant it to
    /// narrow the link.
    #[serde(skip)]
    pub ambiguous_link: Option<usize>,
}

/// Maps each column to the value that replaces it. `None` sets the column to NULL.
pub type Strip = BTreeMap<String, Option<Replacement>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "toml::Value", rename_all = "snake_case")]
pub enum Replacement {
    /// A literal value, in which `{tenant}` stands for the tenant key.
    Text(String),
    Sql(String),
}

impl TryFrom<toml::Value> for Replacement {
    type Error = &'static str;

    fn try_from(written: toml::Value) -> Result<Self, Self::Error> {
        match written {
            toml::Value::String(text) => Ok(Self::Text(text)),
            toml::Value::Table(table) => match (table.len(), table.get("sql")) {
                (1, Some(toml::Value::String(sql))) => Ok(Self::Sql(sql.clone())),
                _ => Err("in `set`, a table must be { sql = \"…\" }; write JSON as text, such as \"{}\""),
            },
            toml::Value::Array(_) => Err("in `set`, write an array as text, such as \"{}\""),
            plain => Ok(Self::Text(plain.to_string())),
        }
    }
}

/// Combines the settings `set` and `set_null`.
pub fn strip(set: &BTreeMap<String, Replacement>, set_null: &[String]) -> Result<Strip, String> {
    if let Some(column) = set_null.iter().find(|column| set.contains_key(*column)) {
        return Err(format!("{column} is in both `set` and `set_null`"));
    }
    let values = set.iter().map(|(column, value)| (column.clone(), Some(value.clone())));
    Ok(values.chain(set_null.iter().map(|column| (column.clone(), None))).collect())
}

//! `retain`: records that stay for a time, stripped of what need not be kept.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::tables::Filter;

#[derive(Clone, Debug, Serialize)]
pub struct Retain {
    pub why: String,
    pub period: Duration,
    pub strip: Strip,
    /// `where`, if it is SQL.
    pub condition: Option<String>,
    /// `where`, if it is a table of values.
    pub filter: Filter,
    /// That table stands beside this link, which it could also be meant to narrow.
    #[serde(skip)]
    pub beside: Option<usize>,
}

/// By column. Nothing stands for NULL.
pub type Strip = BTreeMap<String, Option<Replacement>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "toml::Value", rename_all = "snake_case")]
pub enum Replacement {
    /// In which `{tenant}` is the tenant's key.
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

pub fn strip(set: &BTreeMap<String, Replacement>, set_null: &[String]) -> Result<Strip, String> {
    if let Some(both) = set_null.iter().find(|column| set.contains_key(*column)) {
        return Err(format!("{both} is in both `set` and `set_null`"));
    }
    let values = set.iter().map(|(column, value)| (column.clone(), Some(value.clone())));
    Ok(values.chain(set_null.iter().map(|column| (column.clone(), None))).collect())
}

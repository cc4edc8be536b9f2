//! The `[[participants]]` sections.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::source::Source;
use super::tables::{self, Rule};
use super::values::{Expanded, Name, one_or_many};
use crate::domain::fault::Result;
use crate::domain::text::nearest;

#[derive(Clone)]
pub struct Participant {
    pub name: String,
    pub kind: Kind,
}

#[derive(Clone)]
pub enum Kind {
    Postgres(Postgres),
    S3(S3),
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Postgres {
    pub url: Expanded,
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
    /// A query that finds a row while the tenant is still loading its first import.
    pub loading_if: Option<String>,
    /// Read apart, so that each rule knows its line.
    #[serde(default, deserialize_with = "skip")]
    pub tables: BTreeMap<String, Rule>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct S3 {
    pub bucket: Expanded,
    #[serde(default, deserialize_with = "one_or_many")]
    pub prefixes: Vec<String>,
    #[serde(default = "slash")]
    pub delimiter: char,
}

fn slash() -> char {
    '/'
}

pub fn skip<'de, D: Deserializer<'de>, T: Default>(input: D) -> Result<T, D::Error> {
    IgnoredAny::deserialize(input).map(|_| T::default())
}

/// The removal relies on these, so a configuration may not set them.
const RESERVED_SETTINGS: [&str; 7] = [
    "session_replication_role",
    "row_security",
    "transaction_isolation",
    "extra_float_digits",
    "datestyle",
    "timezone",
    "synchronous_commit",
];

pub fn read(source: &Source, document: &DeTable) -> Result<Vec<Participant>> {
    let sections = document.get("participants").and_then(|value| value.get_ref().as_array());
    let sections = sections.ok_or_else(|| source.error("there is no [[participants]] section"))?;
    let mut participants: Vec<Participant> = Vec::new();
    for section in sections.iter() {
        let participant = read_one(source, section)?;
        let refuse = |problem: String| Err(source.error_at(section.span().start, problem));
        if participants.iter().any(|other| other.name == participant.name) {
            return refuse(format!("two participants are named `{}`", participant.name));
        }
        let database = participants.iter().find(|other| matches!(other.kind, Kind::Postgres(_)));
        if let (Kind::S3(_), Some(database)) = (&participant.kind, database) {
            return refuse(format!(
                "list `{}` before `{}`: participants are purged from the last to the first, and rows must go \
                 before the objects that they name",
                participant.name, database.name
            ));
        }
        participants.push(participant);
    }
    Ok(participants)
}

fn read_one(source: &Source, section: &Spanned<DeValue>) -> Result<Participant> {
    let at = section.span().start;
    let mut table = section.get_ref().as_table().cloned().unwrap_or_default();
    let mut take =
        |key: &str| table.remove(key).ok_or_else(|| source.error_at(at, format!("this participant has no `{key}`")));
    let (name, kind) = (take("name")?, take("kind")?);
    let kind_at = kind.span().start;
    let (Name(name), kind): (Name, String) = (source.deserialize(name)?, source.deserialize(kind)?);
    let rules = table.get("tables").cloned();
    let rest = Spanned::new(section.span(), DeValue::Table(table));
    let kind = match kind.as_str() {
        "postgres" => {
            let mut postgres: Postgres = source.deserialize(rest)?;
            postgres.tables = rules.map(|rules| tables::read(source, &rules)).transpose()?.unwrap_or_default();
            let mut names = postgres.settings.keys();
            if let Some(name) = names.find(|name| RESERVED_SETTINGS.contains(&name.to_lowercase().as_str())) {
                return Err(source.error_at(at, format!("`settings` may not set {name}: the purge relies on it")));
            }
            Kind::Postgres(postgres)
        }
        "s3" => Kind::S3(check_prefixes(source.deserialize(rest)?).map_err(|problem| source.error_at(at, problem))?),
        other => {
            let kinds = ["postgres", "s3"];
            let problem =
                format!("unknown kind `{other}` (the kinds are {}){}", kinds.join(", "), nearest(other, kinds));
            return Err(source.error_at(kind_at, problem));
        }
    };
    Ok(Participant { name, kind })
}

fn check_prefixes(s3: S3) -> Result<S3, String> {
    if s3.prefixes.is_empty() {
        return Err("an s3 participant needs `prefixes`".into());
    }
    for prefix in &s3.prefixes {
        if !prefix.contains("{tenant}") {
            return Err(format!("the prefix `{prefix}` lacks {{tenant}}, so it would match every tenant's objects"));
        }
        if !prefix.ends_with(s3.delimiter) {
            return Err(format!(
                "the prefix `{prefix}` must end in `{}`, or tenant 1 would match tenant 10",
                s3.delimiter
            ));
        }
    }
    Ok(s3)
}

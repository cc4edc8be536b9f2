//! The `[[participants]]` sections.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::source::Source;
use super::tables::{self, Rule};
use super::values::{Expanded, Name, duration, one_or_many};
use crate::domain::fault::{Fault, Result};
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
    Http(Http),
    Cognito(Tagged),
    Ses(Tagged),
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Http {
    pub url: Expanded,
    pub secret: Expanded,
    pub ids: Option<String>,
    #[serde(default = "half_a_minute", deserialize_with = "duration")]
    pub timeout: Duration,
}

fn half_a_minute() -> Duration {
    Duration::from_secs(30)
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tagged {
    pub ids: String,
    pub tag: Tags,
    pub region: Option<Expanded>,
}

/// A tag's name, whose value is then the tenant's key, or a table of names and values.
#[derive(Clone, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Tags(pub BTreeMap<String, String>);

impl TryFrom<toml::Value> for Tags {
    type Error = &'static str;

    fn try_from(written: toml::Value) -> Result<Self, Self::Error> {
        let tags: Option<BTreeMap<String, String>> = match written {
            toml::Value::String(name) if !name.contains('{') => Some([(name, "{tenant}".to_owned())].into()),
            table => table.try_into().ok(),
        };
        let tags = tags.filter(|tags| tags.values().any(|value| value.contains("{tenant}")));
        tags.map(Self)
            .ok_or("`tag` is a tag's name, or a table such as { workspace = \"{tenant}\" } with {tenant} in a value")
    }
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
    check_stores(source, &participants)?;
    Ok(participants)
}

/// Each `objects` names a store, and each store has something to remove.
fn check_stores(source: &Source, participants: &[Participant]) -> Result<()> {
    let (mut stores, mut uses) = (BTreeMap::new(), Vec::new());
    for Participant { name, kind } in participants {
        match kind {
            Kind::S3(s3) => _ = stores.insert(name.as_str(), s3),
            Kind::Postgres(postgres) => uses.extend(
                postgres
                    .tables
                    .values()
                    .flat_map(|rule| rule.objects.iter().map(move |objects| (rule, &objects.store))),
            ),
            _ => {}
        }
    }
    if let Some((rule, store)) = uses.iter().find(|(_, store)| !stores.contains_key(store.as_str())) {
        return Err(Fault::blocked(format!(
            "{}: there is no s3 participant `{store}`{}",
            rule.place,
            nearest(store, stores.into_keys())
        )));
    }
    let is_named = |name: &str| uses.iter().any(|(_, store)| *store == name);
    for (name, s3) in &stores {
        if s3.prefixes.is_empty() && !is_named(name) {
            return Err(source.error(format!("{name} needs `prefixes`, or a rule whose `objects` name it")));
        }
        // The one would not know what the rows of the other still name.
        if let Some((other, _)) = stores
            .iter()
            .find(|(other, theirs)| *other != name && is_named(name) && theirs.bucket.expose() == s3.bucket.expose())
        {
            return Err(source.error(format!(
                "{name} and {other} share a bucket in which rows name objects; make them one participant"
            )));
        }
    }
    Ok(())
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
    let prefixes = table.get("prefixes").cloned();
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
        "s3" => {
            let s3: S3 = source.deserialize(rest)?;
            for (prefix, at) in s3.prefixes.iter().zip(prefixes.iter().flat_map(offsets)) {
                check_prefix(prefix, s3.delimiter)
                    .map_err(|problem| source.error_at(at, format!("the prefix `{prefix}` {problem}")))?;
            }
            Kind::S3(s3)
        }
        "http" => Kind::Http(source.deserialize(rest)?),
        "ses" => Kind::Ses(source.deserialize(rest)?),
        "cognito" => match source.deserialize(rest)? {
            Tagged { region: Some(_), .. } => {
                return Err(source.error_at(at, "`cognito` takes no `region`: a pool's id begins with it"));
            }
            tagged => Kind::Cognito(tagged),
        },
        other => {
            let kinds = ["postgres", "s3", "http", "cognito", "ses"];
            let problem =
                format!("unknown kind `{other}` (the kinds are {}){}", kinds.join(", "), nearest(other, kinds));
            return Err(source.error_at(kind_at, problem));
        }
    };
    Ok(Participant { name, kind })
}

/// Where each item of a list begins, or else the one value that stands for a list.
fn offsets(value: &Spanned<DeValue>) -> Vec<usize> {
    match value.get_ref().as_array() {
        Some(items) => items.iter().map(|item| item.span().start).collect(),
        None => vec![value.span().start],
    }
}

/// S3 compares a prefix letter by letter. One that is meant as a pattern would match nothing, and the purge would
/// complete with every object still there.
fn check_prefix(prefix: &str, delimiter: char) -> Result<(), String> {
    let literal = prefix.replace("{tenant}", "");
    let instead = "list each prefix in full, or have rows name the objects with `objects`";
    if literal.contains(['{', '}']) || prefix.contains("${") {
        Err(format!("has a placeholder other than {{tenant}}, which nothing would fill in; {instead}"))
    } else if literal.contains('*') {
        Err(format!("has a `*`, but S3 has no wildcards; {instead}"))
    } else if literal.contains("://") {
        Err("is a URL; write only the part of the key that follows the bucket's name".to_owned())
    } else if literal == prefix {
        Err("lacks {tenant}, so it would match every tenant's objects".to_owned())
    } else if !prefix.ends_with(delimiter) {
        Err(format!("must end in `{delimiter}`, or tenant 1 would match tenant 10"))
    } else {
        Ok(())
    }
}

//! The settings of `kind = "s3"`.

use std::sync::Arc;

use async_trait::async_trait;
use serde::Deserialize;

use super::{Layout, Rows, S3};
use crate::config::{self, Expanded, RawSection, one_or_many};
use crate::domain::fault::{Fault, Result};
use crate::participants::{Assembly, Participant, Section, Sections};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct S3Section {
    bucket: Expanded,
    #[serde(default, deserialize_with = "one_or_many")]
    pub prefixes: Vec<String>,
    #[serde(default = "default_delimiter")]
    delimiter: char,
}

fn default_delimiter() -> char {
    '/'
}

impl S3Section {
    /// Returns the sections that have this one's bucket, itself included.
    fn in_same_bucket<'a>(&'a self, all: &'a Sections) -> impl Iterator<Item = (&'a str, &'a Self)> {
        all.of_kind::<Self>().filter(|(_, other)| other.bucket.expose() == self.bucket.expose())
    }
}

#[async_trait]
impl Section for S3Section {
    fn read(raw: &RawSection) -> Result<Self> {
        let section: Self = raw.deserialize()?;
        for (index, prefix) in section.prefixes.iter().enumerate() {
            check_prefix(prefix, section.delimiter)
                .map_err(|problem| raw.error_at_item("prefixes", index, format!("the prefix `{prefix}` {problem}")))?;
        }
        Ok(section)
    }

    fn check(&self, raw: &RawSection, all: &Sections) -> Result<()> {
        let name = raw.name.as_str();
        let databases = || all.of_kind::<config::Postgres>();
        if let Some((database, _)) = databases().find(|(database, _)| all.position(database) < all.position(name)) {
            return Err(raw.error(format!(
                "list `{name}` before `{database}`: participants are purged from the last to the first, and rows must \
                 go before the objects that they name"
            )));
        }
        let is_named_by_rows = databases().any(|(_, database)| database.names_objects_in(name));
        if self.prefixes.is_empty() && !is_named_by_rows {
            return Err(raw.source.error(format!("{name} needs `prefixes`, or a rule whose `objects` name it")));
        }
        // The other participant would not know which objects the rows still name, and could remove them.
        if is_named_by_rows && let Some((other, _)) = self.in_same_bucket(all).find(|(other, _)| *other != name) {
            return Err(raw.source.error(format!(
                "{name} and {other} share a bucket in which rows name objects; make them one participant"
            )));
        }
        Ok(())
    }

    fn is_object_store(&self) -> bool {
        true
    }

    async fn build(&self, name: &str, assembly: &Assembly<'_>) -> Result<Arc<dyn Participant>> {
        let bucket = self.bucket.expose();
        let ledger_prefix = match &assembly.ledger.in_bucket {
            Some((ledger_bucket, prefix)) if ledger_bucket == bucket => Some(prefix.clone()),
            _ => None,
        };
        if ledger_prefix.as_deref() == Some("") {
            return Err(Fault::blocked(
                "its bucket overlaps the ledger, which has no prefix and so covers the whole bucket; give the ledger a \
                 prefix or a bucket of its own",
            ));
        }
        let layout = Layout {
            templates: self.prefixes.clone(),
            all_templates: self.in_same_bucket(assembly.sections).flat_map(|(_, s3)| s3.prefixes.clone()).collect(),
            delimiter: self.delimiter,
            ledger: ledger_prefix,
        };
        let databases = assembly.databases.iter().map(|(_, database)| database);
        let rows = Rows {
            store: name.to_owned(),
            databases: databases.filter(|database| database.config.names_objects_in(name)).cloned().collect(),
            control: assembly.context.control.clone(),
            tenants: assembly.context.tenants.clone(),
        };
        Ok(Arc::new(S3::new(bucket, layout, rows).await))
    }
}

/// Refuses a prefix that would match other tenants' objects, or none at all. S3 compares prefixes literally, so one
/// that is meant as a pattern would match nothing, and the purge would complete with every object still there.
fn check_prefix(prefix: &str, delimiter: char) -> Result<(), String> {
    let literal = prefix.replace("{tenant}", "");
    let advice = "list each prefix in full, or have rows name the objects with `objects`";
    if literal.contains(['{', '}']) || prefix.contains("${") {
        Err(format!("has a placeholder other than {{tenant}}, which nothing would fill in; {advice}"))
    } else if literal.contains('*') {
        Err(format!("has a `*`, but S3 has no wildcards; {advice}"))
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

//! Splits the `[[participants]]` list into its sections. Each kind of participant reads its own settings from one.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer};
use toml::Spanned;
use toml::de::DeValue;

use super::source::Source;
use super::values::Name;
use crate::domain::fault::{Fault, Result};

/// One `[[participants]]` section, of which only `name` and `kind` have been read.
pub struct RawSection<'a> {
    pub name: String,
    pub kind: String,
    pub source: &'a Source,
    kind_offset: usize,
    /// The section without `name` and `kind`.
    settings: Spanned<DeValue<'a>>,
}

impl<'a> RawSection<'a> {
    /// Returns the file's sections in the order in which they are written.
    pub fn all(source: &'a Source) -> Result<Vec<Self>> {
        let document = source.document()?;
        let sections = document.get_ref().get("participants").and_then(|value| value.get_ref().as_array());
        let sections = sections.ok_or_else(|| source.error("there is no [[participants]] section"))?;
        sections.iter().map(|section| Self::read(source, section)).collect()
    }

    fn read(source: &'a Source, section: &Spanned<DeValue<'a>>) -> Result<Self> {
        let mut table = section.get_ref().as_table().cloned().unwrap_or_default();
        let mut take = |setting: &str| {
            let missing = || source.error_at(section.span().start, format!("this participant has no `{setting}`"));
            table.remove(setting).ok_or_else(missing)
        };
        let name = take("name")?;
        let kind = take("kind")?;
        Ok(Self {
            name: source.deserialize::<Name>(name)?.0,
            kind_offset: kind.span().start,
            kind: source.deserialize(kind)?,
            source,
            settings: Spanned::new(section.span(), DeValue::Table(table)),
        })
    }

    /// Reads all settings but `name` and `kind`. An error names the line of the setting that is wrong.
    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T> {
        self.source.deserialize(self.settings.clone())
    }

    pub fn setting(&self, name: &str) -> Option<&Spanned<DeValue<'a>>> {
        self.settings.get_ref().as_table()?.get(name)
    }

    /// Makes an error that names the section's first line.
    pub fn error(&self, message: impl std::fmt::Display) -> Fault {
        self.source.error_at(self.settings.span().start, message)
    }

    /// Makes an error that names the line of the section's `kind`.
    pub fn error_at_kind(&self, message: impl std::fmt::Display) -> Fault {
        self.source.error_at(self.kind_offset, message)
    }

    /// Makes an error that names the line of one item of a list. A single value counts as a list of one.
    pub fn error_at_item(&self, setting: &str, index: usize, message: impl std::fmt::Display) -> Fault {
        let Some(value) = self.setting(setting) else { return self.error(message) };
        let item = value.get_ref().as_array().and_then(|items| items.get(index)).unwrap_or(value);
        self.source.error_at(item.span().start, message)
    }
}

/// Refuses SQL in the configuration that does not use `$1`, the tenant key.
pub fn require_tenant_parameter(source: &Source, setting: &str, sql: Option<&str>) -> Result<()> {
    if sql.is_some_and(|sql| !sql.contains("$1")) {
        return Err(source.error(format!("`{setting}` must use $1, the tenant's key, or it would reach every tenant")));
    }
    Ok(())
}

/// Lets serde accept a setting that other code reads.
pub fn skip<'de, D: Deserializer<'de>, T: Default>(input: D) -> Result<T, D::Error> {
    IgnoredAny::deserialize(input).map(|_| T::default())
}

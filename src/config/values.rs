//! Types and deserializers that several settings share.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::domain::text::is_name;

/// Text in which each `${NAME}` has been replaced by that environment variable. It may be a secret, so it implements
/// neither `Display` nor `Serialize`.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Expanded(String);

impl Expanded {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Expanded {
    type Error = String;

    // A `$` without a brace is left alone, since a password may contain one.
    fn try_from(text: String) -> Result<Self, String> {
        let mut parts = text.split("${");
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (name, rest) = part.split_once('}').ok_or("`${` has no closing `}`")?;
            let value = std::env::var(name).ok().filter(|value| !value.is_empty());
            expanded += &value.ok_or_else(|| format!("the environment variable {name} is not set"))?;
            expanded += rest;
        }
        if expanded.trim().is_empty() {
            return Err("this must not be empty".into());
        }
        Ok(Self(expanded.trim().to_owned()))
    }
}

/// The name of a deployment, a participant or a queue. It has only characters that are safe in a queue's name.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Expanded")]
pub struct Name(pub String);

impl TryFrom<Expanded> for Name {
    type Error = &'static str;

    fn try_from(text: Expanded) -> Result<Self, Self::Error> {
        if !is_name(&text.0) {
            return Err("a name is 1 to 63 letters, digits, `-`, `_` or `.`");
        }
        Ok(Self(text.0))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// Returns the one spelling of a table's name that the rest of the program uses: a table in the schema `public` has no
/// qualifier, and any other is `schema.table`. Every name from a file or a flag goes through here as it is read.
pub fn canonical_table_name(written: &str) -> String {
    written.strip_prefix("public.").unwrap_or(written).to_owned()
}

pub fn table_name<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    Ok(canonical_table_name(&String::deserialize(input)?))
}

pub fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    crate::domain::text::duration(&String::deserialize(input)?).map_err(Error::custom)
}

pub fn durations<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Duration>, D::Error> {
    one_or_many::<D, String>(input)?
        .iter()
        .map(|text| crate::domain::text::duration(text).map_err(Error::custom))
        .collect()
}

/// Deserializes a list whose brackets may be left out around a single item. An untagged enum would accept the same
/// input, but its errors would lose their line and cause.
pub fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    struct Items<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
        type Value = Vec<T>;

        fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.write_str("text, a table, or a list of them")
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
            Ok(vec![T::deserialize(StrDeserializer::new(text))?])
        }

        fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Vec<T>, A::Error> {
            Ok(vec![T::deserialize(MapAccessDeserializer::new(map))?])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(items))
        }
    }

    input.deserialize_any(Items(PhantomData))
}

//! The kinds of participant, and the `[[participants]]` sections that configure them.
//!
//! To add a kind, give it a folder with a type that implements [`Section`] and one that implements [`Participant`],
//! and add a line to [`KINDS`]. `http/` is the smallest example.

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;

use super::{Assembly, Participant, http, s3, tagged};
use crate::config::{RawSection, Source};
use crate::domain::fault::Result;
use crate::domain::text::nearest;

/// Each value that `kind` may have, with the function that reads such a section.
const KINDS: &[(&str, ReadSection)] = &[
    ("postgres", read_as::<crate::config::Postgres>),
    ("s3", read_as::<s3::section::S3Section>),
    ("http", read_as::<http::section::HttpSection>),
    ("cognito", read_as::<tagged::section::CognitoSection>),
    ("ses", read_as::<tagged::section::SesSection>),
];

type ReadSection = fn(&RawSection) -> Result<Box<dyn Section>>;

fn read_as<S: Section>(raw: &RawSection) -> Result<Box<dyn Section>> {
    Ok(Box::new(S::read(raw)?))
}

/// The settings of one kind of participant, and its constructor.
#[async_trait]
pub trait Section: Any + Send + Sync {
    /// Reads the settings, and checks all that can be checked without other sections and without a server.
    fn read(raw: &RawSection) -> Result<Self>
    where
        Self: Sized;

    /// Checks these settings against those of the other participants. `raw` has this section's name and lines.
    fn check(&self, _raw: &RawSection, _all: &Sections) -> Result<()> {
        Ok(())
    }

    /// Whether the `objects` of a table's rule may name this participant as their `store`.
    fn is_object_store(&self) -> bool {
        false
    }

    /// Makes the participant. Every command calls this, so it must not contact the store: an outage of one store must
    /// not stop a `status` or a `cancel`.
    async fn build(&self, name: &str, assembly: &Assembly<'_>) -> Result<Arc<dyn Participant>>;
}

/// All participants' sections with their names, in the order of the file. A purge takes them in reverse.
pub struct Sections(Vec<(String, Box<dyn Section>)>);

impl Sections {
    pub fn parse(source: &Source) -> Result<Self> {
        let raw_sections = RawSection::all(source)?;
        let mut sections = Self(Vec::new());
        for raw in &raw_sections {
            let section = read(raw)?;
            if sections.iter().any(|(name, _)| name == raw.name) {
                return Err(raw.error(format!("two participants are named `{}`", raw.name)));
            }
            sections.0.push((raw.name.clone(), section));
        }
        // The sections are checked in reverse. If a rule misspells its store's name, the error is then about that rule,
        // and not about the store that no rule names.
        for (raw, (_, section)) in raw_sections.iter().zip(&sections.0).rev() {
            section.check(raw, &sections)?;
        }
        Ok(sections)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &dyn Section)> {
        self.0.iter().map(|(name, section)| (name.as_str(), &**section))
    }

    /// Returns the sections of one kind, with their names.
    pub fn of_kind<S: Section>(&self) -> impl Iterator<Item = (&str, &S)> {
        self.iter().filter_map(|(name, section)| Some((name, (section as &dyn Any).downcast_ref()?)))
    }

    /// Returns the place of a participant's section in the file, from 0.
    pub fn position(&self, participant: &str) -> Option<usize> {
        self.iter().position(|(name, _)| name == participant)
    }
}

fn read(raw: &RawSection) -> Result<Box<dyn Section>> {
    if let Some((_, read)) = KINDS.iter().find(|(kind, _)| *kind == raw.kind) {
        return read(raw);
    }
    let kinds: Vec<&str> = KINDS.iter().map(|(kind, _)| *kind).collect();
    let hint = nearest(&raw.kind, kinds.iter().copied());
    Err(raw.error_at_kind(format!("unknown kind `{}` (the kinds are {}){hint}", raw.kind, kinds.join(", "))))
}

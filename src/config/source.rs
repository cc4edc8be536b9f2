//! A TOML file's text, and errors that give the file and line of a mistake.

use std::fmt::Display;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use crate::domain::fault::{Fault, Result};
use crate::domain::text::nearest;

const MAX_BYTES: u64 = 4 << 20;

pub struct Source {
    path: PathBuf,
    pub text: String,
    line_starts: Vec<usize>,
}

/// Turns a parsed document into a value that `Source::deserialize` accepts.
pub fn whole<'a>(document: &Spanned<DeTable<'a>>) -> Spanned<DeValue<'a>> {
    Spanned::new(document.span(), DeValue::Table(document.get_ref().clone()))
}

impl Source {
    pub fn new(path: &Path, text: String) -> Self {
        let line_starts = text.match_indices('\n').map(|(at, _)| at + 1).collect();
        Self { path: path.to_owned(), text, line_starts }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let mut text = String::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text));
        let problem = match read {
            Ok(length) if length as u64 <= MAX_BYTES => return Ok(Self::new(path, text)),
            Ok(_) => "it is larger than 4 MiB".to_owned(),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                "there is no such file; `tenant-purge init` writes one, and --config names another".to_owned()
            }
            Err(error) => error.to_string(),
        };
        Err(Fault::blocked(format!("cannot read {}: {problem}", path.display())))
    }

    pub fn folder(&self) -> PathBuf {
        self.path.parent().map(Path::to_owned).unwrap_or_default()
    }

    pub fn document(&self) -> Result<Spanned<DeTable<'_>>> {
        DeTable::parse(&self.text).map_err(|error| self.explain(&error))
    }

    pub fn deserialize<T: DeserializeOwned>(&self, value: Spanned<DeValue<'_>>) -> Result<T> {
        T::deserialize(ValueDeserializer::from(value)).map_err(|error| self.explain(&error))
    }

    /// Returns where the byte at `offset` is, such as "purge.toml line 7".
    pub fn place(&self, offset: usize) -> String {
        let line = self.line_starts.partition_point(|start| *start <= offset) + 1;
        format!("{} line {line}", self.path.display())
    }

    pub fn error(&self, message: impl Display) -> Fault {
        Fault::blocked(format!("{}: {message}", self.path.display()))
    }

    pub fn error_at(&self, offset: usize, message: impl Display) -> Fault {
        Fault::blocked(format!("{}: {message}", self.place(offset)))
    }

    /// Rewords a parser's error. The parser's own text quotes the line or the value, which may hold a password.
    fn explain(&self, error: &toml::de::Error) -> Fault {
        let mut message = error.message().to_owned();
        if let Some((found, expected)) = error.message().rsplit_once(", expected ")
            && found.starts_with("invalid type: string")
        {
            message = format!("invalid type: text, expected {expected}");
        }
        if message.starts_with("unknown field") {
            // serde writes "unknown field `wrong`, expected one of `a`, `b`".
            let names: Vec<&str> = error.message().split('`').skip(1).step_by(2).collect();
            if let [wrong, valid @ ..] = names.as_slice() {
                message = match nearest(wrong, valid.iter().copied()) {
                    hint if hint.is_empty() => format!("unknown setting `{wrong}`; valid here: {}", valid.join(", ")),
                    hint => format!("unknown setting `{wrong}`{hint}"),
                };
            }
        }
        match error.span() {
            Some(span) => self.error_at(span.start, message),
            None => self.error(message),
        }
    }
}

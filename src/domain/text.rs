//! Wording that messages share.

use std::fmt::Display;

use sha2::{Digest, Sha256};

const LISTED: usize = 12;

/// Joins the first few items, and counts the rest.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(LISTED).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// "; did you mean `x`?" for the nearest valid name, or nothing if none is near.
pub fn nearest<'a>(wrong: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let wrong = wrong.to_lowercase();
    valid
        .into_iter()
        .map(|name| (strsim::normalized_damerau_levenshtein(&wrong, &name.to_lowercase()), name))
        .filter(|(likeness, _)| *likeness >= 0.4)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map_or_else(String::new, |(_, name)| format!("; did you mean `{name}`?"))
}

/// Whether `text` may name a deployment, a participant or a queue.
pub fn is_name(text: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// A tenant's key as it must be typed in a shell, for messages that name the next command.
pub fn argument(text: &str) -> String {
    shlex::try_quote(text).map_or_else(|_| format!("{text:?}"), String::from)
}

/// A decision as it is typed.
pub fn command(name: &str, about: &str) -> String {
    format!("tenant-purge {name} {} --reason REASON", argument(about))
}

pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Reads `30d`, `12h` or `0s`. The ceiling keeps every sum with a date in range.
pub fn duration(text: &str) -> Result<std::time::Duration, String> {
    match humantime::parse_duration(text) {
        Ok(span) if span.as_secs() <= 200 * 365 * 86_400 => Ok(span),
        Ok(_) => Err("a time span may be at most 200 years".into()),
        Err(error) => Err(format!("{error}; write a time span such as 30d, 12h or 0s")),
    }
}

pub fn time(at: &chrono::DateTime<chrono::Utc>) -> String {
    at.format("%Y-%m-%d %H:%M:%S UTC").to_string()
}

//! Small helpers that format and parse the text of messages, names and time spans.

use std::fmt::Display;

use sha2::{Digest, Sha256};

const MAX_LISTED: usize = 12;

/// Joins the first few items with commas, and says how many more there are.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(MAX_LISTED).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Returns "; did you mean `x`?" for the most similar valid name, or an empty string if none is similar.
pub fn nearest<'a>(wrong: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let wrong = wrong.to_lowercase();
    valid
        .into_iter()
        .map(|name| (strsim::normalized_damerau_levenshtein(&wrong, &name.to_lowercase()), name))
        .filter(|(similarity, _)| *similarity >= 0.4)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map_or_else(String::new, |(_, name)| format!("; did you mean `{name}`?"))
}

/// Whether `text` may name a deployment, a participant or a queue.
pub fn is_name(text: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// Quotes `text` for a shell, for messages that give the next command.
pub fn argument(text: &str) -> String {
    shlex::try_quote(text).map_or_else(|_| format!("{text:?}"), String::from)
}

/// Returns the command line for a decision, such as `tenant-purge retry 42 --reason REASON`.
pub fn command(name: &str, target: &str) -> String {
    format!("tenant-purge {name} {} --reason REASON", argument(target))
}

/// Returns the SHA-256 hash in hexadecimal.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Parses a time span such as `30d`, `12h` or `0s`. The limit of 200 years keeps date arithmetic from overflowing.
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

//! Where commands print. Results go to standard output, as text or as JSON Lines. Notes and errors go to standard
//! error.

use std::io::Write;

use serde::Serialize;

use super::describe;
use crate::operator::status::Status;

/// The form in which a command prints its results.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Text,
    Json,
    /// Text on standard error. `reapply` prints statuses this way, because its standard output is for its reports.
    TextOnStderr,
}

impl Output {
    /// Prints one result: `value` with `--json`, and `lines` without.
    pub fn print(self, value: &impl Serialize, lines: impl IntoIterator<Item = String>) {
        match self {
            Self::Text => print_raw(&lines.into_iter().map(|line| printable(&line) + "\n").collect::<String>()),
            Self::Json => print_raw(&(serde_json::to_string(value).expect("results are plain data") + "\n")),
            Self::TextOnStderr => lines.into_iter().for_each(note),
        }
    }

    /// Prints all that is known about a purge.
    pub fn print_status(self, status: &Status) {
        self.print(status, describe::status(status));
    }
}

/// Writes `text` to standard output unchanged. Errors are ignored, so that a closed pipe, as after `head`, does not
/// end a purge.
pub fn print_raw(text: &str) {
    std::io::stdout().write_all(text.as_bytes()).ok();
}

/// Writes one line to standard error.
pub fn note(line: impl AsRef<str>) {
    writeln!(std::io::stderr(), "{}", printable(line.as_ref())).ok();
}

/// Makes a line safe to show on a terminal. It escapes control characters, which a tenant's name may contain, and
/// masks the credentials of any URL, which a user may have typed in the wrong place.
pub fn printable(line: &str) -> String {
    let masked: String = line.split_inclusive(char::is_whitespace).map(mask_credentials).collect();
    masked.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

fn mask_credentials(word: &str) -> String {
    if let Some((scheme, rest)) = word.split_once("://")
        // Error messages show `user:password@` in an example URL, which must stay readable.
        && !rest.starts_with("user:password@")
        && let Some(at) = rest.rfind('@')
    {
        return format!("{scheme}://***{}", &rest[at..]);
    }
    word.to_owned()
}

//! The usual ways in which a row's value differs from the object key that it stands for, such as a URL or a leading
//! slash.
//!
//! A guess from here only ever blocks a purge or explains a blocker. Nothing is deleted on a guess.

use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::participants::postgres::inspect::objects::MAX_KEY_BYTES;

/// Returns a PostgreSQL regular expression that matches every value for which `intended_keys` has a guess, and every
/// value that names a folder.
pub fn pattern(bucket: &str) -> String {
    let escape = |c: char| if c.is_ascii_punctuation() { format!("\\{c}") } else { c.to_string() };
    let bucket: String = bucket.chars().map(escape).collect();
    format!(r#"^[/{{\["\s]|(^|/)(\.|{bucket})/|//|%[0-9A-Fa-f]{{2}}|[+?#]|[/\s]$"#)
}

/// Returns the end of a sentence that begins "some values …": what is wrong with the value, and how to correct it.
pub fn likely_cause(value: &str, bucket: &str) -> Option<&'static str> {
    Some(if elements(value).is_some() {
        "are arrays or JSON; give each element an entry in `objects`, such as \"files[1]\" or \"files->>0\""
    } else if value.contains("://") {
        "are URLs; make `key` extract the object's key from each"
    } else if value.starts_with('/') || value.starts_with("./") {
        "have a leading slash; make `key` remove it, for example with ltrim"
    } else if value.ends_with('/') {
        "end in `/`; `key` names one object, and only `prefixes` removes a folder"
    } else if value.strip_prefix(bucket).is_some_and(|rest| rest.starts_with('/')) {
        "begin with the bucket's name; make `key` remove it"
    } else if decode(value) != value {
        "are percent-encoded; make `key` decode them"
    } else if value.len() > MAX_KEY_BYTES {
        "are longer than the 1,024 bytes that an object key may have"
    } else {
        return None;
    })
}

/// Returns the object keys that `value` may stand for, other than itself.
pub fn intended_keys(value: &str, bucket: &str) -> Vec<String> {
    let mut keys = Vec::new();
    for text in elements(value).unwrap_or_else(|| vec![value.to_owned()]) {
        let text = text.trim();
        let path = match text.split_once("://").map(|(_, rest)| rest).or_else(|| text.strip_prefix("//")) {
            Some(host_and_path) => host_and_path.split_once('/').map_or("", |(_, path)| path),
            None => text,
        };
        let path_without_query = path.split(['?', '#']).next().unwrap_or(path);
        for candidate in [text, path, path_without_query] {
            let parts: Vec<&str> = candidate.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
            let after_bucket_name = parts.iter().position(|part| *part == bucket).map(|at| &parts[at + 1..]);
            for key in [Some(&parts[..]), after_bucket_name].into_iter().flatten().map(|parts| parts.join("/")) {
                keys.extend([decode(&key), decode(&key.replace('+', " ")), key]);
            }
        }
    }
    keys.retain(|key| key != value && !key.is_empty());
    keys.sort();
    keys.dedup();
    keys
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8().map_or_else(|_| text.to_owned(), String::from)
}

/// Returns the strings inside a value, if it is the text of JSON or of a PostgreSQL array.
fn elements(value: &str) -> Option<Vec<String>> {
    match serde_json::from_str(value) {
        Ok(json @ (Value::Array(_) | Value::Object(_) | Value::String(_))) => Some(strings_in(json)),
        _ => {
            let inner = value.strip_prefix('{')?.strip_suffix('}')?;
            let mut is_quoted = false;
            let is_separator = |c: char| {
                is_quoted ^= c == '"';
                c == ',' && !is_quoted
            };
            Some(inner.split(is_separator).map(|element| element.trim_matches(['{', '}', '"']).to_owned()).collect())
        }
    }
}

fn strings_in(json: Value) -> Vec<String> {
    match json {
        Value::String(text) => vec![text],
        Value::Array(items) => items.into_iter().flat_map(strings_in).collect(),
        Value::Object(fields) => fields.into_iter().flat_map(|(_, field)| strings_in(field)).collect(),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_usual_spelling_leads_to_the_key() {
        for value in [
            "/up/a b.pdf",
            "./up//a b.pdf",
            " up/a b.pdf\n",
            "files/up/a b.pdf",
            "up%2Fa%20b.pdf",
            "up/a+b.pdf?v=2",
            "s3://files/up/a b.pdf",
            "//cdn.example.com/up/a%20b.pdf",
            "https://example.com/storage/files/up/a%20b.pdf?X-Amz-Signature=1/2",
            r#"{"x,y","up/a b.pdf"}"#,
            r#"[{"url": "/up/a b.pdf"}]"#,
            r#""up/a b.pdf""#,
        ] {
            assert!(intended_keys(value, "files").contains(&"up/a b.pdf".to_owned()), "{value}");
        }
        assert!(intended_keys("up/a b.pdf", "files").is_empty());
    }
}

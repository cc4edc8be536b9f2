//! A tenant's prefix, which can match no other tenant's objects.

use crate::config::S3;
use crate::domain::fault::{Fault, Result};
use crate::domain::tenant::{KeyType, TenantKey};

const PLACEHOLDER: &str = "{tenant}";

/// Holds the tenant's key and ends in the delimiter.
pub struct Prefix(String);

impl Prefix {
    /// `ledger` is the ledger's prefix, if it is in this bucket.
    pub fn all(config: &S3, key: &TenantKey, ledger: Option<&str>) -> Result<Vec<Self>> {
        let (key_type, key, delimiter) = (key.key_type(), key.to_string(), config.delimiter);
        // Some stores and proxies resolve dots as a file system would.
        if matches!(key.trim(), "" | "." | "..") || key.contains(delimiter) {
            return Err(Fault::blocked(format!(
                "the tenant's key is empty, is only dots or holds `{delimiter}`, so its prefix could match others' objects"
            )));
        }
        let fill = |template: &String| {
            let prefix = template.replace(PLACEHOLDER, &key);
            if let Some(other) =
                config.prefixes.iter().find(|other| shared_with_another(&prefix, &key, key_type, other, delimiter))
            {
                return Err(Fault::blocked(format!(
                    "for this tenant, the prefix {template} overlaps another tenant's {other}"
                )));
            }
            if ledger.is_some_and(|ledger| prefix.starts_with(ledger) || ledger.starts_with(&prefix)) {
                return Err(Fault::blocked(format!("for this tenant, the prefix {template} overlaps the ledger")));
            }
            Ok(Self(prefix))
        };
        config.prefixes.iter().map(fill).collect()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Whether `template`, filled with some other key, could lie inside `prefix`, or be it.
fn shared_with_another(prefix: &str, key: &str, key_type: KeyType, template: &str, delimiter: char) -> bool {
    let ours: Vec<&str> = prefix.split_terminator(delimiter).collect();
    let theirs: Vec<&str> = template.split_terminator(delimiter).collect();
    // Where theirs is the shorter one, ours lies inside it, and it is their purge that blocks.
    ours.len() <= theirs.len()
        && ours.iter().zip(theirs).all(|(ours, theirs)| match theirs.split_once(PLACEHOLDER) {
            None => *ours == theirs,
            Some((before, _)) => {
                let after = theirs.rsplit(PLACEHOLDER).next().unwrap_or_default();
                let fits = ours.strip_prefix(before).and_then(|rest| rest.strip_suffix(after));
                fits.is_some_and(|other| !other.is_empty() && key_type.parse(other).is_some())
                    && *ours != theirs.replace(PLACEHOLDER, key)
            }
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(templates: &[&str], key: TenantKey, ledger: Option<&str>) -> Result<Vec<String>> {
        let config = serde_json::from_value(serde_json::json!({ "bucket": "files", "prefixes": templates })).unwrap();
        Ok(Prefix::all(&config, &key, ledger)?.into_iter().map(|prefix| prefix.0).collect())
    }

    #[test]
    fn no_key_widens_a_prefix() {
        let text = |key: &str| TenantKey::Text(key.into());
        for key in ["", " ", "..", "a/b", "/"] {
            assert!(fill(&["t/{tenant}/"], text(key), None).is_err(), "{key:?}");
        }
        let nested = ["{tenant}/", "exports/{tenant}/"];
        assert!(fill(&nested, text("exports"), None).is_err());
        assert_eq!(fill(&nested, text("acme"), None).unwrap(), ["acme/", "exports/acme/"]);
        let suffixed = ["t/{tenant}/", "t/{tenant}-old/"];
        assert!(fill(&suffixed, text("acme"), None).is_err());
        assert_eq!(fill(&suffixed, TenantKey::Int8(7), None).unwrap(), ["t/7/", "t/7-old/"]);
        assert!(fill(&["{tenant}/"], text("ledger"), Some("ledger/purges/")).is_err());
    }
}

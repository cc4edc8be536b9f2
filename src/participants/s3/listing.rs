//! Reads the object keys out of a listing.
//!
//! We ask for URL-encoded object keys, since XML cannot carry every key. Some stores ignore that request, and say so.
//! Others, such as SeaweedFS 4.18 for uploads, claim the encoding and send raw keys. Decoding those would turn `a+b`
//! into `a b`, and `w%2F7/a` into `w/7/a`, so the purge would miss an object or delete another tenant's. The text alone
//! cannot tell the two cases apart, so the claim is tested against the same page listed without encoding.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};

use aws_sdk_s3::types::EncodingType;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::domain::fault::{Fault, Result};

/// A version, a delete marker or an unfinished upload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub key: String,
    /// The version id, or the upload id.
    pub id: String,
    pub is_marker: bool,
}

/// The object key, and the version id or upload id, after which a listing continues.
pub type Marker = (String, Option<String>);

#[derive(Clone, PartialEq)]
pub struct Page {
    pub items: Vec<Item>,
    pub next: Option<Marker>,
}

impl Page {
    /// Drops the items outside the prefix, so that they cannot reach a delete even if a faulty store lists them.
    pub fn under(mut self, prefix: &str) -> Self {
        self.items.retain(|item| item.key.starts_with(prefix));
        self
    }

    fn keys(&self) -> HashSet<&str> {
        self.items
            .iter()
            .map(|item| &item.key)
            .chain(self.next.iter().map(|(key, _)| key))
            .map(String::as_str)
            .collect()
    }

    fn decoded(mut self) -> Self {
        for key in self.items.iter_mut().map(|item| &mut item.key).chain(self.next.iter_mut().map(|(key, _)| key)) {
            *key = percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into_owned();
        }
        self
    }
}

/// A page whose object keys are still as the store wrote them.
pub struct Listing {
    page: Page,
    claims_encoding: bool,
}

impl Listing {
    /// Collects a store's answer. Each entry is an object key, an id, and whether it is a delete marker.
    pub fn new<'a>(
        entries: impl Iterator<Item = (Option<&'a str>, Option<&'a str>, bool)>,
        is_truncated: Option<bool>,
        (next_key, next_id): (Option<&str>, Option<&str>),
        encoding: Option<&EncodingType>,
    ) -> Result<Self> {
        let required = |key: Option<&str>| {
            key.map(str::to_owned).ok_or_else(|| Fault::blocked("the store's listing lacks an object key"))
        };
        let mut items = Vec::new();
        for (key, id, is_marker) in entries {
            items.push(Item { key: required(key)?, id: id.unwrap_or("null").to_owned(), is_marker });
        }
        let next = match is_truncated {
            Some(true) => Some((required(next_key)?, next_id.map(str::to_owned))),
            _ => None,
        };
        Ok(Self { page: Page { items, next }, claims_encoding: encoding == Some(&EncodingType::Url) })
    }
}

/// Decodes the object keys of one kind of listing, if the store really encodes them.
#[derive(Default)]
pub struct Decoder {
    /// True once the store has been seen to really encode its keys. The opposite result is not cached, so that a worker
    /// notices when a faulty store is upgraded.
    is_proven: AtomicBool,
}

impl Decoder {
    /// Returns the page with its true object keys. `list_unencoded` must request the same page without encoding.
    pub async fn read<F>(&self, listing: Listing, list_unencoded: impl FnOnce() -> F) -> Result<Page>
    where
        F: Future<Output = Result<Listing>>,
    {
        let Listing { page: raw, claims_encoding: true } = listing else { return Ok(listing.page) };
        if self.is_proven.load(Ordering::Relaxed) {
            return Ok(raw.decoded());
        }
        let decoded = raw.clone().decoded();
        if decoded == raw {
            return Ok(raw);
        }
        let raw_keys = raw.keys();
        let decoded_keys = decoded.keys();
        // If XML cannot carry one of the object keys, the unencoded listing may be garbled or invalid. The claim is
        // then accepted, but for this page only.
        let needs_encoding = decoded_keys.iter().any(|key| !fits_xml(key));
        let unencoded = match list_unencoded().await {
            Err(_) if needs_encoding && raw_keys.iter().all(|key| may_be_encoded(key)) => return Ok(decoded),
            other => other?,
        };
        let unencoded_keys = unencoded.page.keys();
        // The keys can be read in two ways, raw or decoded. One way is confirmed if it gives an object key that the
        // other way does not, and the unencoded listing has that key.
        let is_raw_confirmed = raw_keys.difference(&decoded_keys).any(|key| unencoded_keys.contains(key));
        let is_decoded_confirmed = decoded_keys.difference(&raw_keys).any(|key| unencoded_keys.contains(key));
        match (is_raw_confirmed, is_decoded_confirmed) {
            (true, false) => Ok(raw),
            (false, true) => {
                self.is_proven.store(true, Ordering::Relaxed);
                Ok(decoded)
            }
            (false, false) if needs_encoding => Ok(decoded),
            _ => Err(Fault::transient("the store's listing changed while the encoding of its keys was being tested")),
        }
    }

    /// Whether the store may have altered this object key. A store that does not encode keys writes U+FFFD in place of
    /// a character that XML cannot carry.
    pub fn may_have_garbled(&self, key: &str) -> bool {
        key.contains(char::REPLACEMENT_CHARACTER) && !self.is_proven.load(Ordering::Relaxed)
    }
}

/// Whether this text could be the result of URL encoding, which leaves only ASCII and no spaces.
fn may_be_encoded(key: &str) -> bool {
    key.bytes().all(|byte| byte.is_ascii_graphic())
}

/// Whether XML carries this object key unchanged. XML 1.0 forbids most control characters, and parsers rewrite line
/// endings.
pub fn fits_xml(key: &str) -> bool {
    !key.chars().any(|c| c.is_control() || matches!(c, '\u{2028}' | '\u{fffe}' | '\u{ffff}'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listing(keys: &[&str], encoding: Option<&EncodingType>) -> Result<Listing> {
        Listing::new(keys.iter().map(|key| (Some(*key), None, false)), None, (None, None), encoding)
    }

    async fn read(claimed: &[&str], unencoded: &[&str]) -> Option<Vec<String>> {
        let claimed = listing(claimed, Some(&EncodingType::Url)).unwrap();
        let page = Decoder::default().read(claimed, || async { listing(unencoded, None) }).await.ok()?;
        Some(page.items.into_iter().map(|item| item.key).collect())
    }

    #[tokio::test]
    async fn keys_are_decoded_only_where_the_unencoded_listing_agrees() {
        assert_eq!(read(&["a+b", "a%2Bb"], &["a b", "a+b"]).await.unwrap(), ["a b", "a+b"]);
        assert_eq!(read(&["a b", "a+b"], &["a b", "a+b"]).await.unwrap(), ["a b", "a+b"]);
        assert_eq!(read(&["w%2F7/a"], &["w%2F7/a"]).await.unwrap(), ["w%2F7/a"]);
        assert_eq!(read(&["a%07"], &["a\u{fffd}"]).await.unwrap(), ["a\u{7}"]);
        assert_eq!(read(&["a%07"], &["a%07"]).await.unwrap(), ["a%07"]);
        assert_eq!(read(&["a+b"], &[]).await, None);
    }
}

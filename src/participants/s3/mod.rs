//! The S3 participant: every version, delete marker and unfinished upload under a tenant's prefixes.

mod bucket;
mod prefix;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::bucket::{Bucket, Item, Marker};
use self::prefix::Prefix;
use super::{Batch, Inventory, Next, Participant, read_cursor, write_cursor};
use crate::domain::counts::{Counts, Removed};
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::Manifest;
use crate::domain::tenant::{Subject, TenantKey};
use crate::domain::text::digest;
use crate::store::authority::Authority;
use crate::{aws, config};

const PAGE: i32 = 1000;
const VERSIONS: &str = "versions";
const MARKERS: &str = "delete_markers";
const UPLOADS: &str = "uploads";

pub struct S3 {
    config: config::S3,
    bucket: Bucket,
    ledger_prefix: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Cursor {
    prefix: usize,
    at_uploads: bool,
    /// Each listing starts at the top, unless there are entries to step past that will not go.
    after: Option<Marker>,
    /// Tells a store that reports deletes and keeps the objects.
    last_page: String,
    refusal: Option<String>,
}

impl S3 {
    pub fn new(config: config::S3, ledger: Option<&(String, String)>) -> Self {
        let bucket = Bucket(config.bucket.expose().to_owned());
        let ledger_prefix = ledger.filter(|(name, _)| *name == bucket.0).map(|(_, prefix)| prefix.clone());
        Self { config, bucket, ledger_prefix }
    }

    fn prefixes(&self, key: &TenantKey) -> Result<Vec<Prefix>> {
        let all = Prefix::all(&self.config, key, self.ledger_prefix.as_deref())?;
        // One that lies inside another would be counted twice.
        let mut outermost: Vec<Prefix> = Vec::new();
        for prefix in all {
            if !outermost.iter().any(|outer| prefix.as_str().starts_with(outer.as_str())) {
                outermost.retain(|inner| !inner.as_str().starts_with(prefix.as_str()));
                outermost.push(prefix);
            }
        }
        Ok(outermost)
    }

    /// Deletes one page. Returns whether that got anywhere.
    async fn remove_versions(&self, prefix: &Prefix, cursor: &mut Cursor, removed: &mut Counts) -> Result<bool> {
        let page = self.bucket.versions(prefix.as_str(), cursor.after.clone(), PAGE).await?;
        let signature = digest(write_cursor(&page.items).to_string());
        let is_repeat = !page.items.is_empty() && signature == cursor.last_page;
        let refused = self.bucket.delete(&page.items).await?;
        if !is_repeat {
            let gone = page.items.iter().filter(|item| !refused.iter().any(|(kept, _)| kept == *item));
            gone.for_each(|item| removed.add(resource(item), 1));
        }
        if let Some((_, code)) = refused.iter().find(|(_, code)| aws::is_passing(code)) {
            return Err(Fault::passing(format!("the bucket {} answered {code}", self.bucket.0)));
        }
        if let Some((_, code)) = refused.first() {
            cursor.refusal = Some(code.clone());
        }
        // Only a page with nothing to delete moves the marker, so it never names a version that is gone.
        if refused.len() == page.items.len() {
            cursor.at_uploads = page.next.is_none();
            cursor.after = page.next;
        }
        cursor.last_page = signature;
        Ok(!is_repeat)
    }

    async fn remove_uploads(&self, prefix: &Prefix, cursor: &mut Cursor, removed: &mut Counts) -> Result<()> {
        let page = self.bucket.uploads(prefix.as_str(), cursor.after.take()).await?;
        for upload in &page.items {
            self.bucket.abort(upload).await?;
            removed.add(UPLOADS, 1);
        }
        cursor.after = page.next;
        if cursor.after.is_none() {
            cursor.at_uploads = false;
            cursor.prefix += 1;
        }
        Ok(())
    }
}

fn resource(item: &Item) -> &'static str {
    if item.is_marker { MARKERS } else { VERSIONS }
}

#[async_trait]
impl Participant for S3 {
    fn rules(&self) -> Value {
        let config::S3 { prefixes, delimiter, .. } = &self.config;
        json!({ "kind": "s3", "endpoint": aws::other_store(), "bucket": self.bucket.0, "prefixes": prefixes, "delimiter": delimiter })
    }

    async fn manifest(&self) -> Result<Manifest> {
        // Proves that the bucket is there and may be listed.
        for template in &self.config.prefixes {
            self.bucket.versions(template, None, 1).await?;
        }
        Ok(Manifest { resources: [VERSIONS, MARKERS, UPLOADS].map(String::from).into(), ..Manifest::default() })
    }

    async fn prepare(&self, authority: &Authority) -> Result<()> {
        self.prefixes(authority.key()).map(drop)
    }

    async fn remove(&self, authority: &Authority, _: &Manifest, cursor: Option<&Value>) -> Result<Batch> {
        let mut cursor: Cursor = read_cursor(cursor);
        let prefixes = self.prefixes(authority.key())?;
        let mut removed = Counts::default();
        let outcome = match prefixes.get(cursor.prefix) {
            Some(prefix) if cursor.at_uploads => {
                self.remove_uploads(prefix, &mut cursor, &mut removed).await.map(|()| true)
            }
            Some(prefix) => self.remove_versions(prefix, &mut cursor, &mut removed).await,
            None => Ok(true),
        };
        let progressed = outcome.as_ref().map_or(!removed.is_empty(), |progressed| *progressed);
        let next = match (outcome, &cursor.refusal) {
            (Err(fault), _) => Next::Stopped(fault),
            _ if cursor.prefix < prefixes.len() => Next::More(write_cursor(&cursor)),
            (_, None) => Next::Done,
            (_, Some(code)) => Next::Stopped(Fault::blocked(format!(
                "the bucket {} refuses to delete some versions ({code}); all else is gone. Lift the lock or grant \
                 s3:DeleteObjectVersion, then retry",
                self.bucket.0
            ))),
        };
        Ok(Batch { size: removed.sum(), removed: Removed::Now(removed), progressed, next })
    }

    async fn inventory(&self, subject: &Subject) -> Result<Inventory> {
        let mut left = Counts::default();
        for prefix in self.prefixes(&subject.key)? {
            self.bucket.require_unhidden(prefix.as_str()).await?;
            for uploads in [false, true] {
                let mut after = None;
                loop {
                    let page = match uploads {
                        false => self.bucket.versions(prefix.as_str(), after, PAGE).await?,
                        true => self.bucket.uploads(prefix.as_str(), after).await?,
                    };
                    page.items.iter().for_each(|item| left.add(if uploads { UPLOADS } else { resource(item) }, 1));
                    after = page.next;
                    if after.is_none() {
                        break;
                    }
                }
            }
        }
        Ok(Inventory { left, tally: None })
    }
}

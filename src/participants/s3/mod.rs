//! The S3 participant: every version, delete marker and unfinished upload under a tenant's
//! prefixes, and of the keys that its rows named.

mod bucket;
mod named;
pub mod prefix;
mod removal;

use std::collections::HashSet;

use async_trait::async_trait;
use serde_json::{Value, json};

use self::bucket::{Bucket, Item, Marker, PAGE, Page};
pub use self::named::Rows;
pub use self::prefix::Layout;
use self::prefix::{Prefix, possible_overlap};
use super::{Batch, Finding, Inventory, Participant, Preview, read_cursor};
use crate::aws;
use crate::domain::counts::Counts;
use crate::domain::fault::Result;
use crate::domain::plan::Manifest;
use crate::domain::tenant::Subject;
use crate::store::authority::Authority;

const VERSIONS: &str = "versions";
const MARKERS: &str = "delete_markers";
const UPLOADS: &str = "uploads";
const NAMED: &str = "keys that rows name";

pub struct S3 {
    bucket: Bucket,
    layout: Layout,
    rows: Rows,
}

/// One of the things to go through, each a page at a time.
#[derive(Clone, Copy)]
enum Stage<'a> {
    Versions(&'a Prefix),
    Uploads(&'a Prefix),
    /// The keys that one database has saved.
    Named(usize),
    NamedUploads,
}

impl S3 {
    pub fn new(bucket: &str, layout: Layout, rows: Rows) -> Self {
        Self { bucket: Bucket(bucket.to_owned()), layout, rows }
    }

    fn stages<'a>(&self, prefixes: &'a [Prefix]) -> Vec<Stage<'a>> {
        let by_prefix = prefixes.iter().flat_map(|prefix| [Stage::Versions(prefix), Stage::Uploads(prefix)]);
        let databases = self.rows.databases.len();
        by_prefix
            .chain((0..databases).map(Stage::Named))
            .chain((databases > 0).then_some(Stage::NamedUploads))
            .collect()
    }

    /// One page of what is the tenant's to lose. Removing and counting both go through here.
    async fn page(
        &self,
        subject: &Subject,
        prefixes: &[Prefix],
        stage: Stage<'_>,
        after: Option<Marker>,
    ) -> Result<Page> {
        let Page { items, next, .. } = match stage {
            Stage::Versions(prefix) => self.bucket.versions(prefix.as_str(), after, PAGE).await?,
            Stage::Uploads(prefix) => self.bucket.uploads(prefix.as_str(), after).await?,
            Stage::NamedUploads => {
                let page = self.bucket.uploads("", after).await?;
                return Ok(Page { items: self.named_uploads(subject, prefixes, page.items).await?, ..page });
            }
            Stage::Named(database) => {
                let after = after.as_ref().map(|(key, _)| key.as_str());
                let saved = self.rows.databases[database]
                    .saved_objects(subject, &self.rows.store, after, PAGE as usize)
                    .await?;
                let next = saved.last().filter(|_| saved.len() == PAGE as usize).map(|key| (key.clone(), None));
                let mut absent = self.deletable(subject, prefixes, saved).await?;
                let items = self.versions_of(&absent).await?;
                let present: HashSet<&str> = items.iter().map(|item| item.key.as_str()).collect();
                absent.retain(|key| !present.contains(key.as_str()));
                return Ok(Page { items, next, absent });
            }
        };
        Ok(Page { items: self.unnamed(subject, items, |item| &item.key).await?, next, absent: Vec::new() })
    }
}

fn resource(stage: Stage, item: &Item) -> &'static str {
    match stage {
        Stage::Uploads(_) | Stage::NamedUploads => UPLOADS,
        _ if item.is_marker => MARKERS,
        _ => VERSIONS,
    }
}

#[async_trait]
impl Participant for S3 {
    fn rules(&self) -> Value {
        let Layout { templates, delimiter, .. } = &self.layout;
        json!({ "kind": "s3", "endpoint": aws::other_store(), "bucket": self.bucket.0, "prefixes": templates, "delimiter": delimiter })
    }

    async fn manifest(&self) -> Result<Manifest> {
        // Proves that the bucket is there and may be listed.
        self.bucket.versions(self.layout.templates.first().map_or("tenant-purge/", String::as_str), None, 1).await?;
        Ok(Manifest { resources: [VERSIONS, MARKERS, UPLOADS].map(String::from).into(), ..Manifest::default() })
    }

    async fn prepare(&self, authority: &Authority) -> Result<()> {
        Prefix::all(&self.layout, authority.key()).map(drop)
    }

    async fn remove(&self, authority: &Authority, _: &Manifest, cursor: Option<&Value>) -> Result<Batch> {
        self.remove_pages(authority, read_cursor(cursor)).await
    }

    async fn inventory(&self, subject: &Subject) -> Result<Inventory> {
        let (prefixes, mut left) = (Prefix::all(&self.layout, &subject.key)?, Counts::default());
        self.bucket.require_unhidden(prefixes.iter().map(Prefix::as_str).collect()).await?;
        for stage in self.stages(&prefixes) {
            let mut after = None;
            loop {
                let page = self.page(subject, &prefixes, stage, after).await?;
                page.items.iter().for_each(|item| left.add(resource(stage, item), 1));
                after = page.next;
                if after.is_none() {
                    break;
                }
            }
        }
        Ok(Inventory { left, ..Inventory::default() })
    }

    async fn preview(&self, subject: &Subject) -> Result<Preview> {
        let (mut order, mut counts) = (self.manifest().await?.resources, self.inventory(subject).await?.left);
        for database in &self.rows.databases {
            counts.add(NAMED, database.count_named(subject, &self.rows.store).await?);
        }
        order.extend((!self.rows.databases.is_empty()).then(|| NAMED.to_owned()));
        Ok(Preview { order, counts, ..Preview::default() })
    }

    async fn findings(&self) -> Result<Vec<Finding>> {
        let overlap = possible_overlap(&self.layout, &self.rows.tenants.nobody());
        Ok(Finding::about(self.manifest().await)?
            .into_iter()
            .chain(overlap.map(|fault| Finding::error("overlap", fault.summary)))
            .collect())
    }
}

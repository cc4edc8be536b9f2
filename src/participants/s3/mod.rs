//! The S3 participant: every version, delete marker and unfinished upload under a tenant's
//! prefixes, and of the keys that its rows named.

mod bucket;
mod listing;
mod lookup;
mod misspelling;
pub mod prefix;
mod preflight;
mod removal;
pub mod section;
mod sparing;

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};

use self::bucket::{Bucket, PAGE};
use self::listing::{Item, Marker, Page};
pub use self::prefix::Layout;
use self::prefix::{Prefix, possible_overlap};
use super::postgres::Postgres;
use super::{Batch, Finding, Inventory, Participant, Preview, read_cursor};
use crate::database::Database;
use crate::domain::blocker::Blocker;
use crate::domain::counts::Counts;
use crate::domain::fault::Result;
use crate::domain::plan::Manifest;
use crate::domain::tenant::{Subject, TenantKey};
use crate::store::authority::Authority;
use crate::store::tenant_table::TenantTable;

const VERSIONS: &str = "versions";
const MARKERS: &str = "delete_markers";
const UPLOADS: &str = "uploads";
const NAMED: &str = "keys that rows name";
/// What is spared is counted by key, whatever the number of versions.
const OBJECTS: &str = "objects";

pub struct S3 {
    bucket: Bucket,
    layout: Layout,
    rows: Rows,
}

/// The databases whose rows name objects in one store.
pub struct Rows {
    pub store: String,
    pub databases: Vec<Arc<Postgres>>,
    pub control: Database,
    pub tenants: Arc<TenantTable>,
}

/// One page of a stage, sorted into what goes and what stays.
struct Selection {
    /// To be deleted.
    items: Vec<Item>,
    /// The keys of objects that must stay.
    staying: HashSet<String>,
    /// Keys that would be deleted by name, and have no version.
    absent: Vec<String>,
    next: Option<Marker>,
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
    pub async fn new(bucket: &str, layout: Layout, rows: Rows) -> Self {
        let listable = layout.templates.first().map_or("tenant-purge/", String::as_str);
        Self { bucket: Bucket::new(bucket, listable).await, layout, rows }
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
    ) -> Result<Selection> {
        let mut absent = Vec::new();
        let Page { mut items, next } = match stage {
            Stage::Versions(prefix) => self.bucket.versions(prefix.as_str(), after, PAGE).await?,
            Stage::Uploads(prefix) => self.bucket.uploads(prefix.as_str(), after).await?,
            Stage::NamedUploads => {
                let mut page = self.bucket.uploads("", after).await?;
                let saved = self.saved_among(subject, &keys_of(&page.items)).await?;
                page.items.retain(|upload| saved.contains(&upload.key) && self.goes_by_name(&upload.key, prefixes));
                page
            }
            Stage::Named(database) => {
                let after = after.as_ref().map(|(key, _)| key.as_str());
                let mut saved = self.rows.databases[database]
                    .saved_objects(subject, &self.rows.store, after, PAGE as usize)
                    .await?;
                let next = saved.last().filter(|_| saved.len() == PAGE as usize).map(|key| (key.clone(), None));
                saved.retain(|key| self.goes_by_name(key, prefixes));
                let items = self.bucket.versions_of(&saved).await?;
                let present: HashSet<&str> = keys_of(&items).into_iter().collect();
                absent.extend(saved.into_iter().filter(|key| !present.contains(key.as_str())));
                Page { items, next }
            }
        };
        // This comes after the listings, which may take long, so that a delete follows its decision at once.
        let keys: Vec<&str> = keys_of(&items).into_iter().chain(absent.iter().map(String::as_str)).collect();
        let mut staying = self.protected(subject, prefixes, &keys).await?;
        items.retain(|item| !staying.contains(&item.key));
        absent.retain(|key| !staying.remove(key));
        Ok(Selection { items, staying, absent, next })
    }

    /// What is left to remove, and the keys of the objects that stay for others' sake.
    async fn count(&self, subject: &Subject, prefixes: &[Prefix]) -> Result<(Counts, HashSet<String>)> {
        self.bucket.require_unhidden(prefixes.iter().map(Prefix::as_str).collect()).await?;
        let (mut left, mut spared) = (Counts::default(), HashSet::new());
        for stage in self.stages(prefixes) {
            let mut after = None;
            loop {
                let page = self.page(subject, prefixes, stage, after).await?;
                page.items.iter().for_each(|item| left.add(resource(stage, item), 1));
                let staying: Vec<&str> = page.staying.iter().map(String::as_str).collect();
                spared.extend(self.spared(subject, prefixes, &staying).await?);
                after = page.next;
                if after.is_none() {
                    break;
                }
            }
        }
        Ok((left, spared))
    }
}

fn keys_of(items: &[Item]) -> Vec<&str> {
    items.iter().map(|item| item.key.as_str()).collect()
}

fn as_objects(keys: &HashSet<String>) -> Counts {
    Counts::from_iter([(OBJECTS, keys.len() as u64)])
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
        json!({ "kind": "s3", "endpoint": self.bucket.endpoint, "bucket": self.bucket.name, "prefixes": templates, "delimiter": delimiter })
    }

    async fn manifest(&self) -> Result<Manifest> {
        self.bucket.require_listable().await?;
        Ok(Manifest { resources: [VERSIONS, MARKERS, UPLOADS].map(String::from).into(), ..Manifest::default() })
    }

    async fn blockers(&self, subject: &Subject, _leaving: &[TenantKey]) -> Result<Vec<Blocker>> {
        self.find_blockers(subject).await
    }

    async fn prepare(&self, authority: &Authority) -> Result<()> {
        Prefix::all(&self.layout, authority.key()).map(drop)
    }

    async fn remove(&self, authority: &Authority, _: &Manifest, cursor: Option<&Value>) -> Result<Batch> {
        self.remove_pages(authority, read_cursor(cursor)).await
    }

    async fn inventory(&self, subject: &Subject) -> Result<Inventory> {
        let (left, spared) = self.count(subject, &Prefix::all(&self.layout, &subject.key)?).await?;
        let is_incomplete = subject.has_lost_its_keys() && !self.rows.databases.is_empty();
        Ok(Inventory { left, spared: as_objects(&spared), is_incomplete, ..Inventory::default() })
    }

    async fn preview(&self, subject: &Subject) -> Result<Preview> {
        let (mut order, prefixes) = (self.manifest().await?.resources, Prefix::all(&self.layout, &subject.key)?);
        let (mut counts, mut spared) = self.count(subject, &prefixes).await?;
        spared.extend(self.to_be_spared(subject, &prefixes).await?);
        for database in &self.rows.databases {
            counts.add(NAMED, database.count_named(subject, &self.rows.store).await?);
        }
        order.extend((!self.rows.databases.is_empty()).then(|| NAMED.to_owned()));
        order.extend((!spared.is_empty()).then(|| OBJECTS.to_owned()));
        Ok(Preview { order, counts, stays: as_objects(&spared), ..Preview::default() })
    }

    async fn findings(&self) -> Result<Vec<Finding>> {
        let mut findings = Finding::about(self.manifest().await)?;
        if findings.is_empty() {
            findings = self.wrong_rules().await?;
        }
        let overlap = possible_overlap(&self.layout, &self.rows.tenants.nobody());
        findings.extend(overlap.map(|fault| Finding::error("overlap", fault.summary)));
        Ok(findings)
    }
}

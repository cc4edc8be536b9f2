//! The S3 participant. It removes every version, delete marker and unfinished upload that lies under a tenant's
//! prefixes, or whose object key the tenant's rows named.
//!
//! Counting and removal go through the same list of stages, a page at a time. `removal` deletes the pages, `sparing`
//! decides what must stay, and `preflight` tests the rules. Only `bucket` calls S3.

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
use self::sparing::Sparing;
use super::postgres::Postgres;
use super::{Batch, Finding, FindingKind, Inventory, Participant, Preview, read_cursor};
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
/// The resource under which `plan` counts the object keys that the tenant's rows name.
const KEYS_NAMED_BY_ROWS: &str = "keys that rows name";
/// The resource under which spared objects are counted: once for each object key, however many versions it has.
const OBJECTS: &str = "objects";

pub struct S3 {
    bucket: Bucket,
    layout: Layout,
    rows: Rows,
}

/// The databases whose rows name objects in this store.
pub struct Rows {
    /// The name of this participant, by which `objects` rules refer to it.
    pub store: String,
    pub databases: Vec<Arc<Postgres>>,
    pub control: Database,
    pub tenants: Arc<TenantTable>,
}

/// One page of a stage, divided into what is deleted and what stays.
struct Selection {
    /// The versions, delete markers or uploads to delete.
    items: Vec<Item>,
    /// The object keys that must stay.
    staying: HashSet<String>,
    /// The saved object keys for which no version was listed. The store may be hiding them: see
    /// `Bucket::hiding_object`.
    absent: Vec<String>,
    next: Option<Marker>,
}

/// One listing of the tenant's objects.
#[derive(Clone, Copy)]
enum Stage<'a> {
    /// The versions and delete markers under a prefix.
    Versions(&'a Prefix),
    /// The unfinished uploads under a prefix.
    Uploads(&'a Prefix),
    /// The versions and delete markers of the object keys that the database with this index has saved.
    Named(usize),
    /// The unfinished uploads of the object keys that any database has saved.
    NamedUploads,
}

impl Stage<'_> {
    fn lists_uploads(self) -> bool {
        matches!(self, Self::Uploads(_) | Self::NamedUploads)
    }
}

impl S3 {
    pub async fn new(bucket: &str, layout: Layout, rows: Rows) -> Self {
        let listable_prefix = layout.templates.first().map_or("tenant-purge/", String::as_str);
        Self { bucket: Bucket::new(bucket, listable_prefix).await, layout, rows }
    }

    fn stages<'a>(&self, prefixes: &'a [Prefix]) -> Vec<Stage<'a>> {
        let mut stages = Vec::new();
        for prefix in prefixes {
            stages.extend([Stage::Versions(prefix), Stage::Uploads(prefix)]);
        }
        if !self.rows.databases.is_empty() {
            stages.extend((0..self.rows.databases.len()).map(Stage::Named));
            stages.push(Stage::NamedUploads);
        }
        stages
    }

    /// Lists one page of a stage, and decides what in it may be deleted. Removal and counting both use this, so they
    /// always agree.
    async fn page(
        &self,
        subject: &Subject,
        prefixes: &[Prefix],
        stage: Stage<'_>,
        after: Option<Marker>,
    ) -> Result<Selection> {
        let sparing = Sparing { s3: self, subject, prefixes };
        let mut absent = Vec::new();
        let Page { mut items, next } = match stage {
            Stage::Versions(prefix) => self.bucket.versions(prefix.as_str(), after, PAGE).await?,
            Stage::Uploads(prefix) => self.bucket.uploads(prefix.as_str(), after).await?,
            Stage::NamedUploads => {
                let mut page = self.bucket.uploads("", after).await?;
                let saved = sparing.saved_among(&keys_of(&page.items)).await?;
                page.items.retain(|upload| saved.contains(&upload.key) && sparing.is_deleted_by_name(&upload.key));
                page
            }
            Stage::Named(database) => {
                let after = after.as_ref().map(|(key, _)| key.as_str());
                let mut saved = self.rows.databases[database]
                    .saved_objects(subject, &self.rows.store, after, PAGE as usize)
                    .await?;
                let is_full_page = saved.len() == PAGE as usize;
                let next = if is_full_page { saved.last().map(|key| (key.clone(), None)) } else { None };
                saved.retain(|key| sparing.is_deleted_by_name(key));
                let items = self.bucket.versions_of(&saved).await?;
                let present: HashSet<&str> = keys_of(&items).into_iter().collect();
                absent.extend(saved.into_iter().filter(|key| !present.contains(key.as_str())));
                Page { items, next }
            }
        };
        // The protected keys are looked up after the listing, which may take long, so that the answer is as fresh as
        // possible when the objects are deleted.
        let keys: Vec<&str> = keys_of(&items).into_iter().chain(absent.iter().map(String::as_str)).collect();
        let mut staying = sparing.protected(&keys).await?;
        items.retain(|item| !staying.contains(&item.key));
        // A key that is both protected and absent is dropped from both sets, since there is no object to spare or to
        // delete. `remove` returns true if `staying` had the key.
        absent.retain(|key| !staying.remove(key));
        Ok(Selection { items, staying, absent, next })
    }

    /// Returns the counts of what is left to remove, and the object keys that stay because other tenants need them.
    async fn count(&self, subject: &Subject, prefixes: &[Prefix]) -> Result<(Counts, HashSet<String>)> {
        self.bucket.require_unhidden(prefixes.iter().map(Prefix::as_str).collect()).await?;
        let mut left = Counts::default();
        let mut spared = HashSet::new();
        let sparing = Sparing { s3: self, subject, prefixes };
        for stage in self.stages(prefixes) {
            let mut after = None;
            loop {
                let page = self.page(subject, prefixes, stage, after).await?;
                for item in &page.items {
                    left.add(resource(stage, item), 1);
                }
                let staying: Vec<&str> = page.staying.iter().map(String::as_str).collect();
                spared.extend(sparing.spared(&staying).await?);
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
    if stage.lists_uploads() {
        UPLOADS
    } else if item.is_marker {
        MARKERS
    } else {
        VERSIONS
    }
}

#[async_trait]
impl Participant for S3 {
    fn rules(&self) -> Value {
        let Layout { templates, delimiter, .. } = &self.layout;
        json!({
            "kind": "s3",
            "endpoint": self.bucket.endpoint,
            "bucket": self.bucket.name,
            "prefixes": templates,
            "delimiter": delimiter,
        })
    }

    async fn manifest(&self) -> Result<Manifest> {
        self.bucket.require_listable().await?;
        Ok(Manifest { resources: [VERSIONS, MARKERS, UPLOADS].map(String::from).into(), ..Manifest::default() })
    }

    async fn blockers(&self, subject: &Subject, _leaving: &[TenantKey]) -> Result<Vec<Blocker>> {
        preflight::blockers(self, subject).await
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
        let mut order = self.manifest().await?.resources;
        let prefixes = Prefix::all(&self.layout, &subject.key)?;
        let (mut counts, mut spared) = self.count(subject, &prefixes).await?;
        spared.extend(Sparing { s3: self, subject, prefixes: &prefixes }.preview_spared().await?);
        for database in &self.rows.databases {
            counts.add(KEYS_NAMED_BY_ROWS, database.count_named(subject, &self.rows.store).await?);
        }
        if !self.rows.databases.is_empty() {
            order.push(KEYS_NAMED_BY_ROWS.to_owned());
        }
        if !spared.is_empty() {
            order.push(OBJECTS.to_owned());
        }
        Ok(Preview { order, counts, stays: as_objects(&spared), ..Preview::default() })
    }

    async fn findings(&self) -> Result<Vec<Finding>> {
        let mut findings = Finding::about(self.manifest().await)?;
        if findings.is_empty() {
            findings = preflight::wrong_rules(self).await?;
        }
        if let Some(overlap) = possible_overlap(&self.layout, &self.rows.tenants.placeholder_key()) {
            findings.push(Finding::error(FindingKind::Overlap, overlap.summary));
        }
        Ok(findings)
    }
}

//! Objects that rows name: which keys were the tenant's, which must stay, and their versions.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::S3;
use super::bucket::{Item, PAGE};
use super::prefix::{Prefix, owners_of};
use crate::database::Database;
use crate::domain::fault::Result;
use crate::domain::tenant::Subject;
use crate::participants::postgres::Postgres;
use crate::store::tenant_table::TenantTable;

const PARALLEL_LISTINGS: usize = 16;
/// A page of the bucket that holds fewer of our keys costs more than asking for each.
const DENSE: usize = 16;

/// The databases whose rows name objects in one store.
pub struct Rows {
    pub store: String,
    pub databases: Vec<Arc<Postgres>>,
    pub control: Database,
    pub tenants: Arc<TenantTable>,
}

impl S3 {
    /// Leaves out what a row still names.
    pub(super) async fn unnamed<T>(
        &self,
        subject: &Subject,
        mut all: Vec<T>,
        key: impl Fn(&T) -> &str,
    ) -> Result<Vec<T>> {
        for database in &self.rows.databases {
            let keys: Vec<&str> = all.iter().map(&key).collect();
            if !keys.is_empty() {
                let named = database.still_named(subject, &self.rows.store, &keys).await?;
                all.retain(|item| !named.contains(key(item)));
            }
        }
        Ok(all)
    }

    /// Of saved keys, those to delete by name: not those that a row still names, that go with the
    /// tenant's prefixes anyway, or that lie in the ledger or under another tenant's prefix.
    pub(super) async fn deletable(
        &self,
        subject: &Subject,
        own: &[Prefix],
        mut keys: Vec<String>,
    ) -> Result<Vec<String>> {
        let elsewhere = own.iter().map(Prefix::as_str).chain(self.layout.ledger.as_deref());
        keys.retain(|key| !elsewhere.clone().any(|prefix| key.starts_with(prefix)));
        let owners = |key: &str| owners_of(key, &self.layout, subject.key.key_type());
        let mut neighbours = HashSet::new();
        for other in keys.iter().flat_map(|key| owners(key)).collect::<BTreeSet<String>>() {
            let (key, mut tx) = (self.rows.tenants.parse(&other), self.rows.control.begin().await?);
            if key.is_ok()
                && self.rows.tenants.find(&mut tx, &key?).await?.is_some()
                && other != subject.key.to_string()
            {
                neighbours.insert(other);
            }
        }
        keys.retain(|key| !owners(key).iter().any(|other| neighbours.contains(other)));
        self.unnamed(subject, keys, String::as_str).await
    }

    /// Of unfinished uploads anywhere in the bucket, those for keys that the tenant's rows named.
    pub(super) async fn named_uploads(
        &self,
        subject: &Subject,
        own: &[Prefix],
        mut uploads: Vec<Item>,
    ) -> Result<Vec<Item>> {
        let (keys, mut saved): (Vec<&str>, _) =
            (uploads.iter().map(|upload| upload.key.as_str()).collect(), Vec::new());
        for database in &self.rows.databases {
            saved.extend(database.saved_among(subject, &self.rows.store, &keys).await?);
        }
        let ours = self.deletable(subject, own, saved).await?;
        uploads.retain(|upload| ours.contains(&upload.key));
        Ok(uploads)
    }

    /// Every version of exactly these keys, which are sorted. Where they lie close together in the
    /// bucket, one listing of what they begin with serves many. Starting a listing just before a key
    /// would be simpler, but some stores then skip an entry.
    pub(super) async fn versions_of(&self, keys: &[String]) -> Result<Vec<Item>> {
        let (mut groups, mut singles, mut found) = (vec![keys], Vec::new(), Vec::new());
        while let Some(group) = groups.pop() {
            if group.len() < DENSE {
                singles.extend_from_slice(group);
                continue;
            }
            let prefix = common_prefix(group);
            let page = self.bucket.versions(prefix, None, PAGE).await?;
            // The last key of a page may have more versions on the next.
            let last = page.items.iter().map(|item| &item.key).max();
            let (covered, rest) = group.split_at(if page.next.is_some() {
                group.partition_point(|key| Some(key) < last)
            } else {
                group.len()
            });
            found.extend(page.items.into_iter().filter(|item| covered.binary_search(&item.key).is_ok()));
            let next_letter = |key: &String| key[prefix.len()..].chars().next();
            groups.extend(rest.chunk_by(|a, b| next_letter(a) == next_letter(b)));
        }
        let mut listings =
            stream::iter(singles).map(|key| self.versions_of_one(key)).buffer_unordered(PARALLEL_LISTINGS);
        while let Some(items) = listings.try_next().await? {
            found.extend(items);
        }
        // The same versions must make the same page, however the answers came in.
        found.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(found)
    }

    /// A key sorts before all that merely begin like it. At most a few pages: the rest shows up
    /// once these are gone, and a count is then too low but never zero.
    async fn versions_of_one(&self, key: String) -> Result<Vec<Item>> {
        let (mut found, mut after) = (Vec::new(), None);
        loop {
            let page = self.bucket.versions(&key, after, if found.is_empty() { 20 } else { PAGE }).await?;
            let is_past = page.items.iter().any(|item| item.key != key);
            found.extend(page.items.into_iter().filter(|item| item.key == key));
            after = page.next;
            if is_past || after.is_none() || found.len() > PAGE as usize {
                return Ok(found);
            }
        }
    }
}

fn common_prefix(sorted: &[String]) -> &str {
    let (Some(first), Some(last)) = (sorted.first(), sorted.last()) else { return "" };
    let length =
        first.char_indices().zip(last.chars()).find(|((_, a), b)| a != b).map_or(first.len(), |((at, _), _)| at);
    &first[..length]
}

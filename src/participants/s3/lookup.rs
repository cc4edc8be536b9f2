//! Finds the objects that have exactly the given object keys, with as few listings as possible.

use std::collections::HashSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use super::bucket::{Bucket, PAGE};
use super::listing::Item;
use crate::domain::fault::Result;
use crate::participants::postgres::inspect::objects::MAX_KEY_BYTES;

const PARALLEL_LISTINGS: usize = 16;
/// The fewest object keys for which one listing of their common prefix is cheaper than one listing for each.
const MIN_GROUP_SIZE: usize = 16;

/// Tells which object keys exist, as a version, a delete marker or an unfinished upload.
pub struct Lookup<'a> {
    bucket: &'a Bucket,
    /// The object keys of all unfinished uploads. They are listed at most once.
    uploads: OnceCell<HashSet<String>>,
}

impl<'a> Lookup<'a> {
    pub fn new(bucket: &'a Bucket) -> Self {
        Self { bucket, uploads: OnceCell::new() }
    }

    pub async fn existing(&self, keys: impl IntoIterator<Item = String>) -> Result<HashSet<String>> {
        let mut keys: Vec<String> = keys.into_iter().filter(|key| (1..=MAX_KEY_BYTES).contains(&key.len())).collect();
        keys.sort();
        keys.dedup();
        let mut found: HashSet<String> =
            self.bucket.versions_of(&keys).await?.into_iter().map(|item| item.key).collect();
        if found.len() < keys.len() {
            let uploads = self.uploads().await?;
            found.extend(keys.into_iter().filter(|key| uploads.contains(key)));
        }
        Ok(found)
    }

    pub async fn uploads(&self) -> Result<&HashSet<String>> {
        let list = || async {
            let mut keys = HashSet::new();
            let mut after = None;
            loop {
                let page = self.bucket.uploads("", after).await?;
                keys.extend(page.items.into_iter().map(|upload| upload.key));
                after = page.next;
                if after.is_none() {
                    return Ok(keys);
                }
            }
        };
        self.uploads.get_or_try_init(list).await
    }
}

impl Bucket {
    /// Returns the versions of exactly these object keys, which must be sorted.
    ///
    /// A large group of keys is looked up by one listing of its common prefix. The keys which that page does not reach
    /// are split by their next character into smaller groups, and small groups are looked up one key at a time.
    /// Starting a listing just before a key would be simpler, but some stores then skip an entry.
    pub async fn versions_of(&self, keys: &[String]) -> Result<Vec<Item>> {
        let mut groups = vec![keys];
        let mut singles = Vec::new();
        let mut found = Vec::new();
        while let Some(group) = groups.pop() {
            if group.len() < MIN_GROUP_SIZE {
                singles.extend_from_slice(group);
                continue;
            }
            let prefix = common_prefix(group);
            let rest = match self.versions_by_name(prefix, None, PAGE).await? {
                Some(page) => {
                    // The page's last object key is not covered, since it may have more versions on the next page.
                    let last = page.items.iter().map(|item| &item.key).max();
                    let is_covered = |key: &String| page.next.is_none() || Some(key) < last;
                    let (covered, rest) = group.split_at(group.partition_point(is_covered));
                    found.extend(page.items.into_iter().filter(|item| covered.binary_search(&item.key).is_ok()));
                    rest
                }
                None if self.refuses_folder_of(prefix).await? => continue,
                // The store accepts the folder, and refuses only the prefix's last segment. Keys that continue it may
                // still exist: `a/.` is refused, but `a/.b` is valid.
                None => group,
            };
            let next_character = |key: &String| key[prefix.len()..].chars().next();
            groups.extend(rest.chunk_by(|a, b| next_character(a) == next_character(b)));
        }
        let mut listings =
            stream::iter(singles).map(|key| self.versions_of_one(key)).buffer_unordered(PARALLEL_LISTINGS);
        while let Some(items) = listings.try_next().await? {
            found.extend(items);
        }
        // The listings finish in any order, so the result is sorted to make it repeatable.
        found.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(found)
    }

    /// Whether the store rejects the folder that holds `name`, so that no object can be in it.
    async fn refuses_folder_of(&self, name: &str) -> Result<bool> {
        let Some(end) = name.rfind('/') else { return Ok(false) };
        Ok(self.versions_by_name(&name[..=end], None, 1).await?.is_none())
    }

    /// Returns the versions of one object key. It lists with the key as the prefix, so they come first, before those of
    /// any longer key.
    ///
    /// It stops after about a page of versions. The rest are listed once these are deleted, so a count may be too low,
    /// but is never zero while a version exists.
    async fn versions_of_one(&self, key: String) -> Result<Vec<Item>> {
        let mut found = Vec::new();
        let mut after = None;
        loop {
            let limit = if found.is_empty() { 20 } else { PAGE };
            let Some(page) = self.versions_by_name(&key, after, limit).await? else { return Ok(found) };
            let has_passed_the_key = page.items.iter().any(|item| item.key != key);
            found.extend(page.items.into_iter().filter(|item| item.key == key));
            after = page.next;
            if has_passed_the_key || after.is_none() || found.len() > PAGE as usize {
                return Ok(found);
            }
        }
    }
}

fn common_prefix(sorted: &[String]) -> &str {
    let (Some(first), Some(last)) = (sorted.first(), sorted.last()) else { return "" };
    let first_difference = first.char_indices().zip(last.chars()).find(|((_, a), b)| a != b);
    let length = first_difference.map_or(first.len(), |((at, _), _)| at);
    &first[..length]
}

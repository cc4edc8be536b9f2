//! Finds the objects that have exactly the given keys.

use std::collections::HashSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use super::bucket::{Bucket, PAGE};
use super::listing::Item;
use crate::domain::fault::Result;
use crate::participants::postgres::objects::MAX_KEY_BYTES;

const PARALLEL_LISTINGS: usize = 16;
/// A page of the bucket that holds fewer of our keys costs more than asking for each.
const DENSE: usize = 16;

/// Tells which keys name an object: a version, a delete marker or an unfinished upload.
pub struct Lookup<'a> {
    bucket: &'a Bucket,
    /// The keys of all unfinished uploads, listed at most once.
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
            let (mut keys, mut after) = (HashSet::new(), None);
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
    /// Every version of exactly these keys, which are sorted. Where they lie close together in the
    /// bucket, one listing of what they begin with serves many. Starting a listing just before a key
    /// would be simpler, but some stores then skip an entry.
    pub async fn versions_of(&self, keys: &[String]) -> Result<Vec<Item>> {
        let (mut groups, mut singles, mut found) = (vec![keys], Vec::new(), Vec::new());
        while let Some(group) = groups.pop() {
            if group.len() < DENSE {
                singles.extend_from_slice(group);
                continue;
            }
            let prefix = common_prefix(group);
            let rest = match self.versions_by_name(prefix, None, PAGE).await? {
                Some(page) => {
                    // The last key of a page may have more versions on the next.
                    let last = page.items.iter().map(|item| &item.key).max();
                    let is_covered = |key: &String| page.next.is_none() || Some(key) < last;
                    let (covered, rest) = group.split_at(group.partition_point(is_covered));
                    found.extend(page.items.into_iter().filter(|item| covered.binary_search(&item.key).is_ok()));
                    rest
                }
                None if self.refuses_folder_of(prefix).await? => continue,
                // Only the prefix's last part is at fault: `a/.` is refused, but `a/.b` may exist.
                None => group,
            };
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

    async fn refuses_folder_of(&self, name: &str) -> Result<bool> {
        let Some(end) = name.rfind('/') else { return Ok(false) };
        Ok(self.versions_by_name(&name[..=end], None, 1).await?.is_none())
    }

    /// A key sorts before all that merely begin like it. At most a few pages: the rest shows up
    /// once these are gone, and a count is then too low but never zero.
    async fn versions_of_one(&self, key: String) -> Result<Vec<Item>> {
        let (mut found, mut after) = (Vec::new(), None);
        loop {
            let limit = if found.is_empty() { 20 } else { PAGE };
            let Some(page) = self.versions_by_name(&key, after, limit).await? else { return Ok(found) };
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

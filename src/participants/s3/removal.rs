//! One batch of the S3 participant: it lists a few pages of the current stage, and deletes them.

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::bucket::{PAGE, Refusal};
use super::listing::{Item, Marker};
use super::prefix::Prefix;
use super::{S3, Stage, resource};
use crate::aws;
use crate::domain::counts::Counts;
use crate::domain::fault::{Fault, Result};
use crate::domain::tenant::Subject;
use crate::domain::text::digest;
use crate::participants::{Batch, Next, VersionedCursor, write_cursor};
use crate::store::authority::Authority;

/// The most object keys that S3 accepts in one delete. We send that many, because smaller requests cost a store more
/// for each object.
const KEYS_PER_REQUEST: usize = 1000;
const PARALLEL_REQUESTS: usize = 16;
const PAGES_PER_BATCH: usize = 10;

#[derive(Default, Serialize, Deserialize)]
pub struct Cursor {
    /// The index of the current stage.
    stage: usize,
    /// Where the stage's listing continues.
    after: Option<Marker>,
    /// True if versions have been deleted since this listing began. It may then have skipped others, so it is repeated
    /// when it ends.
    must_list_again: bool,
    /// A hash of the items that an earlier batch deleted. If a later batch lists the very same items, the store is
    /// reporting deletes that it does not carry out, and that batch counts as making no progress.
    last_page_hash: String,
    /// The error code with which the store refused to delete a version. It blocks the purge once all else is gone.
    refusal: Option<String>,
}

impl VersionedCursor for Cursor {
    const VERSION: u32 = 1;
}

/// What one batch has done so far.
#[derive(Default)]
struct Outcome {
    listed: Vec<Item>,
    removed: Counts,
    refusal: Option<String>,
}

impl Cursor {
    /// Moves on after a batch of `stage`, whose listing would continue at `next`.
    fn advance(&mut self, stage: Stage, next: Option<Marker>, outcome: &Outcome) {
        let has_removed = !outcome.removed.is_empty();
        let is_listing_over = next.is_none();
        match stage {
            // This stage ends only with a whole listing during which nothing was deleted.
            Stage::Versions(_) if has_removed || self.must_list_again => {
                // Some stores cannot continue a listing from a version that has been deleted, so after a delete the
                // marker keeps only the object key.
                self.after = next.map(|(key, version)| (key, if has_removed { None } else { version }));
                self.must_list_again = !is_listing_over;
            }
            // The lookup may have stopped before a key's last version. The cursor stays where it is, so that the next
            // batch looks up the same saved keys again.
            Stage::Named(_) if has_removed && has_more_versions_than_a_page(&outcome.listed) => {}
            _ => {
                self.after = next;
                if is_listing_over {
                    self.stage += 1;
                }
            }
        }
    }
}

impl S3 {
    /// Runs one batch: lists and deletes a few pages of the first stage, from the cursor on, that is not empty.
    pub(super) async fn remove_pages(&self, authority: &Authority, mut cursor: Cursor) -> Result<Batch> {
        let prefixes = Prefix::all(&self.layout, authority.key())?;
        let subject = authority.subject();
        let stages = self.stages(&prefixes);
        // The loop passes over empty stages within this batch, so that they do not cost a message each.
        while let Some(stage) = stages.get(cursor.stage).copied() {
            let mut outcome = Outcome::default();
            let result = self.list_and_delete(&subject, &prefixes, stage, cursor.after.clone(), &mut outcome).await;
            cursor.refusal = outcome.refusal.take().or(cursor.refusal);
            let has_removed = !outcome.removed.is_empty();
            let next = match result {
                Ok(next) => next,
                Err(fault) => {
                    if has_removed {
                        // The retry starts the listing from its beginning. Asked for the same marker again, a store may
                        // answer from a cache, and list versions that this batch has deleted.
                        cursor.after = None;
                    }
                    return Ok(Batch::of(outcome.removed, Next::Stopped(fault, Some(write_cursor(&cursor)))));
                }
            };
            if has_removed && !cursor.must_list_again {
                let hash = digest(json!(outcome.listed).to_string());
                if hash == cursor.last_page_hash {
                    let again = Next::More(write_cursor(&cursor));
                    return Ok(Batch { progressed: false, ..Batch::of(Counts::default(), again) });
                }
                cursor.last_page_hash = hash;
            }
            let was_empty = outcome.listed.is_empty() && next.is_none();
            cursor.advance(stage, next, &outcome);
            if !was_empty {
                return Ok(Batch::of(outcome.removed, Next::More(write_cursor(&cursor))));
            }
        }
        let Some(code) = cursor.refusal else { return Ok(Batch::of(Counts::default(), Next::Done)) };
        let fault = Fault::blocked(format!(
            "the bucket {} refuses to delete some versions ({code}); all else is gone. Lift the lock or grant \
             s3:DeleteObjectVersion, then retry",
            self.bucket.name
        ));
        Ok(Batch::of(Counts::default(), Next::Stopped(fault, None)))
    }

    /// Lists a few pages, and deletes each while the next is being listed. Returns where the listing continues. What
    /// was deleted is added to `outcome`, even if the result is a fault.
    async fn list_and_delete(
        &self,
        subject: &Subject,
        prefixes: &[Prefix],
        stage: Stage<'_>,
        after: Option<Marker>,
        outcome: &mut Outcome,
    ) -> Result<Option<Marker>> {
        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel::<Vec<Item>>();
        let listing = async move {
            let mut page = self.page(subject, prefixes, stage, after).await?;
            self.bucket.require_unhidden(page.absent.iter().map(String::as_str).collect()).await?;
            // S3 has no call that aborts several uploads.
            let items_per_request = if stage.lists_uploads() { 1 } else { KEYS_PER_REQUEST };
            let send_for_deletion = |items: &[Item]| {
                for chunk in items.chunks(items_per_request) {
                    sender.send(chunk.to_vec()).expect("the receiver lives until the listing has ended");
                }
            };
            let pages = if matches!(stage, Stage::Versions(_)) { PAGES_PER_BATCH } else { 1 };
            for _ in 1..pages {
                let Some(marker) = page.next.clone() else { break };
                // The next page's marker is a version of this page's last object key. Some stores cannot continue from
                // a deleted version, so that key's versions are deleted only after the next page has been listed.
                let last_key = page.items.iter().map(|item| item.key.clone()).max();
                let (held_back, ready): (Vec<Item>, Vec<Item>) =
                    page.items.into_iter().partition(|item| Some(&item.key) == last_key.as_ref());
                send_for_deletion(&ready);
                page = self.page(subject, prefixes, stage, Some(marker)).await?;
                page.items.splice(..0, held_back);
            }
            send_for_deletion(&page.items);
            Ok(page.next)
        };
        let deleting = async {
            let chunks = stream::poll_fn(|context| receiver.poll_recv(context));
            let mut answers = chunks.map(|chunk| self.delete(stage, chunk)).buffer_unordered(PARALLEL_REQUESTS);
            let mut first_fault = None;
            // Every request is awaited, so that what one has deleted is counted even if another has failed.
            while let Some((chunk, answer)) = answers.next().await {
                if let Err(fault) = answer.and_then(|refused| self.record_answer(stage, chunk, refused, outcome)) {
                    first_fault.get_or_insert(fault);
                }
            }
            first_fault
        };
        let (next, delete_fault) = tokio::join!(listing, deleting);
        // The same versions must give the same hash, in whatever order the answers came.
        outcome.listed.sort_by(|a, b| (&a.key, &a.id).cmp(&(&b.key, &b.id)));
        match delete_fault {
            Some(fault) => Err(fault),
            None => next,
        }
    }

    /// Sends one request. Returns the chunk again, with the items of it that the store refused to delete.
    async fn delete(&self, stage: Stage<'_>, chunk: Vec<Item>) -> (Vec<Item>, Result<Vec<Refusal>>) {
        let refused = match chunk.as_slice() {
            [upload] if stage.lists_uploads() => self.bucket.abort(upload).await.map(|()| Vec::new()),
            versions => self.bucket.delete(versions).await,
        };
        (chunk, refused)
    }

    /// Adds one request's result to `outcome`. Fails if the store refused an item for a transient reason.
    fn record_answer(
        &self,
        stage: Stage,
        chunk: Vec<Item>,
        refused: Vec<Refusal>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        for item in &chunk {
            if !refused.iter().any(|refusal| refusal.item == *item) {
                outcome.removed.add(resource(stage, item), 1);
            }
        }
        outcome.listed.extend(chunk);
        if let Some(permanent) = refused.iter().find(|refusal| !aws::is_transient(&refusal.code)) {
            outcome.refusal = Some(permanent.code.clone());
        }
        match refused.iter().find(|refusal| aws::is_transient(&refusal.code)) {
            Some(Refusal { code, .. }) => {
                Err(Fault::transient(format!("the bucket {} answered {code}", self.bucket.name)))
            }
            None => Ok(()),
        }
    }
}

/// Whether some object key has so many versions that a lookup may not have listed them all.
fn has_more_versions_than_a_page(items: &[Item]) -> bool {
    let versions: Counts = items.iter().map(|item| (&item.key, 1)).collect();
    versions.iter().any(|(_, count)| count > PAGE as u64)
}

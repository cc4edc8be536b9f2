//! Deletes a few pages.

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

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

/// The most that S3 takes. Smaller requests cost a store more for each key.
const KEYS_PER_REQUEST: usize = 1000;
const PARALLEL_REQUESTS: usize = 16;
const PAGES_PER_BATCH: usize = 10;

#[derive(Default, Serialize, Deserialize)]
pub struct Cursor {
    stage: usize,
    after: Option<Marker>,
    /// Versions have gone since the listing began, so it may have skipped others, and must be repeated.
    #[serde(default)]
    is_unsettled: bool,
    /// Tells a store that reports deletes and keeps the objects.
    last_page: String,
    /// Why some version would not go. It blocks once all else is gone.
    refusal: Option<String>,
}

impl VersionedCursor for Cursor {
    const VERSION: u32 = 1;
}

/// What one batch has come to so far.
#[derive(Default)]
struct Swept {
    listed: Vec<Item>,
    removed: Counts,
    refusal: Option<String>,
}

impl S3 {
    pub(super) async fn remove_pages(&self, authority: &Authority, mut cursor: Cursor) -> Result<Batch> {
        let (prefixes, subject) = (Prefix::all(&self.layout, authority.key())?, authority.subject());
        let stages = self.stages(&prefixes);
        // What is empty costs no message of its own.
        while let Some(stage) = stages.get(cursor.stage).copied() {
            let mut swept = Swept::default();
            let next = self.sweep(&subject, &prefixes, stage, cursor.after.clone(), &mut swept).await;
            let Swept { listed, removed, refusal } = swept;
            cursor.refusal = refusal.or(cursor.refusal);
            let next = match next {
                Ok(next) => next,
                Err(fault) => {
                    // A store may answer the same marker from a cache, with what has gone since.
                    cursor.after.take_if(|_| !removed.is_empty());
                    return Ok(Batch::of(removed, Next::Stopped(fault, Some(write_cursor(&cursor)))));
                }
            };
            if !removed.is_empty() && !cursor.is_unsettled {
                let signature = digest(serde_json::json!(listed).to_string());
                if std::mem::replace(&mut cursor.last_page, signature.clone()) == signature {
                    let again = Next::More(write_cursor(&cursor));
                    return Ok(Batch { progressed: false, ..Batch::of(Counts::default(), again) });
                }
            }
            let (has_removed, is_over) = (!removed.is_empty(), next.is_none());
            match stage {
                Stage::Versions(_) if has_removed || cursor.is_unsettled => {
                    // Not every store can go on from a version that is gone.
                    cursor.after = next.map(|(key, id)| (key, id.filter(|_| !has_removed)));
                    cursor.is_unsettled = !is_over;
                }
                Stage::Named(_) if has_removed && has_a_long_history(&listed) => {}
                _ => (cursor.after, cursor.stage) = (next, cursor.stage + usize::from(is_over)),
            }
            if !listed.is_empty() || !is_over {
                return Ok(Batch::of(removed, Next::More(write_cursor(&cursor))));
            }
        }
        let refused = cursor.refusal.map(|code| {
            Fault::blocked(format!(
                "the bucket {} refuses to delete some versions ({code}); all else is gone. Lift the lock or grant \
                 s3:DeleteObjectVersion, then retry",
                self.bucket.name
            ))
        });
        Ok(Batch::of(Counts::default(), refused.map_or(Next::Done, |fault| Next::Stopped(fault, None))))
    }

    /// Deletes while it lists. Returns where the listing goes on.
    async fn sweep(
        &self,
        subject: &Subject,
        prefixes: &[Prefix],
        stage: Stage<'_>,
        after: Option<Marker>,
        swept: &mut Swept,
    ) -> Result<Option<Marker>> {
        let (parts, mut listed) = tokio::sync::mpsc::unbounded_channel::<Vec<Item>>();
        let listing = async move {
            let mut page = self.page(subject, prefixes, stage, after).await?;
            self.bucket.require_unhidden(page.absent.iter().map(String::as_str).collect()).await?;
            let size = if matches!(stage, Stage::Uploads(_) | Stage::NamedUploads) { 1 } else { KEYS_PER_REQUEST };
            let hand_over = |items: &[Item]| items.chunks(size).for_each(|part| _ = parts.send(part.to_vec()));
            for _ in 1..PAGES_PER_BATCH {
                let Some(marker) = page.next.clone().filter(|_| matches!(stage, Stage::Versions(_))) else { break };
                // The next listing starts at a version of the last key, which must be there until then.
                let last = page.items.iter().map(|item| item.key.clone()).max();
                let (held, free): (Vec<Item>, Vec<Item>) =
                    page.items.into_iter().partition(|item| Some(&item.key) == last.as_ref());
                hand_over(&free);
                page = self.page(subject, prefixes, stage, Some(marker)).await?;
                page.items.splice(..0, held);
            }
            hand_over(&page.items);
            Ok(page.next)
        };
        let deleting = async {
            let requests = stream::poll_fn(|context| listed.poll_recv(context)).map(|part| self.delete(stage, part));
            let (mut answers, mut first_fault) = (requests.buffer_unordered(PARALLEL_REQUESTS), None);
            // Each is awaited, so that what one removed counts even if another failed.
            while let Some((part, answer)) = answers.next().await {
                if let Err(fault) = answer.and_then(|refused| self.note(stage, part, refused, swept)) {
                    first_fault.get_or_insert(fault);
                }
            }
            first_fault
        };
        let (next, fault) = tokio::join!(listing, deleting);
        // The same versions must look the same, however the answers came in.
        swept.listed.sort_by(|a, b| (&a.key, &a.id).cmp(&(&b.key, &b.id)));
        fault.map_or(next, Err)
    }

    async fn delete(&self, stage: Stage<'_>, part: Vec<Item>) -> (Vec<Item>, Result<Vec<(Item, String)>>) {
        let refused = match (stage, part.as_slice()) {
            (Stage::Uploads(_) | Stage::NamedUploads, [upload]) => self.bucket.abort(upload).await.map(|()| Vec::new()),
            _ => self.bucket.delete(&part).await,
        };
        (part, refused)
    }

    fn note(&self, stage: Stage, part: Vec<Item>, refused: Vec<(Item, String)>, swept: &mut Swept) -> Result<()> {
        let gone = part.iter().filter(|item| !refused.iter().any(|(kept, _)| kept == *item));
        gone.for_each(|item| swept.removed.add(resource(stage, item), 1));
        swept.listed.extend(part);
        let (passing, lasting): (Vec<String>, Vec<String>) =
            refused.into_iter().map(|(_, code)| code).partition(|code| aws::is_transient(code));
        swept.refusal = lasting.into_iter().next().or(swept.refusal.take());
        passing
            .first()
            .map_or(Ok(()), |code| Err(Fault::transient(format!("the bucket {} answered {code}", self.bucket.name))))
    }
}

/// Whether some key had more versions than are listed at once.
fn has_a_long_history(items: &[Item]) -> bool {
    let mut counts = Counts::default();
    items.iter().for_each(|item| counts.add(&item.key, 1));
    counts.iter().any(|(_, count)| count > super::PAGE as u64)
}

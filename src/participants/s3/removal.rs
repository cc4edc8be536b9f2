//! Deletes one page.

use serde::{Deserialize, Serialize};

use super::bucket::{Item, Marker};
use super::prefix::Prefix;
use super::{S3, Stage, resource};
use crate::aws;
use crate::domain::counts::Counts;
use crate::domain::fault::{Fault, Result};
use crate::domain::text::digest;
use crate::participants::{Batch, Next, write_cursor};
use crate::store::authority::Authority;

/// A store deletes the keys of one request one after another.
const KEYS_PER_REQUEST: usize = 250;
const PARALLEL_REQUESTS: usize = 4;

#[derive(Default, Serialize, Deserialize)]
pub struct Cursor {
    stage: usize,
    after: Option<Marker>,
    /// Tells a store that reports deletes and keeps the objects.
    last_page: String,
    /// Why some version would not go. It blocks once all else is gone.
    refusal: Option<String>,
}

impl S3 {
    pub(super) async fn remove_page(&self, authority: &Authority, mut cursor: Cursor) -> Result<Batch> {
        let (prefixes, subject) = (Prefix::all(&self.layout, authority.key())?, authority.subject());
        let (stages, mut removed) = (self.stages(&prefixes), Counts::default());
        // What is empty costs no message of its own.
        while let Some(stage) = stages.get(cursor.stage).copied() {
            let page = self.page(&subject, &prefixes, stage, cursor.after.clone()).await?;
            self.bucket.require_unhidden(page.absent.iter().map(String::as_str).collect()).await?;
            let signature = digest(write_cursor(&page.items).to_string());
            let is_repeat =
                !page.items.is_empty() && std::mem::replace(&mut cursor.last_page, signature.clone()) == signature;
            if let Err(fault) = self.delete(stage, &page.items, &mut removed, &mut cursor.refusal).await {
                return Ok(Batch::of(removed, Next::Stopped(fault)));
            }
            if is_repeat && !removed.is_empty() {
                return Ok(Batch {
                    progressed: false,
                    ..Batch::of(Counts::default(), Next::More(write_cursor(&cursor)))
                });
            }
            // Not every store can go on from a version that is gone, so that page is listed again.
            let may_have_more = match stage {
                Stage::Versions(_) => true,
                Stage::Named(_) => has_a_long_history(&page.items),
                Stage::Uploads(_) | Stage::NamedUploads => false,
            };
            let is_over = page.next.is_none();
            if removed.is_empty() || !may_have_more {
                cursor.after = page.next;
                cursor.stage += usize::from(is_over);
            }
            if !page.items.is_empty() || !is_over {
                return Ok(Batch::of(removed, Next::More(write_cursor(&cursor))));
            }
        }
        let refused = cursor.refusal.map(|code| {
            Fault::blocked(format!(
                "the bucket {} refuses to delete some versions ({code}); all else is gone. Lift the lock or grant \
                 s3:DeleteObjectVersion, then retry",
                self.bucket.0
            ))
        });
        Ok(Batch::of(removed, refused.map_or(Next::Done, Next::Stopped)))
    }

    async fn delete(
        &self,
        stage: Stage<'_>,
        items: &[Item],
        removed: &mut Counts,
        refusal: &mut Option<String>,
    ) -> Result<()> {
        if matches!(stage, Stage::Uploads(_) | Stage::NamedUploads) {
            for upload in items {
                self.bucket.abort(upload).await?;
                removed.add(resource(stage, upload), 1);
            }
            return Ok(());
        }
        for some in items.chunks(KEYS_PER_REQUEST * PARALLEL_REQUESTS) {
            let requests: Vec<_> = some.chunks(KEYS_PER_REQUEST).map(|part| self.delete_part(part)).collect();
            let mut first_fault = None;
            // Each is awaited, so that what one removed counts even if another failed.
            for (part, outcome) in futures_util::future::join_all(requests).await {
                let refused = match outcome {
                    Ok(refused) => refused,
                    Err(fault) => {
                        first_fault = first_fault.or(Some(fault));
                        continue;
                    }
                };
                part.iter()
                    .filter(|item| !refused.iter().any(|(kept, _)| kept == *item))
                    .for_each(|item| removed.add(resource(stage, item), 1));
                for (_, code) in refused {
                    match aws::is_passing(&code) {
                        true => {
                            first_fault = first_fault
                                .or(Some(Fault::passing(format!("the bucket {} answered {code}", self.bucket.0))))
                        }
                        false => *refusal = Some(code),
                    }
                }
            }
            first_fault.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    async fn delete_part<'a>(&self, part: &'a [Item]) -> (&'a [Item], Result<Vec<(Item, String)>>) {
        (part, self.bucket.delete(part).await)
    }
}

/// Whether some key had more versions than are listed at once.
fn has_a_long_history(items: &[Item]) -> bool {
    let mut counts = Counts::default();
    items.iter().for_each(|item| counts.add(&item.key, 1));
    counts.iter().any(|(_, count)| count > super::PAGE as u64)
}

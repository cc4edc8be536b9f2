//! One batch: as many passes as fit into its budget of rows and time, in one transaction.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::access::Span;
use super::places;
use super::{Attempt, Outcome, Trouble, Work};
use crate::config::Limits;
use crate::database;
use crate::domain::fault::Fault;
use crate::participants::postgres::model::{Claim, Leaf, Pass};
use crate::participants::{Next, write_cursor};
use crate::store::tallies;

const TARGET: Duration = Duration::from_millis(150);
const FIRST_SIZE: usize = 5000;
const FIRST_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_LAPS: u32 = 4;
/// Each takes subtransactions, and more than 64 of those slow the whole server down.
const MAX_WRITING_STEPS: usize = 16;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    pass: Option<Pass>,
    span: Option<Span>,
    /// This lane ends with its span.
    forked: bool,
    lap: u32,
    size: Option<usize>,
    /// How often a statement has timed out. Some are slow however few rows they have.
    timeouts: u32,
}

impl Cursor {
    pub fn is_at_start(&self) -> bool {
        self.pass.is_none()
    }

    pub fn timeout(&self) -> Duration {
        FIRST_TIMEOUT * 2u32.pow(self.timeouts.min(7))
    }

    fn size(&self, limits: &Limits) -> usize {
        self.size.unwrap_or(FIRST_SIZE).min(limits.batch_rows.get() as usize)
    }
}

enum Flow {
    /// The pass is over.
    Next,
    /// It goes on, in this batch if there is room.
    Stay,
    /// It goes on in another batch.
    Pause,
    Split(Vec<Span>),
    Restart,
}

impl Work<'_> {
    /// Returns what comes next, and whether this batch got anywhere.
    pub async fn batch(&mut self, mut cursor: Cursor, limits: &Limits) -> Attempt<(Next, bool)> {
        let passes = &self.model.passes;
        let mut at = match passes.iter().position(|pass| Some(*pass) == cursor.pass) {
            Some(at) => at,
            None if cursor.forked => return Ok((Next::Done, true)),
            None => {
                cursor.span = None;
                0
            }
        };
        let (started, size) = (Instant::now(), cursor.size(limits));
        let (mut progressed, mut writing_steps) = (false, 0);
        self.run("SAVEPOINT step").await?;
        loop {
            let Some(pass) = passes.get(at).copied() else { return Ok((Next::Done, true)) };
            cursor.pass = Some(pass);
            if self.touched >= size || writing_steps >= MAX_WRITING_STEPS || (progressed && started.elapsed() > TARGET)
            {
                break;
            }
            let (before, mut moved) = ((self.touched, self.removed.clone()), cursor.clone());
            let flow = match self.step(pass, &mut moved, size - self.touched, limits).await {
                Ok(flow) => flow,
                Err(trouble) => {
                    self.run("ROLLBACK TO step").await?;
                    (self.touched, self.removed) = before;
                    // What came before commits, and the next batch meets the trouble afresh.
                    if self.touched > 0 {
                        return Ok((Next::More(write_cursor(&cursor)), true));
                    }
                    return Ok((self.shrink(cursor, size, pass, trouble)?, progressed));
                }
            };
            cursor = moved;
            progressed |= self.touched > before.0 || !matches!(flow, Flow::Stay);
            match flow {
                Flow::Next if cursor.forked => return Ok((Next::Done, true)),
                Flow::Next => (at, cursor.span) = (at + 1, None),
                Flow::Restart => at = 0,
                Flow::Stay if self.touched > before.0 && cursor.span.is_none() => {}
                Flow::Stay | Flow::Pause => break,
                Flow::Split(spans) => {
                    let lane = |span| write_cursor(&Cursor { span: Some(span), forked: true, ..cursor.clone() });
                    let lanes = spans.into_iter().map(lane).collect();
                    let again = cursor.span.take().is_some_and(|span| span.more_to_list);
                    cursor.pass = Some(passes[if again { at } else { at + 1 }]);
                    return Ok((Next::Split { lanes, then: write_cursor(&cursor) }, true));
                }
            }
            if self.touched > before.0 {
                writing_steps += 1;
                self.run("RELEASE step; SAVEPOINT step").await?;
            }
        }
        let spent = started.elapsed().saturating_sub(self.scanning);
        if self.touched * 2 >= size || (spent > TARGET && self.touched > 0) {
            let factor = (TARGET.max(self.scanning).as_secs_f64() / spent.as_secs_f64()).clamp(0.25, 2.0);
            cursor.size = Some(((size as f64 * factor) as usize).max((2 * size).min(100)));
        }
        Ok((Next::More(write_cursor(&cursor)), progressed))
    }

    /// A smaller batch may get past a timeout, a lock or a knot. A batch of one row cannot shrink.
    fn shrink(&self, mut cursor: Cursor, size: usize, pass: Pass, trouble: Trouble) -> Attempt<Next> {
        let code = if let Trouble::Sql(error) = &trouble { database::code(error) } else { "" };
        // The last is a trigger that changes another row of its own batch.
        let may_help = matches!(code, "57014" | "55P03" | "40P01" | "27000") || matches!(trouble, Trouble::TooMany(_));
        if may_help && size > 1 {
            cursor.timeouts += u32::from(code == "57014");
            cursor.size = Some(size.div_ceil(8));
            return Ok(Next::More(write_cursor(&cursor)));
        }
        Err(match (trouble, pass) {
            (trouble @ Trouble::Sql(_), Pass::Rows(oid, _) | Pass::Refresh(oid)) => {
                Fault::from(trouble).within(&self.model.catalog[oid].name).into()
            }
            (trouble, _) => trouble,
        })
    }

    async fn step(&mut self, pass: Pass, cursor: &mut Cursor, room: usize, limits: &Limits) -> Attempt<Flow> {
        let is_alone = self.touched == 0;
        Ok(match pass {
            Pass::Rows(oid, claim) => {
                let leaf = &self.model.leaves[&oid];
                self.remove_rows(leaf, &self.model.tables[leaf.table].claims[claim], cursor, room, limits).await?
            }
            Pass::Detach if self.detach_from_root(room).await? => Flow::Stay,
            Pass::Lap if tallies::take_stirred(self.connection, self.request()?).await? && cursor.lap < MAX_LAPS => {
                cursor.lap += 1;
                Flow::Restart
            }
            Pass::LargeObjects if self.unlink_large_objects().await? => Flow::Pause,
            Pass::LastObjects => self.save_last_objects(false).await.map(|_| Flow::Next)?,
            Pass::Detach | Pass::Lap | Pass::LargeObjects => Flow::Next,
            // It may take long, so it must not keep rows locked.
            Pass::Refresh(_) if !is_alone => Flow::Pause,
            Pass::Refresh(view) => {
                self.refresh(view).await?;
                Flow::Next
            }
        })
    }

    async fn remove_rows(
        &mut self,
        leaf: &Leaf,
        claim: &Claim,
        cursor: &mut Cursor,
        room: usize,
        limits: &Limits,
    ) -> Attempt<Flow> {
        let table = &self.model.tables[leaf.table];
        let Some(span) = &cursor.span else {
            let Some(mut places) = self.few_rows(leaf, claim, room).await? else {
                if self.touched > 0 {
                    return Ok(Flow::Pause);
                }
                let span = cursor.span.insert(self.choose_span(leaf, claim).await?);
                let lanes = i64::from(limits.lanes.get());
                // In a knot, one lane's rows would drag in all of the next lane's.
                let is_worth_it = lanes > 1 && span.rows() >= (2 * room) as f64 && !table.knotted;
                return Ok(if is_worth_it { Flow::Split(span.split(lanes)) } else { Flow::Pause });
            };
            if places.is_empty() {
                return Ok(Flow::Next);
            }
            let pinned = self.untouchable().await?;
            places.retain(|place| !pinned.contains(leaf.oid, place));
            return Ok(if self.remove(leaf, places, &pinned).await? == Outcome::Gone {
                Flow::Next
            } else {
                Flow::Stay
            });
        };
        let pinned = self.untouchable().await?;
        let (places, rest) = self.next_rows(leaf, claim, span, room, |place| !pinned.contains(leaf.oid, place)).await?;
        let had_rows = !places.is_empty();
        if self.remove(leaf, places, &pinned).await? == Outcome::Again {
            return Ok(Flow::Stay);
        }
        let flow = match (rest.is_empty(), rest.more_to_list) {
            (true, false) => Flow::Next,
            // Rows that were picked and then did not go are no progress.
            (false, _) if had_rows => Flow::Stay,
            _ => Flow::Pause,
        };
        cursor.span = Some(rest).filter(|rest| !rest.is_empty());
        Ok(flow)
    }

    /// Returns whether it found anything to clear.
    async fn detach_from_root(&mut self, room: usize) -> Attempt<bool> {
        let Some(root) = self.model.root else { return Ok(false) };
        let inbound = self.model.tables[root].inbound.iter().map(|id| &self.model.references[*id]);
        for reference in inbound.filter(|reference| !reference.set_null.is_empty()) {
            for (oid, places) in self.root_row().await?.leaves() {
                let leaf = self.model.leaves.get(&oid).ok_or(Trouble::Stale)?;
                let (_, others) = self
                    .rows(self.sql.query(self.sql.referrers(reference, leaf, room)).bind(places::print(places)))
                    .await?;
                if !others.is_empty() {
                    self.detach(reference, &others).await?;
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

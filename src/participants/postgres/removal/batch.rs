//! One batch: as many steps as fit into its budget of rows and time, in one transaction.

use std::time::Instant;

use super::cursor::Cursor;
use super::timing::{Spent, Stopwatch};
use super::{Attempt, Trouble, Work};
use crate::config::Limits;
use crate::database;
use crate::domain::fault::Fault;
use crate::participants::postgres::model::Pass;
use crate::participants::postgres::sql::Aim;
use crate::participants::postgres::wording;
use crate::participants::{Next, write_cursor};

const MAX_LAPS: u32 = 4;
/// Each takes subtransactions, and more than 64 of those slow the whole server down.
const MAX_WRITING_STEPS: usize = 24;
const MAX_QUEUED_SPANS: usize = 64;

/// How a step went.
pub(super) enum Flow {
    /// The pass is over.
    Next,
    /// The same, and it only read.
    Nothing,
    /// It goes on. That is progress only if rows went.
    Stay,
    /// It goes on, and has got further without removing a row.
    Moved,
    /// It goes on in another batch.
    Pause,
    Restart,
    /// One parent has more rows riding on it than a batch may remove.
    Abandon,
}

/// In rows.
#[derive(Clone, Copy)]
pub(super) struct Room {
    /// What a step aims at.
    step: usize,
    /// What it may not exceed.
    pub batch: usize,
}

impl Room {
    /// How many rows to pick, if each carries `load` others.
    pub fn parents(self, load: f64) -> usize {
        let aim = self.step.min(self.batch - self.batch / 8);
        ((aim as f64 / (1.0 + load)) as usize).max(1)
    }
}

/// Whether a statement ended because it waited for a lock.
fn has_given_way(trouble: &Trouble) -> bool {
    matches!(trouble, Trouble::Sql(error) if matches!(database::code(error), "55P03" | "40P01"))
}

impl Work<'_> {
    /// Returns what comes next, and whether this batch got anywhere.
    pub async fn batch(&mut self, cursor: &mut Cursor, limits: &Limits) -> Attempt<(Next, bool)> {
        let (passes, batch_rows) = (&self.model.passes, limits.rows_per_batch());
        let position = |cursor: &Cursor| passes.iter().position(|pass| Some(*pass) == cursor.pass);
        let (mut at, mut progressed, mut writing_steps) = (position(cursor), false, 0);
        let (mut needs_savepoint, mut watch) = (true, Stopwatch::start());
        loop {
            let Some(pass) = passes.get(at.unwrap_or(0)).copied() else { return Ok((Next::Done, true)) };
            // The model is current, so its partition has been dropped or detached.
            if cursor.forked && at.is_none() {
                if !cursor.take_next() {
                    return Ok((Next::Done, true));
                }
                at = position(cursor);
                continue;
            }
            cursor.pass = Some(pass);
            if let Some(split) = self.split_if_due(at.unwrap_or(0), cursor, limits).await? {
                return Ok((split, true));
            }
            let (wanted, left) = (cursor.size(batch_rows), batch_rows.saturating_sub(self.touched));
            let size = if progressed { wanted.min(watch.rows_that_fit()) } else { wanted };
            // To the first lane, a smaller step would make small tables seem large.
            let is_time_up = size < if cursor.forked { wanted.div_ceil(4) } else { wanted };
            if left * 2 <= wanted || writing_steps >= MAX_WRITING_STEPS || is_time_up {
                break;
            }
            if needs_savepoint {
                self.begin_step();
            }
            if let Pass::Rows(oid, _) | Pass::Strip(oid, _) = pass
                && !self.reserve_locks(self.model.locked_by_delete(&self.model.leaves[&oid]))
            {
                break;
            }
            let (before, step_started, mut moved) = (self.touched, Instant::now(), cursor.clone());
            let flow = match self.step(pass, &mut moved, Room { step: size, batch: left }).await {
                Ok(flow) => flow,
                Err(trouble) => {
                    self.undo_step().await?;
                    if self.touched == 0 && has_given_way(&trouble) && self.pause_after_giving_way().await {
                        needs_savepoint = true;
                        continue;
                    }
                    // What came before commits, and the next batch meets the trouble afresh.
                    if self.touched == 0 {
                        self.shrink(cursor, size, pass, trouble)?;
                    }
                    break;
                }
            };
            let rows = self.touched - before;
            let spent = Spent::new(size, rows, step_started.elapsed(), std::mem::take(&mut self.scanning));
            *cursor = moved;
            cursor.resize(&spent);
            watch.last = Some(spent);
            progressed |= rows > 0 || !matches!(flow, Flow::Stay);
            match flow {
                Flow::Next | Flow::Nothing if !cursor.forked => at = Some(at.unwrap_or(0) + 1),
                Flow::Next | Flow::Nothing if cursor.take_next() => at = position(cursor),
                Flow::Next | Flow::Nothing => return Ok((Next::Done, true)),
                Flow::Restart => at = Some(0),
                Flow::Stay if rows == 0 => break,
                Flow::Stay | Flow::Moved => {}
                Flow::Pause => break,
                Flow::Abandon => return Ok((Next::RestartAt(write_cursor(&cursor.back_on_foot())), true)),
            }
            needs_savepoint = !matches!(flow, Flow::Nothing);
            writing_steps += usize::from(!matches!(flow, Flow::Nothing | Flow::Moved));
        }
        if cursor.forked {
            cursor.note_batch(self.touched, watch.started.elapsed());
        }
        Ok((Next::More(write_cursor(cursor)), progressed))
    }

    /// Before the first lane leaves a wave, what it has queued there must be gone.
    async fn split_if_due(&mut self, at: usize, cursor: &mut Cursor, limits: &Limits) -> Attempt<Option<Next>> {
        let model = self.model;
        let Some((queued, _)) = cursor.queue.first().filter(|_| !cursor.forked) else { return Ok(None) };
        let wave = model.passes.iter().position(|pass| pass == queued).map(|first| model.waves[first]);
        if wave == Some(model.waves[at]) && cursor.queue.len() < MAX_QUEUED_SPANS {
            return Ok(None);
        }
        if cursor.expected.is_none() {
            cursor.expected = Some(self.estimate_rows().await?);
        }
        let unfinished = cursor.queue.iter().find(|(_, span)| span.more_to_list).map(|(pass, _)| *pass);
        let lanes = cursor.deal(model, limits.lanes.get(), Cursor::default().size(limits.rows_per_batch()));
        cursor.pass = unfinished.or(cursor.pass);
        Ok(Some(Next::Split { lanes: lanes.iter().map(write_cursor).collect(), then: write_cursor(cursor) }))
    }

    /// A smaller step may get past a timeout, a lock or a knot. A step of one row cannot shrink.
    fn shrink(&self, cursor: &mut Cursor, size: usize, pass: Pass, trouble: Trouble) -> Attempt<()> {
        let code = if let Trouble::Sql(error) = &trouble { database::code(error) } else { "" };
        // The last is a trigger that changes another row of its own batch.
        let may_help =
            has_given_way(&trouble) || matches!(code, "57014" | "27000") || matches!(trouble, Trouble::TooMany(_));
        if may_help && size > 1 {
            cursor.shrink(size, code == "57014");
            return Ok(());
        }
        Err(match (trouble, pass) {
            (trouble @ Trouble::Sql(_), Pass::Rows(oid, _) | Pass::Strip(oid, _) | Pass::Refresh(oid)) => {
                Fault::from(trouble).within(&self.model.catalog[oid].name).into()
            }
            (trouble, _) => trouble,
        })
    }

    async fn step(&mut self, pass: Pass, cursor: &mut Cursor, room: Room) -> Attempt<Flow> {
        let is_alone = self.touched == 0;
        self.hitching.clone_from(&cursor.hitching);
        Ok(match pass {
            Pass::Strip(oid, claim) => {
                self.sql.aim = Aim::Stripping;
                let flow = if cursor.forked {
                    self.walk(oid, claim, cursor, room).await
                } else {
                    self.survey(oid, claim, cursor, room).await
                };
                self.sql.aim = Aim::Removal;
                flow?
            }
            Pass::Rows(oid, claim) if cursor.forked => self.walk(oid, claim, cursor, room).await?,
            Pass::Rows(oid, claim) => self.survey(oid, claim, cursor, room).await?,
            Pass::Detach if self.detach_from_root(room.parents(0.0)).await? => Flow::Stay,
            // The last lap may end in a fault, which must not undo what this batch has noted.
            Pass::Lap if cursor.lap == MAX_LAPS && !is_alone => Flow::Pause,
            Pass::Lap if self.take_needs_rescan().await? => self.start_another_lap(cursor)?,
            Pass::LargeObjects if self.unlink_large_objects().await? => Flow::Pause,
            Pass::LastObjects if self.model.names_objects_last() => {
                self.save_last_objects(false).await.map(|_| Flow::Next)?
            }
            Pass::Detach | Pass::LastObjects => Flow::Nothing,
            Pass::Lap | Pass::LargeObjects => Flow::Next,
            // It may take long, so it must not keep rows locked.
            Pass::Refresh(_) if !is_alone => Flow::Pause,
            Pass::Refresh(view) => {
                self.wait_as_a_reader();
                self.refresh(view).await?;
                Flow::Next
            }
        })
    }

    /// Triggers may have written rows into tables that this lap had passed. Those of the last lap are left to the next
    /// round, if there is one.
    fn start_another_lap(&self, cursor: &mut Cursor) -> Attempt<Flow> {
        if cursor.lap < MAX_LAPS {
            cursor.lap += 1;
            Ok(Flow::Restart)
        } else if cursor.is_last_round && !self.model.running_triggers().is_empty() {
            Err(wording::triggers_keep_writing(self.model, "tables that had been emptied of them").into())
        } else {
            Ok(Flow::Next)
        }
    }

    /// Returns whether it found anything to clear.
    async fn detach_from_root(&mut self, room: usize) -> Attempt<bool> {
        let Some(root) = self.model.root else { return Ok(false) };
        let inbound = self.model.tables[root].inbound.iter().map(|id| &self.model.references[*id]);
        for reference in inbound.filter(|reference| !reference.set_null.is_empty()) {
            for (oid, places) in self.root_row().await?.leaves() {
                let leaf = self.model.leaves.get(&oid).ok_or(Trouble::Stale)?;
                let (_, others) = self.referrers(reference, leaf, places, room).await?;
                if !others.is_empty() {
                    self.detach(reference, &others).await?;
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

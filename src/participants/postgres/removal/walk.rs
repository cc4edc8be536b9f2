//! One step in one table: a few rows, or the next window of a span.

use super::batch::{Flow, Room};
use super::cursor::Cursor;
use super::quick::{Quick, Seed};
use super::strategy::Strategy;
use super::{Attempt, Outcome, QUERIES_AT_ONCE, Work};
use crate::participants::postgres::catalog::Oid;
use crate::participants::postgres::sql::Aim;

impl Work<'_> {
    /// Removes a pass's rows if they are few, and otherwise queues a span.
    pub(super) async fn survey(&mut self, oid: Oid, claim: usize, cursor: &mut Cursor, room: Room) -> Attempt<Flow> {
        let leaf = &self.model.leaves[&oid];
        let table = &self.model.tables[leaf.table];
        if table.rides && !cursor.on_foot {
            return Ok(Flow::Nothing);
        }
        let (claim, load) =
            (&table.claims[claim], if cursor.on_foot { 0.0 } else { self.model.load(leaf.table, &cursor.hitching) });
        if let Some(mut places) = self.few_rows(leaf, claim, room.parents(load)).await? {
            if places.is_empty() {
                return Ok(Flow::Nothing);
            }
            if self.model.leaves.len() <= QUERIES_AT_ONCE && cursor.has_met_no_trouble() {
                // Two statements, instead of two for each table.
                self.trust(&self.model.leaves.keys().copied().collect::<Vec<_>>()).await?;
            }
            let pinned = self.untouchable().await?;
            places.retain(|place| !pinned.contains(oid, place));
            let found = places.len();
            match self.remove(leaf, places, &pinned, (room.batch, !cursor.on_foot)).await? {
                Outcome::Gone => {
                    self.note_strategy(Strategy::FoundByIndex, leaf.table, found);
                    return Ok(Flow::Next);
                }
                Outcome::Again => return Ok(Flow::Stay),
                Outcome::Overloaded => {}
            }
        }
        let mut span = match self.pages_to_walk(leaf, claim).await? {
            Some(span) => span,
            None if table.hitch.is_some() && !cursor.unhitched && !cursor.on_foot => {
                cursor.hitching.push(oid);
                return Ok(Flow::Next);
            }
            // Listing may take long, so it must not keep rows locked.
            None if self.touched > 0 => return Ok(Flow::Pause),
            None => self.list_rows(leaf, claim, cursor.queue.len()).await?,
        };
        span.load = load;
        cursor.queue.extend(cursor.pass.filter(|_| !span.is_empty()).map(|pass| (pass, span)));
        Ok(Flow::Next)
    }

    pub(super) async fn walk(&mut self, oid: Oid, claim: usize, cursor: &mut Cursor, room: Room) -> Attempt<Flow> {
        let (leaf, relation) = (&self.model.leaves[&oid], &self.model.catalog[oid]);
        let (table, rides, before) = (&self.model.tables[leaf.table], !cursor.on_foot, self.touched);
        let (claim, Some(span)) = (&table.claims[claim], &mut cursor.span) else { return Ok(Flow::Next) };
        let most = room.parents(span.load);
        // Row security could hide a row from the DELETE alone, which only a count of picked rows shows.
        let at_one_go = leaf.quick
            && self.sql.aim == Aim::Removal
            && !table.pinnable
            && !self.model.relies_on_row_security
            && span.is_predictable(most, relation.rows / relation.pages.max(1) as f64);
        let quickly = match at_one_go {
            true => self.remove_quickly(leaf, Seed::Window(&span.window(most), claim), room.batch).await?,
            false => Quick::NeedsCare,
        };
        let (outcome, found) = match quickly {
            Quick::Gone(found) => {
                span.advance(most, found);
                (Outcome::Gone, found)
            }
            Quick::Overloaded if rides => (Outcome::Overloaded, 0),
            Quick::Overloaded | Quick::NeedsCare => {
                let pinned = self.untouchable().await?;
                let (places, rest) = self.next_rows(leaf, claim, span, most, |at| !pinned.contains(oid, at)).await?;
                let found = places.len();
                let outcome = self.remove(leaf, places, &pinned, (room.batch, rides)).await?;
                if outcome == Outcome::Gone {
                    *span = rest;
                }
                (outcome, found)
            }
        };
        if outcome == Outcome::Gone {
            let strategy = if span.listed { Strategy::FoundInList } else { Strategy::FoundByPageWalk };
            self.note_strategy(strategy, leaf.table, found);
        }
        Ok(match outcome {
            Outcome::Overloaded if before > 0 => Flow::Pause,
            Outcome::Overloaded if most == 1 => Flow::Abandon,
            Outcome::Overloaded => {
                span.load = 8.0 * (span.load + 1.0);
                Flow::Moved
            }
            Outcome::Again => Flow::Stay,
            Outcome::Gone if span.is_empty() => Flow::Next,
            Outcome::Gone if found == 0 => Flow::Moved,
            Outcome::Gone => {
                span.load = ((self.touched - before) as f64 / found as f64 - 1.0).max(span.load / 4.0);
                Flow::Stay
            }
        })
    }
}

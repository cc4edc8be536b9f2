//! Every worker finds the tenant's rows wherever they are now, whatever catalog it has cached.

use super::super::schema::Addition;
use super::super::task::Task;
use super::{Step, Verdict};
use crate::domain::request::State;

/// Whether rows were added or moved since the current round began, in which case the round may miss some.
#[derive(Clone, Default)]
pub struct LateRows(pub bool);

impl LateRows {
    pub fn only_late_rows_outlast_the_last_round(&mut self, step: &Step) -> Verdict {
        let Step { before, after, .. } = step;
        self.0 |= after.row_count() > before.row_count();
        let changed = before.jobs.iter().find_map(|old| {
            let new = after.jobs.iter().find(|job| job.id == old.id && *job != old)?;
            Some((old, new))
        });
        let is_out_of_rounds =
            changed.is_some_and(|(_, job)| job.failure.as_ref().is_some_and(|why| why.contains("is still there")));
        ensure!(!is_out_of_rounds || self.0, "the last round left {:?}, though no row was added during it", after.rows);
        let starts_a_round = changed.is_some_and(|(old, job)| job.round > old.round);
        if is_out_of_rounds || starts_a_round || step.crosses_the_boundary() {
            self.0 = false;
        }
        Ok(())
    }
}

pub fn recount_finds_what_came_after_completion(step: &Step) -> Verdict {
    let Step { before, after, .. } = step;
    let Some(last) = before.requests.last().filter(|last| last.state == State::Completed) else { return Ok(()) };
    let is_recounted = matches!(step.task, Task::Recount)
        && step.is_undisturbed()
        && before.requests.iter().filter(|request| request.recount_in.is_some_and(|s| s <= 0.0)).eq([last]);
    let must_purge = before.status.is_none()
        && before.has_rows()
        && !before.is_withdrawn(last.id)
        && !before.schema.contains(&Addition::TableWithoutRule);
    if is_recounted && must_purge {
        ensure!(after.in_state(State::Scheduled).is_some(), "a recount missed {:?}", before.rows);
    }
    Ok(())
}

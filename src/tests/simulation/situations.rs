//! The situations that the default seeds must cover, each with the condition under which a move has reached it.

use super::rules::Step;
use super::scenario::Role;
use super::schema::{Addition, Migration};
use super::snapshot::{Request, Scope, Snapshot};
use super::task::{Answer, Target, Task};
use crate::domain::entry::EntryKind;
use crate::domain::request::State;

/// The name of each situation, and whether it was reached.
pub type Situations = Vec<(&'static str, bool)>;

/// Returns the situations of a handler's step. `role` is the role of its process, or `None` if that has all roles.
pub fn of_step(step: &Step, role: Option<Role>) -> Situations {
    [of_jobs(step), of_blockers(step), of_suspensions(step), of_recovery(step), of_workers(step, role)].concat()
}

/// Whether `test` became true in this step.
fn newly(step: &Step, test: impl Fn(&Snapshot) -> bool) -> bool {
    !test(step.before) && test(step.after)
}

fn has_job(snapshot: &Snapshot, state: &str) -> bool {
    snapshot.jobs.last().is_some_and(|job| job.state == state)
}

fn is_scheduled(snapshot: &Snapshot, test: impl Fn(&Request) -> bool) -> bool {
    snapshot.in_state(State::Scheduled).is_some_and(test)
}

fn of_jobs(step: &Step) -> Situations {
    let &Step { before, after, task, .. } = step;
    let has_new_job = before.jobs.len() < after.jobs.len();
    vec![
        ("job: splits into lanes", newly(step, |snapshot| snapshot.lanes.len() > 1)),
        ("job: is blocked", newly(step, |snapshot| has_job(snapshot, "blocked"))),
        ("job: is exhausted", newly(step, |snapshot| has_job(snapshot, "exhausted"))),
        ("job: has a second round", newly(step, |snapshot| snapshot.jobs.last().is_some_and(|job| job.round > 1))),
        ("job: has a lane revived", matches!(task, Task::Reconcile) && before.job_progress() != after.job_progress()),
        ("job: is retried", matches!(task, Task::Retry) && has_new_job),
        ("job: is made by reapply", matches!(task, Task::Reapply) && has_new_job),
    ]
}

fn of_blockers(step: &Step) -> Situations {
    let &Step { before, after, answer, .. } = step;
    let is_refused = |snapshot: &Snapshot| is_scheduled(snapshot, |request| request.shows_blockers);
    let has_no_rule = after.schema.contains(&Addition::TableWithoutRule);
    let is_running = has_job(before, "running");
    vec![
        ("preflight: fails for a neighbour's row", newly(step, is_refused) && !has_no_rule),
        ("preflight: fails for a table without a rule", newly(step, is_refused) && has_no_rule),
        ("preflight: fails, and the request is cancelled", is_refused(before) && answer == Some(&Answer::Cancelled)),
        ("preflight: fails, and passes later", is_refused(before) && step.crosses_the_boundary()),
        ("blocker: appears in mid-purge", is_running && newly(step, |snapshot| snapshot.has_blocker)),
        ("blocker: is removed in mid-purge", is_running && newly(step, |snapshot| !snapshot.has_blocker)),
    ]
}

fn of_suspensions(step: &Step) -> Situations {
    let &Step { before, after, task, answer, .. } = step;
    let has_several = |scope| newly(step, |snapshot| snapshot.in_force(scope).len() > 1);
    let lifts_one = |scope| (1..before.in_force(scope).len()).contains(&after.in_force(scope).len());
    let target = if let Task::Lift(_, target) = task { Some(target) } else { None };
    let is_refused = answer == Some(&Answer::Refused);
    let is_unnamed = matches!(target, Some(Target::Unnamed));
    vec![
        ("hold: is placed in mid-purge", after.is_deleting && newly(step, Snapshot::is_held)),
        ("hold: several at once", has_several(Scope::Hold)),
        ("hold: one of several is lifted by its id", lifts_one(Scope::Hold)),
        ("pause: several at once", has_several(Scope::Pause)),
        ("pause: one of several is lifted by its id", lifts_one(Scope::Pause)),
        ("hold or pause: a stale id is refused", matches!(target, Some(Target::Stale(_))) && is_refused),
        ("hold or pause: a lift without an id is refused if there are several", is_unnamed && is_refused),
        (
            "hold or pause: a lift without an id lifts the only one",
            is_unnamed && newly(step, |snapshot| !snapshot.is_suspended()),
        ),
    ]
}

fn of_recovery(step: &Step) -> Situations {
    let &Step { before, after, task, .. } = step;
    let was_restored = is_scheduled(before, |request| before.has_started(request.id));
    let waits_for_having_run = |snapshot: &Snapshot| {
        is_scheduled(snapshot, |request| request.is_unconfirmed && snapshot.has_started(request.id))
    };
    let recovered = after.requests.last().filter(|request| step.has_recovered(request));
    let completes_again = |request: &Request| newly(step, |snapshot| snapshot.completions(request.id) > 1);
    let is_revoked = matches!(task, Task::Revoke) && after.in_state(State::Scheduled).is_none();
    vec![
        ("restored request: waits for an operator", newly(step, waits_for_having_run)),
        ("restored request: is run by reapply", was_restored && matches!(task, Task::Reapply) && after.is_deleting),
        ("restored request: gets a second completed entry", after.requests.iter().any(completes_again)),
        ("restored request: is cancelled by revoke", was_restored && is_revoked),
        ("lost request: is recovered in its grace period", recovered.is_some_and(|request| !request.grace_is_over)),
        ("lost request: is recovered when due, and waits", recovered.is_some_and(|request| request.is_unconfirmed)),
        (
            "lost pause: is recovered",
            before.is_paused() && newly(step, |snapshot| !snapshot.known(Scope::Pause).is_empty()),
        ),
    ]
}

fn of_workers(step: &Step, role: Option<Role>) -> Situations {
    let &Step { before, after, task, .. } = step;
    let removed = step.removed();
    let removes_from = |addition: Addition| removed.contains_key(&format!("app/{}", addition.table()));
    let has_new_partition = before.schema.range(Addition::Partition(1)..Addition::Column).next().is_some();
    let by = |own| role == Some(own);
    let completes = newly(step, |snapshot| has_job(snapshot, "completed"));
    vec![
        ("one role: the watcher crosses the boundary", by(Role::Watcher) && step.crosses_the_boundary()),
        ("one role: the verifier completes a purge", by(Role::Verifier) && completes),
        ("one role: participant:app removes rows", by(Role::App) && !removed.is_empty()),
        ("one role: participant:crm removes rows", by(Role::Crm) && !removed.is_empty()),
        (
            "one role: participant:app empties a table with a new partition",
            by(Role::App)
                && has_new_partition
                && removes_from(Addition::PartitionedTable)
                && !after.rows.contains_key("app/events"),
        ),
        ("schema: rows are removed from a new table", removes_from(Addition::TableWithRule)),
        (
            "schema: a recount finds rows that came after completion",
            matches!(task, Task::Recount) && before.requests.len() < after.requests.len(),
        ),
    ]
}

pub fn of_migration(migration: Migration, snapshot: &Snapshot) -> Situations {
    use Addition::{Column, Partition, TableWithRule, TableWithoutRule};
    use Migration::{Add, Drop};
    let kinds = [
        ("schema: a partition is added in mid-purge", matches!(migration, Add(Partition(_)))),
        ("schema: a partition is dropped in mid-purge", matches!(migration, Drop(Partition(_)))),
        ("schema: a column is added in mid-purge", matches!(migration, Add(Column))),
        ("schema: a table with a rule is added in mid-purge", matches!(migration, Add(TableWithRule))),
        ("schema: a table without a rule is added in mid-purge", matches!(migration, Add(TableWithoutRule))),
    ];
    kinds.map(|(name, matches)| (name, matches && has_job(snapshot, "running"))).into()
}

pub fn of_restore(before: &Snapshot, after: &Snapshot) -> Situations {
    let holds_request = |kind| is_scheduled(after, |request| after.has_entry(kind, request.id));
    vec![
        ("restore: of a deleted tenant", !before.has_rows() && after.has_rows()),
        ("restore: into the middle of a purge", after.is_deleting),
        ("restore: loses a hold", after.is_held() && after.known(Scope::Hold).is_empty()),
        ("restore: loses a release", !after.is_held() && !after.known(Scope::Hold).is_empty()),
        ("restore: loses a cancel or a revocation", is_scheduled(after, |request| after.is_withdrawn(request.id))),
        (
            "restore: to the grace period of a started purge",
            holds_request(EntryKind::Intent) && !holds_request(EntryKind::Completed),
        ),
        ("restore: to the grace period of a completed purge", holds_request(EntryKind::Completed)),
    ]
}

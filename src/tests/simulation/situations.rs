//! The situations that the schedules are meant to reach, each with the test that tells whether a move has.

use super::errand::{Answer, Errand, Target};
use super::rules::Step;
use super::schema::{Addition, Migration};
use super::setting::Role;
use super::sight::{Request, Scope, Sight};
use crate::domain::entry::EntryKind;
use crate::domain::request::State;

/// Each by its name, and with whether it was reached.
pub type Situations = Vec<(&'static str, bool)>;

/// `role` is the only one that the handler's process has, if it has just one.
pub fn of_step(step: &Step, role: Option<Role>) -> Situations {
    [of_jobs(step), of_blockers(step), of_suspensions(step), of_recovery(step), of_workers(step, role)].concat()
}

fn newly(step: &Step, test: impl Fn(&Sight) -> bool) -> bool {
    !test(step.before) && test(step.after)
}

fn has_job(sight: &Sight, state: &str) -> bool {
    sight.jobs.last().is_some_and(|job| job.state == state)
}

fn is_scheduled(sight: &Sight, test: impl Fn(&Request) -> bool) -> bool {
    sight.in_state(State::Scheduled).is_some_and(test)
}

fn of_jobs(step: &Step) -> Situations {
    let &Step { before, after, errand, .. } = step;
    let has_new_job = before.jobs.len() < after.jobs.len();
    vec![
        ("job: splits into lanes", newly(step, |sight| sight.lanes.len() > 1)),
        ("job: is blocked", newly(step, |sight| has_job(sight, "blocked"))),
        ("job: is exhausted", newly(step, |sight| has_job(sight, "exhausted"))),
        ("job: has a second round", newly(step, |sight| sight.jobs.last().is_some_and(|job| job.round > 1))),
        ("job: has a lane revived", matches!(errand, Errand::Reconcile) && before.chains() != after.chains()),
        ("job: is retried", matches!(errand, Errand::Retry) && has_new_job),
        ("job: is made by reapply", matches!(errand, Errand::Reapply) && has_new_job),
    ]
}

fn of_blockers(step: &Step) -> Situations {
    let &Step { before, after, answer, .. } = step;
    let is_refused = |sight: &Sight| is_scheduled(sight, |request| request.shows_blockers);
    let (has_no_rule, is_running) = (after.schema.contains(&Addition::TableWithoutRule), has_job(before, "running"));
    vec![
        ("preflight: fails for a neighbour's row", newly(step, is_refused) && !has_no_rule),
        ("preflight: fails for a table without a rule", newly(step, is_refused) && has_no_rule),
        ("preflight: fails, and the request is cancelled", is_refused(before) && answer == Some(&Answer::Cancelled)),
        ("preflight: fails, and passes later", is_refused(before) && step.crosses_the_boundary()),
        ("blocker: comes in mid-purge", is_running && newly(step, |sight| sight.has_blocker)),
        ("blocker: goes in mid-purge", is_running && newly(step, |sight| !sight.has_blocker)),
    ]
}

fn of_suspensions(step: &Step) -> Situations {
    let &Step { before, after, errand, answer, .. } = step;
    let has_several = |scope| newly(step, |sight| sight.in_force(scope).len() > 1);
    let lifts_one = |scope| (1..before.in_force(scope).len()).contains(&after.in_force(scope).len());
    let (target, is_refused) =
        (if let Errand::Lift(_, target) = errand { Some(target) } else { None }, answer == Some(&Answer::Refused));
    let is_unnamed = matches!(target, Some(Target::Unnamed));
    vec![
        ("hold: comes in mid-purge", after.is_deleting && newly(step, Sight::is_held)),
        ("hold: several at once", has_several(Scope::Hold)),
        ("hold: one of several is lifted by its id", lifts_one(Scope::Hold)),
        ("pause: several at once", has_several(Scope::Pause)),
        ("pause: one of several is lifted by its id", lifts_one(Scope::Pause)),
        ("hold or pause: a stale id is refused", matches!(target, Some(Target::Stale(_))) && is_refused),
        ("hold or pause: no id is refused among several", is_unnamed && is_refused),
        ("hold or pause: no id lifts the only one", is_unnamed && newly(step, |sight| !sight.is_suspended())),
    ]
}

fn of_recovery(step: &Step) -> Situations {
    let &Step { before, after, errand, .. } = step;
    let was_restored = is_scheduled(before, |request| before.has_started(request.id));
    let waits_for_having_run =
        |sight: &Sight| is_scheduled(sight, |request| request.is_unconfirmed && sight.has_started(request.id));
    let recovered = after.requests.last().filter(|request| step.has_recovered(request));
    let completes_again = |request: &Request| newly(step, |sight| sight.completions(request.id) > 1);
    let is_revoked = matches!(errand, Errand::Revoke) && after.in_state(State::Scheduled).is_none();
    vec![
        ("restored request: waits for an operator", newly(step, waits_for_having_run)),
        ("restored request: is run by reapply", was_restored && matches!(errand, Errand::Reapply) && after.is_deleting),
        ("restored request: gets a second completed entry", after.requests.iter().any(completes_again)),
        ("restored request: is cancelled by revoke", was_restored && is_revoked),
        ("lost request: is recovered in its grace period", recovered.is_some_and(|request| !request.grace_is_over)),
        ("lost request: is recovered when due, and waits", recovered.is_some_and(|request| request.is_unconfirmed)),
        ("lost pause: is recovered", before.is_paused() && newly(step, |sight| !sight.known(Scope::Pause).is_empty())),
    ]
}

fn of_workers(step: &Step, role: Option<Role>) -> Situations {
    let &Step { before, after, errand, .. } = step;
    let removed = step.removed();
    let removes_from = |addition: Addition| removed.contains_key(&format!("app/{}", addition.table()));
    let has_new_partition = before.schema.range(Addition::Partition(1)..Addition::Column).next().is_some();
    let (by, completes) = (|own| role == Some(own), newly(step, |sight| has_job(sight, "completed")));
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
        ("schema: rows go from a new table", removes_from(Addition::TableWithRule)),
        (
            "schema: a recount finds rows that came after completion",
            matches!(errand, Errand::Recount) && before.requests.len() < after.requests.len(),
        ),
    ]
}

pub fn of_migration(migration: Migration, sight: &Sight) -> Situations {
    use Addition::{Column, Partition, TableWithRule, TableWithoutRule};
    use Migration::{Add, Drop};
    let kinds = [
        ("schema: a partition is added in mid-purge", matches!(migration, Add(Partition(_)))),
        ("schema: a partition is dropped in mid-purge", matches!(migration, Drop(Partition(_)))),
        ("schema: a column is added in mid-purge", matches!(migration, Add(Column))),
        ("schema: a table with a rule is added in mid-purge", matches!(migration, Add(TableWithRule))),
        ("schema: a table without a rule is added in mid-purge", matches!(migration, Add(TableWithoutRule))),
    ];
    kinds.map(|(name, is_it)| (name, is_it && has_job(sight, "running"))).into()
}

pub fn of_restore(before: &Sight, after: &Sight) -> Situations {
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

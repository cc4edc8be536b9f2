//! Several holds or pauses can be in force at once. A command lifts at most one, and only the one that it identifies.

use super::super::snapshot::Scope;
use super::super::task::{Answer, Target, Task};
use super::{Step, Verdict};

pub fn each_is_added_and_lifted_alone(step: &Step, scope: Scope) -> Verdict {
    let before = step.before.in_force(scope);
    let after = step.after.in_force(scope);
    let added: Vec<_> = after.iter().filter(|(id, _)| !before.contains_key(*id)).collect();
    let lifted: Vec<_> = before.keys().filter(|id| !after.contains_key(*id)).collect();
    match (step.task, &added[..], &lifted[..]) {
        (_, [], []) => {}
        (Task::Suspend(own, reason), [(_, given)], []) if *own == scope && given == reason => {}
        (Task::Lift(own, target), [], [id]) if *own == scope => match target.id() {
            Some(named) => ensure!(named == *id, "`{}` lifted another {scope} than it named", step.task),
            None => ensure!(step.after.known(scope).is_empty(), "`{}` chose one {scope} of several", step.task),
        },
        _ => return Err(format!("`{}` added {} and lifted {} {scope}s", step.task, added.len(), lifted.len())),
    }
    Ok(())
}

/// Whether a command's answer agrees with the snapshots. The command must have run from start to end in this step.
pub fn answer_is_true(step: &Step, answer: &Answer) -> bool {
    let Step { before, after, .. } = step;
    match step.task {
        Task::Suspend(scope, reason) => after.in_force(*scope).values().any(|given| given == reason),
        Task::Lift(scope, target) => {
            // A command that cannot read the ledger goes by what the database knows.
            let visible = if before.is_ledger_down { before.known(*scope) } else { before.in_force(*scope) };
            let (is_valid, is_lifted) = match target {
                Target::Unnamed => (visible.len() <= 1, after.known(*scope).is_empty()),
                Target::InForce(id) | Target::Stale(id) => {
                    (visible.contains_key(id), !after.in_force(*scope).contains_key(id))
                }
            };
            match answer {
                Answer::Refused => !is_valid && before.in_force(*scope) == after.in_force(*scope),
                _ => is_valid && is_lifted,
            }
        }
        _ => true,
    }
}

//! Holds add up, and so do pauses. Each is lifted by itself, and only by a command that means that one.

use super::super::errand::{Answer, Errand, Target};
use super::super::sight::Scope;
use super::{Step, Verdict};

pub fn each_is_added_and_lifted_alone(step: &Step, scope: Scope) -> Verdict {
    let (before, after) = (step.before.in_force(scope), step.after.in_force(scope));
    let added: Vec<_> = after.iter().filter(|(id, _)| !before.contains_key(*id)).collect();
    let lifted: Vec<_> = before.keys().filter(|id| !after.contains_key(*id)).collect();
    match (step.errand, &added[..], &lifted[..]) {
        (_, [], []) => {}
        (Errand::Suspend(own, reason), [(_, given)], []) if *own == scope && given == reason => {}
        (Errand::Lift(own, target), [], [id]) if *own == scope => match target.id() {
            Some(named) => demand!(named == *id, "`{}` lifted another {scope} than it named", step.errand),
            None => demand!(step.after.known(scope).is_empty(), "`{}` chose one {scope} of several", step.errand),
        },
        _ => return Err(format!("`{}` added {} and lifted {} {scope}s", step.errand, added.len(), lifted.len())),
    }
    Ok(())
}

/// Whether the stores bear out what a command answered that ran from start to end in this step.
pub fn answer_is_true(step: &Step, answer: &Answer) -> bool {
    let Step { before, after, .. } = step;
    match step.errand {
        Errand::Suspend(scope, reason) => after.in_force(*scope).values().any(|given| given == reason),
        Errand::Lift(scope, target) => {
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

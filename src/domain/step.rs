//! The steps of a job, and the state machine that says which comes next (`Position::advance`).

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::counts::Totals;
use super::fault::Failure;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Step {
    /// Does all that must precede the first removal, such as checking the plan and writing the ledger's intent.
    Prepare,
    /// Removes the data of the named participant, one batch for each message.
    Remove(String),
    /// Counts everything, and completes the request at once if nothing is left.
    Verify,
    /// Repeats the verification and completes the request, if `Verify` could not complete it because it had to wait or
    /// met a fault.
    Finalize,
}

impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Prepare => out.write_str("prepare"),
            Self::Remove(participant) => write!(out, "remove:{participant}"),
            Self::Verify => out.write_str("verify"),
            Self::Finalize => out.write_str("finalize"),
        }
    }
}

impl From<Step> for String {
    fn from(step: Step) -> Self {
        step.to_string()
    }
}

impl TryFrom<String> for Step {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match (text.as_str(), text.strip_prefix("remove:")) {
            ("prepare", _) => Ok(Self::Prepare),
            ("verify", _) => Ok(Self::Verify),
            ("finalize", _) => Ok(Self::Finalize),
            (_, Some(participant)) if super::text::is_name(participant) => Ok(Self::Remove(participant.to_owned())),
            _ => Err("unknown step"),
        }
    }
}

/// How a step ended.
#[derive(Debug)]
pub enum Ending {
    Prepared,
    Removed,
    /// The participant has nothing to do for this tenant, as when `ids` finds no value.
    NotApplicable,
    /// A database's removal is done, but new rows have appeared meanwhile. They may name objects, so the later
    /// participants must wait until those rows are gone.
    RowsRemain,
    Verified {
        left: Totals,
    },
    /// Finalization met a row that verification had not seen.
    LateRow {
        table: String,
    },
}

/// How far a job has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub step: Step,
    pub round: u32,
    /// The participants that are done in this round.
    pub finished: BTreeSet<String>,
    /// How many times finalization has met a late row.
    pub late_rows: u32,
}

impl Position {
    pub fn start(finished: BTreeSet<String>) -> Self {
        Self { step: Step::Prepare, round: 1, finished, late_rows: 0 }
    }

    /// Moves to the next step, or fails if the job has used up its `rounds`. `order` is the participants' removal
    /// order.
    pub fn advance(&mut self, ending: Ending, order: &[&str], rounds: u32) -> Result<(), Failure> {
        if let (Ending::Removed | Ending::NotApplicable, Step::Remove(participant)) = (&ending, &self.step) {
            self.finished.insert(participant.clone());
        }
        self.step = match ending {
            Ending::Prepared | Ending::Removed | Ending::NotApplicable => self.next_removal(order),
            Ending::RowsRemain => Step::Verify,
            Ending::Verified { left } if left.is_empty() => Step::Finalize,
            Ending::Verified { left } => {
                self.finished.clear();
                if self.round >= rounds {
                    let summary = format!(
                        "data is still there after {rounds} verifications: {left}. Stop what writes it, then retry"
                    );
                    return Err(Failure { left, ..Failure::new(summary, Some(Step::Verify), rounds) });
                }
                self.round += 1;
                self.next_removal(order)
            }
            Ending::LateRow { table } => {
                self.late_rows += 1;
                if self.late_rows > rounds {
                    self.finished.clear();
                    let summary = format!("rows keep appearing in {table}. Stop what writes them, then retry");
                    return Err(Failure::new(summary, Some(Step::Finalize), self.late_rows));
                }
                Step::Verify
            }
        };
        Ok(())
    }

    fn next_removal(&self, order: &[&str]) -> Step {
        let next = order.iter().find(|name| !self.finished.contains(**name));
        next.map_or(Step::Verify, |name| Step::Remove((*name).to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::counts::{Counts, Removed};

    fn verified_with_rows_left() -> Ending {
        let mut left = Totals::default();
        left.record("app", &Removed::Now(Counts::from_iter([("notes", 2)])));
        Ending::Verified { left }
    }

    /// Advances by each ending in turn, and returns each resulting step, or the failure's summary.
    fn steps_after(position: &mut Position, endings: Vec<Ending>) -> Vec<String> {
        let step = |ending| match position.advance(ending, &["app", "files"], 2) {
            Ok(()) => position.step.to_string(),
            Err(failure) => failure.summary,
        };
        endings.into_iter().map(step).collect()
    }

    #[test]
    fn objects_wait_while_rows_remain_and_the_last_round_fails_with_the_counts() {
        let endings = vec![
            Ending::Prepared,
            Ending::RowsRemain,
            verified_with_rows_left(),
            Ending::Removed,
            Ending::Removed,
            verified_with_rows_left(),
        ];
        let steps = steps_after(&mut Position::start(BTreeSet::new()), endings);
        assert_eq!(steps[..5], ["remove:app", "verify", "remove:app", "remove:files", "verify"]);
        assert!(steps[5].contains("2 in app/notes"));
    }

    #[test]
    fn a_finished_participant_is_skipped_until_a_verification_finds_something() {
        let steps = steps_after(
            &mut Position::start(["app".into()].into()),
            vec![Ending::Prepared, Ending::Removed, verified_with_rows_left()],
        );
        assert_eq!(steps, ["remove:files", "verify", "remove:app"]);
    }
}

//! Collects the ways in which the rules do not fit the database. Nothing may be removed while there is one.

use super::ownership::Table;
use crate::domain::fault::{Fault, Result};
use crate::participants::{Finding, FindingKind};

#[derive(Default)]
pub struct Problems(pub Vec<Finding>);

impl Problems {
    pub fn add(&mut self, kind: FindingKind, message: String) {
        self.add_with_fix(kind, message, None);
    }

    /// `fix` is a statement that solves the problem. A table's partitions often repeat a problem, which is kept once.
    pub fn add_with_fix(&mut self, kind: FindingKind, message: String, fix: Option<String>) {
        if self.0.last().is_none_or(|last| last.message != message) {
            self.0.push(Finding { fix, ..Finding::error(kind, message) });
        }
    }

    pub fn add_wrong_rule(&mut self, table: &Table, problem: &str) {
        self.add(FindingKind::WrongRule, format!("{}: {}: {problem}", table.rule.place, table.name));
    }

    pub fn require_none(&self) -> Result<()> {
        match &self.0[..] {
            [] => Ok(()),
            [only] => Err(Fault::blocked(only.to_string())),
            [first, rest @ ..] => {
                Err(Fault::blocked(format!("{first} ({} more; `tenant-purge check` lists all)", rest.len())))
            }
        }
    }
}

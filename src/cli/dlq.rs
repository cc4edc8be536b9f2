//! `dlq`: lists, shows and discards dead letters.

use anyhow::Result;

use super::Exit;
use super::decision::Reason;
use super::output::{Output, note};
use crate::domain::text::time;
use crate::operator::dead_letters::{discard, get};
use crate::purge::Deployment;
use crate::store::dead_letters::{self, DeadLetter};
use crate::store::schema::{self, Part};

/// Inspect the dead-letter queue, which has failed jobs and unreadable messages
#[derive(clap::Subcommand)]
pub enum Command {
    /// List dead letters, the newest first. Listing does not remove them
    List {
        /// Show at most this many
        #[arg(long, default_value_t = 100, value_name = "COUNT")]
        limit: u32,
    },
    /// Show one dead letter
    Show {
        /// The dead letter's number, from `dlq list`
        id: i64,
    },
    /// Remove a dead letter from the list. A failed purge stays failed
    Discard {
        /// The dead letter's number, from `dlq list`
        id: i64,
        #[command(flatten)]
        reason: Reason,
    },
}

pub async fn run(command: Command, deployment: &Deployment, out: Output) -> Result<Exit> {
    schema::require(&deployment.control.database, Part::Control).await?;
    match command {
        Command::List { limit } => {
            let letters =
                dead_letters::list(&mut *deployment.control.begin_unchecked().await?, i64::MAX, limit.into()).await?;
            for letter in &letters {
                print(letter, out);
            }
            if letters.is_empty() {
                note("There are no dead letters.");
            }
        }
        Command::Show { id } => print(&get(&deployment.control, id).await?, out),
        Command::Discard { id, reason } => {
            let letter = discard(&deployment.control, id, &reason.decision(deployment).await?).await?;
            let mut lines = vec![format!("Dead letter {id} is discarded.")];
            if letter.open {
                lines.push(format!("Its purge is still failed. To retry it: {}", letter.next));
            }
            out.print(&letter, lines);
        }
    }
    Ok(Exit::Success)
}

fn print(letter: &DeadLetter, out: Output) {
    let lead_in =
        if letter.open { "after fixing the cause" } else { "no action is needed; to remove it from the list" };
    let lines = [
        format!("{}  {}  {}", letter.id, time(&letter.at), letter.headline()),
        format!("  why: {}", letter.failure.summary),
        format!("  {lead_in}: {}", letter.next),
    ];
    out.print(letter, lines);
}

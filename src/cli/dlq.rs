use anyhow::Result;

use super::output::{Output, note};
use super::{Exit, Reason};
use crate::domain::text::time;
use crate::operator::dead_letters::{discard, get};
use crate::purge::Deployment;
use crate::store::dead_letters::{self, DeadLetter};
use crate::store::schema::{self, Part};

/// Dead letters: jobs that have failed, and messages that could not be read
#[derive(clap::Subcommand)]
pub enum Command {
    /// List dead letters, the newest first. Looking consumes none
    List {
        /// The most to show
        #[arg(long, default_value_t = 100, value_name = "COUNT")]
        limit: u32,
    },
    /// Show one dead letter
    Show {
        /// Its number, from `dlq list`
        id: i64,
    },
    /// Take a dead letter off the list. A failed purge stays failed
    Discard {
        /// Its number, from `dlq list`
        id: i64,
        #[command(flatten)]
        reason: Reason,
    },
}

pub async fn run(command: Command, deployment: &Deployment, out: &Output) -> Result<Exit> {
    schema::require(&deployment.control, Part::Control).await?;
    match command {
        Command::List { limit } => {
            let letters = dead_letters::list(&mut *deployment.control.begin().await?, i64::MAX, limit.into()).await?;
            letters.iter().for_each(|letter| print(letter, out));
            letters.is_empty().then(|| note("There are no dead letters."));
        }
        Command::Show { id } => print(&get(deployment, id).await?, out),
        Command::Discard { id, reason } => {
            let letter = discard(deployment, id, &reason.decision(deployment).await?).await?;
            let still = letter.open.then(|| format!("Its purge is still failed: {}", letter.next));
            out.print(&letter, [format!("Dead letter {id} is discarded.")].into_iter().chain(still));
        }
    }
    Ok(Exit::Success)
}

fn print(letter: &DeadLetter, out: &Output) {
    let first = format!("{}  {}  {}", letter.id, time(&letter.at), letter.headline());
    let next = if letter.open { "once that is put right" } else { "nothing is to be done; to take it off the list" };
    out.print(letter, [first, format!("  why: {}", letter.failure.summary), format!("  {next}: {}", letter.next)]);
}

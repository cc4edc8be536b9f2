use anyhow::Result;
use serde_json::json;

use super::Exit;
use super::output::{Output, note, time};
use crate::domain::text::argument;
use crate::purge::Deployment;
use crate::store::dead_letters;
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
}

pub async fn run(Command::List { limit }: Command, deployment: &Deployment, out: &Output) -> Result<Exit> {
    schema::require(&deployment.control, Part::Control).await?;
    let letters = dead_letters::list(&mut *deployment.control.begin().await?, limit.into()).await?;
    if letters.is_empty() {
        note("There are no dead letters.");
    }
    for letter in letters {
        let tenant = letter.tenant.as_ref().map(|tenant| format!("  tenant {tenant}")).unwrap_or_default();
        let step = letter.failure.step.as_ref().map(|step| format!(" at {step}")).unwrap_or_default();
        let attempts =
            if letter.failure.attempts > 0 { format!(", attempt {}", letter.failure.attempts) } else { String::new() };
        let next = letter
            .tenant
            .as_ref()
            .filter(|_| letter.open)
            .map(|tenant| format!("tenant-purge retry {} --reason REASON", argument(tenant)));
        let mut lines = vec![format!("{}  {}{tenant}  {}{step}{attempts}", letter.id, time(&letter.at), letter.kind)];
        lines.push(format!("  why: {}", letter.failure.summary));
        lines.extend(next.iter().map(|command| format!("  once that is put right: {command}")));
        let mut value = json!(letter);
        value["next"] = json!(next);
        out.print(&value, lines);
    }
    Ok(Exit::Success)
}

//! `sql`: prints functions and triggers for the application to install.

use anyhow::{Result, bail};
use serde_json::json;

use super::Exit;
use super::output::{Output, note, print_raw};
use crate::domain::text::{list, nearest};
use crate::participants::postgres::Postgres;
use crate::purge::Deployment;

/// Print SQL for the application's own migrations. Apply it after `migrate`
#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the functions that `delete_with` rules name. They delete from tables that refuse a plain DELETE
    Guards(Target),
    /// Print triggers that refuse writes for a tenant that is being deleted, or has been deleted
    Fence(Target),
}

#[derive(clap::Args)]
pub struct Target {
    /// The PostgreSQL participant to print SQL for [default: for `guards`, the only one that needs them; for `fence`,
    /// the one with the tenant table]
    #[arg(long, value_name = "NAME")]
    participant: Option<String>,
}

pub async fn run(command: Command, deployment: &Deployment, out: Output) -> Result<Exit> {
    let (Command::Guards(Target { participant }) | Command::Fence(Target { participant })) = &command;
    let postgres_names = || deployment.participants.of_kind::<Postgres>().map(|(name, _)| name.as_str());
    if let Some(name) = participant
        && !postgres_names().any(|known| known == name)
    {
        bail!("there is no PostgreSQL participant `{name}`{}", nearest(name, postgres_names()));
    }
    let mut scripts = Vec::new();
    for (name, postgres) in deployment.participants.of_kind::<Postgres>() {
        if participant.as_ref().is_some_and(|wanted| wanted != name) {
            continue;
        }
        let script = match command {
            Command::Guards(_) => postgres.guards().await?,
            // Text output is one script for one database, which by default is the control database.
            Command::Fence(_) if participant.is_some() || postgres.is_control || out == Output::Json => {
                postgres.fence().await?
            }
            Command::Fence(_) => {
                note(format!("For the database of {name}, add --participant {name}."));
                continue;
            }
        };
        if !script.is_empty() {
            scripts.push((name, script));
        }
    }
    match scripts.as_slice() {
        [] => note("There is nothing to print: no table's rule needs this SQL."),
        all if out == Output::Json => {
            for (name, sql) in all {
                out.print(&json!({ "participant": name, "sql": sql }), []);
            }
        }
        [(_, script)] => print_raw(script),
        several => bail!(
            "{} each need their own SQL; choose one with --participant",
            list(several.iter().map(|(name, _)| name))
        ),
    }
    Ok(Exit::Success)
}

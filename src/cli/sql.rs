use anyhow::{Result, bail};
use serde_json::json;

use super::Exit;
use super::output::{Output, note, raw};
use crate::domain::text::{list, nearest};
use crate::purge::Deployment;

/// Print SQL for the application's own migrations. Apply it after `migrate`
#[derive(clap::Subcommand)]
pub enum Command {
    /// The functions that `delete_with` names, through which protected history is removed
    Guards(Target),
    /// Triggers that refuse writes for a tenant that is being deleted, or is gone
    Fence(Target),
}

#[derive(clap::Args)]
pub struct Target {
    /// The database to print it for [default: the only one that needs guards; the tenant table's for a fence]
    #[arg(long, value_name = "NAME")]
    participant: Option<String>,
}

pub async fn run(command: Command, deployment: &Deployment, out: &Output) -> Result<Exit> {
    let (Command::Guards(Target { participant }) | Command::Fence(Target { participant })) = &command;
    let names = || deployment.databases.iter().map(|(name, _)| name.as_str());
    if let Some(name) = participant.as_ref().filter(|name| names().all(|known| known != *name)) {
        bail!("there is no PostgreSQL participant `{name}`{}", nearest(name, names()));
    }
    let mut scripts = Vec::new();
    for (name, postgres) in
        deployment.databases.iter().filter(|(name, _)| participant.as_ref().is_none_or(|wanted| wanted == name))
    {
        let script = match command {
            Command::Guards(_) => postgres.guards().await?,
            Command::Fence(_) if participant.is_some() || postgres.is_home || out.json => postgres.fence().await?,
            Command::Fence(_) => {
                note(format!("For the database of {name}, add --participant {name}."));
                continue;
            }
        };
        scripts.extend((!script.is_empty()).then_some((name, script)));
    }
    match scripts.as_slice() {
        [] => note("There is nothing to print: no table's rule calls for it."),
        all if out.json => {
            all.iter().for_each(|(name, sql)| out.print(&json!({ "participant": name, "sql": sql }), []))
        }
        [(_, script)] => raw(script),
        several => bail!(
            "{} each need their own SQL; choose one with --participant",
            list(several.iter().map(|(name, _)| name))
        ),
    }
    Ok(Exit::Success)
}

use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::confirm::ask_for_label;
use super::hold::warn_if_owed;
use super::output::{Output, note};
use super::{Exit, Reason};
use crate::domain::entry::{self, Entry};
use crate::domain::text::time;
use crate::operator::install;
use crate::operator::revoke::Revocation;
use crate::operator::standing::spell;
use crate::purge::Deployment;

/// The record of deletions, and of decisions against them, that a restore cannot undo
#[derive(clap::Subcommand)]
pub enum Command {
    /// List every entry, by tenant, as the ledger itself has it
    List,
    /// Show one tenant's entries
    Show {
        /// The tenant's key
        #[arg(allow_negative_numbers = true)]
        tenant: String,
    },
    /// Let a tenant live again that was deleted by mistake, and is restored on purpose
    Revoke {
        /// The tenant's key
        #[arg(allow_negative_numbers = true)]
        tenant: String,
        #[command(flatten)]
        reason: Reason,
        /// Do not ask for the tenant's label
        #[arg(long, short)]
        yes: bool,
    },
}

pub async fn run(command: Command, deployment: &Deployment, out: &Output) -> Result<Exit> {
    match command {
        Command::List => list(deployment, deployment.ledger.list_all().await?, out).await,
        Command::Show { tenant } => {
            let key = spell(deployment, &mut *deployment.control.begin().await?, &tenant).await?;
            match deployment.ledger.list(&entry::folder_of(&key.to_string())).await? {
                paths if paths.is_empty() => bail!("the ledger has no entry for tenant {key}"),
                paths => list(deployment, paths, out).await,
            }
        }
        Command::Revoke { tenant, reason, yes } => {
            let decision = reason.decision(deployment).await?;
            deployment.ledger.require().await?;
            install::migrate(deployment).await?;
            let revocation = Revocation::prepare(deployment, &tenant).await?;
            revocation.effects().into_iter().for_each(note);
            if !yes {
                note(format!("Its label is \"{}\".", revocation.label));
                ask_for_label(&revocation.key, &revocation.label, "nothing was revoked")?;
            }
            let revoked = revocation.apply(deployment, &decision).await?;
            revoked.iter().for_each(|entry| print(entry, out));
            warn_if_owed(deployment, &revoked[0].tenant).await?;
            Ok(Exit::Success)
        }
    }
}

async fn list(deployment: &Deployment, paths: Vec<String>, out: &Output) -> Result<Exit> {
    let read = async |path: String| (deployment.ledger.read(&path).await, path);
    let (mut reads, mut all_readable) = (std::pin::pin!(stream::iter(paths).map(read).buffered(16)), true);
    let mut folder: Vec<Entry> = Vec::new();
    let flush = |folder: &mut Vec<Entry>| {
        folder.sort_by_key(|entry| entry.at);
        folder.drain(..).for_each(|entry| print(&entry, out));
    };
    while let Some((read, path)) = reads.next().await {
        match read {
            Ok(entry) => {
                if folder.last().is_some_and(|last| last.tenant != entry.tenant) {
                    flush(&mut folder);
                }
                folder.push(entry);
            }
            Err(fault) => {
                all_readable = false;
                out.print(
                    &json!({ "tenant": entry::tenant_in(&path), "kind": "unreadable", "path": path }),
                    [fault.summary],
                );
            }
        }
    }
    flush(&mut folder);
    Ok(Exit::of(all_readable))
}

fn print(entry: &Entry, out: &Output) {
    let removed = if entry.removed.is_empty() { String::new() } else { format!(" ({} removed)", entry.removed.sum()) };
    let (by, reason) = (&entry.decision.by, &entry.decision.reason);
    let whose = if entry.is_about_a_pause() { "all tenants".to_owned() } else { format!("tenant {}", entry.tenant) };
    out.print(entry, [format!("{}  {whose}  {}{removed}: {reason}, by {by}", time(&entry.at), entry.kind)]);
}

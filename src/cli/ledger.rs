//! `ledger`: reads the ledger, and revokes a deletion that it records.

use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::Exit;
use super::confirm::ask_for_label;
use super::decision::{Reason, warn_if_not_in_ledger};
use super::output::{Output, note};
use crate::domain::entry::{self, Entry};
use crate::domain::text::time;
use crate::operator::install;
use crate::operator::known_tenant::canonical_key;
use crate::operator::revoke::Revocation;
use crate::purge::Deployment;

/// How many entries are read from the ledger at the same time.
const CONCURRENT_READS: usize = 16;

/// Read the ledger, or revoke a deletion in it
///
/// The ledger records requests, deletions, cancellations, holds and pauses. It is kept outside the database, so that a
/// restore cannot undo them.
#[derive(clap::Subcommand)]
pub enum Command {
    /// List all entries, by tenant. Reads the ledger itself, not the database's copy
    List,
    /// Show one tenant's entries
    Show {
        /// The tenant's key
        #[arg(allow_negative_numbers = true)]
        tenant: String,
    },
    /// Revoke a mistaken deletion, so that the tenant can be restored and is not purged again
    Revoke {
        /// The tenant's key
        #[arg(allow_negative_numbers = true)]
        tenant: String,
        #[command(flatten)]
        reason: Reason,
        /// Do not ask to confirm by typing the tenant's label
        #[arg(long, short)]
        yes: bool,
    },
}

pub async fn run(command: Command, deployment: &Deployment, out: Output) -> Result<Exit> {
    match command {
        Command::List => list(deployment, deployment.ledger.list_all().await?, out).await,
        Command::Show { tenant } => {
            let key =
                canonical_key(&deployment.tenants, &mut *deployment.control.begin_unchecked().await?, &tenant).await?;
            let paths = deployment.ledger.list(&entry::folder_of(&key.to_string())).await?;
            if paths.is_empty() {
                bail!("the ledger has no entry for tenant {key}");
            }
            list(deployment, paths, out).await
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
            for entry in &revoked {
                print(entry, out);
            }
            warn_if_not_in_ledger(deployment, &revoked[0].tenant).await?;
            Ok(Exit::Success)
        }
    }
}

/// Prints the entries at `paths`, each tenant's oldest first. The paths must be grouped by tenant. Exits with 1 if an
/// entry cannot be read.
async fn list(deployment: &Deployment, paths: Vec<String>, out: Output) -> Result<Exit> {
    let read = async |path: String| (deployment.ledger.read(&path).await, path);
    let mut reads = std::pin::pin!(stream::iter(paths).map(read).buffered(CONCURRENT_READS));
    let mut all_readable = true;
    let mut tenant_entries: Vec<Entry> = Vec::new();
    while let Some((result, path)) = reads.next().await {
        match result {
            Ok(entry) => {
                if tenant_entries.last().is_some_and(|last| last.tenant != entry.tenant) {
                    print_oldest_first(std::mem::take(&mut tenant_entries), out);
                }
                tenant_entries.push(entry);
            }
            Err(fault) => {
                all_readable = false;
                let value = json!({ "tenant": entry::tenant_in(&path), "kind": "unreadable", "path": path });
                out.print(&value, [fault.summary]);
            }
        }
    }
    print_oldest_first(tenant_entries, out);
    Ok(Exit::success_if(all_readable))
}

fn print_oldest_first(mut entries: Vec<Entry>, out: Output) {
    entries.sort_by_key(|entry| entry.at);
    for entry in &entries {
        print(entry, out);
    }
}

fn print(entry: &Entry, out: Output) {
    let subject = if entry.is_about_a_pause() { "all tenants".to_owned() } else { format!("tenant {}", entry.tenant) };
    let removed = if entry.removed.is_empty() { String::new() } else { format!(" ({} removed)", entry.removed.sum()) };
    let decision = format!("{}, by {}", entry.decision.reason, entry.decision.by);
    out.print(entry, [format!("{}  {subject}  {}{removed}: {decision}", time(&entry.at), entry.kind)]);
}

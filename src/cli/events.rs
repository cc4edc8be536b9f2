//! `events`: prints the history of one tenant, or of the whole deployment.

use anyhow::Result;

use super::Exit;
use super::output::Output;
use crate::domain::text::time;
use crate::operator::known_tenant::KnownTenant;
use crate::purge::Deployment;
use crate::store::events;

/// Show what has happened to a tenant, and who decided it
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key [default: events that belong to no tenant, such as pauses and new tokens]
    #[arg(allow_negative_numbers = true)]
    tenant: Option<String>,
}

pub async fn run(args: Args, deployment: &Deployment, out: Output) -> Result<Exit> {
    let key = match &args.tenant {
        Some(typed) => Some(KnownTenant::of(deployment, typed).await?.key.to_string()),
        None => None,
    };
    if !deployment.control.is_installed().await? {
        return Ok(Exit::Success);
    }
    let newest_first =
        events::page(&mut *deployment.control.begin_unchecked().await?, key.as_deref(), i64::MAX, i64::MAX).await?;
    for event in newest_first.iter().rev() {
        let by = event.actor.as_ref().map(|actor| format!(", by {actor}")).unwrap_or_default();
        out.print(event, [format!("{}  {:<10} {}{by}", time(&event.at), event.kind, event.message)]);
    }
    Ok(Exit::Success)
}

use anyhow::Result;

use super::Exit;
use super::output::{Output, time};
use crate::operator::request::Lookup;
use crate::purge::Deployment;
use crate::store::events;
use crate::store::schema::{self, Part, Version};

/// Show what has happened to a tenant, and who decided it
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true)]
    tenant: String,
}

pub async fn run(args: Args, deployment: &Deployment, out: &Output) -> Result<Exit> {
    let key = Lookup::of(deployment, &args.tenant).await?.key;
    if schema::version(&deployment.control, Part::Control).await? != Version::Missing {
        for event in events::of_tenant(&mut *deployment.control.begin().await?, &key.to_string()).await? {
            let by = event.actor.as_ref().map(|actor| format!(", by {actor}")).unwrap_or_default();
            out.print(&event, [format!("{}  {:<10} {}{by}", time(&event.at), event.kind, event.message)]);
        }
    }
    Ok(Exit::Success)
}

use anyhow::Result;
use serde_json::json;

use super::output::{Output, note};
use super::{Exit, Reason};
use crate::domain::text::{list, time};
use crate::operator::tokens::{create, revoke};
use crate::purge::Deployment;
use crate::store::tokens::{self, Scope};

/// Tokens for the HTTP API and the console
#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token, and print it this once
    Create {
        /// Recorded as who made each of its decisions
        name: String,
        /// What it may do. One scope includes no other
        #[arg(long, required = true, value_delimiter = ',')]
        scope: Vec<Scope>,
        #[command(flatten)]
        reason: Reason,
    },
    /// List the tokens that are not revoked
    List,
    /// End a token, and its console sessions, at once
    Revoke {
        /// The token's name
        name: String,
        #[command(flatten)]
        reason: Reason,
    },
}

pub async fn run(command: Command, deployment: &Deployment, out: &Output) -> Result<Exit> {
    deployment.require_ready().await?;
    match command {
        Command::Create { name, scope, reason } => {
            let secret = create(deployment, &name, &scope, &reason.decision(deployment).await?).await?;
            out.print(&json!({ "name": name, "scopes": scope, "token": secret }), [secret.clone()]);
            note("Keep it now: only its hash is stored.");
        }
        Command::List => {
            for token in tokens::list(&mut *deployment.begin().await?, "", i64::MAX).await? {
                out.print(
                    &token,
                    [format!(
                        "{}  {}  made {} by {}",
                        token.name,
                        list(&token.scopes),
                        time(&token.created_at),
                        token.created_by
                    )],
                );
            }
        }
        Command::Revoke { name, reason } => {
            revoke(deployment, &name, &reason.decision(deployment).await?).await?;
            out.print(&json!({ "name": name, "revoked": true }), [format!("The token {name} is revoked.")]);
        }
    }
    Ok(Exit::Success)
}

//! `token`: creates, lists and revokes tokens for the API and the console.

use anyhow::Result;
use serde_json::json;

use super::Exit;
use super::decision::Reason;
use super::output::{Output, note};
use crate::domain::text::{list, time};
use crate::operator::tokens::{create, revoke};
use crate::purge::Deployment;
use crate::store::tokens::{self, Scope};

/// Manage tokens for the HTTP API and the console
#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a token and print it. It cannot be shown again
    Create {
        /// The token's name, which is recorded with each decision that is made with it
        name: String,
        /// What the token may do. No scope implies another, so list each one that it needs
        #[arg(long, required = true, value_delimiter = ',')]
        scope: Vec<Scope>,
        #[command(flatten)]
        reason: Reason,
    },
    /// List the tokens that are not revoked
    List,
    /// Revoke a token, and end its console sessions immediately
    Revoke {
        /// The token's name
        name: String,
        #[command(flatten)]
        reason: Reason,
    },
}

pub async fn run(command: Command, deployment: &Deployment, out: Output) -> Result<Exit> {
    deployment.control.require_ready().await?;
    match command {
        Command::Create { name, scope, reason } => {
            let secret = create(&deployment.control, &name, &scope, &reason.decision(deployment).await?).await?;
            out.print(&json!({ "name": name, "scopes": scope, "token": secret }), [secret.clone()]);
            note("Save the token now. Only its hash is stored, so it cannot be shown again.");
        }
        Command::List => {
            for token in tokens::list(&mut *deployment.control.begin_checked().await?, "", i64::MAX).await? {
                let created = format!("created {} by {}", time(&token.created_at), token.created_by);
                out.print(&token, [format!("{}  {}  {created}", token.name, list(&token.scopes))]);
            }
        }
        Command::Revoke { name, reason } => {
            revoke(&deployment.control, &name, &reason.decision(deployment).await?).await?;
            out.print(&json!({ "name": name, "revoked": true }), [format!("The token {name} is revoked.")]);
        }
    }
    Ok(Exit::Success)
}

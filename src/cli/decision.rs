//! What the commands that make a decision share: the `--reason` option, and a warning when the ledger lags behind.

use anyhow::Result;

use super::output::note;
use crate::domain::request::Decision;
use crate::purge::Deployment;
use crate::store::pending_deliveries;

/// The `--reason` option, which every decision requires.
#[derive(clap::Args)]
pub struct Reason {
    /// Why you are doing this. It is recorded with your name
    #[arg(long, value_name = "TEXT")]
    pub reason: String,
}

impl Reason {
    /// Attributes the decision to the operating system's user and to the database role.
    pub async fn decision(&self, deployment: &Deployment) -> Result<Decision> {
        let mut tx = deployment.control.begin_unchecked().await?;
        let role: String = sqlx::query_scalar("SELECT session_user::text").fetch_one(&mut *tx).await?;
        let user = whoami::username().unwrap_or_else(|_| "unknown".to_owned());
        Ok(Decision::new(format!("{user} (database role {role})"), &self.reason)?)
    }
}

/// Warns if a decision about this tenant is in the database, but could not be written to the ledger yet.
pub async fn warn_if_not_in_ledger(deployment: &Deployment, tenant: &str) -> Result<()> {
    let pending = pending_deliveries::of_tenants(&mut *deployment.control.begin_unchecked().await?, &[tenant]).await?;
    let mut for_ledger = pending.iter().filter(|delivery| delivery.payload.is_for_the_ledger());
    if let Some(fault) = for_ledger.find_map(|delivery| delivery.last_fault.as_ref()) {
        note(format!(
            "The decision is in effect, but a restore could still undo it until `serve` has written it to the \
             ledger: {fault}"
        ));
    }
    Ok(())
}

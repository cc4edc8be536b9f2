//! Holds on one tenant, and the pause of all removal.

use serde::Serialize;

use super::request::Lookup;
use crate::domain::entry::Kind;
use crate::domain::fault::Result;
use crate::domain::request::{Decision, State};
use crate::domain::tenant::Fingerprint;
use crate::purge::{Deployment, debts, decisions};
use crate::store::{events, requests, settings, standings};

#[derive(Serialize, utoipa::ToSchema)]
pub struct Hold {
    pub tenant: String,
    pub held: bool,
    /// Of its latest purge, once the decision had been made.
    pub state: Option<State>,
}

/// Takes effect at once, whether or not the ledger can be written.
pub async fn set_hold(deployment: &Deployment, lookup: &Lookup, held: bool, decision: &Decision) -> Result<Hold> {
    let (tenant, kind) = (lookup.key.to_string(), if held { Kind::Held } else { Kind::Released });
    let known =
        lookup.row.as_ref().map(|row| &row.fingerprint).or(lookup.request.as_ref().map(|request| &request.fingerprint));
    let mut tx = deployment.begin().await?;
    standings::lock(&mut tx, &tenant).await?;
    // Recorded even if it changes nothing here: the ledger may know of a hold that a restore took away.
    let entry = decisions::entry(
        deployment,
        kind,
        &tenant,
        known.unwrap_or(&Fingerprint::default()),
        decision,
        settings::now(&mut tx).await?,
    );
    decisions::record(&mut tx, entry).await?;
    events::decided(&mut tx, Some(&tenant), None, &kind.to_string(), decision).await?;
    requests::look_again(&mut tx, Some(&tenant)).await?;
    let state = requests::latest(&mut tx, &tenant).await?.map(|request| request.state);
    tx.commit().await?;
    debts::pay_ledger(deployment, &tenant).await?;
    Ok(Hold { tenant, held, state })
}

pub async fn set_pause(deployment: &Deployment, paused: bool, decision: &Decision) -> Result<()> {
    let mut tx = deployment.begin().await?;
    settings::set_pause(&mut tx, paused.then_some(decision)).await?;
    events::decided(&mut tx, None, None, if paused { "paused" } else { "resumed" }, decision).await?;
    requests::look_again(&mut tx, None).await?;
    Ok(tx.commit().await?)
}

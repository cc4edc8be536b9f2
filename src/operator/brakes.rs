//! Holds on one tenant, and pauses of all removal. Both add up: each is lifted by itself.

use serde::Serialize;
use sqlx::PgConnection;

use super::request::Lookup;
use crate::domain::entry::{ALL_TENANTS, Entry, EntryKind, Suspension};
use crate::domain::fault::{Fault, Result};
use crate::domain::request::{Decision, State};
use crate::domain::tenant::Fingerprint;
use crate::purge::{Deployment, debts, decisions};
use crate::store::{entries, events, requests, settings, standings};

#[derive(Serialize, utoipa::ToSchema)]
pub struct Hold {
    pub tenant: String,
    pub held: bool,
    /// Those that are in force now, the oldest first.
    pub holds: Vec<Suspension>,
    /// Of its latest purge, once the decision had been made.
    pub state: Option<State>,
}

#[derive(Clone, Copy)]
pub enum Change<'a> {
    Add,
    /// Lifts the one with this id, which may be left out if there is just one.
    Lift(Option<&'a str>),
}

impl Change<'_> {
    /// Whether the ledger must be read first. A restore may have taken away the hold that is to be lifted, or the
    /// release of one that this change seems to repeat.
    fn needs_the_ledger(self, in_force: &[Suspension], decision: &Decision) -> bool {
        matches!(self, Self::Lift(_)) || repeats(in_force, decision)
    }
}

/// Takes effect at once, whether or not the ledger can be written.
pub async fn change_hold(
    deployment: &Deployment,
    lookup: &Lookup,
    change: Change<'_>,
    decision: &Decision,
) -> Result<Hold> {
    let tenant = lookup.key.to_string();
    let known = entries::history(&mut *deployment.begin().await?, &tenant).await?.holds();
    let has_read_ledger =
        change.needs_the_ledger(&known, decision) && succeeded_or_log(decisions::catch_up(deployment, &tenant).await);
    let of_request = lookup.request.as_ref().map(|request| &request.fingerprint);
    let fingerprint = lookup.row.as_ref().map(|row| &row.fingerprint).or(of_request).cloned().unwrap_or_default();
    let mut tx = deployment.begin().await?;
    standings::lock(&mut tx, &tenant).await?;
    let before = entries::history(&mut tx, &tenant).await?.holds();
    let kind = if matches!(change, Change::Add) { EntryKind::Held } else { EntryKind::Released };
    let entry = decisions::entry(deployment, kind, &tenant, &fingerprint, decision, settings::now(&mut tx).await?);
    record(&mut tx, entry, change, &before, has_read_ledger).await?;
    requests::recheck_now(&mut tx, Some(&tenant)).await?;
    let holds = entries::history(&mut tx, &tenant).await?.holds();
    let state = requests::latest(&mut tx, &tenant).await?.map(|request| request.state);
    tx.commit().await?;
    debts::pay_ledger(deployment, &tenant).await?;
    Ok(Hold { tenant, held: !holds.is_empty(), holds, state })
}

/// Returns the pauses that are in force afterwards.
pub async fn change_pause(deployment: &Deployment, change: Change<'_>, decision: &Decision) -> Result<Vec<Suspension>> {
    let known = entries::pauses(&mut *deployment.begin().await?).await?;
    let has_read_ledger =
        change.needs_the_ledger(&known, decision) && succeeded_or_log(decisions::catch_up_on_pauses(deployment).await);
    let mut tx = deployment.begin().await?;
    settings::lock(&mut tx).await?;
    let before = entries::pauses(&mut tx).await?;
    let kind = if matches!(change, Change::Add) { EntryKind::Paused } else { EntryKind::Resumed };
    let now = settings::now(&mut tx).await?;
    let entry = decisions::entry(deployment, kind, ALL_TENANTS, &Fingerprint::default(), decision, now);
    record(&mut tx, entry, change, &before, has_read_ledger).await?;
    requests::recheck_now(&mut tx, None).await?;
    let pauses = entries::pauses(&mut tx).await?;
    tx.commit().await?;
    debts::pay_ledger(deployment, ALL_TENANTS).await?;
    Ok(pauses)
}

/// Whether the same person has given the same reason for a hold or a pause that is in force.
fn repeats(in_force: &[Suspension], decision: &Decision) -> bool {
    in_force.iter().any(|earlier| earlier.decision == *decision)
}

fn succeeded_or_log(caught_up: Result<()>) -> bool {
    caught_up.inspect_err(|fault| tracing::info!(fault = fault.to_string(), "cannot read the ledger")).is_ok()
}

/// Records nothing for a call that is repeated: the same decision again, or a release with nothing to lift.
/// If the ledger was not read, the earlier hold may have a release there, so a repeat is recorded as a new hold.
async fn record(
    tx: &mut PgConnection,
    mut entry: Entry,
    change: Change<'_>,
    in_force: &[Suspension],
    has_read_ledger: bool,
) -> Result<()> {
    let noun = if entry.is_about_a_pause() { "pause" } else { "hold" };
    let all = || in_force.iter().map(Suspension::to_string).collect::<Vec<_>>().join("; ");
    entry.lifts = match (change, in_force) {
        (Change::Add, _) if has_read_ledger && repeats(in_force, &entry.decision) => {
            return Ok(());
        }
        (Change::Add, _) => None,
        (Change::Lift(None), []) => return Ok(()),
        (Change::Lift(None), [only]) => Some(only.id.clone()),
        (Change::Lift(None), _) => {
            return Err(Fault::blocked(format!(
                "there are several {noun}s, so give the id of the one to lift: {}",
                all()
            )));
        }
        (Change::Lift(Some(id)), _) if in_force.iter().any(|earlier| earlier.id == id) => Some(id.to_owned()),
        (Change::Lift(Some(_)), []) => return Err(Fault::blocked(format!("no {noun} is in force"))),
        (Change::Lift(Some(_)), _) => {
            return Err(Fault::blocked(format!("no {noun} with that id is in force; these are: {}", all())));
        }
    };
    let tenant = Some(entry.tenant.as_str()).filter(|_| !entry.is_about_a_pause());
    events::add_decision(tx, tenant, None, entry.kind.into(), &entry.decision).await?;
    decisions::record(tx, entry).await
}

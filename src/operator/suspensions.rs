//! Holds, which suspend the purge of one tenant, and pauses, which suspend all removal.
//!
//! Several may be in force at once, and each is lifted separately.

use serde::Serialize;
use sqlx::PgConnection;

use super::known_tenant::KnownTenant;
use crate::domain::entry::{ALL_TENANTS, Entry, EntryKind, Suspension};
use crate::domain::fault::{Fault, Result};
use crate::domain::request::{Decision, State};
use crate::domain::tenant::Fingerprint;
use crate::purge::{Deployment, decisions, deliveries};
use crate::store::{entries, requests, settings, standings};

#[derive(Serialize, utoipa::ToSchema)]
pub struct Hold {
    pub tenant: String,
    pub held: bool,
    /// The holds that are in force now, the oldest first.
    pub holds: Vec<Suspension>,
    /// The state of the tenant's latest purge, just after the decision.
    pub state: Option<State>,
}

#[derive(Clone, Copy)]
pub enum Change<'a> {
    Add,
    /// Lifts the hold or pause with this id. The id may be left out if just one is in force.
    Lift(Option<&'a str>),
}

impl Change<'_> {
    /// Whether the ledger must be read before this change. A restore may have lost the hold that is to be lifted. Or it
    /// may have lost a release, so that a new hold wrongly looks like a repeat of one in force.
    fn needs_the_ledger(self, in_force: &[Suspension], decision: &Decision) -> bool {
        matches!(self, Self::Lift(_)) || is_repeat(in_force, decision)
    }
}

/// The holds of one tenant, or the pauses, that are in force before a change.
struct InForce {
    all: Vec<Suspension>,
    /// False if the ledger was not read, in which case it may record that some of these have been lifted.
    agrees_with_ledger: bool,
}

/// Adds or lifts a hold. That takes effect at once, whether or not the ledger can be written.
pub async fn change_hold(
    deployment: &Deployment,
    known: &KnownTenant,
    change: Change<'_>,
    decision: &Decision,
) -> Result<Hold> {
    let tenant = known.key.to_string();
    let seen = entries::history(&mut *deployment.control.begin_checked().await?, &tenant).await?.holds();
    let agrees_with_ledger =
        change.needs_the_ledger(&seen, decision) && succeeded_or_log(decisions::catch_up(deployment, &tenant).await);
    let fingerprint = match (&known.row, &known.request) {
        (Some(row), _) => row.fingerprint.clone(),
        (None, Some(request)) => request.fingerprint.clone(),
        (None, None) => Fingerprint::default(),
    };
    let mut tx = deployment.control.begin_checked().await?;
    standings::lock(&mut tx, &tenant).await?;
    let before = InForce { all: entries::history(&mut tx, &tenant).await?.holds(), agrees_with_ledger };
    let kind = if matches!(change, Change::Add) { EntryKind::Held } else { EntryKind::Released };
    let now = settings::now(&mut tx).await?;
    let entry = decisions::entry(deployment.name(), kind, &tenant, &fingerprint, decision, now);
    record(&mut tx, entry, change, &before).await?;
    requests::recheck_now(&mut tx, Some(&tenant)).await?;
    let holds = entries::history(&mut tx, &tenant).await?.holds();
    let state = requests::latest(&mut tx, &tenant).await?.map(|request| request.state);
    tx.commit().await?;
    deliveries::deliver_ledger_entries(deployment, &tenant).await?;
    Ok(Hold { tenant, held: !holds.is_empty(), holds, state })
}

/// Adds or lifts a pause, and returns the pauses that are in force afterwards.
pub async fn change_pause(deployment: &Deployment, change: Change<'_>, decision: &Decision) -> Result<Vec<Suspension>> {
    let seen = entries::pauses(&mut *deployment.control.begin_checked().await?).await?;
    let agrees_with_ledger =
        change.needs_the_ledger(&seen, decision) && succeeded_or_log(decisions::catch_up_on_pauses(deployment).await);
    let mut tx = deployment.control.begin_checked().await?;
    settings::lock(&mut tx).await?;
    let before = InForce { all: entries::pauses(&mut tx).await?, agrees_with_ledger };
    let kind = if matches!(change, Change::Add) { EntryKind::Paused } else { EntryKind::Resumed };
    let now = settings::now(&mut tx).await?;
    let entry = decisions::entry(deployment.name(), kind, ALL_TENANTS, &Fingerprint::default(), decision, now);
    record(&mut tx, entry, change, &before).await?;
    requests::recheck_now(&mut tx, None).await?;
    let pauses = entries::pauses(&mut tx).await?;
    tx.commit().await?;
    deliveries::deliver_ledger_entries(deployment, ALL_TENANTS).await?;
    Ok(pauses)
}

/// Whether the same person has given the same reason for a hold or a pause that is in force.
fn is_repeat(in_force: &[Suspension], decision: &Decision) -> bool {
    in_force.iter().any(|earlier| earlier.decision == *decision)
}

fn succeeded_or_log(ledger_read: Result<()>) -> bool {
    ledger_read.inspect_err(|fault| tracing::info!(fault = fault.to_string(), "cannot read the ledger")).is_ok()
}

/// Records a change, unless the call is a repeat: the same decision again, or a release with nothing to lift.
async fn record(tx: &mut PgConnection, mut entry: Entry, change: Change<'_>, before: &InForce) -> Result<()> {
    match change {
        // A repeat is skipped only if the ledger was read. Otherwise the earlier hold may have been lifted, so a new
        // one is recorded.
        Change::Add if before.agrees_with_ledger && is_repeat(&before.all, &entry.decision) => return Ok(()),
        Change::Add => {}
        Change::Lift(None) if before.all.is_empty() => return Ok(()),
        Change::Lift(id) => {
            let noun = if entry.is_about_a_pause() { "pause" } else { "hold" };
            entry.lifts = Some(id_to_lift(id, &before.all, noun)?);
        }
    }
    decisions::add_event_for(tx, &entry).await?;
    decisions::record(tx, entry).await
}

fn id_to_lift(given: Option<&str>, in_force: &[Suspension], noun: &str) -> Result<String> {
    let all = in_force.iter().map(Suspension::to_string).collect::<Vec<_>>().join("; ");
    let problem = match (given, in_force) {
        (None, [only]) => return Ok(only.id.clone()),
        (Some(id), _) if in_force.iter().any(|earlier| earlier.id == id) => return Ok(id.to_owned()),
        (_, []) => format!("no {noun} is in force"),
        (None, _) => format!("there are several {noun}s, so give the id of the one to lift: {all}"),
        (Some(_), _) => format!("no {noun} with that id is in force; these are: {all}"),
    };
    Err(Fault::blocked(problem))
}

//! Handles a submitted form: checks the session and the confirmation, and carries the action out.

use axum::Form;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Redirect;
use futures_util::StreamExt;
use serde::Deserialize;

use super::forms::{Action, Target};
use super::layout::tenant_path;
use super::session::Session;
use super::{App, ErrorPage, Problem};
use crate::domain::fault::{self, Fault};
use crate::domain::request::{Decision, RequestOptions};
use crate::http::preflight_briefly;
use crate::operator::known_tenant::KnownTenant;
use crate::operator::reapply::{Outcome, Reapplication, Report};
use crate::operator::request;
use crate::operator::revoke::Revocation;
use crate::operator::suspensions::{self, Change};
use crate::operator::{dead_letters, retry};
use crate::store::entries;

/// The fields of a form that [`Action::form`] has rendered.
#[derive(Deserialize)]
pub struct Fields {
    #[serde(default)]
    csrf: String,
    action: Action,
    /// The [`Target::key`] of the form.
    target: String,
    reason: String,
    /// What the operator typed to confirm a destructive action.
    #[serde(default)]
    label: String,
    /// The names that a retry waives, separated by commas or spaces.
    #[serde(default)]
    waive: String,
    /// The [`Target::state`] when the form was shown.
    #[serde(default)]
    seen: String,
    /// The hold, pause or blocker that the operator chose.
    id: Option<String>,
}

impl Fields {
    /// Fails if the operator confirmed the action against a state other than the target's current one.
    fn require_unchanged(&self, current: &Target) -> Result<(), Problem> {
        if self.action.is_safe_on_a_stale_page() || self.seen == current.state {
            return Ok(());
        }
        let why = "Something has changed since this form was shown, so nothing was done. Reload the page.";
        Err(Problem::new(StatusCode::CONFLICT, why))
    }

    /// Fails if the action is destructive and the operator did not type `label`. White space is not compared exactly,
    /// because a browser collapses it.
    fn require_label(&self, label: &str) -> Result<(), Problem> {
        if !self.action.is_destructive() || self.label.split_whitespace().eq(label.split_whitespace()) {
            return Ok(());
        }
        Err(Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "That is not the tenant's label, so nothing was done."))
    }

    /// The change that a hold, release, pause or resume makes.
    fn change(&self) -> Change<'_> {
        if matches!(self.action, Action::Hold | Action::Pause) { Change::Add } else { Change::Lift(self.id.as_deref()) }
    }
}

/// Carries out the action, and redirects to the page that shows its result.
pub(super) async fn submit(
    session: Session,
    State(app): State<App>,
    Form(fields): Form<Fields>,
) -> Result<Redirect, ErrorPage> {
    session.verify_csrf(&fields.csrf)?;
    session.token.require_scope(fields.action.scope())?;
    let decision = session.token.decision(&fields.reason)?;
    match fields.action {
        Action::Pause | Action::Resume => {
            let pauses = entries::pauses(&mut *app.control.begin_checked().await?).await?;
            fields.require_unchanged(&Target::deployment(&pauses))?;
            suspensions::change_pause(&app, fields.change(), &decision).await?;
            Ok(Redirect::to("/"))
        }
        Action::Discard => {
            // No dead letter has the number 0, so a target that is not a number is reported as not found.
            dead_letters::discard(&app.control, fields.target.parse().unwrap_or(0), &decision).await?;
            Ok(Redirect::to("/dead-letters"))
        }
        _ => {
            act_on_tenant(&app, &fields, &decision).await?;
            Ok(Redirect::to(&tenant_path(&fields.target)))
        }
    }
}

async fn act_on_tenant(app: &App, fields: &Fields, decision: &Decision) -> Result<(), Problem> {
    let known = KnownTenant::of(app, &fields.target).await?;
    let target = Target::tenant(&mut *app.control.begin_checked().await?, &known).await?;
    fields.require_unchanged(&target)?;
    fields.require_label(&target.label)?;
    match fields.action {
        Action::Request | Action::Waive => {
            let row = known.row.as_ref().ok_or_else(|| app.tenants.unknown_tenant(&known.key))?;
            let terms = RequestOptions { after: app.limits().grace_period, with_parent: false };
            let waive = if fields.action == Action::Waive { fields.id.as_slice() } else { &[] };
            let request = request::submit(app, row, decision, terms, waive).await?;
            preflight_briefly(app, request).await?;
        }
        Action::Cancel => {
            let request = request::cancel(app, &known.key, decision).await?;
            request::require_cancelled(&request)?;
        }
        Action::Hold | Action::Release => {
            suspensions::change_hold(app, &known, fields.change(), decision).await?;
        }
        Action::Retry => {
            let waive: Vec<String> = fields.waive.replace(',', " ").split_whitespace().map(String::from).collect();
            retry::retry(app, &known.key, &app.full_plan().await?, &waive, decision).await?;
        }
        Action::Revoke => {
            Revocation::prepare(app, &fields.target).await?.apply(app, decision).await?;
        }
        Action::Reapply => reapply(app, &fields.target, decision).await?,
        // `submit` handles these, which concern no tenant.
        Action::Discard | Action::Pause | Action::Resume => {}
    }
    Ok(())
}

/// Repeats the purge of a tenant that a restore has brought back. Fails if no purge is started or scheduled.
async fn reapply(app: &App, tenant: &str, decision: &Decision) -> fault::Result<()> {
    let reapplication = Reapplication::prepare(app, &[tenant.to_owned()], Some(decision.clone())).await?;
    let mut reports: Vec<Report> = reapplication.reports().collect().await;
    match reports.pop() {
        Some(Report { request: None, outcome, detail, .. }) if outcome != Outcome::Scheduled => {
            Err(Fault::blocked(format!("Nothing was started: {outcome}. {}", detail.unwrap_or_default())))
        }
        _ => Ok(()),
    }
}

//! The operator's actions: their forms, and what each does.

use axum::Form;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Redirect;
use futures_util::StreamExt;
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::json;
use sqlx::PgConnection;

use super::layout::tenant_path;
use super::session::Session;
use super::{App, Problem, Refusal};
use crate::domain::entry::{Entry, EntryKind, Suspension};
use crate::domain::fault::{self, Fault};
use crate::domain::request::{Decision, Terms};
use crate::domain::text::digest;
use crate::operator::brakes::{self, Change};
use crate::operator::reapply::{Outcome, Reapplication};
use crate::operator::request::{self, Lookup};
use crate::operator::revoke::Revocation;
use crate::operator::{dead_letters, retry};
use crate::store::entries;
use crate::store::tokens::Scope;

#[derive(Clone, Copy, PartialEq, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    Request,
    Waive,
    Cancel,
    Hold,
    Release,
    Retry,
    Reapply,
    Revoke,
    Discard,
    Pause,
    Resume,
}

impl Action {
    fn scope(self) -> Scope {
        if matches!(self, Self::Request | Self::Cancel) { Scope::Request } else { Scope::Operate }
    }

    /// It sets removal going or cannot be taken back, so the tenant's label must be typed.
    fn is_destructive(self) -> bool {
        matches!(self, Self::Request | Self::Waive | Self::Release | Self::Retry | Self::Reapply | Self::Revoke)
    }

    /// It is safe whatever has happened since its form was shown.
    fn is_always_safe(self) -> bool {
        matches!(self, Self::Hold | Self::Pause | Self::Discard)
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Request => {
                ("Request a purge", "After the grace period, all of this tenant's data is removed for good.")
            }
            Self::Waive => ("Waive a blocker", "The purge may then complete without what this rule names."),
            Self::Cancel => ("Cancel", "The tenant stays."),
            Self::Hold => ("Hold", "Nothing more of this tenant is removed until the hold is released."),
            Self::Release => ("Release", "Once no hold is left, a purge that is due or under way goes on at once."),
            Self::Retry => ("Retry", "The purge goes on under today's configuration. Put its cause right first."),
            Self::Reapply => {
                ("Purge again", "What has come back is removed at once. A request that never started keeps its date.")
            }
            Self::Revoke => {
                ("Revoke the deletion", "For a tenant that was deleted by mistake and is restored on purpose.")
            }
            Self::Discard => ("Discard", "This only takes the letter off the list."),
            Self::Pause => ("Pause all removal", "The batches in hand finish, and no purge starts."),
            Self::Resume => ("Resume", "Once no pause is left, every purge that is due or under way goes on."),
        }
    }

    /// Nothing, if the session may not do it. `choices` are the ids and descriptions of what it could act on.
    pub fn form(self, session: &Session, target: &Target, choices: &[(String, String)]) -> Markup {
        let (name, effect) = self.words();
        html! { @if session.token.scopes.contains(&self.scope()) {
            details data-action=(self) {
                summary { (name) }
                form method="post" action="/act" {
                    (session.proof())
                    input type="hidden" name="action" value=(self);
                    input type="hidden" name="target" value=(target.key);
                    input type="hidden" name="seen" value=(target.state);
                    p { (effect) }
                    @if self == Self::Revoke { @for effect in &target.revoke_effects { p { (effect) } } }
                    @if !choices.is_empty() {
                        label { "Which" select name="id" { @for (id, what) in choices { option value=(id) { (what) } } } }
                    }
                    label { "Reason" input name="reason" required maxlength="500" autocomplete="off"; }
                    @if self == Self::Retry {
                        label { "To waive " span.quiet { "(only what the failure or a refusal says may be waived)" } input name="waive" autocomplete="off"; }
                    }
                    @if self.is_destructive() {
                        label { "Type " strong { (target.label) } " to confirm" input name="label" required autocomplete="off" autocapitalize="off"; }
                    }
                    button class=(if self.is_destructive() { "danger" } else { "primary" }) { (name) }
                }
            }
        } }
    }
}

/// What a page's forms act on.
#[derive(Default)]
pub struct Target {
    /// A tenant's key or a dead letter's number.
    pub key: String,
    pub label: String,
    /// A digest of the state that the page shows. A form that brings back another is refused.
    pub state: String,
    pub revoke_effects: Vec<String>,
}

impl Target {
    /// Its state changes with the tenant's row, its request, and each decision about it.
    pub async fn of(tx: &mut PgConnection, lookup: &Lookup) -> fault::Result<Self> {
        let key = lookup.key.to_string();
        let request = lookup.request.as_ref().map(|known| (known.id, known.state, known.job_id, &known.unconfirmed));
        let history = entries::history(tx, &key).await?;
        let is_decision =
            |entry: &&Entry| matches!(entry.kind, EntryKind::Held | EntryKind::Released | EntryKind::Revoked);
        let decisions: Vec<String> = history.0.iter().filter(is_decision).map(Entry::id).collect();
        let state = json!([lookup.row.as_ref().map(|row| &row.fingerprint), request, decisions]);
        Ok(Self { key, label: lookup.label(), state: digest(state.to_string()), revoke_effects: Vec::new() })
    }
}

pub fn state_of_pauses(pauses: &[Suspension]) -> String {
    digest(json!(pauses).to_string())
}

pub fn choices_among(suspensions: &[Suspension]) -> Vec<(String, String)> {
    suspensions.iter().map(|suspension| (suspension.id.clone(), suspension.to_string())).collect()
}

#[derive(Deserialize)]
pub struct Fields {
    #[serde(default)]
    csrf: String,
    action: Action,
    target: String,
    reason: String,
    #[serde(default)]
    label: String,
    #[serde(default)]
    waive: String,
    #[serde(default)]
    seen: String,
    id: Option<String>,
}

impl Fields {
    fn require_state(&self, now: &str) -> Result<(), Refusal> {
        if self.action.is_always_safe() || self.seen == now {
            return Ok(());
        }
        let why =
            "Something has changed since this form was shown, so nothing was done. Reload the page, and look again.";
        Err(Problem::new(StatusCode::CONFLICT, why).into())
    }

    fn change(&self) -> Change<'_> {
        if matches!(self.action, Action::Hold | Action::Pause) { Change::Add } else { Change::Lift(self.id.as_deref()) }
    }
}

pub(super) async fn act(
    session: Session,
    State(app): State<App>,
    Form(fields): Form<Fields>,
) -> Result<Redirect, Refusal> {
    session.check(&fields.csrf)?;
    session.token.require(fields.action.scope())?;
    let decision = session.token.decides(&fields.reason)?;
    let path = match fields.action {
        Action::Pause | Action::Resume => {
            fields.require_state(&state_of_pauses(&entries::pauses(&mut *app.begin().await?).await?))?;
            brakes::change_pause(&app, fields.change(), &decision).await.map(|_| "/".to_owned())?
        }
        Action::Discard => dead_letters::discard(&app, fields.target.parse().unwrap_or(0), &decision)
            .await
            .map(|_| "/dead-letters".to_owned())?,
        _ => on_tenant(&app, &fields, &decision).await.map(|()| tenant_path(&fields.target))?,
    };
    Ok(Redirect::to(&path))
}

async fn on_tenant(app: &App, fields: &Fields, decision: &Decision) -> Result<(), Refusal> {
    let lookup = Lookup::of(app, &fields.target).await?;
    fields.require_state(&Target::of(&mut *app.begin().await?, &lookup).await?.state)?;
    let words = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
    if fields.action.is_destructive() && words(&fields.label) != words(&lookup.label()) {
        return Err(Problem::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            "That is not the tenant's label, so nothing was done.",
        )
        .into());
    }
    match fields.action {
        Action::Request | Action::Waive => {
            let row = lookup.row.as_ref().ok_or_else(|| app.tenants.unknown_tenant(&lookup.key))?;
            let terms = Terms { after: app.limits().grace_period, with_parent: false };
            let waive = if fields.action == Action::Waive { fields.id.as_slice() } else { &[] };
            crate::http::preflight_briefly(app, request::submit(app, row, decision, terms, waive).await?).await?;
        }
        Action::Cancel => request::require_cancelled(&request::cancel(app, &lookup.key, decision).await?)?,
        Action::Hold | Action::Release => _ = brakes::change_hold(app, &lookup, fields.change(), decision).await?,
        Action::Retry => {
            _ = retry::retry(
                app,
                &lookup.key,
                &app.full_plan().await?,
                &words(&fields.waive.replace(',', " ")),
                decision,
            )
            .await?
        }
        Action::Revoke => _ = Revocation::prepare(app, &fields.target).await?.apply(app, decision).await?,
        Action::Reapply => {
            let reapplication =
                Reapplication::prepare(app, std::slice::from_ref(&fields.target), Some(decision.clone())).await?;
            if let Some(report) = reapplication
                .reports()
                .collect::<Vec<_>>()
                .await
                .pop()
                .filter(|report| report.request.is_none() && report.outcome != Outcome::Scheduled)
            {
                return Err(Fault::blocked(format!(
                    "Nothing was started: {}. {}",
                    report.outcome,
                    report.detail.unwrap_or_default()
                ))
                .into());
            }
        }
        Action::Discard | Action::Pause | Action::Resume => {}
    }
    Ok(())
}

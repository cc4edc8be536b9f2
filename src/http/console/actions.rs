//! The operator's actions: their forms, and what each does.

use axum::Form;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Redirect;
use futures_util::StreamExt;
use maud::{Markup, html};
use serde::Deserialize;

use super::layout::tenant_path;
use super::session::Session;
use super::{App, Problem, Refusal};
use crate::domain::fault::Fault;
use crate::domain::request::{Decision, Terms};
use crate::operator::reapply::Reapplication;
use crate::operator::request::{self, Lookup};
use crate::operator::{brakes, dead_letters, retry, standing};
use crate::store::tokens::Scope;

#[derive(Clone, Copy, PartialEq, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    Request,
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

    /// It sets removal going, so the tenant's label must be typed.
    fn is_destructive(self) -> bool {
        matches!(self, Self::Request | Self::Release | Self::Retry | Self::Reapply)
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Request => {
                ("Request a purge", "After the grace period, all of this tenant's data is removed for good.")
            }
            Self::Cancel => ("Cancel", "The tenant stays."),
            Self::Hold => ("Hold", "Nothing more of this tenant is removed until the hold is released."),
            Self::Release => ("Release", "A purge that is due or under way goes on at once."),
            Self::Retry => ("Retry", "The purge goes on under today's configuration. Put its cause right first."),
            Self::Reapply => ("Purge again", "What has come back is removed at once, with no grace period."),
            Self::Revoke => {
                ("Revoke the deletion", "For a tenant that was deleted by mistake and is restored on purpose.")
            }
            Self::Discard => ("Discard", "This only takes the letter off the list."),
            Self::Pause => ("Pause all removal", "The batches in hand finish, and no purge starts."),
            Self::Resume => ("Resume", "Every purge that is due or under way goes on."),
        }
    }

    /// Nothing, if the session may not do it. `target` is a tenant's key or a dead letter's number.
    pub fn form(self, session: &Session, target: &str, label: &str) -> Markup {
        let (name, effect) = self.words();
        html! { @if session.token.scopes.contains(&self.scope()) {
            details data-action=(self) {
                summary { (name) }
                form method="post" action="/act" {
                    (session.proof())
                    input type="hidden" name="action" value=(self);
                    input type="hidden" name="target" value=(target);
                    p { (effect) }
                    label { "Reason" input name="reason" required maxlength="500" autocomplete="off"; }
                    @if self == Self::Retry {
                        label { "Participants to waive " span.quiet { "(only those that have left the configuration)" } input name="waive" autocomplete="off"; }
                    }
                    @if self.is_destructive() {
                        label { "Type " strong { (label) } " to confirm" input name="label" required autocomplete="off" autocapitalize="off"; }
                    }
                    button class=(if self.is_destructive() { "danger" } else { "primary" }) { (name) }
                }
            }
        } }
    }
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
            brakes::set_pause(&app, fields.action == Action::Pause, &decision).await.map(|()| "/".to_owned())?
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
    let words = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
    if fields.action.is_destructive() && words(&fields.label) != words(&lookup.label()) {
        return Err(Problem::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            "That is not the tenant's label, so nothing was done.",
        )
        .into());
    }
    match fields.action {
        Action::Request => {
            let row = lookup.row.as_ref().ok_or_else(|| app.tenants.unknown(&lookup.key))?;
            request::submit(app, row, decision, Terms { after: app.limits().grace_period, with_parent: false }).await?;
        }
        Action::Cancel => request::require_cancelled(&request::cancel(app, &lookup.key, decision).await?)?,
        Action::Hold | Action::Release => {
            _ = brakes::set_hold(app, &lookup, fields.action == Action::Hold, decision).await?
        }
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
        Action::Revoke => _ = standing::revoke(app, &fields.target, decision).await?,
        Action::Reapply => {
            let reapplication =
                Reapplication::prepare(app, std::slice::from_ref(&fields.target), Some(decision.clone())).await?;
            if let Some(report) =
                reapplication.reports().collect::<Vec<_>>().await.pop().filter(|report| report.request.is_none())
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

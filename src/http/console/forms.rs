//! The actions that the console offers, and the form for each. `actions` handles a submitted form.

use maud::{Markup, html};
use serde::Deserialize;
use serde_json::json;
use sqlx::PgConnection;

use super::session::Session;
use crate::domain::entry::{Entry, EntryKind, Suspension};
use crate::domain::fault::Result;
use crate::domain::text::digest;
use crate::operator::known_tenant::KnownTenant;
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
    /// The scope that a token needs for this action.
    pub fn scope(self) -> Scope {
        if matches!(self, Self::Request | Self::Cancel) { Scope::Request } else { Scope::Operate }
    }

    /// Whether the action leads to removal or cannot be undone. The operator must then type the tenant's label.
    pub fn is_destructive(self) -> bool {
        matches!(self, Self::Request | Self::Waive | Self::Release | Self::Retry | Self::Reapply | Self::Revoke)
    }

    /// Whether the action is safe even if the state has changed since its form was shown.
    pub fn is_safe_on_a_stale_page(self) -> bool {
        matches!(self, Self::Hold | Self::Pause | Self::Discard)
    }

    fn title(self) -> &'static str {
        match self {
            Self::Request => "Request a purge",
            Self::Waive => "Waive a blocker",
            Self::Cancel => "Cancel",
            Self::Hold => "Hold",
            Self::Release => "Release",
            Self::Retry => "Retry",
            Self::Reapply => "Purge again",
            Self::Revoke => "Revoke the deletion",
            Self::Discard => "Discard",
            Self::Pause => "Pause all removal",
            Self::Resume => "Resume",
        }
    }

    fn explanation(self) -> &'static str {
        match self {
            Self::Request => "After the grace period, all of this tenant's data is removed permanently.",
            Self::Waive => "The purge can then complete without removing the data that this blocker is about.",
            Self::Cancel => "The scheduled purge does not run, and the tenant keeps its data.",
            Self::Hold => "No more of this tenant's data is removed until the hold is released.",
            Self::Release => "Once no hold is left, a purge that is due or has started continues immediately.",
            Self::Retry => "The purge continues with the current configuration. Fix the cause of the failure first.",
            Self::Reapply => {
                "The data that has come back is removed immediately. A purge that never started keeps its due date."
            }
            Self::Revoke => "Use this for a tenant that was deleted by mistake, and that you restore on purpose.",
            Self::Discard => "This only removes the dead letter from the list. A failed purge stays failed.",
            Self::Pause => "The running batches finish. After that nothing is removed, and no purge starts.",
            Self::Resume => "Once no pause is left, every purge that is due or has started continues.",
        }
    }

    /// Renders the action's form, or nothing if the session lacks the scope for it.
    pub fn form(self, session: &Session, target: &Target, choices: &[Choice]) -> Markup {
        if !session.token.scopes.contains(&self.scope()) {
            return html! {};
        }
        html! {
            details data-action=(self) {
                summary { (self.title()) }
                form method="post" action="/act" {
                    (session.csrf_field())
                    input type="hidden" name="action" value=(self);
                    input type="hidden" name="target" value=(target.key);
                    input type="hidden" name="seen" value=(target.state);
                    p { (self.explanation()) }
                    @if self == Self::Revoke {
                        @for effect in &target.revoke_effects { p { (effect) } }
                    }
                    @if !choices.is_empty() {
                        label {
                            "Which one"
                            select name="id" {
                                @for choice in choices { option value=(choice.id) { (choice.description) } }
                            }
                        }
                    }
                    label { "Reason" input name="reason" required maxlength="500" autocomplete="off"; }
                    @if self == Self::Retry {
                        label {
                            "Names to waive "
                            span.quiet { "(leave empty, unless an error message has offered a waiver)" }
                            input name="waive" autocomplete="off";
                        }
                    }
                    @if self.is_destructive() {
                        label {
                            "Type " strong { (target.label) } " to confirm"
                            input name="label" required autocomplete="off" autocapitalize="off";
                        }
                    }
                    button class=(if self.is_destructive() { "danger" } else { "primary" }) { (self.title()) }
                }
            }
        }
    }
}

/// What a page's forms act on.
#[derive(Default)]
pub struct Target {
    /// A tenant's key or a dead letter's number. It is empty for pauses.
    pub key: String,
    /// What the operator types to confirm a destructive action.
    pub label: String,
    /// A digest of the state that the page shows. The form sends it back as `seen`, and is refused if the state has
    /// changed since.
    pub state: String,
    /// Sentences that say what revoking the tenant's deletion would do.
    pub revoke_effects: Vec<String>,
}

impl Target {
    /// Makes the target for a tenant's forms. Its state covers the row's fingerprint, the latest request, and every
    /// hold, release and revocation.
    pub async fn tenant(tx: &mut PgConnection, known: &KnownTenant) -> Result<Self> {
        let key = known.key.to_string();
        let fingerprint = known.row.as_ref().map(|row| &row.fingerprint);
        let request = known.request.as_ref().map(|last| (last.id, last.state, last.job_id, &last.unconfirmed));
        let history = entries::history(tx, &key).await?;
        let is_decision =
            |entry: &&Entry| matches!(entry.kind, EntryKind::Held | EntryKind::Released | EntryKind::Revoked);
        let decisions: Vec<String> = history.0.iter().filter(is_decision).map(Entry::id).collect();
        let state = digest(json!([fingerprint, request, decisions]).to_string());
        Ok(Self { key, label: known.label(), state, revoke_effects: Vec::new() })
    }

    /// Makes the target for the forms that pause and resume. Its state covers the pauses that are in force.
    pub fn deployment(pauses: &[Suspension]) -> Self {
        Self { state: digest(json!(pauses).to_string()), ..Self::default() }
    }

    pub fn dead_letter(id: i64) -> Self {
        Self { key: id.to_string(), ..Self::default() }
    }
}

/// One of the holds, pauses or blockers among which a form lets the operator choose.
pub struct Choice {
    pub id: String,
    pub description: String,
}

impl Choice {
    /// Returns one choice for each hold or pause.
    pub fn from_suspensions(suspensions: &[Suspension]) -> Vec<Self> {
        let choice = |suspension: &Suspension| Self { id: suspension.id.clone(), description: suspension.to_string() };
        suspensions.iter().map(choice).collect()
    }
}

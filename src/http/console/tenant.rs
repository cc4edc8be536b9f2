//! One tenant's page: its purge's steps, failure, counts and timeline, and the actions that apply to it.

use axum::extract::{Query, State};
use axum::http::HeaderMap;
use indicatif::HumanCount;
use maud::{Markup, html};

use super::forms::{Action, Choice, Target};
use super::layout::{self, badge, path_with_key, time};
use super::session::Session;
use super::{App, Page, TenantQuery};
use crate::domain::blocker::Blocker;
use crate::domain::counts::Totals;
use crate::domain::entry::Suspension;
use crate::domain::fault::Result;
use crate::domain::request::{Standing, State as RequestState};
use crate::domain::step::Step;
use crate::domain::text::list;
use crate::operator::known_tenant::KnownTenant;
use crate::operator::revoke::Revocation;
use crate::operator::status::{self, Status};
use crate::purge::{ControlSchema, gate};
use crate::store::events::{self, Event};
use crate::store::{entries, requests};

const EVENTS_SHOWN: i64 = 100;

/// All that the page shows about a tenant.
struct TenantView {
    target: Target,
    standing: Option<Standing>,
    has_row: bool,
    /// The tenant was deleted, and a restore has brought its row back.
    is_restored: bool,
    has_receipt: bool,
    holds: Vec<Suspension>,
    /// The status of the latest purge, if one has been requested.
    status: Option<Status>,
    timeline: Vec<Event>,
}

impl TenantView {
    async fn read(app: &App, typed_key: &str, headers: &HeaderMap) -> Result<Self> {
        let known = KnownTenant::of(app, typed_key).await?;
        let key = known.key.to_string();
        let has_row = known.row.is_some();
        let mut tx = app.control.begin_checked().await?;
        let history = entries::history(&mut tx, &key).await?;
        let standing = gate::standing(&app.tenants, &mut tx, &known.key, &history, ControlSchema::Installed).await?;
        // The second condition covers a restored row that the watcher has not noticed yet. A row that the purge left
        // in place for retained records is not a restored one.
        let is_restored = entries::is_restored(&mut tx, &key).await?
            || (standing == Some(Standing::Deleted) && has_row && !requests::keeps_row(&mut tx, &key).await?);
        let timeline = events::page(&mut tx, Some(&key), i64::MAX, EVENTS_SHOWN).await?;
        let mut target = Target::tenant(&mut tx, &known).await?;
        if let Ok(revocation) = Revocation::read(app, &mut tx, known.key.clone()).await {
            target.revoke_effects = revocation.effects();
        }
        drop(tx);
        let status = match known.request {
            // `console.js` refreshes the page every second or two, which is too often to query a blocker's rows.
            Some(request) if headers.contains_key("x-refresh") => Some(status::of_one(&app.control, request).await?),
            Some(request) => Some(status::with_live_blockers(app, request).await?),
            None => None,
        };
        let has_receipt = history.0.iter().any(|entry| entry.receipt.is_some());
        Ok(Self { target, standing, has_row, is_restored, has_receipt, holds: history.holds(), status, timeline })
    }

    fn blockers(&self) -> &[Blocker] {
        self.status.as_ref().map_or(&[], |status| &status.blockers)
    }

    /// The actions that make sense in the tenant's current state.
    fn actions(&self) -> Vec<Action> {
        let state = self.status.as_ref().map(|status| status.state);
        let is_deleted = self.standing == Some(Standing::Deleted);
        let is_unconfirmed = self.status.as_ref().is_some_and(|status| status.unconfirmed);
        let can_reapply_or_revoke = is_deleted || self.is_restored || is_unconfirmed;
        let candidates = [
            (Action::Request, self.standing == Some(Standing::Active)),
            (Action::Cancel, state == Some(RequestState::Scheduled) && !is_deleted),
            (Action::Waive, !self.choices(Action::Waive).is_empty()),
            (Action::Retry, state == Some(RequestState::Failed)),
            (Action::Hold, self.has_row || state.is_some_and(RequestState::is_open)),
            (Action::Release, !self.holds.is_empty()),
            (Action::Reapply, can_reapply_or_revoke),
            (Action::Revoke, can_reapply_or_revoke),
        ];
        candidates.into_iter().filter(|(_, applies)| *applies).map(|(action, _)| action).collect()
    }

    /// What the action's form lets the operator choose among.
    fn choices(&self, action: Action) -> Vec<Choice> {
        match action {
            Action::Release => Choice::from_suspensions(&self.holds),
            Action::Waive => {
                let waivers = self.blockers().iter().filter_map(|blocker| blocker.waiver.as_ref());
                waivers.map(|name| Choice { id: name.clone(), description: name.clone() }).collect()
            }
            _ => Vec::new(),
        }
    }
}

pub(super) async fn page(
    session: Session,
    State(app): State<App>,
    headers: HeaderMap,
    Query(query): Query<TenantQuery>,
) -> Page {
    let view = TenantView::read(&app, &query.key, &headers).await?;
    let Target { key, label, state, .. } = &view.target;
    let actions = view.actions();
    let body = html! {
        #summary.stack data-live {
            .title {
                h1 { "Tenant " (key) @if label != key { " · " (label) } }
                span { @if let Some(standing) = view.standing { "Standing " (badge(standing)) } }
            }
            @if view.is_restored { p.alert { "This tenant was deleted, but its row is back." } }
            @if view.has_receipt {
                p {
                    "Receipt: " a href=(path_with_key("/receipt", key)) { "to print" } ", or "
                    a href=(path_with_key("/receipt.json", key)) { "as JSON" }
                }
            }
            @for hold in &view.holds { p.notice { "Held " (hold) } }
            @if let Some(status) = &view.status { (purge_card(status, &app.own_plan.steps(), &view.holds)) }
        }
        @if !view.blockers().is_empty() { (blockers_card(view.blockers())) }
        #actions.actions data-state={ (state) (list(&actions)) } {
            @for action in &actions { (action.form(&session, &view.target, &view.choices(*action))) }
        }
        #details.columns data-live {
            (removed_card(view.status.as_ref().map_or(&Totals::default(), |status| &status.removed)))
            (timeline_card(&view.timeline))
        }
    };
    Ok(layout::page(&session, &format!("Tenant {key}"), body))
}

fn purge_card(status: &Status, steps: &[Step], holds: &[Suspension]) -> Markup {
    html! {
        section.card {
            h2 {
                "Purge " span #state { (badge(status.state)) }
                @if let Some(round @ 2..) = status.round { " round " (round) }
            }
            @if let Some(failure) = &status.failure { p.alert { (failure.summary) } }
            p { "Requested by " (status.requested_by) " on " (time(&status.requested_at)) ": " (status.reason) }
            @if status.state == RequestState::Scheduled { p { "Starts " (time(&status.due_at)) "." } }
            @if status.state != RequestState::Cancelled { (step_list(status, steps)) }
            @if !status.spared.is_empty() { p.notice { "Spared, because others use it too: " (status.spared) } }
            @for waiver in &status.waived {
                p.notice { "Waived: " (waiver.name()) ", by " (waiver.by) ": " (waiver.reason) }
            }
            @for record in &status.retained { p.notice { "Retained: " (record) } }
            @if let Some(pace) = status.pace() {
                p { (pace) @if let Some(why) = &status.slowed { ". Slowed by: " (why) } }
            }
            // The holds are shown above the card, and the reason for waiting would repeat them.
            @if holds.is_empty() {
                @if let Some(why) = &status.waiting { p.notice { "Waiting: " (why) } }
            }
            @for delivery in &status.owed {
                p.notice {
                    "Pending delivery: " (delivery.what)
                    @if let Some(fault) = &delivery.last_fault { " (" (fault) ")" }
                }
            }
        }
    }
}

/// Shows each step of the purge as done, running, waiting, failed or not started.
fn step_list(status: &Status, steps: &[Step]) -> Markup {
    let failed_step = status.failure.as_ref().and_then(|failure| failure.step.as_ref());
    let current_step = status.step.as_ref().or(failed_step);
    let current_position = steps.iter().position(|step| Some(step) == current_step);
    let class_and_caption = |position: usize| match (status.state, current_position) {
        (RequestState::Completed, _) => ("completed", "done"),
        (_, Some(current)) if position < current => ("completed", "done"),
        _ if Some(position) != current_position => ("", "not started"),
        (RequestState::Failed, _) => ("failed", "failed"),
        _ if status.waiting.is_some() => ("executing", "waiting"),
        _ => ("executing", "running"),
    };
    html! {
        ol.steps aria-label="Steps" {
            @for (position, step) in steps.iter().enumerate() {
                @let (class, caption) = class_and_caption(position);
                li class=(class) { (step) small { (caption) } }
            }
        }
    }
}

fn blockers_card(blockers: &[Blocker]) -> Markup {
    html! {
        section #blockers.card {
            h2 { "Blockers, when this page was loaded" }
            @for blocker in blockers {
                p.alert { (blocker) }
                @if !blocker.keys.is_empty() { p { "Such as: " (blocker.keys.join("; ")) } }
                @if let Some(query) = &blocker.query { p { code { (query) } } }
            }
        }
    }
}

fn removed_card(removed: &Totals) -> Markup {
    html! {
        section.card {
            h2 { "Removed" }
            @if removed.is_empty() {
                p.quiet { "Nothing." }
            } @else {
                table {
                    thead { tr { th { "Participant" } th { "Resource" } th.number { "Count" } } }
                    tbody {
                        @for (participant, counts) in removed.iter() {
                            @for (resource, count) in counts.iter() {
                                tr { td { (participant) } td { (resource) } td.number { (HumanCount(count)) } }
                            }
                        }
                    }
                }
            }
        }
    }
}

fn timeline_card(events: &[Event]) -> Markup {
    html! {
        section.card {
            h2 { "Timeline" }
            @if events.is_empty() { p.quiet { "Nothing has happened." } }
            ol.timeline {
                @for event in events {
                    li {
                        (time(&event.at)) strong { (event.kind) } " " (event.message)
                        @if let Some(actor) = &event.actor { span.quiet { ", by " (actor) } }
                    }
                }
            }
        }
    }
}

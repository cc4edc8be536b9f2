//! One tenant: its purge's steps, counts, timeline and failure, and what can be done about it.

use axum::extract::{Query, State};
use axum::http::HeaderMap;
use indicatif::HumanCount;
use maud::{Markup, html};

use super::actions::{Action, Target, choices_among};
use super::layout::{self, badge, time};
use super::session::Session;
use super::{App, Page};
use crate::domain::blocker::Blocker;
use crate::domain::request::{Standing, State as RequestState};
use crate::domain::step::Step;
use crate::operator::request::Lookup;
use crate::operator::revoke::Revocation;
use crate::operator::status::{self, Status};
use crate::purge::gate;
use crate::store::{entries, events, requests};

const EVENTS_SHOWN: i64 = 100;

#[derive(serde::Deserialize)]
pub struct Key {
    pub key: String,
}

pub(super) async fn page(
    session: Session,
    State(app): State<App>,
    headers: HeaderMap,
    Query(Key { key }): Query<Key>,
) -> Page {
    let lookup = Lookup::of(&app, &key).await?;
    let (key, label, mut tx) = (lookup.key.to_string(), lookup.label(), app.begin().await?);
    let history = entries::history(&mut tx, &key).await?;
    let standing = gate::standing(&app, &mut tx, &lookup.key, &history, true).await?;
    let is_deleted = standing == Some(Standing::Deleted);
    let is_back = entries::is_restored(&mut tx, &key).await?
        || (is_deleted && lookup.row.is_some() && !requests::keeps_row(&mut tx, &key).await?);
    let timeline = events::page(&mut tx, Some(&key), i64::MAX, EVENTS_SHOWN).await?;
    let mut target = Target::of(&mut tx, &lookup).await?;
    if let Ok(revocation) = Revocation::read(&app, &mut tx, lookup.key.clone()).await {
        target.revoke_effects = revocation.effects();
    }
    drop(tx);
    // The page's script asks every second or two, which is too often to read a blocker's rows.
    let status = match lookup.request.clone() {
        Some(request) if headers.contains_key("x-refresh") => Some(status::of_one(&app, request).await?),
        Some(request) => Some(status::with_live_blockers(&app, request).await?),
        None => None,
    };
    let (state, holds) = (status.as_ref().map(|status| status.state), history.holds());
    let blockers = status.as_ref().map_or(&[][..], |status| &status.blockers);
    let waivable: Vec<(String, String)> =
        blockers.iter().filter_map(|blocker| blocker.waiver.clone()).map(|name| (name.clone(), name)).collect();
    let is_in_doubt = is_deleted || is_back || status.as_ref().is_some_and(|status| status.unconfirmed);
    let offered = [
        (Action::Request, standing == Some(Standing::Active)),
        (Action::Cancel, state == Some(RequestState::Scheduled) && !is_deleted),
        (Action::Waive, !waivable.is_empty()),
        (Action::Retry, state == Some(RequestState::Failed)),
        (Action::Hold, lookup.row.is_some() || state.is_some_and(RequestState::is_open)),
        (Action::Release, !holds.is_empty()),
        (Action::Reapply, is_in_doubt),
        (Action::Revoke, is_in_doubt),
    ];
    let offered: Vec<Action> = offered.into_iter().filter(|(_, fits)| *fits).map(|(action, _)| action).collect();
    let choices = |action: &Action| match action {
        Action::Release => choices_among(&holds),
        Action::Waive => waivable.clone(),
        _ => Vec::new(),
    };
    let body = html! {
        #summary.stack data-live {
            .title {
                h1 { "Tenant " (key) @if label != key { " · " (label) } }
                span { @if let Some(standing) = standing { "Standing " (badge(standing)) } }
            }
            @if is_back { p.alert { "This tenant was deleted, and its row is back." } }
            @if history.0.iter().any(|entry| entry.receipt.is_some()) { p {
                "Receipt: " a href=(layout::about("/receipt", &key)) { "to print" } ", or "
                a href=(layout::about("/receipt.json", &key)) { "as JSON" }
            } }
            @for hold in &holds { p.notice { "Held " (hold) } }
            @if let Some(status) = &status { (summary(status, &app.own_plan.steps(), !holds.is_empty())) }
        }
        @if !blockers.is_empty() { (blocker_rows(blockers)) }
        #actions.actions data-state={ (target.state) (crate::domain::text::list(&offered)) } {
            @for action in &offered { (action.form(&session, &target, &choices(action))) }
        }
        #details.columns data-live {
            section.card {
                h2 { "Removed" }
                @match status.as_ref().map(|status| &status.removed).filter(|removed| !removed.is_empty()) {
                    None => p.quiet { "Nothing." },
                    Some(removed) => table {
                        thead { tr { th { "Participant" } th { "Resource" } th.number { "Count" } } }
                        tbody { @for (participant, counts) in removed.iter() { @for (resource, count) in counts.iter() {
                            tr { td { (participant) } td { (resource) } td.number { (HumanCount(count)) } }
                        } } }
                    },
                }
            }
            section.card {
                h2 { "Timeline" }
                @if timeline.is_empty() { p.quiet { "Nothing has happened." } }
                ol.timeline { @for event in &timeline { li {
                    (time(&event.at)) strong { (event.kind) } " " (event.message)
                    @if let Some(actor) = &event.actor { span.quiet { ", by " (actor) } }
                } } }
            }
        }
    };
    Ok(layout::page(&session, &format!("Tenant {key}"), body))
}

fn blocker_rows(blockers: &[Blocker]) -> Markup {
    html! {
        section #blockers.card {
            h2 { "Blockers, as of loading this page" }
            @for blocker in blockers {
                p.alert { (blocker) }
                @if !blocker.keys.is_empty() { p { "Such as: " (blocker.keys.join("; ")) } }
                @if let Some(query) = &blocker.query { p { code { (query) } } }
            }
        }
    }
}

fn summary(status: &Status, steps: &[Step], is_held: bool) -> Markup {
    let at = status.step.as_ref().or(status.failure.as_ref().and_then(|failure| failure.step.as_ref()));
    let at = steps.iter().position(|step| Some(step) == at);
    let mark = |position: usize| match (status.state, at) {
        (RequestState::Completed, _) => ("completed", "done"),
        (_, Some(at)) if position < at => ("completed", "done"),
        (RequestState::Failed, Some(at)) if position == at => ("failed", "failed"),
        (_, Some(at)) if position == at => ("executing", if status.waiting.is_some() { "waiting" } else { "running" }),
        _ => ("", "not started"),
    };
    html! {
        section.card {
            h2 { "Purge " span #state { (badge(status.state)) } @if let Some(round @ 2..) = status.round { " round " (round) } }
            p { "Requested by " (status.requested_by) " on " (time(&status.requested_at)) ": " (status.reason) }
            @if status.state == RequestState::Scheduled { p { "Starts " (time(&status.due_at)) "." } }
            @if status.state != RequestState::Cancelled {
                ol.steps aria-label="Steps" { @for (position, step) in steps.iter().enumerate() {
                    li class=(mark(position).0) { (step) small { (mark(position).1) } }
                } }
            }
            @if !status.spared.is_empty() { p.notice { "Spared, because others use it too: " (status.spared) } }
            @for waiver in &status.waived { p.notice { "Waived: " (waiver.name()) ", by " (waiver.by) ": " (waiver.reason) } }
            @for record in &status.retained { p.notice { "Retained: " (record) } }
            @if let Some(failure) = &status.failure { p.alert { (failure.summary) } }
            @if let Some(pace) = status.pace() { p { (pace) @if let Some(why) = &status.slowed { ". Slowed by: " (why) } } }
            @if let Some(why) = status.waiting.as_ref().filter(|_| !is_held) { p.notice { "Waiting: " (why) } }
            @for debt in &status.owed { p.notice { "Still owed: " (debt.what) @if let Some(fault) = &debt.last_fault { " (" (fault) ")" } } }
        }
    }
}

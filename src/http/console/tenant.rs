//! One tenant: its purge's steps, counts, timeline and failure, and what can be done about it.

use axum::extract::{Query, State};
use indicatif::HumanCount;
use maud::{Markup, html};

use super::actions::Action;
use super::layout::{self, badge, time};
use super::session::Session;
use super::{App, Page};
use crate::domain::request::{Standing, State as RequestState};
use crate::domain::step::Step;
use crate::operator::request::Lookup;
use crate::operator::status::{self, Status};
use crate::purge::gate;
use crate::store::{entries, events, requests};

const EVENTS_SHOWN: i64 = 100;

#[derive(serde::Deserialize)]
pub struct Key {
    pub key: String,
}

pub(super) async fn page(session: Session, State(app): State<App>, Query(Key { key }): Query<Key>) -> Page {
    let lookup = Lookup::of(&app, &key).await?;
    let (key, label, mut tx) = (lookup.key.to_string(), lookup.label(), app.begin().await?);
    let history = entries::history(&mut tx, &key).await?;
    let standing = gate::standing(&app, &mut tx, &lookup.key, &history, true).await?;
    let is_back =
        standing == Some(Standing::Deleted) && lookup.row.is_some() && !requests::keeps_row(&mut tx, &key).await?;
    let timeline = events::page(&mut tx, Some(&key), i64::MAX, EVENTS_SHOWN).await?;
    let status = status::of(&mut tx, lookup.request.into_iter().collect()).await?.pop();
    let (state, hold) = (status.as_ref().map(|status| status.state), history.hold());
    let offered = [
        (Action::Request, standing == Some(Standing::Active)),
        (Action::Cancel, state == Some(RequestState::Scheduled)),
        (Action::Retry, state == Some(RequestState::Failed)),
        (Action::Hold, hold.is_none() && (lookup.row.is_some() || state.is_some_and(RequestState::is_open))),
        (Action::Release, hold.is_some()),
        (Action::Reapply, standing == Some(Standing::Deleted)),
        (Action::Revoke, standing == Some(Standing::Deleted)),
    ];
    let offered: Vec<Action> = offered.into_iter().filter(|(_, fits)| *fits).map(|(action, _)| action).collect();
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
            @if let Some(hold) = hold { p.notice { "Held by " (hold.decision.by) ": " (hold.decision.reason) } }
            @if let Some(status) = &status { (summary(status, &app.own_plan.steps(), hold.is_some())) }
        }
        #actions.actions data-state=(crate::domain::text::list(&offered)) { @for action in &offered { (action.form(&session, &key, &label)) } }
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
            @for record in &status.retained { p.notice { "Retained: " (record) } }
            @if let Some(failure) = &status.failure { p.alert { (failure.summary) } }
            @if let Some(pace) = status.pace() { p { (pace) @if let Some(why) = &status.slowed { ". Slowed by: " (why) } } }
            @if let Some(why) = status.waiting.as_ref().filter(|_| !is_held) { p.notice { "Waiting: " (why) } }
            @for debt in &status.owed { p.notice { "Still owed: " (debt.what) @if let Some(fault) = &debt.last_fault { " (" (fault) ")" } } }
        }
    }
}

//! The first page: every open purge, and the latest of the others.

use axum::extract::{Query, State};
use indicatif::HumanCount;
use maud::{Markup, html};

use super::actions::{Action, Target, choices_among, state_of_pauses};
use super::layout::{self, badge, older, tenant_path, time};
use super::session::Session;
use super::{App, PAGE_SIZE, Page, Paging};
use crate::domain::request::State as RequestState;
use crate::operator::status::{self, Status};
use crate::store::{entries, requests};

pub(super) async fn page(session: Session, State(app): State<App>, Query(paging): Query<Paging>) -> Page {
    let mut tx = app.begin().await?;
    let newest = requests::page(&mut tx, paging.before.unwrap_or(i64::MAX), PAGE_SIZE).await?;
    let more = older("/", newest.len(), newest.last().map(|request| request.number));
    // What needs a person comes first, however old it is.
    let mut shown = if paging.before.is_none() { requests::under_way(&mut tx, PAGE_SIZE).await? } else { Vec::new() };
    let first: Vec<_> = shown.iter().map(|request| request.id).collect();
    shown.extend(newest.into_iter().filter(|request| !first.contains(&request.id)));
    let mut labels = Vec::new();
    for request in &shown {
        let row = if request.state.is_open() {
            app.tenants.find(&mut tx, &app.tenants.parse(&request.tenant)?).await?
        } else {
            None
        };
        labels.push(row.map(|row| row.label).filter(|label| *label != request.tenant));
    }
    let (statuses, pauses) = (status::of(&mut tx, shown).await?, entries::pauses(&mut tx).await?);
    let target = Target { state: state_of_pauses(&pauses), ..Target::default() };
    let any_back = !entries::restored(&mut tx, "", 1).await?.is_empty();
    let steps = app.own_plan.steps();
    let body = html! {
        .title {
            h1 { "Purges" }
            form.inline action="/tenant" role="search" {
                input name="key" aria-label="A tenant's key" placeholder="A tenant's key" required;
                button { "Open" }
            }
        }
        #purges.stack data-live {
            @for pause in &pauses { p.notice { "All removal is paused " (pause) } }
            @if any_back { p.alert { "Deleted tenants are back after a restore. " a href="/ledger" { "See which." } } }
            section.card {
                @if statuses.is_empty() { p.quiet { "No purge has been requested." } } @else {
                    table.list {
                        thead { tr { th { "Tenant" } th { "State" } th { "Progress" } th.number { "Removed" } th { "Requested" } } }
                        tbody { @for (status, label) in statuses.iter().zip(&labels) { tr {
                            td { a href=(tenant_path(&status.tenant)) { (status.tenant) @if let Some(label) = label { " · " (label) } } }
                            td { (badge(status.state)) }
                            td.wide { (progress(status, &steps)) }
                            td.number data-unit="removed" { (HumanCount(status.removed.sum())) }
                            td { (time(&status.requested_at)) }
                        } } }
                    }
                }
                (more)
            }
        }
        #actions.actions data-state=(target.state) {
            (Action::Pause.form(&session, &target, &[]))
            @if !pauses.is_empty() { (Action::Resume.form(&session, &target, &choices_among(&pauses))) }
        }
    };
    Ok(layout::page(&session, "Purges", body))
}

fn progress(status: &Status, steps: &[crate::domain::step::Step]) -> Markup {
    html! {
        @if let Some(step) = &status.step {
            progress max=(steps.len()) value=(steps.iter().position(|other| other == step).unwrap_or(0)) aria-label="Steps done" {}
            (step)
        }
        @match (status.state, &status.failure) {
            (RequestState::Scheduled, _) => { "starts " (time(&status.due_at)) }
            (_, Some(failure)) => { @if let Some(step) = &failure.step { "stopped at " (step) } }
            _ => {}
        }
        @if let Some(why) = &status.waiting { .quiet { (why) } }
        @if !status.owed.is_empty() { .quiet { "still owed: " (crate::domain::text::list(status.owed.iter().map(|debt| &debt.what))) } }
    }
}

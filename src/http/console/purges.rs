//! The console's first page: a list of purges, with the executing and failed ones first.

use axum::extract::{Query, State};
use indicatif::HumanCount;
use maud::{Markup, html};
use sqlx::PgConnection;

use super::forms::{Action, Choice, Target};
use super::layout::{self, badge, link_to_older, tenant_path, time};
use super::session::Session;
use super::{App, PAGE_SIZE, Page, Paging};
use crate::domain::fault::Result;
use crate::domain::request::State as RequestState;
use crate::domain::step::Step;
use crate::domain::text::list;
use crate::operator::status::{self, Status};
use crate::store::entries;
use crate::store::requests::{self, Request};

pub(super) async fn page(session: Session, State(app): State<App>, Query(paging): Query<Paging>) -> Page {
    let mut tx = app.control.begin_checked().await?;
    let newest = requests::page(&mut tx, paging.before(), PAGE_SIZE).await?;
    let older_link = link_to_older("/", newest.len(), newest.last().map(|request| request.number));
    // The first page begins with the purges that have started and not completed, however old they are.
    let mut shown = if paging.before.is_none() { requests::under_way(&mut tx, PAGE_SIZE).await? } else { Vec::new() };
    let under_way_ids: Vec<_> = shown.iter().map(|request| request.id).collect();
    shown.extend(newest.into_iter().filter(|request| !under_way_ids.contains(&request.id)));
    let mut labels = Vec::new();
    for request in &shown {
        labels.push(label(&app, &mut tx, request).await?);
    }
    let statuses = status::of(&mut tx, shown).await?;
    let pauses = entries::pauses(&mut tx).await?;
    let any_restored = !entries::restored(&mut tx, "", 1).await?.is_empty();
    let target = Target::deployment(&pauses);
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
            @if any_restored {
                p.alert { "Deleted tenants are back after a restore. " a href="/ledger" { "See which." } }
            }
            section.card {
                @if statuses.is_empty() {
                    p.quiet { "No purge has been requested." }
                } @else {
                    table.list {
                        thead { tr {
                            th { "Tenant" } th { "State" } th { "Progress" } th.number { "Removed" } th { "Requested" }
                        } }
                        tbody {
                            @for (status, label) in statuses.iter().zip(&labels) {
                                (purge_row(status, label.as_deref(), &steps))
                            }
                        }
                    }
                }
                (older_link)
            }
        }
        #actions.actions data-state=(target.state) {
            (Action::Pause.form(&session, &target, &[]))
            @if !pauses.is_empty() { (Action::Resume.form(&session, &target, &Choice::from_suspensions(&pauses))) }
        }
    };
    Ok(layout::page(&session, "Purges", body))
}

/// Reads the label of a request's tenant, unless it is the same as the key. A closed request gets no label, because a
/// row with its key may be another tenant's by now.
async fn label(app: &App, tx: &mut PgConnection, request: &Request) -> Result<Option<String>> {
    if !request.state.is_open() {
        return Ok(None);
    }
    let row = app.tenants.find(tx, &app.tenants.parse(&request.tenant)?).await?;
    Ok(row.map(|row| row.label).filter(|label| *label != request.tenant))
}

fn purge_row(status: &Status, label: Option<&str>, steps: &[Step]) -> Markup {
    html! {
        tr {
            td {
                a href=(tenant_path(&status.tenant)) {
                    (status.tenant)
                    @if let Some(label) = label { " · " (label) }
                }
            }
            td { (badge(status.state)) }
            td.wide { (progress(status, steps)) }
            td.number data-unit="removed" { (HumanCount(status.removed.sum())) }
            td { (time(&status.requested_at)) }
        }
    }
}

fn progress(status: &Status, steps: &[Step]) -> Markup {
    let failed_step = status.failure.as_ref().and_then(|failure| failure.step.as_ref());
    html! {
        @if let Some(step) = &status.step {
            @let done = steps.iter().position(|other| other == step).unwrap_or(0);
            progress max=(steps.len()) value=(done) aria-label="Steps done" {}
            (step)
        }
        @if status.state == RequestState::Scheduled {
            "starts " (time(&status.due_at))
        } @else if let Some(step) = failed_step {
            "stopped at " (step)
        }
        @if let Some(why) = &status.waiting { .quiet { (why) } }
        @if !status.owed.is_empty() {
            .quiet { "pending deliveries: " (list(status.owed.iter().map(|delivery| &delivery.what))) }
        }
    }
}

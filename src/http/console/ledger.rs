//! The ledger's page: the deleted tenants that a restore has brought back, and the database's copy of the entries.

use axum::extract::{Query, State};
use indicatif::HumanCount;
use maud::{Markup, html};

use super::layout::{self, badge, link_to_older, tenant_path, time};
use super::session::Session;
use super::{App, PAGE_SIZE, Page, Paging};
use crate::domain::entry::Entry;
use crate::store::entries::{self, Restored};

pub(super) async fn page(session: Session, State(app): State<App>, Query(paging): Query<Paging>) -> Page {
    let ledger_fault = app.ledger.require().await.err();
    let mut tx = app.control.begin_checked().await?;
    let restored = entries::restored(&mut tx, "", PAGE_SIZE).await?;
    let shown = entries::page(&mut tx, paging.before(), PAGE_SIZE).await?;
    let body = html! {
        .title { h1 { "Ledger" } code.quiet { (app.ledger.url) } }
        @if let Some(fault) = ledger_fault { p.alert { (fault.summary) } }
        (restored_tenants(&restored))
        section.card {
            h2 { "Entries" }
            @if shown.is_empty() {
                p.quiet { "There are no entries." }
            } @else {
                table.list {
                    thead { tr {
                        th { "Tenant" } th { "Entry" } th { "Reason" } th.number { "Removed" } th { "When" }
                    } }
                    tbody { @for (_, entry) in &shown { (entry_row(entry)) } }
                }
            }
            (link_to_older("/ledger", shown.len(), shown.last().map(|(number, _)| *number)))
        }
    };
    Ok(layout::page(&session, "Ledger", body))
}

fn restored_tenants(restored: &[Restored]) -> Markup {
    html! {
        section.card {
            h2 { "Back after a restore" }
            @if restored.is_empty() {
                p.quiet { "The watcher has not found the row of any deleted tenant in the database." }
            } @else {
                p.alert {
                    "These tenants were deleted, but their rows are back. Their standing is still \"deleted\". "
                    "Open one to purge it again, or to revoke its deletion."
                }
                ul {
                    @for Restored { tenant, noticed_at, .. } in restored {
                        li { a href=(tenant_path(tenant)) { "Tenant " (tenant) } ", noticed " (time(noticed_at)) }
                    }
                }
            }
            p.quiet { code { "tenant-purge reapply" } " checks every store for every tenant in the ledger." }
        }
    }
}

fn entry_row(entry: &Entry) -> Markup {
    html! {
        tr {
            td {
                @if entry.is_about_a_pause() { "all" } @else { a href=(tenant_path(&entry.tenant)) { (entry.tenant) } }
            }
            td { (badge(entry.kind)) }
            td.wide { (entry.decision.reason) span.quiet { ", by " (entry.decision.by) } }
            @if entry.removed.is_empty() {
                td.number {}
            } @else {
                td.number data-unit="removed" { (HumanCount(entry.removed.sum())) }
            }
            td { (time(&entry.at)) }
        }
    }
}

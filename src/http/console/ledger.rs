//! The ledger as the database knows it, and the tenants that are back.

use axum::extract::{Query, State};
use indicatif::HumanCount;
use maud::html;

use super::layout::{self, badge, older, tenant_path, time};
use super::session::Session;
use super::{App, PAGE_SIZE, Page, Paging};
use crate::store::entries;

pub(super) async fn page(session: Session, State(app): State<App>, Query(paging): Query<Paging>) -> Page {
    let (unreadable, mut tx) = (app.ledger.require().await.err(), app.begin().await?);
    let restored = entries::restored(&mut tx, "", PAGE_SIZE).await?;
    let shown = entries::page(&mut tx, paging.before.unwrap_or(i64::MAX), PAGE_SIZE).await?;
    let body = html! {
        .title { h1 { "Ledger" } code.quiet { (app.ledger.url) } }
        @if let Some(fault) = unreadable { p.alert { (fault.summary) } }
        section.card {
            h2 { "Back after a restore" }
            @if restored.is_empty() { p.quiet { "The watcher has found no deleted tenant's row to be back." } } @else {
                p.alert { "These were deleted, and the gate refuses them. Open one to purge it again or to revoke its deletion." }
                ul { @for back in &restored { li { a href=(tenant_path(&back.tenant)) { "Tenant " (back.tenant) } ", noticed " (time(&back.noticed_at)) } } }
            }
            p.quiet { code { "tenant-purge reapply" } " looks at every tenant in the ledger, in every store." }
        }
        section.card {
            h2 { "Entries" }
            @if shown.is_empty() { p.quiet { "There are none." } } @else {
                table.list {
                    thead { tr { th { "Tenant" } th { "Entry" } th { "Why, and who" } th.number { "Removed" } th { "When" } } }
                    tbody { @for (_, entry) in &shown { tr {
                        td { @if entry.is_about_a_pause() { "all" } @else { a href=(tenant_path(&entry.tenant)) { (entry.tenant) } } }
                        td { (badge(entry.kind)) }
                        td.wide { (entry.decision.reason) span.quiet { ", by " (entry.decision.by) } }
                        td.number data-unit=[(!entry.removed.is_empty()).then_some("removed")] { @if !entry.removed.is_empty() { (HumanCount(entry.removed.sum())) } }
                        td { (time(&entry.at)) }
                    } } }
                }
            }
            (older("/ledger", shown.len(), shown.last().map(|(number, _)| *number)))
        }
    };
    Ok(layout::page(&session, "Ledger", body))
}

//! Dead letters, each with what puts it right.

use axum::extract::{Query, State};
use maud::html;

use super::actions::{Action, Target};
use super::layout::{self, badge, older, tenant_path, time};
use super::session::Session;
use super::{App, PAGE_SIZE, Page, Paging};
use crate::operator::request::Lookup;
use crate::store::dead_letters;

pub(super) async fn page(session: Session, State(app): State<App>, Query(paging): Query<Paging>) -> Page {
    let letters = dead_letters::list(&mut *app.begin().await?, paging.before.unwrap_or(i64::MAX), PAGE_SIZE).await?;
    let mut targets = Vec::new();
    for letter in &letters {
        targets.push(match letter.tenant.as_ref().filter(|_| letter.open) {
            Some(tenant) => Some(Target::of(&mut *app.begin().await?, &Lookup::of(&app, tenant).await?).await?),
            None => None,
        });
    }
    let body = html! {
        h1 { "Dead letters" }
        @if letters.is_empty() { section.card { p.quiet { "There are none." } } }
        @for (letter, open) in letters.iter().zip(&targets) {
            article.card {
                h2 { (badge(if letter.open { "failed" } else { "closed" })) " " (letter.headline()) }
                p class=(if letter.open { "alert" } else { "" }) { (letter.failure.summary) }
                p.quiet {
                    "Number " (letter.id) ", " (time(&letter.at)) ". "
                    @if let Some(tenant) = &letter.tenant { a href=(tenant_path(tenant)) { "See the purge" } ". " }
                    "On the command line: " code { (letter.next) }
                }
                .actions {
                    @if let Some(tenant) = open { (Action::Retry.form(&session, tenant, &[])) }
                    (Action::Discard.form(&session, &Target { key: letter.id.to_string(), ..Target::default() }, &[]))
                }
            }
        }
        (older("/dead-letters", letters.len(), letters.last().map(|letter| letter.id)))
    };
    Ok(layout::page(&session, "Dead letters", body))
}

//! The page of dead letters, each with forms to retry its purge and to discard it.

use axum::extract::{Query, State};
use maud::{Markup, html};

use super::forms::{Action, Target};
use super::layout::{self, badge, link_to_older, tenant_path, time};
use super::session::Session;
use super::{App, PAGE_SIZE, Page, Paging};
use crate::operator::known_tenant::KnownTenant;
use crate::store::dead_letters::{self, DeadLetter};

pub(super) async fn page(session: Session, State(app): State<App>, Query(paging): Query<Paging>) -> Page {
    let letters = dead_letters::list(&mut *app.control.begin_checked().await?, paging.before(), PAGE_SIZE).await?;
    let mut cards = Vec::new();
    for letter in &letters {
        let mut tenant_to_retry = None;
        if let Some(tenant) = &letter.tenant
            && letter.open
        {
            let known = KnownTenant::of(&app, tenant).await?;
            tenant_to_retry = Some(Target::tenant(&mut *app.control.begin_checked().await?, &known).await?);
        }
        cards.push(card(&session, letter, tenant_to_retry.as_ref()));
    }
    let body = html! {
        h1 { "Dead letters" }
        @if cards.is_empty() { section.card { p.quiet { "There are no dead letters." } } }
        @for card in &cards { (card) }
        (link_to_older("/dead-letters", letters.len(), letters.last().map(|letter| letter.id)))
    };
    Ok(layout::page(&session, "Dead letters", body))
}

fn card(session: &Session, letter: &DeadLetter, tenant_to_retry: Option<&Target>) -> Markup {
    html! {
        article.card {
            h2 { (badge(if letter.open { "failed" } else { "closed" })) " " (letter.headline()) }
            p class=(if letter.open { "alert" } else { "" }) { (letter.failure.summary) }
            p.quiet {
                "Number " (letter.id) ", " (time(&letter.at)) ". "
                @if let Some(tenant) = &letter.tenant { a href=(tenant_path(tenant)) { "See the purge" } ". " }
                "On the command line: " code { (letter.next) }
            }
            .actions {
                @if let Some(tenant) = tenant_to_retry { (Action::Retry.form(session, tenant, &[])) }
                (Action::Discard.form(session, &Target::dead_letter(letter.id), &[]))
            }
        }
    }
}

//! What the pages share.

use chrono::{DateTime, Utc};
use maud::{DOCTYPE, Markup, html};

use super::session::Session;
use crate::domain::text;

pub fn document(title: &str, navigation: Markup, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · tenant-purge" }
                link rel="stylesheet" href="/console.css";
                script src="/console.js" defer {}
            }
            body {
                a.skip href="#main" { "Skip to the content" }
                (navigation)
                main #main { (body) }
            }
        }
    }
}

pub fn page(session: &Session, title: &str, body: Markup) -> Markup {
    let navigation = html! {
        header {
            span { strong { "tenant-purge" } " " span.quiet { (session.deployment) } }
            nav aria-label="Pages" {
                @for (name, path) in [("Purges", "/"), ("Dead letters", "/dead-letters"), ("Ledger", "/ledger")] {
                    a href=(path) aria-current=[(name == title).then_some("page")] { (name) }
                }
            }
            form method="post" action="/sign-out" { (session.proof()) button title={ "Signed in as " (session.token.name) } { "Sign out" } }
        }
    };
    let stale = html! { p #stale.notice role="status" hidden { "This page has stopped updating. Reload it." } };
    document(title, navigation, html! { (stale) (body) })
}

pub fn tenant_path(key: &str) -> String {
    about("/tenant", key)
}

pub fn about(path: &str, key: &str) -> String {
    format!("{path}?key={}", url::form_urlencoded::byte_serialize(key.as_bytes()).collect::<String>())
}

pub fn badge(word: impl ToString) -> Markup {
    let word = word.to_string();
    html! { span class={ "badge " (word) } { (word) } }
}

pub fn time(at: &DateTime<Utc>) -> Markup {
    html! { time datetime=(at.to_rfc3339()) { (text::time(at)) } }
}

/// A link to the next page, if this one is full.
pub fn older(path: &str, shown: usize, last: Option<i64>) -> Markup {
    html! { @if let Some(last) = last.filter(|_| shown as i64 >= super::PAGE_SIZE) { p { a href={ (path) "?before=" (last) } { "Older" } } } }
}

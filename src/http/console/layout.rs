//! The frame around every page, and the small pieces of HTML that several pages use.

use chrono::{DateTime, Utc};
use maud::{DOCTYPE, Markup, html};

use super::PAGE_SIZE;
use super::session::Session;
use crate::domain::text;

/// Wraps `body` in a complete HTML document.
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

/// Renders a page for a signed-in operator, with the navigation bar.
pub fn page(session: &Session, title: &str, body: Markup) -> Markup {
    let navigation = html! {
        header {
            span { strong { "tenant-purge" } " " span.quiet { (session.deployment) } }
            nav aria-label="Pages" {
                @for (name, path) in [("Purges", "/"), ("Dead letters", "/dead-letters"), ("Ledger", "/ledger")] {
                    a href=(path) aria-current=[(name == title).then_some("page")] { (name) }
                }
            }
            form method="post" action="/sign-out" {
                (session.csrf_field())
                button title={ "Signed in as " (session.token.name) } { "Sign out" }
            }
        }
    };
    // `console.js` shows this notice when a refresh fails.
    let stale = html! { p #stale.notice role="status" hidden { "This page has stopped updating. Reload it." } };
    document(title, navigation, html! { (stale) (body) })
}

pub fn tenant_path(key: &str) -> String {
    path_with_key("/tenant", key)
}

/// Adds a tenant's key to `path` as its query.
pub fn path_with_key(path: &str, key: &str) -> String {
    format!("{path}?key={}", url::form_urlencoded::byte_serialize(key.as_bytes()).collect::<String>())
}

/// Renders a state or a kind. The word is also a CSS class, which sets the badge's colour.
pub fn badge(word: impl ToString) -> Markup {
    let word = word.to_string();
    html! { span class={ "badge " (word) } { (word) } }
}

pub fn time(at: &DateTime<Utc>) -> Markup {
    html! { time datetime=(at.to_rfc3339()) { (text::time(at)) } }
}

/// Renders a link to the next page of a list, or nothing if this page is not full. `shown` is how many items this page
/// has, and `last` is the number of its oldest item.
pub fn link_to_older(path: &str, shown: usize, last: Option<i64>) -> Markup {
    match last {
        Some(last) if shown as i64 >= PAGE_SIZE => html! { p { a href={ (path) "?before=" (last) } { "Older" } } },
        _ => html! {},
    }
}

//! The web console. Its pages are rendered on the server and use plain forms, and one small script refreshes them.

mod actions;
mod dead_letters;
mod forms;
mod layout;
mod ledger;
mod purges;
mod receipts;
mod session;
mod tenant;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use maud::{Markup, html};

use super::App;
use super::problem::Problem;

const PAGE_SIZE: i64 = 50;

pub fn routes() -> Router<App> {
    Router::new()
        .route("/", get(purges::page))
        .route("/tenant", get(tenant::page))
        .route("/dead-letters", get(dead_letters::page))
        .route("/ledger", get(ledger::page))
        .route("/receipt", get(receipts::page))
        .route("/receipt.json", get(receipts::file))
        .route("/receipt.css", get(async || ([(CONTENT_TYPE, "text/css")], crate::receipt::page::STYLE)))
        .route("/act", post(actions::submit))
        .route("/sign-in", get(session::form).post(session::sign_in))
        .route("/sign-out", post(session::sign_out))
        .route("/console.css", get(async || ([(CONTENT_TYPE, "text/css")], include_str!("console.css"))))
        .route("/console.js", get(async || ([(CONTENT_TYPE, "text/javascript")], include_str!("console.js"))))
}

/// The query of a page with a list, whose items are numbered and shown newest first.
#[derive(serde::Deserialize)]
struct Paging {
    before: Option<i64>,
}

impl Paging {
    /// The page shows the items whose numbers are below this one.
    fn before(&self) -> i64 {
        self.before.unwrap_or(i64::MAX)
    }
}

/// The query of a page about one tenant.
#[derive(serde::Deserialize)]
struct TenantQuery {
    key: String,
}

/// A `Problem` that is rendered as HTML instead of JSON.
struct ErrorPage(Problem);

type Page = Result<Markup, ErrorPage>;

impl<E: Into<Problem>> From<E> for ErrorPage {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for ErrorPage {
    fn into_response(self) -> Response {
        let body = html! {
            section.card.narrow {
                h1 { "That did not work" }
                p.alert role="alert" { (self.0.error) }
                p { "Go back to try again, or see " a href="/" { "all purges" } "." }
            }
        };
        (self.0.status, layout::document("Refused", html! {}, body)).into_response()
    }
}

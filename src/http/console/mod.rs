//! The web console: pages rendered here, plain forms, and one small script that keeps them fresh.

mod actions;
mod dead_letters;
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
        .route("/act", post(actions::act))
        .route("/sign-in", get(session::form).post(session::sign_in))
        .route("/sign-out", post(session::sign_out))
        .route("/console.css", get(async || ([(CONTENT_TYPE, "text/css")], include_str!("console.css"))))
        .route("/console.js", get(async || ([(CONTENT_TYPE, "text/javascript")], include_str!("console.js"))))
}

#[derive(serde::Deserialize)]
struct Paging {
    before: Option<i64>,
}

/// A `Problem`, as a page.
struct Refusal(Problem);

type Page = Result<Markup, Refusal>;

impl<E: Into<Problem>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Refusal {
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

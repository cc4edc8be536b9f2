//! A tenant's receipts, to print or to save.

use axum::Json;
use axum::extract::{Query, State};
use axum::http::header::CONTENT_DISPOSITION;
use axum::response::IntoResponse;
use maud::html;

use super::session::Session;
use super::tenant::Key;
use super::{App, Page, Refusal};
use crate::operator::receipts::find;
use crate::receipt::{self, Receipt};

pub(super) async fn page(_: Session, State(app): State<App>, Query(Key { key }): Query<Key>) -> Page {
    let receipts: Vec<Receipt> = find(&app, &key, None).await?.iter().map(Receipt::read).collect::<Result<_, _>>()?;
    Ok(receipt::page::page(&receipts, html! { link rel="stylesheet" href="/receipt.css"; }))
}

pub(super) async fn file(
    _: Session,
    State(app): State<App>,
    Query(Key { key }): Query<Key>,
) -> Result<impl IntoResponse, Refusal> {
    Ok(([(CONTENT_DISPOSITION, "attachment; filename=receipt.json")], Json(find(&app, &key, None).await?)))
}

//! A tenant's receipts, as a page to print and as a JSON file to download.

use axum::Json;
use axum::extract::{Query, State};
use axum::http::header::CONTENT_DISPOSITION;
use axum::response::IntoResponse;
use maud::html;

use super::session::Session;
use super::{App, ErrorPage, Page, TenantQuery};
use crate::operator::receipts::find;
use crate::receipt::{self, Receipt};

pub(super) async fn page(_: Session, State(app): State<App>, Query(query): Query<TenantQuery>) -> Page {
    let documents = find(&app, &query.key, None).await?;
    let receipts: Vec<Receipt> = documents.iter().map(Receipt::read).collect::<Result<_, _>>()?;
    Ok(receipt::page::page(&receipts, html! { link rel="stylesheet" href="/receipt.css"; }))
}

pub(super) async fn file(
    _: Session,
    State(app): State<App>,
    Query(query): Query<TenantQuery>,
) -> Result<impl IntoResponse, ErrorPage> {
    let documents = find(&app, &query.key, None).await?;
    Ok(([(CONTENT_DISPOSITION, "attachment; filename=receipt.json")], Json(documents)))
}

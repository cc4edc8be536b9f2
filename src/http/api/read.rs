//! The API's handlers that only read.

use axum::Json;
use axum::extract::State;

use super::{App, JsonResult, Operator, Page, Paging, Path, Query, Reader, StandingReader};
use crate::domain::entry::{Entry, Suspension};
use crate::operator;
use crate::operator::known_tenant::{KnownTenant, canonical_key};
use crate::operator::request::no_request;
use crate::operator::standing::Gate;
use crate::operator::status::{self, Status};
use crate::receipt::Receipt;
use crate::store::dead_letters::DeadLetter;
use crate::store::entries::Restored;
use crate::store::events::Event;
use crate::store::tokens::Token;
use crate::store::{self, entries, requests};

/// Say whether a tenant is active, scheduled, deleting or deleted, according to the database and the ledger
#[utoipa::path(
    get,
    path = "/v1/tenants/{tenant}/standing",
    params(("tenant" = String, Path)),
    security(("token" = ["standing"])),
    responses((status = 200, body = Gate))
)]
pub async fn standing(_: StandingReader, State(app): State<App>, Path(tenant): Path<String>) -> JsonResult<Gate> {
    Ok(Json(operator::standing::standing(&app, &tenant).await?))
}

/// List all purges, the newest first
#[utoipa::path(
    get,
    path = "/v1/purges",
    params(Paging),
    security(("token" = ["read"])),
    responses((status = 200, body = Page<Status>))
)]
pub async fn purges(_: Reader, State(app): State<App>, Query(paging): Query<Paging>) -> JsonResult<Page<Status>> {
    let mut tx = app.control.begin_checked().await?;
    let found = requests::page(&mut tx, paging.before()?, paging.limit()).await?;
    let last = found.last().map(|request| request.number);
    Ok(paging.page(status::of(&mut tx, found).await?, last))
}

/// Get the status of a tenant's latest purge
#[utoipa::path(
    get,
    path = "/v1/tenants/{tenant}/purge",
    params(("tenant" = String, Path)),
    security(("token" = ["read"])),
    responses((status = 200, body = Status))
)]
pub async fn purge(_: Reader, State(app): State<App>, Path(tenant): Path<String>) -> JsonResult<Status> {
    let known = KnownTenant::of(&app, &tenant).await?;
    let request = known.request.ok_or_else(|| no_request(&known.key))?;
    Ok(Json(status::with_live_blockers(&app, request).await?))
}

/// List the pauses that are in force, the oldest first
#[utoipa::path(
    get,
    path = "/v1/pauses",
    security(("token" = ["read"])),
    responses((status = 200, body = Vec<Suspension>))
)]
pub async fn pauses(_: Reader, State(app): State<App>) -> JsonResult<Vec<Suspension>> {
    Ok(Json(entries::pauses(&mut *app.control.begin_checked().await?).await?))
}

/// List a tenant's events, the newest first
#[utoipa::path(
    get,
    path = "/v1/tenants/{tenant}/events",
    params(("tenant" = String, Path), Paging),
    security(("token" = ["read"])),
    responses((status = 200, body = Page<Event>))
)]
pub async fn events(
    _: Reader,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Query(paging): Query<Paging>,
) -> JsonResult<Page<Event>> {
    let key = KnownTenant::of(&app, &tenant).await?.key.to_string();
    let mut tx = app.control.begin_checked().await?;
    let found = store::events::page(&mut tx, Some(&key), paging.before()?, paging.limit()).await?;
    let last = found.last().map(|event| event.id);
    Ok(paging.page(found, last))
}

/// List dead letters, the newest first
#[utoipa::path(
    get,
    path = "/v1/dead-letters",
    params(Paging),
    security(("token" = ["read"])),
    responses((status = 200, body = Page<DeadLetter>))
)]
pub async fn dead_letters(
    _: Reader,
    State(app): State<App>,
    Query(paging): Query<Paging>,
) -> JsonResult<Page<DeadLetter>> {
    let mut tx = app.control.begin_checked().await?;
    let found = store::dead_letters::list(&mut tx, paging.before()?, paging.limit()).await?;
    let last = found.last().map(|letter| letter.id);
    Ok(paging.page(found, last))
}

/// Get one dead letter
#[utoipa::path(
    get,
    path = "/v1/dead-letters/{id}",
    params(("id" = i64, Path)),
    security(("token" = ["read"])),
    responses((status = 200, body = DeadLetter))
)]
pub async fn dead_letter(_: Reader, State(app): State<App>, Path(id): Path<i64>) -> JsonResult<DeadLetter> {
    Ok(Json(operator::dead_letters::get(&app.control, id).await?))
}

/// List ledger entries from the database's copy, the newest first
#[utoipa::path(
    get,
    path = "/v1/ledger",
    params(Paging),
    security(("token" = ["read"])),
    responses((status = 200, body = Page<Entry>))
)]
pub async fn ledger(_: Reader, State(app): State<App>, Query(paging): Query<Paging>) -> JsonResult<Page<Entry>> {
    let numbered = entries::page(&mut *app.control.begin_checked().await?, paging.before()?, paging.limit()).await?;
    let (numbers, found): (Vec<i64>, Vec<Entry>) = numbered.into_iter().unzip();
    Ok(paging.page(found, numbers.last()))
}

/// List a tenant's ledger entries, read from the ledger itself
#[utoipa::path(
    get,
    path = "/v1/tenants/{tenant}/ledger",
    params(("tenant" = String, Path)),
    security(("token" = ["read"])),
    responses((status = 200, body = Vec<Entry>))
)]
pub async fn tenant_ledger(_: Reader, State(app): State<App>, Path(tenant): Path<String>) -> JsonResult<Vec<Entry>> {
    let key = canonical_key(&app.tenants, &mut *app.control.begin_checked().await?, &tenant).await?;
    Ok(Json(app.ledger.history(&key.to_string()).await?.0))
}

/// List the receipts of a tenant's purges, the oldest first, exactly as they were signed
#[utoipa::path(
    get,
    path = "/v1/tenants/{tenant}/receipts",
    params(("tenant" = String, Path)),
    security(("token" = ["read"])),
    responses((status = 200, body = Vec<Receipt>))
)]
pub async fn receipts(
    _: Reader,
    State(app): State<App>,
    Path(tenant): Path<String>,
) -> JsonResult<Vec<serde_json::Value>> {
    Ok(Json(operator::receipts::find(&app, &tenant, None).await?))
}

/// List the deleted tenants whose rows the watcher has found in the database again, as after a restore
#[utoipa::path(
    get,
    path = "/v1/restored",
    params(Paging),
    security(("token" = ["read"])),
    responses((status = 200, body = Page<Restored>))
)]
pub async fn restored(_: Reader, State(app): State<App>, Query(paging): Query<Paging>) -> JsonResult<Page<Restored>> {
    let found = entries::restored(&mut *app.control.begin_checked().await?, paging.after(), paging.limit()).await?;
    let last = found.last().map(|restored| restored.tenant.clone());
    Ok(paging.page(found, last))
}

/// List the tokens that are not revoked
#[utoipa::path(
    get,
    path = "/v1/tokens",
    params(Paging),
    security(("token" = ["operate"])),
    responses((status = 200, body = Page<Token>))
)]
pub async fn tokens(_: Operator, State(app): State<App>, Query(paging): Query<Paging>) -> JsonResult<Page<Token>> {
    let found = store::tokens::list(&mut *app.control.begin_checked().await?, paging.after(), paging.limit()).await?;
    let last = found.last().map(|token| token.name.clone());
    Ok(paging.page(found, last))
}

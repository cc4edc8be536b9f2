//! The API's handlers that make a decision. Each decision is recorded with the token's name and the caller's reason.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{App, Body, Caller, JsonResult, Operator, Path, Problem, Requester};
use crate::domain::entry::Entry;
use crate::domain::request::RequestOptions;
use crate::domain::text::duration;
use crate::http::preflight_briefly;
use crate::operator;
use crate::operator::known_tenant::KnownTenant;
use crate::operator::reapply::{Reapplication, Report};
use crate::operator::request::require_cancelled;
use crate::operator::revoke::Revocation;
use crate::operator::status::{self, Status};
use crate::operator::suspensions::{self, Change, Hold};
use crate::store::dead_letters::DeadLetter;
use crate::store::tokens::{Scope, Token};

/// How many tenants one call of `reapply` checks.
const REAPPLY_PAGE_SIZE: usize = 200;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Reason {
    reason: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRequest {
    reason: String,
    /// The grace period, such as `30d`. A period shorter than the configured one also needs the scope `operate`.
    after: Option<String>,
    /// Also remove the tenant's `parent`, such as its customer, if no other tenant shares it.
    #[serde(default)]
    with_parent: bool,
    /// The blockers to waive, each named by its `waiver` field. Waivers are recorded, and need the scope `operate`.
    #[serde(default)]
    waive: Vec<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Lift {
    reason: String,
    /// The id of the hold or pause to lift, which must still be in force. It is required if there are several.
    id: Option<String>,
}

/// Schedule a purge. If the tenant already has an unfinished one, or has been purged, returns that purge instead
#[utoipa::path(
    post,
    path = "/v1/tenants/{tenant}/purge",
    params(("tenant" = String, Path)),
    request_body = NewRequest,
    security(("token" = ["request"])),
    responses((status = 200, body = Status))
)]
pub async fn request(
    Caller(token): Requester,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Body(body): Body<NewRequest>,
) -> JsonResult<Status> {
    let grace_period = app.limits().grace_period;
    let after = match &body.after {
        Some(text) => duration(text).map_err(|why| Problem::new(StatusCode::UNPROCESSABLE_ENTITY, why))?,
        None => grace_period,
    };
    if after < grace_period || !body.waive.is_empty() {
        token.require_scope(Scope::Operate)?;
    }
    let decision = token.decision(&body.reason)?;
    let terms = RequestOptions { after, with_parent: body.with_parent };
    let request = match KnownTenant::of(&app, &tenant).await? {
        KnownTenant { row: Some(row), .. } => {
            operator::request::submit(&app, &row, &decision, terms, &body.waive).await?
        }
        KnownTenant { key, request, .. } => request.ok_or_else(|| app.tenants.unknown_tenant(&key))?,
    };
    let request = preflight_briefly(&app, request).await?;
    Ok(Json(status::of_one(&app.control, request).await?))
}

/// Cancel a scheduled purge. Fails with 409 once the purge has started
#[utoipa::path(
    post,
    path = "/v1/tenants/{tenant}/cancel",
    params(("tenant" = String, Path)),
    request_body = Reason,
    security(("token" = ["request"])),
    responses((status = 200, body = Status))
)]
pub async fn cancel(
    Caller(token): Requester,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Body(body): Body<Reason>,
) -> JsonResult<Status> {
    let key = KnownTenant::of(&app, &tenant).await?.key;
    let request = operator::request::cancel(&app, &key, &token.decision(&body.reason)?).await?;
    require_cancelled(&request)?;
    Ok(Json(status::of_one(&app.control, request).await?))
}

async fn change_hold(token: &Token, app: &App, tenant: &str, change: Change<'_>, reason: &str) -> JsonResult<Hold> {
    let known = KnownTenant::of(app, tenant).await?;
    Ok(Json(suspensions::change_hold(app, &known, change, &token.decision(reason)?).await?))
}

/// Stop removing a tenant's data until the hold is released
#[utoipa::path(
    post,
    path = "/v1/tenants/{tenant}/hold",
    params(("tenant" = String, Path)),
    request_body = Reason,
    security(("token" = ["operate"])),
    responses((status = 200, body = Hold))
)]
pub async fn hold(
    Caller(token): Operator,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Body(body): Body<Reason>,
) -> JsonResult<Hold> {
    change_hold(&token, &app, &tenant, Change::Add, &body.reason).await
}

/// Lift one of a tenant's holds
#[utoipa::path(
    post,
    path = "/v1/tenants/{tenant}/release",
    params(("tenant" = String, Path)),
    request_body = Lift,
    security(("token" = ["operate"])),
    responses((status = 200, body = Hold))
)]
pub async fn release(
    Caller(token): Operator,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Body(body): Body<Lift>,
) -> JsonResult<Hold> {
    change_hold(&token, &app, &tenant, Change::Lift(body.id.as_deref()), &body.reason).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Retry {
    reason: String,
    /// What to waive: the names of participants that are no longer in the configuration, and blockers' `waiver` values.
    #[serde(default)]
    waive: Vec<String>,
}

/// Start a failed purge again
#[utoipa::path(
    post,
    path = "/v1/tenants/{tenant}/retry",
    params(("tenant" = String, Path)),
    request_body = Retry,
    security(("token" = ["operate"])),
    responses((status = 200, body = Status))
)]
pub async fn retry(
    Caller(token): Operator,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Body(body): Body<Retry>,
) -> JsonResult<Status> {
    let key = KnownTenant::of(&app, &tenant).await?.key;
    let decision = token.decision(&body.reason)?;
    let request = operator::retry::retry(&app, &key, &app.full_plan().await?, &body.waive, &decision).await?;
    Ok(Json(status::of_one(&app.control, request).await?))
}

#[derive(Serialize, ToSchema)]
pub struct Retried {
    tenant: String,
    /// Why the purge was not retried, or null if it was.
    error: Option<String>,
}

/// Start every failed purge again
#[utoipa::path(
    post,
    path = "/v1/retry",
    request_body = Retry,
    security(("token" = ["operate"])),
    responses((status = 200, body = Vec<Retried>))
)]
pub async fn retry_all(
    Caller(token): Operator,
    State(app): State<App>,
    Body(body): Body<Retry>,
) -> JsonResult<Vec<Retried>> {
    let plan = app.full_plan().await?;
    let decision = token.decision(&body.reason)?;
    let mut retried = Vec::new();
    for (tenant, outcome) in operator::retry::retry_all(&app, &plan, &body.waive, &decision).await? {
        retried.push(Retried { tenant, error: outcome.err().map(|fault| fault.summary) });
    }
    Ok(Json(retried))
}

/// Stop removal for all tenants. Running batches finish first
#[utoipa::path(
    post,
    path = "/v1/pause",
    request_body = Reason,
    security(("token" = ["operate"])),
    responses((status = 204))
)]
pub async fn pause(
    Caller(token): Operator,
    State(app): State<App>,
    Body(body): Body<Reason>,
) -> Result<StatusCode, Problem> {
    suspensions::change_pause(&app, Change::Add, &token.decision(&body.reason)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Lift one pause
#[utoipa::path(
    post,
    path = "/v1/resume",
    request_body = Lift,
    security(("token" = ["operate"])),
    responses((status = 204))
)]
pub async fn resume(
    Caller(token): Operator,
    State(app): State<App>,
    Body(body): Body<Lift>,
) -> Result<StatusCode, Problem> {
    suspensions::change_pause(&app, Change::Lift(body.id.as_deref()), &token.decision(&body.reason)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Remove a dead letter from the list. A failed purge stays failed
#[utoipa::path(
    post,
    path = "/v1/dead-letters/{id}/discard",
    params(("id" = i64, Path)),
    request_body = Reason,
    security(("token" = ["operate"])),
    responses((status = 200, body = DeadLetter))
)]
pub async fn discard(
    Caller(token): Operator,
    State(app): State<App>,
    Path(id): Path<i64>,
    Body(body): Body<Reason>,
) -> JsonResult<DeadLetter> {
    Ok(Json(operator::dead_letters::discard(&app.control, id, &token.decision(&body.reason)?).await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Revoke {
    reason: String,
    /// Must be true if the tenant's row has not been restored. It confirms that the tenant is not to be purged again
    /// if a later restore brings it back.
    #[serde(default)]
    even_if_not_back: bool,
}

/// Revoke a mistaken deletion, so that the tenant can be restored and is not purged again
#[utoipa::path(
    post,
    path = "/v1/tenants/{tenant}/revoke",
    params(("tenant" = String, Path)),
    request_body = Revoke,
    security(("token" = ["operate"])),
    responses((status = 200, body = Vec<Entry>))
)]
pub async fn revoke(
    Caller(token): Operator,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Body(body): Body<Revoke>,
) -> JsonResult<Vec<Entry>> {
    let decision = token.decision(&body.reason)?;
    let revocation = Revocation::prepare(&app, &tenant).await?;
    if !revocation.is_back && !body.even_if_not_back {
        let why = format!("{} To revoke anyway, send `even_if_not_back`", revocation.effects().join(" "));
        return Err(Problem::new(StatusCode::CONFLICT, why));
    }
    Ok(Json(revocation.apply(&app, &decision).await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Reapply {
    reason: String,
    /// Whether to purge the tenants that are back. If it is false, nothing is written.
    #[serde(default)]
    apply: bool,
    /// The keys of the tenants to check. The default is every tenant in the ledger.
    #[serde(default)]
    tenants: Vec<String>,
    /// The `next` value of the previous response.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Reapplied {
    items: Vec<Report>,
    /// The `cursor` for the next call, or null once the whole ledger has been checked.
    next: Option<String>,
}

/// Find deleted tenants that a restore has brought back, 200 at a time, and with `apply` purge them again
#[utoipa::path(
    post,
    path = "/v1/reapply",
    request_body = Reapply,
    security(("token" = ["operate"])),
    responses((status = 200, body = Reapplied))
)]
pub async fn reapply(
    Caller(token): Operator,
    State(app): State<App>,
    Body(body): Body<Reapply>,
) -> JsonResult<Reapplied> {
    let decision = token.decision(&body.reason)?;
    let mut reapplication = Reapplication::prepare(&app, &body.tenants, body.apply.then_some(decision)).await?;
    let mut next = None;
    if body.tenants.is_empty() {
        next = reapplication.keep_page(body.cursor.as_deref(), REAPPLY_PAGE_SIZE);
    }
    Ok(Json(Reapplied { items: reapplication.reports().collect().await, next }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    reason: String,
    name: String,
    /// The new token's scopes. The caller's own token must have each of them.
    scopes: Vec<Scope>,
}

#[derive(Serialize, ToSchema)]
pub struct Secret {
    token: String,
}

/// Create a token. The response is the only place where it is shown
#[utoipa::path(
    post,
    path = "/v1/tokens",
    request_body = NewToken,
    security(("token" = ["operate"])),
    responses((status = 200, body = Secret))
)]
pub async fn create_token(
    Caller(token): Operator,
    State(app): State<App>,
    Body(body): Body<NewToken>,
) -> JsonResult<Secret> {
    for scope in &body.scopes {
        token.require_scope(*scope)?;
    }
    let decision = token.decision(&body.reason)?;
    let secret = operator::tokens::create(&app.control, &body.name, &body.scopes, &decision).await?;
    Ok(Json(Secret { token: secret }))
}

/// Revoke a token
#[utoipa::path(
    post,
    path = "/v1/tokens/{name}/revoke",
    params(("name" = String, Path)),
    request_body = Reason,
    security(("token" = ["operate"])),
    responses((status = 204))
)]
pub async fn revoke_token(
    Caller(token): Operator,
    State(app): State<App>,
    Path(name): Path<String>,
    Body(body): Body<Reason>,
) -> Result<StatusCode, Problem> {
    operator::tokens::revoke(&app.control, &name, &token.decision(&body.reason)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

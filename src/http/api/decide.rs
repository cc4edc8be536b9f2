//! The calls that decide something. Each is recorded with its token's name and its reason.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Answer, App, Body, Caller, Operator, Path, Problem, Requester};
use crate::domain::entry::Entry;
use crate::domain::request::Terms;
use crate::domain::text::duration;
use crate::operator;
use crate::operator::brakes::{self, Change, Hold};
use crate::operator::reapply::{Reapplication, Report};
use crate::operator::request::{Lookup, require_cancelled};
use crate::operator::revoke::Revocation;
use crate::operator::status::{self, Status};
use crate::store::dead_letters::DeadLetter;
use crate::store::tokens::{Scope, Token};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Reason {
    reason: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRequest {
    reason: String,
    /// Such as `30d`. Less than the configured grace period needs the scope `operate` too.
    after: Option<String>,
    #[serde(default)]
    with_parent: bool,
    /// The `waiver` of each blocker to accept, on the record. Needs the scope `operate` too.
    #[serde(default)]
    waive: Vec<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Lift {
    reason: String,
    /// The hold or pause to lift. Needed if there are several, and refused if that one is no longer in force.
    id: Option<String>,
}

/// Schedule a purge. If the tenant has an open one, or is purged already, that one is the answer
#[utoipa::path(post, path = "/v1/tenants/{tenant}/purge", params(("tenant" = String, Path)), request_body = NewRequest, security(("token" = ["request"])), responses((status = 200, body = Status)))]
pub async fn request(
    Caller(token): Requester,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Body(body): Body<NewRequest>,
) -> Answer<Status> {
    let grace = app.limits().grace_period;
    let after = body
        .after
        .as_deref()
        .map_or(Ok(grace), duration)
        .map_err(|why| Problem::new(StatusCode::UNPROCESSABLE_ENTITY, why))?;
    if after < grace || !body.waive.is_empty() {
        token.require(Scope::Operate)?;
    }
    let (decision, terms) = (token.decides(&body.reason)?, Terms { after, with_parent: body.with_parent });
    let request = match Lookup::of(&app, &tenant).await? {
        Lookup { row: Some(row), .. } => operator::request::submit(&app, &row, &decision, terms, &body.waive).await?,
        Lookup { key, request, .. } => request.ok_or_else(|| app.tenants.unknown_tenant(&key))?,
    };
    Ok(Json(status::of_one(&app, crate::http::preflight_briefly(&app, request).await?).await?))
}

/// Take back a scheduled purge. 409 once it has started
#[utoipa::path(post, path = "/v1/tenants/{tenant}/cancel", params(("tenant" = String, Path)), request_body = Reason, security(("token" = ["request"])), responses((status = 200, body = Status)))]
pub async fn cancel(
    Caller(token): Requester,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Body(body): Body<Reason>,
) -> Answer<Status> {
    let request =
        operator::request::cancel(&app, &Lookup::of(&app, &tenant).await?.key, &token.decides(&body.reason)?).await?;
    require_cancelled(&request)?;
    Ok(Json(status::of_one(&app, request).await?))
}

async fn change_hold(token: &Token, app: &App, tenant: &str, change: Change<'_>, reason: &str) -> Answer<Hold> {
    let lookup = Lookup::of(app, tenant).await?;
    Ok(Json(brakes::change_hold(app, &lookup, change, &token.decides(reason)?).await?))
}

/// Keep anything more of a tenant from being removed
#[utoipa::path(post, path = "/v1/tenants/{tenant}/hold", params(("tenant" = String, Path)), request_body = Reason, security(("token" = ["operate"])), responses((status = 200, body = Hold)))]
pub async fn hold(
    Caller(token): Operator,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Body(body): Body<Reason>,
) -> Answer<Hold> {
    change_hold(&token, &app, &tenant, Change::Add, &body.reason).await
}

/// Lift a hold
#[utoipa::path(post, path = "/v1/tenants/{tenant}/release", params(("tenant" = String, Path)), request_body = Lift, security(("token" = ["operate"])), responses((status = 200, body = Hold)))]
pub async fn release(
    Caller(token): Operator,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Body(body): Body<Lift>,
) -> Answer<Hold> {
    change_hold(&token, &app, &tenant, Change::Lift(body.id.as_deref()), &body.reason).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Retry {
    reason: String,
    /// Participants that have left the configuration, and the `waiver` of each blocker to accept.
    #[serde(default)]
    waive: Vec<String>,
}

/// Start a failed purge again
#[utoipa::path(post, path = "/v1/tenants/{tenant}/retry", params(("tenant" = String, Path)), request_body = Retry, security(("token" = ["operate"])), responses((status = 200, body = Status)))]
pub async fn retry(
    Caller(token): Operator,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Body(body): Body<Retry>,
) -> Answer<Status> {
    let (key, decision) = (Lookup::of(&app, &tenant).await?.key, token.decides(&body.reason)?);
    let request = operator::retry::retry(&app, &key, &app.full_plan().await?, &body.waive, &decision).await?;
    Ok(Json(status::of_one(&app, request).await?))
}

#[derive(Serialize, ToSchema)]
pub struct Retried {
    tenant: String,
    /// Why it was not retried.
    error: Option<String>,
}

/// Start every failed purge again
#[utoipa::path(post, path = "/v1/retry", request_body = Retry, security(("token" = ["operate"])), responses((status = 200, body = Vec<Retried>)))]
pub async fn retry_all(
    Caller(token): Operator,
    State(app): State<App>,
    Body(body): Body<Retry>,
) -> Answer<Vec<Retried>> {
    let all =
        operator::retry::retry_all(&app, &app.full_plan().await?, &body.waive, &token.decides(&body.reason)?).await?;
    Ok(Json(
        all.into_iter()
            .map(|(tenant, outcome)| Retried { tenant, error: outcome.err().map(|fault| fault.summary) })
            .collect(),
    ))
}

/// Stop all removal, between batches
#[utoipa::path(post, path = "/v1/pause", request_body = Reason, security(("token" = ["operate"])), responses((status = 204)))]
pub async fn pause(
    Caller(token): Operator,
    State(app): State<App>,
    Body(body): Body<Reason>,
) -> Result<StatusCode, Problem> {
    brakes::change_pause(&app, Change::Add, &token.decides(&body.reason)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Lift one pause
#[utoipa::path(post, path = "/v1/resume", request_body = Lift, security(("token" = ["operate"])), responses((status = 204)))]
pub async fn resume(
    Caller(token): Operator,
    State(app): State<App>,
    Body(body): Body<Lift>,
) -> Result<StatusCode, Problem> {
    brakes::change_pause(&app, Change::Lift(body.id.as_deref()), &token.decides(&body.reason)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Take a dead letter off the list
#[utoipa::path(post, path = "/v1/dead-letters/{id}/discard", params(("id" = i64, Path)), request_body = Reason, security(("token" = ["operate"])), responses((status = 200, body = DeadLetter)))]
pub async fn discard(
    Caller(token): Operator,
    State(app): State<App>,
    Path(id): Path<i64>,
    Body(body): Body<Reason>,
) -> Answer<DeadLetter> {
    Ok(Json(operator::dead_letters::discard(&app, id, &token.decides(&body.reason)?).await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Revoke {
    reason: String,
    /// Must be true for a tenant that is not back, whom no later restore would then have purged again.
    #[serde(default)]
    even_if_not_back: bool,
}

/// Let a tenant live again that was deleted by mistake
#[utoipa::path(post, path = "/v1/tenants/{tenant}/revoke", params(("tenant" = String, Path)), request_body = Revoke, security(("token" = ["operate"])), responses((status = 200, body = Vec<Entry>)))]
pub async fn revoke(
    Caller(token): Operator,
    State(app): State<App>,
    Path(tenant): Path<String>,
    Body(body): Body<Revoke>,
) -> Answer<Vec<Entry>> {
    let (decision, revocation) = (token.decides(&body.reason)?, Revocation::prepare(&app, &tenant).await?);
    if !revocation.is_back && !body.even_if_not_back {
        let why = format!("{} To revoke all the same, send `even_if_not_back`", revocation.effects().join(" "));
        return Err(Problem::new(StatusCode::CONFLICT, why));
    }
    Ok(Json(revocation.apply(&app, &decision).await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Reapply {
    reason: String,
    /// Without it, nothing is written.
    #[serde(default)]
    apply: bool,
    /// All in the ledger, if left out.
    #[serde(default)]
    tenants: Vec<String>,
    /// The `next` of the answer before.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Reapplied {
    items: Vec<Report>,
    /// Null once the whole ledger has been looked at.
    next: Option<String>,
}

/// Find deleted tenants that are back, 200 at a time, and with `apply` purge them again
#[utoipa::path(post, path = "/v1/reapply", request_body = Reapply, security(("token" = ["operate"])), responses((status = 200, body = Reapplied)))]
pub async fn reapply(Caller(token): Operator, State(app): State<App>, Body(body): Body<Reapply>) -> Answer<Reapplied> {
    let decision = Some(token.decides(&body.reason)?).filter(|_| body.apply);
    let mut reapplication = Reapplication::prepare(&app, &body.tenants, decision).await?;
    let next = if body.tenants.is_empty() { reapplication.keep_page(body.cursor.as_deref(), 200) } else { None };
    Ok(Json(Reapplied { items: reapplication.reports().collect().await, next }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    reason: String,
    name: String,
    /// Only those that the caller has.
    scopes: Vec<Scope>,
}

#[derive(Serialize, ToSchema)]
pub struct Secret {
    token: String,
}

/// Make a token
#[utoipa::path(post, path = "/v1/tokens", request_body = NewToken, security(("token" = ["operate"])), responses((status = 200, body = Secret)))]
pub async fn create_token(
    Caller(token): Operator,
    State(app): State<App>,
    Body(body): Body<NewToken>,
) -> Answer<Secret> {
    body.scopes.iter().try_for_each(|scope| token.require(*scope))?;
    Ok(Json(Secret {
        token: operator::tokens::create(&app, &body.name, &body.scopes, &token.decides(&body.reason)?).await?,
    }))
}

/// Revoke a token
#[utoipa::path(post, path = "/v1/tokens/{name}/revoke", params(("name" = String, Path)), request_body = Reason, security(("token" = ["operate"])), responses((status = 204)))]
pub async fn revoke_token(
    Caller(token): Operator,
    State(app): State<App>,
    Path(name): Path<String>,
    Body(body): Body<Reason>,
) -> Result<StatusCode, Problem> {
    operator::tokens::revoke(&app, &name, &token.decides(&body.reason)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

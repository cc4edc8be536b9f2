//! The HTTP API. Its OpenAPI document is made from these handlers.

mod decide;
mod read;

use axum::extract::{FromRequest, FromRequestParts};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::{IntoParams, OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::App;
use super::problem::Problem;
use crate::domain::text::digest;
use crate::store::tokens::{self, Scope, Token};

type Answer<T> = Result<Json<T>, Problem>;

/// Every refusal is a `Problem`: 401 without a valid token, 403 without the scope, 404 for an
/// unknown tenant, 409 where the state forbids it, 413 or 422 for a wrong body, and 503 while a
/// store is out of reach.
#[derive(OpenApi)]
#[openapi(info(title = "tenant-purge", version = "1"), components(schemas(Problem)))]
struct Document;

pub fn routes() -> Router<App> {
    let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(read::standing))
        .routes(routes!(read::purges))
        .routes(routes!(read::pauses))
        .routes(routes!(read::purge, decide::request))
        .routes(routes!(read::events))
        .routes(routes!(decide::cancel))
        .routes(routes!(decide::hold))
        .routes(routes!(decide::release))
        .routes(routes!(decide::retry))
        .routes(routes!(decide::retry_all))
        .routes(routes!(decide::pause))
        .routes(routes!(decide::resume))
        .routes(routes!(read::dead_letters))
        .routes(routes!(read::dead_letter))
        .routes(routes!(decide::discard))
        .routes(routes!(read::ledger))
        .routes(routes!(read::tenant_ledger))
        .routes(routes!(read::receipts))
        .routes(routes!(read::restored))
        .routes(routes!(decide::revoke))
        .routes(routes!(decide::reapply))
        .routes(routes!(read::tokens, decide::create_token))
        .routes(routes!(decide::revoke_token))
        .split_for_parts();
    document
        .components
        .get_or_insert_default()
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    router.route("/v1/openapi.json", get(move |_: Reader| std::future::ready(Json(document.clone()))))
}

/// A caller whose token has one scope. It is checked before the rest of the request is read.
struct Caller<const SCOPE: usize>(Token);

const SCOPES: [Scope; 4] = [Scope::Read, Scope::Standing, Scope::Request, Scope::Operate];
type Reader = Caller<0>;
type Gatekeeper = Caller<1>;
type Requester = Caller<2>;
type Operator = Caller<3>;

impl<const SCOPE: usize> FromRequestParts<App> for Caller<SCOPE> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, deployment: &App) -> Result<Self, Problem> {
        let unknown =
            || Problem::new(StatusCode::UNAUTHORIZED, "this needs a valid token, as `Authorization: Bearer TOKEN`");
        let given = parts.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let (_, secret) = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(unknown)?;
        let found = async { tokens::find(&mut *deployment.begin().await?, &digest(secret.trim())).await };
        // Whoever this is has not been recognised, and is not told about our servers.
        let found = found
            .await
            .map_err(|_| Problem::new(StatusCode::SERVICE_UNAVAILABLE, "tokens cannot be checked at present"))?;
        let token = found.ok_or_else(unknown)?;
        token.require(SCOPES[SCOPE])?;
        Ok(Self(token))
    }
}

#[derive(FromRequest)]
#[from_request(via(Json), rejection(Problem))]
struct Body<T>(T);

#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Path), rejection(Problem))]
struct Path<T>(T);

#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Query), rejection(Problem))]
struct Query<T>(T);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Paging {
    /// The `next` of the page before.
    cursor: Option<String>,
    /// From 1 to 200; 50 if left out.
    limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
struct Page<T> {
    items: Vec<T>,
    /// Null on the last page.
    next: Option<String>,
}

impl Paging {
    fn limit(&self) -> i64 {
        self.limit.unwrap_or(50).clamp(1, 200).into()
    }

    fn number(&self, first: i64) -> Result<i64, Problem> {
        self.cursor
            .as_deref()
            .map_or(Ok(first), str::parse)
            .map_err(|_| Problem::new(StatusCode::BAD_REQUEST, "this is no cursor of this list"))
    }

    fn name(&self) -> &str {
        self.cursor.as_deref().unwrap_or_default()
    }

    fn page<T>(&self, items: Vec<T>, last: Option<impl ToString>) -> Json<Page<T>> {
        let next = last.filter(|_| items.len() as i64 == self.limit()).map(|cursor| cursor.to_string());
        Json(Page { items, next })
    }
}

//! The HTTP API: its routes, its authentication and its paging. The handlers are in `read` and `decide`.
//!
//! The OpenAPI document is generated from the handlers, so API users read the doc comments on the handlers and on
//! their types.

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

type JsonResult<T> = Result<Json<T>, Problem>;

/// The body of every error response is a `Problem`. The status is 401 without a valid token, 403 if the token lacks
/// the scope, 404 for an unknown tenant, 409 if the current state forbids the call, 413 or 422 for a wrong body, and
/// 503 while a store cannot be reached.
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

/// Extracts the bearer token, and refuses the call unless it has the scope `SCOPES[SCOPE]`. Handlers take it as their
/// first argument, so it is checked before the rest of the request is read.
struct Caller<const SCOPE: usize>(Token);

/// `Caller` takes an index into this list, because a const parameter cannot be an enum.
const SCOPES: [Scope; 4] = [Scope::Read, Scope::Standing, Scope::Request, Scope::Operate];
type Reader = Caller<0>;
type StandingReader = Caller<1>;
type Requester = Caller<2>;
type Operator = Caller<3>;

impl<const SCOPE: usize> FromRequestParts<App> for Caller<SCOPE> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, deployment: &App) -> Result<Self, Problem> {
        let unauthorized =
            || Problem::new(StatusCode::UNAUTHORIZED, "this needs a valid token, as `Authorization: Bearer TOKEN`");
        let authorization = parts.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let secret = match authorization.and_then(|value| value.split_once(' ')) {
            Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => secret.trim(),
            _ => return Err(unauthorized()),
        };
        let lookup = async { tokens::find(&mut *deployment.control.begin_checked().await?, &digest(secret)).await };
        // The caller is not authenticated yet, so the error must not describe the database.
        let found = lookup
            .await
            .map_err(|_| Problem::new(StatusCode::SERVICE_UNAVAILABLE, "tokens cannot be checked at present"))?;
        let token = found.ok_or_else(unauthorized)?;
        token.require_scope(SCOPES[SCOPE])?;
        Ok(Self(token))
    }
}

/// axum's `Json` extractor, with a `Problem` as its rejection.
#[derive(FromRequest)]
#[from_request(via(Json), rejection(Problem))]
struct Body<T>(T);

/// axum's `Path` extractor, with a `Problem` as its rejection.
#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Path), rejection(Problem))]
struct Path<T>(T);

/// axum's `Query` extractor, with a `Problem` as its rejection.
#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Query), rejection(Problem))]
struct Query<T>(T);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Paging {
    /// The `next` value of the previous page. Leave it out for the first page.
    cursor: Option<String>,
    /// The most items to return, from 1 to 200. The default is 50.
    limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
struct Page<T> {
    items: Vec<T>,
    /// The `cursor` for the next page, or null on the last page.
    next: Option<String>,
}

impl Paging {
    fn limit(&self) -> i64 {
        self.limit.unwrap_or(50).clamp(1, 200).into()
    }

    /// Reads the cursor of a list that is sorted by descending number. The page has the items below that number.
    fn before(&self) -> Result<i64, Problem> {
        let Some(cursor) = &self.cursor else { return Ok(i64::MAX) };
        cursor.parse().map_err(|_| Problem::new(StatusCode::BAD_REQUEST, "the cursor is not valid for this list"))
    }

    /// Reads the cursor of a list that is sorted by name. The page has the items after that name.
    fn after(&self) -> &str {
        self.cursor.as_deref().unwrap_or_default()
    }

    /// Makes a page of `items`. `last` is the last item's cursor, which becomes the page's `next` if the page is full.
    fn page<T>(&self, items: Vec<T>, last: Option<impl ToString>) -> Json<Page<T>> {
        let is_full = items.len() as i64 == self.limit();
        let next = if is_full { last.map(|cursor| cursor.to_string()) } else { None };
        Json(Page { items, next })
    }
}

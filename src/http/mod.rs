//! The HTTP servers: the API and the console on one port, and metrics on another. Both answer health checks.

mod api;
mod console;
mod problem;
mod token;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;

use crate::domain::fault::{Fault, Result};
use crate::metrics::{self, METRICS};
use crate::operator::request::preflight_early;
use crate::purge::Deployment;
use crate::store::gauges;
use crate::store::requests::{self, Request};

/// The state that axum gives to every handler.
type App = Arc<Deployment>;

const DEFAULT_API_PORT: u16 = 8780;
const DEFAULT_METRICS_PORT: u16 = 9464;
const MAX_BODY_BYTES: usize = 64 << 10;
/// How long the response to a new request waits for its preflight.
const PREFLIGHT_WAIT: Duration = Duration::from_secs(2);
/// How long a scrape waits for the gauges that are read from the database.
const GAUGES_WAIT: Duration = Duration::from_secs(2);
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; \
                                       form-action 'self'; frame-ancestors 'none'; base-uri 'none'";

/// Serves the API and the console in the background, and returns the address that they listen on.
pub async fn serve_api(deployment: App, address: Option<SocketAddr>) -> Result<SocketAddr> {
    let routes = health_routes()
        .merge(api::routes())
        .merge(console::routes())
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(axum::middleware::map_response(add_security_headers));
    listen(address, DEFAULT_API_PORT, routes.with_state(deployment)).await
}

/// Serves `/metrics` in the background, and returns the address that it listens on.
pub async fn serve_metrics(deployment: App, address: Option<SocketAddr>) -> Result<SocketAddr> {
    let routes = health_routes().route("/metrics", get(scrape));
    listen(address, DEFAULT_METRICS_PORT, routes.with_state(deployment)).await
}

/// Starts a new request's preflight, waits briefly for it, and returns the request with any blockers that it has
/// recorded. A slower preflight continues in the background, and its blockers appear in the status later.
async fn preflight_briefly(deployment: &App, request: Request) -> Result<Request> {
    let id = request.id;
    let task_deployment = deployment.clone();
    let preflight = tokio::spawn(async move { preflight_early(&task_deployment, &request).await });
    tokio::time::timeout(PREFLIGHT_WAIT, preflight).await.ok();
    requests::get(&mut *deployment.control.begin_checked().await?, id).await
}

/// Serves `routes` at `address`. Without one, it tries the default port on loopback, and then any free port there.
async fn listen(address: Option<SocketAddr>, default_port: u16, routes: Router) -> Result<SocketAddr> {
    let candidates = match address {
        Some(address) => vec![address],
        None => vec![(Ipv4Addr::LOCALHOST, default_port).into(), (Ipv4Addr::LOCALHOST, 0).into()],
    };
    let cannot_listen = |error| Fault::blocked(format!("cannot listen on {}: {error}", candidates[0]));
    let listener = TcpListener::bind(candidates.as_slice()).await.map_err(cannot_listen)?;
    let bound = listener.local_addr().map_err(cannot_listen)?;
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(bound)
}

/// The liveness and readiness probes. They need no token, so they give no details.
fn health_routes() -> Router<App> {
    let ready = async |State(deployment): State<App>| match deployment.control.begin_checked().await {
        Ok(_) => (StatusCode::OK, "ready\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    };
    Router::new().route("/healthz", get(async || "alive\n")).route("/readyz", get(ready))
}

/// Renders the metrics. If the database cannot be reached, the process's own counters are still served.
async fn scrape(State(deployment): State<App>) -> impl IntoResponse {
    let read = async { gauges::read(&mut *deployment.control.begin_checked().await?).await };
    let gauges = tokio::time::timeout(GAUGES_WAIT, read).await.ok().and_then(Result::ok);
    METRICS.set("database_up", gauges.is_some().into());
    for (name, value) in gauges.unwrap_or_default() {
        METRICS.set(&name, value);
    }
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics::render(deployment.own_plan.order()))
}

async fn add_security_headers(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

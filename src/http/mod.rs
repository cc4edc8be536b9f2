//! All that is served: the API and the console on one port, and metrics on another.

mod api;
mod console;
mod problem;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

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

type App = Arc<Deployment>;

const MAX_BODY_BYTES: usize = 64 << 10;
const PREFLIGHT_WAIT: std::time::Duration = std::time::Duration::from_secs(2);
const POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; form-action 'self'; \
                      frame-ancestors 'none'; base-uri 'none'";

pub async fn serve_api(deployment: App, address: Option<SocketAddr>) -> Result<SocketAddr> {
    let routes = health().merge(api::routes()).merge(console::routes());
    let routes = routes.layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).layer(axum::middleware::map_response(harden));
    listen(address, 8780, routes.with_state(deployment)).await
}

pub async fn serve_metrics(deployment: App, address: Option<SocketAddr>) -> Result<SocketAddr> {
    listen(address, 9464, health().route("/metrics", get(scrape)).with_state(deployment)).await
}

/// Returns a new request with its blockers, if the preflight finds them in the time that a caller will wait. It
/// goes on in the background otherwise, and `status` shows them then.
async fn preflight_briefly(deployment: &App, request: Request) -> Result<Request> {
    let (own_deployment, own_request) = (deployment.clone(), request.clone());
    let preflight = tokio::spawn(async move { preflight_early(&own_deployment, &own_request).await });
    tokio::time::timeout(PREFLIGHT_WAIT, preflight).await.ok();
    requests::get(&mut *deployment.begin().await?, request.id).await
}

/// Without an address, takes the usual port on loopback, or any free one if another process has that.
async fn listen(address: Option<SocketAddr>, usual_port: u16, routes: Router) -> Result<SocketAddr> {
    let usual = [usual_port, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let wanted = address.as_ref().map_or(&usual[..], std::slice::from_ref);
    let cannot = |error| Fault::blocked(format!("cannot listen on {}: {error}", wanted[0]));
    let listener = TcpListener::bind(wanted).await.map_err(cannot)?;
    let bound = listener.local_addr().map_err(cannot)?;
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(bound)
}

/// These need no token, so they say nothing but yes or no.
fn health() -> Router<App> {
    let ready = async |State(deployment): State<App>| match deployment.begin().await {
        Ok(_) => (StatusCode::OK, "ready\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    };
    Router::new().route("/healthz", get(async || "alive\n")).route("/readyz", get(ready))
}

/// The process's own counters are served even while the database is away.
async fn scrape(State(deployment): State<App>) -> impl IntoResponse {
    let read = async { gauges::read(&mut *deployment.begin().await?).await };
    let gauges = tokio::time::timeout(std::time::Duration::from_secs(2), read).await.ok().and_then(Result::ok);
    METRICS.set("database_up", gauges.is_some().into());
    gauges.into_iter().flatten().for_each(|(name, value)| METRICS.set(&name, value));
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics::render(deployment.own_plan.order()))
}

async fn harden(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

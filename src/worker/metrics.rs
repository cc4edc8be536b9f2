//! Serves `/metrics`.

use std::net::{Ipv4Addr, SocketAddr};

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::domain::fault::{Fault, Result};

const USUAL_PORT: u16 = 9464;

/// Without an address, takes the usual port on loopback, or any free one if another worker has that.
pub async fn serve(address: Option<SocketAddr>) -> Result<SocketAddr> {
    let usual = [USUAL_PORT, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let wanted = address.as_ref().map_or(&usual[..], std::slice::from_ref);
    let cannot = |error| Fault::blocked(format!("cannot serve metrics on {}: {error}", wanted[0]));
    let listener = TcpListener::bind(wanted).await.map_err(cannot)?;
    let bound = listener.local_addr().map_err(cannot)?;
    let metrics = || async { ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], crate::metrics::render()) };
    tokio::spawn(axum::serve(listener, Router::new().route("/metrics", get(metrics))).into_future());
    Ok(bound)
}

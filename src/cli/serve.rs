//! `serve`: runs the workers, the API, the console and the metrics endpoint.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use serde_json::json;

use super::output::Output;
use super::{Exit, follow};
use crate::http;
use crate::purge::Deployment;
use crate::worker::{Role, Roles, Worker};

/// Run workers until SIGTERM or Ctrl-C. Several processes may have the same role
#[derive(clap::Args)]
pub struct Args {
    /// The roles to run: any of watcher, participant, participant:NAME, verifier, failure and api [default: all]
    #[arg(long, value_delimiter = ',', num_args = 1.., value_name = "ROLE")]
    roles: Vec<Role>,
    /// Where to serve the API and the console [default: 127.0.0.1:8780, or a free port if that is taken]
    #[arg(long, value_name = "ADDRESS", env = "TENANT_PURGE_LISTEN")]
    listen: Option<SocketAddr>,
    /// Where to serve /metrics [default: 127.0.0.1:9464, or a free port if that is taken]
    #[arg(long, value_name = "ADDRESS", env = "TENANT_PURGE_METRICS")]
    metrics: Option<SocketAddr>,
}

pub async fn run(args: Args, deployment: Arc<Deployment>, out: Output) -> Result<Exit> {
    let interrupted = follow::interruption()?;
    deployment.control.require_ready().await?;
    let roles = Roles::new(&args.roles, &deployment)?;
    if roles.uses_ledger() {
        deployment.ledger.require().await?;
    }
    let mut api = None;
    if roles.serves_api {
        api = Some(format!("http://{}", http::serve_api(deployment.clone(), args.listen).await?));
    }
    let worker = Worker::connect(deployment.clone(), roles).await?;
    let queue = if worker.has_shared_broker() { "rabbitmq" } else { "in-process" };
    let metrics = format!("http://{}/metrics", http::serve_metrics(deployment.clone(), args.metrics).await?);
    let mut running = worker.start(None).await?;
    tracing::info!(deployment = deployment.name(), queue, api, metrics, "serving");
    out.print(&json!({ "deployment": deployment.name(), "queue": queue, "api": api, "metrics": metrics }), []);
    let crash = tokio::select! {
        () = interrupted => None,
        fault = running.crashed() => Some(fault),
    };
    running.stop().await;
    tracing::info!("stopped");
    match crash {
        Some(fault) => Err(fault.into()),
        None => Ok(Exit::Success),
    }
}

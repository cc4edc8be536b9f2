//! Tests of how servers are reached in production: over TLS, through a pooler, and with failover.

mod brokers;
mod limits;
mod pooler;
mod tls;

use url::Url;

use crate::support::{World, server};

/// Selects the batches that wait at the test's closed gate (an advisory lock), and not those that wait for another
/// batch.
const AT_THE_GATE: &str = "FROM pg_stat_activity JOIN pg_stat_ssl USING (pid)
                           WHERE datname = current_database() AND wait_event = 'advisory'";

async fn until_at_the_gate(world: &World) {
    world.db.until(&format!("SELECT {AT_THE_GATE}")).await;
}

/// Returns the URL with this host, and with the port that the environment variable holds.
fn rerouted(url: &str, host: &str, port_variable: &str) -> Url {
    let mut url = Url::parse(url).unwrap();
    url.set_host(Some(host)).unwrap();
    url.set_port(Some(server(port_variable).parse().unwrap())).unwrap();
    url
}

//! The ways by which production reaches its servers.

mod brokers;
mod limits;
mod pooler;
mod tls;

use url::Url;

use crate::support::{World, server};

/// Finds a batch that stands at the closed gate, and none that merely waits for another.
const AT_THE_GATE: &str = "FROM pg_stat_activity JOIN pg_stat_ssl USING (pid)
                           WHERE datname = current_database() AND wait_event = 'advisory'";

async fn until_at_the_gate(world: &World) {
    world.db.until(&format!("SELECT {AT_THE_GATE}")).await;
}

/// The URL with this host, and the port that this variable holds.
fn rerouted(url: &str, host: &str, port_variable: &str) -> Url {
    let mut url = Url::parse(url).unwrap();
    url.set_host(Some(host)).unwrap();
    url.set_port(Some(server(port_variable).parse().unwrap())).unwrap();
    url
}

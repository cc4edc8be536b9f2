//! The RabbitMQ nodes that `AMQP_URL` lists, and the failover between them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use lapin::uri::AMQPUri;

use crate::domain::fault::{Fault, Result};

const TIMEOUT: Duration = Duration::from_secs(10);

/// A node's index in `Nodes`.
#[derive(Clone, Copy)]
pub struct Node(usize);

pub struct Nodes {
    uris: Vec<AMQPUri>,
    /// The index of the node to try first.
    preferred: AtomicUsize,
}

impl Nodes {
    pub fn parse(list: &str) -> Result<Self> {
        let parse = |url: &String| {
            let mut uri: AMQPUri = url.trim().parse().ok()?;
            // `amqp://one,two` parses, but as a single host.
            if uri.authority.host.contains(',') {
                return None;
            }
            if uri.vhost.is_empty() {
                uri.vhost = "/".to_owned();
            }
            Some(uri)
        };
        let uris: Vec<AMQPUri> = split(list).iter().map(parse).collect::<Option<_>>().ok_or_else(|| {
            Fault::blocked(
                "AMQP_URL is not a URL like amqp://user:password@host:5672/%2f, or several with commas between them",
            )
        })?;
        // Otherwise a failover would leave the workers split between two sets of queues.
        if uris.iter().any(|uri| uri.vhost != uris[0].vhost) {
            return Err(Fault::blocked("the URLs in AMQP_URL name different virtual hosts"));
        }
        Ok(Self { uris, preferred: AtomicUsize::new(0) })
    }

    pub fn address(&self, node: Node) -> String {
        let authority = &self.uris[node.0].authority;
        format!("{}:{}", authority.host, authority.port)
    }

    /// Calls `open` on each node in turn, starting at the preferred one, and returns the first success. If all fail,
    /// the fault names them all.
    pub async fn first_available<T, F>(&self, open: impl Fn(AMQPUri) -> F) -> Result<(Node, T)>
    where
        F: Future<Output = lapin::Result<T>>,
    {
        let start = self.preferred.load(Ordering::Relaxed);
        let mut failures = Vec::new();
        for node in (start..self.uris.len()).chain(0..start).map(Node) {
            match self.with_timeout(node, open(self.uris[node.0].clone())).await {
                Ok(opened) => {
                    for fault in &failures {
                        tracing::warn!(fault, "using {} instead", self.address(node));
                    }
                    return Ok((node, opened));
                }
                Err(fault) => failures.push(fault.summary),
            }
        }
        Err(Fault::transient(failures.join("; ")))
    }

    /// Runs a call to `node` with a timeout. If it fails, the next node becomes the preferred one, so that the next
    /// connection does not start by waiting for a node that does not answer.
    pub async fn with_timeout<T>(&self, node: Node, call: impl Future<Output = lapin::Result<T>>) -> Result<T> {
        let cause = match tokio::time::timeout(TIMEOUT, call).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "no answer within 10 seconds".to_owned(),
        };
        let next = (node.0 + 1) % self.uris.len();
        self.preferred.compare_exchange(node.0, next, Ordering::Relaxed, Ordering::Relaxed).ok();
        Err(Fault::transient(format!("cannot use RabbitMQ at {}: {cause}", self.address(node))))
    }
}

/// Splits a list of URLs. A password or a virtual host may contain a comma, so only a comma that is followed by a
/// scheme separates two URLs.
fn split(list: &str) -> Vec<String> {
    let mut urls: Vec<String> = Vec::new();
    for piece in list.split(',') {
        match urls.last_mut() {
            Some(url) if !piece.contains("://") => url.extend([",", piece]),
            _ => urls.push(piece.to_owned()),
        }
    }
    urls
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_comma_before_a_scheme_separates_two_urls() {
        let nodes = Nodes::parse("amqp://app:a,b@one/x,y, amqps://app:c@two/x,y?heartbeat=5").unwrap();
        assert_eq!([0, 1].map(|index| nodes.address(Node(index))), ["one:5672", "two:5671"]);
        assert_eq!(nodes.uris[0].authority.userinfo.password, "a,b");
        assert_eq!(nodes.uris[1].vhost, "x,y");
    }

    #[test]
    fn a_list_of_bare_hosts_or_of_different_virtual_hosts_is_refused() {
        for list in ["amqp://one,two", "amqp://one:1,two:2/", "amqp://one,http://two", "amqp://one/a,amqp://two/b"] {
            assert!(Nodes::parse(list).is_err(), "{list}");
        }
    }
}

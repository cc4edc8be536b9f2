//! The nodes that `AMQP_URL` lists, and which of them to try first.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use lapin::uri::AMQPUri;

use crate::domain::fault::{Fault, Result};

const TIMEOUT: Duration = Duration::from_secs(10);

/// A place in the list.
#[derive(Clone, Copy)]
pub struct Node(usize);

pub struct Nodes {
    uris: Vec<AMQPUri>,
    preferred: AtomicUsize,
}

impl Nodes {
    pub fn parse(list: &str) -> Result<Self> {
        let parse = |url: &String| {
            let mut uri: AMQPUri = url.trim().parse().ok().filter(|uri: &AMQPUri| !uri.authority.host.contains(','))?;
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
        // Workers would be split between two sets of queues, but only once a node had failed.
        if uris.iter().any(|uri| uri.vhost != uris[0].vhost) {
            return Err(Fault::blocked("the URLs in AMQP_URL name different virtual hosts"));
        }
        Ok(Self { uris, preferred: AtomicUsize::new(0) })
    }

    pub fn address(&self, node: Node) -> String {
        let authority = &self.uris[node.0].authority;
        format!("{}:{}", authority.host, authority.port)
    }

    /// Tries each node once, from the preferred one on. If none will do, the fault names them all.
    pub async fn first<T, F>(&self, open: impl Fn(AMQPUri) -> F) -> Result<(Node, T)>
    where
        F: Future<Output = lapin::Result<T>>,
    {
        let (start, mut causes) = (self.preferred.load(Ordering::Relaxed), Vec::new());
        for node in (start..self.uris.len()).chain(0..start).map(Node) {
            match self.bounded(node, open(self.uris[node.0].clone())).await {
                Ok(opened) => {
                    causes.iter().for_each(|fault| tracing::warn!(fault, "using {} instead", self.address(node)));
                    return Ok((node, opened));
                }
                Err(fault) => causes.push(fault.summary),
            }
        }
        Err(Fault::transient(causes.join("; ")))
    }

    /// After a failure the next node is preferred, so that a silent one is not waited for twice.
    pub async fn bounded<T>(&self, node: Node, call: impl Future<Output = lapin::Result<T>>) -> Result<T> {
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

/// A password or a virtual host may hold a comma, so only one before a scheme parts two URLs.
fn split(list: &str) -> Vec<String> {
    let mut urls: Vec<String> = Vec::new();
    for piece in list.split(',') {
        match urls.last_mut().filter(|_| !piece.contains("://")) {
            Some(url) => url.extend([",", piece]),
            None => urls.push(piece.to_owned()),
        }
    }
    urls
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_comma_before_a_scheme_parts_two_urls() {
        let nodes = Nodes::parse("amqp://app:a,b@one/x,y, amqps://app:c@two/x,y?heartbeat=5").unwrap();
        assert_eq!([0, 1].map(|place| nodes.address(Node(place))), ["one:5672", "two:5671"]);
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

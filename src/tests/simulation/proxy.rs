//! A proxy between the handlers and PostgreSQL that lets through one statement at a time.
//!
//! It has no task of its own. Nothing reaches the server unless the simulation passes it on, and
//! so the seed alone decides how the statements of several workers interleave.

use std::net::TcpListener;

use sqlx::{Connection, PgConnection};
use url::Url;

use super::protocol::{Client, Request, Server, query};

/// Identifies the handler that has sent a statement.
pub type Owner = usize;

/// An out-of-memory error, which is a transient fault and leaves the connection usable.
const FAILURE: &str = "DO $$ BEGIN RAISE 'a simulated fault' USING ERRCODE = '53200'; END $$";

/// Whether these statements are sent depends on a cache, so they are not counted: a replay would count differently.
const UNCOUNTED: [&str; 2] = ["SELECT pg_type.oid", "SELECT body FROM tenant_purge.plans"];

pub struct Proxy {
    listener: TcpListener,
    server: Url,
    newcomers: Vec<Client>,
    links: Vec<Link>,
    /// Connections of clients that only probed the server. They are reused, because signing in is slow.
    spares: Vec<Server>,
    lookout: PgConnection,
    buffer: Vec<u8>,
}

struct Link {
    client: Client,
    server: Server,
    owner: Owner,
    state: State,
}

enum State {
    Free,
    Holding(Request),
    /// The statement is in the server, and waits for the locks of these backends.
    Waiting(Vec<i32>),
}

impl Proxy {
    pub async fn to(server: &Url) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let lookout = PgConnection::connect(server.as_str()).await.unwrap();
        let (newcomers, links, spares) = Default::default();
        Self { listener, server: server.clone(), newcomers, links, spares, lookout, buffer: vec![0; 1 << 16] }
    }

    pub fn url(&self, database: &str) -> String {
        let mut url = self.server.clone();
        url.set_host(Some("127.0.0.1")).unwrap();
        url.set_port(Some(self.listener.local_addr().unwrap().port())).unwrap();
        url.set_path(database);
        url.set_query(Some("sslmode=disable"));
        url.into()
    }

    /// Takes in what has been sent. Statements are held as `owner`'s, and all else is served.
    /// Returns whether there was anything.
    pub fn receive(&mut self, owner: Owner) -> bool {
        let mut was_busy = false;
        let mut has_left = false;
        for link in &mut self.links {
            was_busy |= link.receive(owner, &mut self.buffer);
            has_left |= link.client.has_left;
        }
        if has_left {
            let servers = self.links.extract_if(.., |link| link.client.has_left).map(|link| link.server);
            self.spares.extend(servers.filter(|server| server.welcome.is_some()));
        }
        was_busy || self.admit()
    }

    fn admit(&mut self) -> bool {
        self.newcomers.extend(self.listener.accept().ok().map(|(stream, _)| Client::new(stream)));
        let Some(mut client) = self.newcomers.pop() else { return false };
        client.listen(&mut self.buffer);
        let Some(greeting) = client.greeting() else {
            self.newcomers.splice(..0, Some(client).filter(|client| !client.has_left));
            return false;
        };
        let spare = self.spares.extract_if(.., |spare| spare.greeting == greeting).next();
        let mut server = spare.unwrap_or_else(|| Server::greet(&self.server, greeting));
        client.tell(&server.welcome.clone().unwrap_or_else(|| server.await_answer()));
        self.links.push(Link { client, server, owner: 0, state: State::Free });
        true
    }

    /// Returns a link on which `owner` has a statement held, and that statement.
    pub fn held(&self, owner: Owner) -> Option<(usize, &str)> {
        self.links.iter().enumerate().find_map(|(at, link)| match &link.state {
            State::Holding(request) if link.owner == owner => Some((at, request.sql.as_deref()?)),
            _ => None,
        })
    }

    pub async fn pass(&mut self, at: usize) {
        let link = &mut self.links[at];
        let State::Holding(request) = std::mem::replace(&mut link.state, State::Free) else { unreachable!() };
        link.server.send(&request.bytes);
        while !self.links[at].relay_answer() && !self.is_behind_a_lock(at).await {}
    }

    /// Answers with an error, and aborts the transaction as an error does.
    pub fn fail(&mut self, at: usize) {
        self.links[at].state = State::Free;
        self.links[at].exchange(&query(FAILURE));
    }

    /// Lets a COMMIT take effect, and then answers with an error.
    pub fn commit_and_fail(&mut self, at: usize) {
        self.links[at].server.send(&query("COMMIT"));
        self.links[at].server.await_answer();
        self.fail(at);
    }

    /// Throws away a dead worker's statements. Its connections are kept, since making new ones is slow.
    pub fn discard(&mut self, owner: Owner) {
        while let Some((at, _)) = self.held(owner) {
            let link = &mut self.links[at];
            link.state = State::Free;
            link.client.tell(&link.server.ready());
        }
    }

    /// Finishes each statement whose lock has come free, so that it races with no later one.
    pub async fn finish_unblocked(&mut self) {
        for at in 0..self.links.len() {
            if matches!(self.links[at].state, State::Waiting(_)) {
                while !self.is_behind_a_lock(at).await && !self.links[at].relay_answer() {}
            }
        }
    }

    pub fn waits_for_another(&self, owner: Owner) -> bool {
        let is_anothers =
            |backend: &i32| self.links.iter().any(|link| link.server.backend == *backend && link.owner != owner);
        let waits = |link: &Link| matches!(&link.state, State::Waiting(backends) if backends.iter().any(is_anothers));
        self.links.iter().any(|link| link.owner == owner && waits(link))
    }

    pub fn has_transaction(&self, owner: Owner) -> bool {
        self.links.iter().any(|link| link.owner == owner && link.server.is_in_transaction())
    }

    async fn is_behind_a_lock(&mut self, at: usize) -> bool {
        let mut backends: Vec<i32> = Vec::new();
        if self.links.iter().enumerate().any(|(other, link)| other != at && link.server.is_in_transaction()) {
            let blocking = sqlx::query_scalar("SELECT pg_blocking_pids($1)").bind(self.links[at].server.backend);
            backends = blocking.fetch_one(&mut self.lookout).await.unwrap();
            backends.retain(|backend| self.links.iter().any(|link| link.server.backend == *backend));
        }
        let is_behind = !backends.is_empty();
        self.links[at].state = if is_behind { State::Waiting(backends) } else { State::Free };
        is_behind
    }
}

impl Link {
    fn receive(&mut self, owner: Owner, buffer: &mut [u8]) -> bool {
        if !matches!(self.state, State::Free) {
            return false;
        }
        self.client.listen(buffer);
        let mut was_busy = false;
        while let Some(request) = self.client.request() {
            was_busy = true;
            match (request.sql.as_deref(), request.bytes[0]) {
                // The pool sends a ROLLBACK in the background, whenever it gets to it.
                (Some(sql), _) if sql != "ROLLBACK" && !UNCOUNTED.iter().any(|start| sql.starts_with(start)) => {
                    (self.owner, self.state) = (owner, State::Holding(request));
                    break;
                }
                // A Sync alone is the pool's ping.
                (_, b'S') => self.client.tell(&self.server.ready()),
                (_, b'X') => self.client.has_left = true,
                _ => self.exchange(&request.bytes),
            }
        }
        was_busy
    }

    fn exchange(&mut self, bytes: &[u8]) {
        self.server.send(bytes);
        self.client.tell(&self.server.await_answer());
    }

    fn relay_answer(&mut self) -> bool {
        self.server.answer().map(|answer| self.client.tell(&answer)).is_some()
    }
}

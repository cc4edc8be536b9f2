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

/// Statements that are passed on at once and not counted. Whether they are sent depends on a cache, so counting them
/// would make a replay differ.
const UNCOUNTED: [&str; 2] = ["SELECT pg_type.oid", "SELECT body FROM tenant_purge.plans"];

pub struct Proxy {
    listener: TcpListener,
    server: Url,
    connecting: Vec<Client>,
    links: Vec<Link>,
    /// Connections of clients that only probed the server. They are reused, because signing in is slow.
    spares: Vec<Server>,
    lock_monitor: PgConnection,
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
    /// The statement was sent to the server, and waits for locks that these backends hold.
    Waiting(Vec<i32>),
}

impl Proxy {
    pub async fn to(server: &Url) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let lock_monitor = PgConnection::connect(server.as_str()).await.unwrap();
        Self {
            listener,
            server: server.clone(),
            connecting: Vec::new(),
            links: Vec::new(),
            spares: Vec::new(),
            lock_monitor,
            buffer: vec![0; 1 << 16],
        }
    }

    pub fn url(&self, database: &str) -> String {
        let mut url = self.server.clone();
        url.set_host(Some("127.0.0.1")).unwrap();
        url.set_port(Some(self.listener.local_addr().unwrap().port())).unwrap();
        url.set_path(database);
        url.set_query(Some("sslmode=disable"));
        url.into()
    }

    /// Reads what the clients have sent. Statements are held back and attributed to `owner`; all other messages are
    /// answered at once. Returns whether there was any activity.
    pub fn receive(&mut self, owner: Owner) -> bool {
        let mut was_busy = false;
        let mut any_closed = false;
        for link in &mut self.links {
            was_busy |= link.receive(owner, &mut self.buffer);
            any_closed |= link.client.is_closed;
        }
        if any_closed {
            let servers = self.links.extract_if(.., |link| link.client.is_closed).map(|link| link.server);
            self.spares.extend(servers.filter(|server| server.auth_response.is_some()));
        }
        was_busy || self.accept()
    }

    fn accept(&mut self) -> bool {
        self.connecting.extend(self.listener.accept().ok().map(|(stream, _)| Client::new(stream)));
        let Some(mut client) = self.connecting.pop() else { return false };
        client.read(&mut self.buffer);
        let Some(startup) = client.startup() else {
            self.connecting.splice(..0, Some(client).filter(|client| !client.is_closed));
            return false;
        };
        let spare = self.spares.extract_if(.., |spare| spare.startup == startup).next();
        let mut server = spare.unwrap_or_else(|| Server::connect(&self.server, startup));
        client.send(&server.auth_response.clone().unwrap_or_else(|| server.await_answer()));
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
        while !self.links[at].relay_answer() && !self.is_blocked(at).await {}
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
            link.client.send(&link.server.ready_for_query());
        }
    }

    /// Waits for each statement that is no longer blocked, so that it cannot race with a later one.
    pub async fn finish_unblocked(&mut self) {
        for at in 0..self.links.len() {
            if matches!(self.links[at].state, State::Waiting(_)) {
                while !self.is_blocked(at).await && !self.links[at].relay_answer() {}
            }
        }
    }

    pub fn waits_for_another(&self, owner: Owner) -> bool {
        let belongs_to_another =
            |backend: &i32| self.links.iter().any(|link| link.server.backend == *backend && link.owner != owner);
        let waits =
            |link: &Link| matches!(&link.state, State::Waiting(backends) if backends.iter().any(belongs_to_another));
        self.links.iter().any(|link| link.owner == owner && waits(link))
    }

    pub fn has_transaction(&self, owner: Owner) -> bool {
        self.links.iter().any(|link| link.owner == owner && link.server.is_in_transaction())
    }

    async fn is_blocked(&mut self, at: usize) -> bool {
        let mut backends: Vec<i32> = Vec::new();
        if self.links.iter().enumerate().any(|(other, link)| other != at && link.server.is_in_transaction()) {
            let blocking = sqlx::query_scalar("SELECT pg_blocking_pids($1)").bind(self.links[at].server.backend);
            backends = blocking.fetch_one(&mut self.lock_monitor).await.unwrap();
            backends.retain(|backend| self.links.iter().any(|link| link.server.backend == *backend));
        }
        let is_blocked = !backends.is_empty();
        self.links[at].state = if is_blocked { State::Waiting(backends) } else { State::Free };
        is_blocked
    }
}

impl Link {
    fn receive(&mut self, owner: Owner, buffer: &mut [u8]) -> bool {
        if !matches!(self.state, State::Free) {
            return false;
        }
        self.client.read(buffer);
        let mut was_busy = false;
        while let Some(request) = self.client.request() {
            was_busy = true;
            match (request.sql.as_deref(), request.bytes[0]) {
                // A ROLLBACK is never held, because the pool sends it in the background at an unpredictable time.
                (Some(sql), _) if sql != "ROLLBACK" && !UNCOUNTED.iter().any(|start| sql.starts_with(start)) => {
                    self.owner = owner;
                    self.state = State::Holding(request);
                    break;
                }
                // A Sync alone is the pool's ping.
                (_, b'S') => self.client.send(&self.server.ready_for_query()),
                (_, b'X') => self.client.is_closed = true,
                _ => self.exchange(&request.bytes),
            }
        }
        was_busy
    }

    fn exchange(&mut self, bytes: &[u8]) {
        self.server.send(bytes);
        self.client.send(&self.server.await_answer());
    }

    fn relay_answer(&mut self) -> bool {
        self.server.answer().map(|answer| self.client.send(&answer)).is_some()
    }
}

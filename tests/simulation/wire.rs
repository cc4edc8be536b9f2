//! A proxy between the handlers and PostgreSQL that lets through one statement at a time.
//!
//! It has no task of its own. Nothing reaches the server unless the simulation passes it on, and
//! so the seed alone decides how the statements of several workers interleave.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use sqlx::{Connection, PgConnection};
use url::Url;

/// Whose statement it is.
pub type Owner = usize;

/// Out of memory: a passing fault that leaves the connection usable.
const FAILURE: &str = "DO $$ BEGIN RAISE 'a simulated fault' USING ERRCODE = '53200'; END $$";

/// These come or not as a cache is warm, or in the background, so a replay could not count them.
const UNCOUNTED: [&str; 2] = ["SELECT pg_type.oid", "SELECT body FROM tenant_purge.plans"];

/// How long an answer may take before we ask whether a lock is in its way.
const PATIENCE: Duration = Duration::from_millis(1);

pub struct Wire {
    listener: TcpListener,
    server: Url,
    links: Vec<Link>,
    lookout: PgConnection,
}

enum State {
    Free,
    Holding {
        sql: String,
        bytes: Vec<u8>,
    },
    /// In the server, behind the locks of these backends.
    Waiting(Vec<i32>),
    Closed,
}

struct Link {
    client: TcpStream,
    server: TcpStream,
    from_client: Vec<u8>,
    from_server: Vec<u8>,
    chunk: Vec<u8>,
    has_greeted: bool,
    backend: i32,
    /// As ReadyForQuery last gave it.
    status: u8,
    prepared: HashMap<String, String>,
    owner: Owner,
    state: State,
}

impl Wire {
    pub async fn to(server: &Url) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let lookout = PgConnection::connect(server.as_str()).await.unwrap();
        Self { listener, server: server.clone(), links: Vec::new(), lookout }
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
    pub fn gather(&mut self, owner: Owner) -> bool {
        let mut was_busy = false;
        for link in &mut self.links {
            was_busy |= link.gather(owner);
        }
        self.links.retain(|link| !matches!(link.state, State::Closed));
        if !was_busy && let Ok((client, _)) = self.listener.accept() {
            let server = TcpStream::connect(&*self.server.socket_addrs(|| Some(5432)).unwrap()).unwrap();
            self.links.push(Link::new(client, server));
            return true;
        }
        was_busy
    }

    /// A link on which `owner` has a statement held, and that statement.
    pub fn held(&self, owner: Owner) -> Option<(usize, &str)> {
        self.links.iter().enumerate().find_map(|(at, link)| match &link.state {
            State::Holding { sql, .. } if link.owner == owner => Some((at, sql.as_str())),
            _ => None,
        })
    }

    pub async fn pass(&mut self, at: usize) {
        let link = &mut self.links[at];
        let State::Holding { bytes, .. } = std::mem::replace(&mut link.state, State::Free) else { unreachable!() };
        link.server.write_all(&bytes).unwrap();
        while !self.links[at].relay_answer() && !self.is_behind_a_lock(at).await {}
    }

    /// Answers with an error, and aborts the transaction as an error does.
    pub fn fail(&mut self, at: usize) {
        self.links[at].state = State::Free;
        self.links[at].exchange(&query(FAILURE));
    }

    /// Lets a COMMIT take effect, and then answers with an error.
    pub fn commit_and_fail(&mut self, at: usize) {
        let link = &mut self.links[at];
        link.server.write_all(&query("COMMIT")).unwrap();
        while link.answer().is_none() {}
        self.fail(at);
    }

    /// Throws away a dead worker's statements. Its connections are kept, since new ones are dear.
    pub fn discard(&mut self, owner: Owner) {
        while let Some((at, _)) = self.held(owner) {
            self.links[at].state = State::Free;
            self.links[at].say_ready();
        }
    }

    /// Sees each statement through whose lock has come free, so that it races with no later one.
    pub async fn look_after_waiting(&mut self) {
        for at in 0..self.links.len() {
            if matches!(self.links[at].state, State::Waiting(_)) {
                while !self.is_behind_a_lock(at).await && !self.links[at].relay_answer() {}
            }
        }
    }

    pub fn waits_for_another(&self, owner: Owner) -> bool {
        let is_anothers = |backend: &i32| self.links.iter().any(|link| link.backend == *backend && link.owner != owner);
        let waits = |link: &Link| matches!(&link.state, State::Waiting(backends) if backends.iter().any(is_anothers));
        self.links.iter().any(|link| link.owner == owner && waits(link))
    }

    pub fn has_transaction(&self, owner: Owner) -> bool {
        self.links.iter().any(|link| link.owner == owner && link.status != b'I')
    }

    async fn is_behind_a_lock(&mut self, at: usize) -> bool {
        let mut backends: Vec<i32> = Vec::new();
        if self.links.iter().enumerate().any(|(other, link)| other != at && link.status != b'I') {
            let blocking = sqlx::query_scalar("SELECT pg_blocking_pids($1)").bind(self.links[at].backend);
            backends = blocking.fetch_one(&mut self.lookout).await.unwrap();
            backends.retain(|backend| self.links.iter().any(|link| link.backend == *backend));
        }
        let is_behind = !backends.is_empty();
        self.links[at].state = if is_behind { State::Waiting(backends) } else { State::Free };
        is_behind
    }
}

impl Link {
    fn new(client: TcpStream, server: TcpStream) -> Self {
        client.set_nonblocking(true).unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        [&client, &server].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
        Self {
            client,
            server,
            from_client: Vec::new(),
            from_server: Vec::new(),
            chunk: vec![0; 1 << 16],
            has_greeted: false,
            backend: 0,
            status: b'I',
            prepared: HashMap::new(),
            owner: 0,
            state: State::Free,
        }
    }

    fn gather(&mut self, owner: Owner) -> bool {
        if !matches!(self.state, State::Free) {
            return false;
        }
        match self.client.read(&mut self.chunk) {
            Ok(length @ 1..) => self.from_client.extend_from_slice(&self.chunk[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.state = State::Closed,
        }
        let mut was_busy = false;
        while matches!(self.state, State::Free)
            && let Some((bytes, sql)) = self.next_request()
        {
            was_busy = true;
            match (sql, bytes[0]) {
                (Some(sql), _) if sql != "ROLLBACK" && !UNCOUNTED.iter().any(|start| sql.starts_with(start)) => {
                    (self.owner, self.state) = (owner, State::Holding { sql, bytes });
                }
                // A Sync alone is the pool's ping.
                (_, b'S') => self.say_ready(),
                (_, b'X') => self.state = State::Closed,
                _ => self.exchange(&bytes),
            }
        }
        was_busy
    }

    /// The messages up to one after which the client expects an answer, and the SQL that they run.
    fn next_request(&mut self) -> Option<(Vec<u8>, Option<String>)> {
        let (mut end, mut sql) = (0, None);
        if !self.has_greeted {
            end = Some(number(self.from_client.get(..4)?) as usize).filter(|end| *end <= self.from_client.len())?;
            self.has_greeted = true;
        } else {
            loop {
                let (kind, body) = message(&self.from_client[end..])?;
                end += 5 + body.len();
                let (first, rest) = text(body);
                match kind {
                    b'P' => _ = self.prepared.insert(first.to_owned(), text(rest).0.to_owned()),
                    b'B' => sql = self.prepared.get(text(rest).0).cloned(),
                    b'Q' => sql = Some(first.to_owned()),
                    _ => {}
                }
                if matches!(kind, b'Q' | b'S' | b'p' | b'X') {
                    break;
                }
            }
        }
        let rest = self.from_client.split_off(end);
        Some((std::mem::replace(&mut self.from_client, rest), sql))
    }

    /// For what no row lock can hold up.
    fn exchange(&mut self, bytes: &[u8]) {
        self.server.write_all(bytes).unwrap();
        while !self.relay_answer() {}
    }

    fn relay_answer(&mut self) -> bool {
        // The client may have gone, which the next read finds.
        self.answer().map(|answer| self.client.write_all(&answer).ok()).is_some()
    }

    fn say_ready(&mut self) {
        self.client.write_all(&[b'Z', 0, 0, 0, 5, self.status]).ok();
    }

    /// None if it takes a while.
    fn answer(&mut self) -> Option<Vec<u8>> {
        let mut at = 0;
        loop {
            while let Some((kind, body)) = message(&self.from_server[at..]) {
                at += 5 + body.len();
                match kind {
                    b'K' => self.backend = number(body),
                    b'Z' => self.status = body[0],
                    _ => {}
                }
                let asks_for_a_password = kind == b'R' && !matches!(number(body), 0 | 12);
                if kind == b'Z' || asks_for_a_password {
                    return Some(std::mem::take(&mut self.from_server));
                }
            }
            match self.server.read(&mut self.chunk) {
                Ok(length @ 1..) => self.from_server.extend_from_slice(&self.chunk[..length]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return None,
                _ => panic!("PostgreSQL closed a connection: {}", String::from_utf8_lossy(&self.from_server)),
            }
        }
    }
}

fn number(bytes: &[u8]) -> i32 {
    i32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

/// The kind and body of the first message, if all of it is there.
fn message(bytes: &[u8]) -> Option<(u8, &[u8])> {
    let length = number(bytes.get(1..5)?) as usize;
    Some((bytes[0], bytes.get(5..1 + length)?))
}

/// The text before the first NUL, and the bytes after it.
fn text(bytes: &[u8]) -> (&str, &[u8]) {
    match std::ffi::CStr::from_bytes_until_nul(bytes) {
        Ok(text) => (text.to_str().unwrap_or_default(), &bytes[text.count_bytes() + 1..]),
        Err(_) => ("", &[]),
    }
}

fn query(sql: &str) -> Vec<u8> {
    [b"Q", &(sql.len() as i32 + 5).to_be_bytes()[..], sql.as_bytes(), b"\0"].concat()
}

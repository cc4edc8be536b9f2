//! The two ends of a proxied connection, with just enough of PostgreSQL's wire protocol to separate statements.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

/// How long `Server::answer` waits before it returns, so that the caller can check whether a lock blocks the statement.
const READ_TIMEOUT: Duration = Duration::from_millis(1);
const AUTHENTICATION_OK: &[u8] = b"R\0\0\0\x08\0\0\0\0";

/// A client's protocol messages, up to and including one that the server must answer.
pub struct Request {
    pub bytes: Vec<u8>,
    /// The SQL that these messages execute, if any.
    pub sql: Option<String>,
}

pub struct Client {
    stream: TcpStream,
    unread: Vec<u8>,
    prepared: HashMap<String, String>,
    pub is_closed: bool,
}

impl Client {
    pub fn new(stream: TcpStream) -> Self {
        stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true)).unwrap();
        Self { stream, unread: Vec::new(), prepared: HashMap::new(), is_closed: false }
    }

    pub fn read(&mut self, buffer: &mut [u8]) {
        match self.stream.read(buffer) {
            Ok(length @ 1..) => self.unread.extend_from_slice(&buffer[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.is_closed = true,
        }
    }

    /// Takes the startup message, which is the only one without a type byte.
    pub fn startup(&mut self) -> Option<Vec<u8>> {
        let length = number(self.unread.get(..4)?) as usize;
        (length <= self.unread.len()).then(|| self.take(length))
    }

    pub fn request(&mut self) -> Option<Request> {
        let mut end = 0;
        let mut sql = None;
        loop {
            let (kind, body) = message(&self.unread[end..])?;
            end += 5 + body.len();
            match kind {
                // Parse: the statement's name, and then its SQL.
                b'P' => {
                    let (name, rest) = text(body);
                    self.prepared.insert(name.to_owned(), text(rest).0.to_owned());
                }
                // Bind: the portal's name, and then the statement's name.
                b'B' => {
                    let (_portal, rest) = text(body);
                    sql = self.prepared.get(text(rest).0).cloned();
                }
                b'Q' => sql = Some(text(body).0.to_owned()),
                _ => {}
            }
            // Query, Sync, a password, or Terminate.
            if matches!(kind, b'Q' | b'S' | b'p' | b'X') {
                return Some(Request { bytes: self.take(end), sql });
            }
        }
    }

    /// Sends bytes to the client. An error is ignored, because the next `read` detects a closed connection.
    pub fn send(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).ok();
    }

    fn take(&mut self, length: usize) -> Vec<u8> {
        let rest = self.unread.split_off(length);
        std::mem::replace(&mut self.unread, rest)
    }
}

pub struct Server {
    stream: TcpStream,
    unread: Vec<u8>,
    buffer: Vec<u8>,
    pub backend: i32,
    /// The transaction status in the last ReadyForQuery.
    status: u8,
    /// The client's startup message.
    pub startup: Vec<u8>,
    /// The server's response to a successful authentication. It is kept until the connection is first used, so that an
    /// unused connection can be given to another client.
    pub auth_response: Option<Vec<u8>>,
}

impl Server {
    pub fn connect(url: &url::Url, startup: Vec<u8>) -> Self {
        let mut stream = TcpStream::connect(&*url.socket_addrs(|| Some(5432)).unwrap()).unwrap();
        stream.set_read_timeout(Some(READ_TIMEOUT)).and_then(|()| stream.set_nodelay(true)).unwrap();
        stream.write_all(&startup).unwrap();
        Self {
            stream,
            unread: Vec::new(),
            buffer: vec![0; 1 << 16],
            backend: 0,
            status: b'I',
            startup,
            auth_response: None,
        }
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.auth_response = None;
        self.stream.write_all(bytes).unwrap();
    }

    pub fn is_in_transaction(&self) -> bool {
        self.status != b'I'
    }

    pub fn ready_for_query(&self) -> [u8; 6] {
        [b'Z', 0, 0, 0, 5, self.status]
    }

    /// Waits for the answer. Use it only for a statement that cannot be blocked by a row lock.
    pub fn await_answer(&mut self) -> Vec<u8> {
        std::iter::repeat_with(|| self.answer()).flatten().next().expect("the iterator is endless")
    }

    /// Returns the answer, or nothing if it has not come within a short time.
    pub fn answer(&mut self) -> Option<Vec<u8>> {
        let mut at = 0;
        let mut signed_in_at = None;
        loop {
            while let Some((kind, body)) = message(&self.unread[at..]) {
                match kind {
                    b'K' => self.backend = number(body),
                    b'Z' => self.status = body[0],
                    b'R' if self.unread[at..].starts_with(AUTHENTICATION_OK) => signed_in_at = Some(at),
                    _ => {}
                }
                at += 5 + body.len();
                // The authentication codes 0 (Ok) and 12 (SASLFinal) need no reply from the client.
                let asks_for_a_password = kind == b'R' && !matches!(number(body), 0 | 12);
                if kind == b'Z' || asks_for_a_password {
                    self.auth_response = signed_in_at.map(|at| self.unread[at..].to_vec());
                    return Some(std::mem::take(&mut self.unread));
                }
            }
            match self.stream.read(&mut self.buffer) {
                Ok(length @ 1..) => self.unread.extend_from_slice(&self.buffer[..length]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return None,
                _ => panic!("PostgreSQL closed a connection: {}", String::from_utf8_lossy(&self.unread)),
            }
        }
    }
}

pub fn query(sql: &str) -> Vec<u8> {
    [b"Q", &(sql.len() as i32 + 5).to_be_bytes()[..], sql.as_bytes(), b"\0"].concat()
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
    let text = std::ffi::CStr::from_bytes_until_nul(bytes).unwrap();
    (text.to_str().unwrap(), &bytes[text.count_bytes() + 1..])
}

//! Proxies on loopback: one whose connections a test can cut, and one that rewrites a server's answers.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::{HeaderMap, Method, Uri};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// A TCP proxy with which a test simulates an outage of a server.
pub struct Proxy {
    /// The server's URL, with the proxy's port.
    pub url: String,
    /// The tasks that relay the open connections, or `None` while the proxy is cut.
    open: Arc<Mutex<Option<JoinSet<()>>>>,
}

impl Proxy {
    /// Starts a proxy for the URL `server`, whose host must be loopback.
    pub async fn to(server: &str) -> Self {
        let mut url = url::Url::parse(server).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let target = ("127.0.0.1", url.port().unwrap());
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let open = Arc::new(Mutex::new(Some(JoinSet::new())));
        let shared = open.clone();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let relay = async move {
                    let mut server = TcpStream::connect(target).await.unwrap();
                    client.set_nodelay(true).unwrap();
                    server.set_nodelay(true).unwrap();
                    tokio::io::copy_bidirectional(&mut client, &mut server).await.ok();
                };
                if let Some(connections) = shared.lock().unwrap().as_mut() {
                    connections.spawn(relay);
                }
            }
        });
        Self { url: url.as_str().trim_end_matches('/').to_owned(), open }
    }

    /// Closes all connections, and closes new ones immediately until [`Self::mend`].
    pub fn cut(&self) {
        *self.open.lock().unwrap() = None;
    }

    /// Accepts connections again.
    pub fn reconnect(&self) {
        *self.open.lock().unwrap() = Some(JoinSet::new());
    }
}

/// Starts an HTTP proxy that replaces each response's body with `rewrite(path_and_query, body)`, and returns its URL.
/// Requests are forwarded unchanged, so that their signatures stay valid.
pub async fn rewriting(server: String, rewrite: fn(&str, String) -> String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let relay = move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| {
        let sent = client.request(method, format!("{server}{uri}")).headers(headers).body(body).send();
        async move {
            let answer = sent.await.unwrap();
            (answer.status(), rewrite(&uri.to_string(), answer.text().await.unwrap()))
        }
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(relay)).into_future());
    url
}

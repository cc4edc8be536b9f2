//! Proxies on loopback: one whose connections a test can cut, and one that rewrites a server's answers.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::{HeaderMap, Method, Uri};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

pub struct Proxy {
    /// The server's URL, with the proxy's port.
    pub url: String,
    /// None while the proxy turns connections away.
    open: Arc<Mutex<Option<JoinSet<()>>>>,
}

impl Proxy {
    pub async fn to(server: &str) -> Self {
        let (mut url, listener) = (url::Url::parse(server).unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let target = ("127.0.0.1", url.port().unwrap());
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let open = Arc::new(Mutex::new(Some(JoinSet::new())));
        let shared = open.clone();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let relay = async move {
                    let mut server = TcpStream::connect(target).await.unwrap();
                    [&client, &server].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
                    tokio::io::copy_bidirectional(&mut client, &mut server).await.ok();
                };
                shared.lock().unwrap().as_mut().map(|connections| connections.spawn(relay));
            }
        });
        Self { url: url.as_str().trim_end_matches('/').to_owned(), open }
    }

    pub fn cut(&self) {
        *self.open.lock().unwrap() = None;
    }

    pub fn mend(&self) {
        *self.open.lock().unwrap() = Some(JoinSet::new());
    }
}

/// Passes each HTTP request on unchanged, so that its signature holds. `rewrite` is given the request's target and
/// the answer's body. Returns the proxy's URL.
pub async fn rewriting(server: String, rewrite: fn(&str, String) -> String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, client) = (format!("http://{}", listener.local_addr().unwrap()), reqwest::Client::builder().no_proxy());
    let client = client.build().unwrap();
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

//! A TCP proxy on loopback whose connections a test can cut.

use std::sync::{Arc, Mutex};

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

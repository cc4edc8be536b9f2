//! An HTTP server on loopback that answers as a test tells it to, and remembers what it was sent.

use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use futures_util::future::BoxFuture;
use serde_json::Value;

#[derive(Clone)]
pub struct Call {
    pub target: String,
    pub headers: HeaderMap,
    pub body: String,
}

impl Call {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_default()
    }
}

pub struct Stub {
    pub url: String,
    calls: Arc<Mutex<Vec<Call>>>,
}

impl Stub {
    /// `answer` is given the call, and how many like it came before. With none, the call hangs.
    pub async fn new(answer: impl Fn(&Call, usize) -> Option<Response> + Send + Sync + 'static) -> Self {
        let (listener, calls) =
            (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Vec<Call>>>::default());
        let (url, shared, answer) =
            (format!("http://{}", listener.local_addr().unwrap()), calls.clone(), Arc::new(answer));
        let handle = move |uri: Uri, headers: HeaderMap, body: String| -> BoxFuture<'static, Response> {
            let (call, mut calls) = (Call { target: uri.to_string(), headers, body }, shared.lock().unwrap());
            let response = answer(&call, calls.iter().filter(|earlier| earlier.target == call.target).count());
            calls.push(call);
            match response {
                Some(response) => Box::pin(std::future::ready(response)),
                None => Box::pin(std::future::pending()),
            }
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handle)).into_future());
        Self { url, calls }
    }

    pub fn calls(&self, target: &str) -> Vec<Call> {
        self.calls.lock().unwrap().iter().filter(|call| call.target == target).cloned().collect()
    }
}

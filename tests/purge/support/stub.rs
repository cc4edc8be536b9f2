//! An HTTP server on loopback that answers as a test tells it to, and remembers what it was sent.

use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use futures_util::future::BoxFuture;
use serde_json::Value;

/// A request that the stub has received.
#[derive(Clone)]
pub struct Call {
    /// The path and the query.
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
    /// Starts the server. `answer` is given each call, and the number of earlier calls to the same target. If it
    /// returns `None`, the call never gets a response.
    pub async fn new(answer: impl Fn(&Call, usize) -> Option<Response> + Send + Sync + 'static) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let calls = Arc::<Mutex<Vec<Call>>>::default();
        let shared = calls.clone();
        let answer = Arc::new(answer);
        let handle = move |uri: Uri, headers: HeaderMap, body: String| -> BoxFuture<'static, Response> {
            let call = Call { target: uri.to_string(), headers, body };
            let mut calls = shared.lock().unwrap();
            let earlier_calls = calls.iter().filter(|earlier| earlier.target == call.target).count();
            let response = answer(&call, earlier_calls);
            calls.push(call);
            match response {
                Some(response) => Box::pin(std::future::ready(response)),
                None => Box::pin(std::future::pending()),
            }
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handle)).into_future());
        Self { url, calls }
    }

    /// Returns the calls to `target` so far, the oldest first.
    pub fn calls(&self, target: &str) -> Vec<Call> {
        self.calls.lock().unwrap().iter().filter(|call| call.target == target).cloned().collect()
    }
}

//! An HTTP client for the API and the metrics of a running `serve`.

use std::sync::LazyLock;

use reqwest::{Client, Method};
use serde_json::Value;

pub static HTTP: LazyLock<Client> = LazyLock::new(|| {
    // Connections are not reused: each test has its own runtime, and a connection dies with the one that opened it.
    Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).pool_max_idle_per_host(0).build().unwrap()
});

pub struct Api {
    pub url: String,
    pub token: Option<String>,
}

impl Api {
    /// Makes a client for a running `serve`. `serving` is the JSON with its addresses, which `Process::ready` returns.
    pub fn new(serving: &Value, token: &str) -> Self {
        Self { url: serving["api"].as_str().unwrap().to_owned(), token: Some(token.to_owned()) }
    }

    /// Sends a request, and returns the response's status and JSON. A null `body` sends an empty one, and a response
    /// that is not JSON is returned as null.
    pub async fn call(&self, method: Method, path: &str, body: &Value) -> (u16, Value) {
        let mut request =
            HTTP.request(method, format!("{}{path}", self.url)).header("content-type", "application/json");
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let response =
            request.body(if body.is_null() { String::new() } else { body.to_string() }).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap().parse().unwrap_or_default())
    }

    pub async fn get(&self, path: &str) -> (u16, Value) {
        self.call(Method::GET, path, &Value::Null).await
    }

    /// Posts `body` with a `reason` added, which every decision needs.
    pub async fn post(&self, path: &str, mut body: Value) -> (u16, Value) {
        body["reason"] = "a test".into();
        self.call(Method::POST, path, &body).await
    }
}

/// Reads one of a worker's metrics, or 0 if it is absent. `name` includes any labels.
pub async fn metric(serving: &Value, name: &str) -> u64 {
    let page = HTTP.get(serving["metrics"].as_str().unwrap()).send().await.unwrap().text().await.unwrap();
    page.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap_or(0)
}

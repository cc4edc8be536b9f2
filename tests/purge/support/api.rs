//! A client for what `serve` serves.

use std::sync::LazyLock;

use reqwest::{Client, Method};
use serde_json::Value;

pub static HTTP: LazyLock<Client> = LazyLock::new(|| {
    // Tests have a runtime each, and a kept connection would die with the one that opened it.
    Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).pool_max_idle_per_host(0).build().unwrap()
});

pub struct Api {
    pub url: String,
    pub token: Option<String>,
}

impl Api {
    /// `serving` is what `serve` printed.
    pub fn new(serving: &Value, token: &str) -> Self {
        Self { url: serving["api"].as_str().unwrap().to_owned(), token: Some(token.to_owned()) }
    }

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

    /// Adds a reason to the body.
    pub async fn post(&self, path: &str, mut body: Value) -> (u16, Value) {
        body["reason"] = "a test".into();
        self.call(Method::POST, path, &body).await
    }
}

/// One of a worker's metrics, by its name and labels.
pub async fn metric(serving: &Value, name: &str) -> u64 {
    let page = HTTP.get(serving["metrics"].as_str().unwrap()).send().await.unwrap().text().await.unwrap();
    page.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap_or(0)
}

//! Sends POST requests to the application and its services, signed as the Standard Webhooks specification describes.

use std::sync::LazyLock;
use std::time::Duration;

use chrono::{DateTime, Utc};
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode, Url};
use serde::Serialize;
use standardwebhooks::{HEADER_WEBHOOK_ID, HEADER_WEBHOOK_SIGNATURE, HEADER_WEBHOOK_TIMESTAMP, Webhook};
use uuid::Uuid;

use crate::config::Expanded;
use crate::domain::fault::{Fault, Result, root_cause};

const MAX_REPLY_BYTES: usize = 64 << 10;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// The client follows no redirect, since that would send a signed order to delete data to another address.
static CLIENT: LazyLock<reqwest::Result<Client>> = LazyLock::new(|| {
    let agent = concat!("tenant-purge/", env!("CARGO_PKG_VERSION"));
    Client::builder().redirect(reqwest::redirect::Policy::none()).user_agent(agent).build()
});

pub struct Endpoint {
    url: Url,
    signer: Webhook,
    timeout: Duration,
}

pub struct Reply {
    pub body: Vec<u8>,
    pub retry_after: Option<Duration>,
}

impl Endpoint {
    pub fn new(url: &Expanded, secret: &Expanded, timeout: Duration) -> Result<Self> {
        let url = Url::parse(url.expose()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| Fault::blocked("`url` is not an http or https URL"))?;
        let signer = match secret.expose() {
            encoded if encoded.starts_with("whsec_") => Webhook::new(encoded),
            plain => Webhook::from_bytes(plain.into()),
        };
        let signer = signer.map_err(|_| Fault::blocked("after `whsec_`, `secret` must be base64"))?;
        Ok(Self { url, signer, timeout })
    }

    /// Returns the URL without its credentials and query, which is the form that may be shown and stored.
    pub fn address(&self) -> String {
        format!("{}{}", self.origin(), self.url.path())
    }

    /// Posts a notice or a flush, and ignores the body of the response. `id` lets the receiver detect a repeat.
    pub async fn deliver(&self, id: Uuid, body: &impl Serialize) -> Result<()> {
        self.send(self.url.clone(), id, body).await.map(drop)
    }

    /// Posts to `{url}/{operation}`, and returns the response.
    pub async fn call(&self, operation: &str, body: &impl Serialize) -> Result<Reply> {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an http URL has a path").pop_if_empty().push(operation);
        let mut response = self.send(url, Uuid::now_v7(), body).await?;
        let mut reply = Reply { body: Vec::new(), retry_after: retry_after(&response) };
        while let Some(chunk) = response.chunk().await.map_err(|error| self.transport_fault(error))? {
            reply.body.extend(chunk);
            if reply.body.len() > MAX_REPLY_BYTES {
                return Err(Fault::transient(format!("{} answered with more than 64 KiB", self.origin())));
            }
        }
        Ok(reply)
    }

    async fn send(&self, url: Url, id: Uuid, body: &impl Serialize) -> Result<Response> {
        let body = serde_json::to_vec(body).expect("a request is plain data");
        let id = id.to_string();
        let now = Utc::now().timestamp();
        let signature = self.signer.sign(&id, now, &body).expect("JSON is UTF-8");
        let client = CLIENT.as_ref().map_err(|error| Fault::blocked(format!("cannot set up HTTPS: {error}")))?;
        let request = client.post(url).timeout(self.timeout).header(CONTENT_TYPE, "application/json").body(body);
        let request = request
            .header(HEADER_WEBHOOK_ID, id)
            .header(HEADER_WEBHOOK_TIMESTAMP, now)
            .header(HEADER_WEBHOOK_SIGNATURE, signature);
        let response = request.send().await.map_err(|error| self.transport_fault(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let summary = format!("{} answered {status}", self.origin());
        if status.is_redirection() {
            return Err(Fault::blocked(format!("{summary}, and redirects are not followed")));
        }
        if status.is_server_error() || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS) {
            return Err(Fault { retry_after: retry_after(&response), ..Fault::transient(summary) });
        }
        Err(Fault::blocked(summary))
    }

    /// Returns the scheme, host and port, for error messages. The path is left out, since it is often a secret.
    fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    fn transport_fault(&self, error: reqwest::Error) -> Fault {
        let origin = self.origin();
        if error.is_timeout() {
            Fault::transient(format!("{origin} gave no answer within {}", humantime::format_duration(self.timeout)))
        } else {
            Fault::transient(format!("cannot reach {origin}: {}", root_cause(&error.without_url())))
        }
    }
}

/// Reads the `Retry-After` header, which is a number of seconds or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let value = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date = || (DateTime::parse_from_rfc2822(value).ok()?.to_utc() - Utc::now()).to_std().ok();
    value.parse().ok().map(Duration::from_secs).or_else(until_date).map(|wait| wait.min(MAX_RETRY_AFTER))
}

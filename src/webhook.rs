//! Signed POSTs to the application and its services, as Standard Webhooks describes them.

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
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// A redirect would carry a signed order to delete to some other address.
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
        Ok(Self {
            url,
            signer: signer.map_err(|_| Fault::blocked("after `whsec_`, `secret` must be base64"))?,
            timeout,
        })
    }

    /// Without credentials or a query, so safe to show and to store.
    pub fn address(&self) -> String {
        format!("{}{}", self.url.origin().ascii_serialization(), self.url.path())
    }

    /// For a receiver whose answer means only that it has the message.
    pub async fn deliver(&self, id: Uuid, body: &impl Serialize) -> Result<()> {
        self.send(self.url.clone(), id, body).await.map(drop)
    }

    pub async fn call(&self, operation: &str, body: &impl Serialize) -> Result<Reply> {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an http URL has a path").pop_if_empty().push(operation);
        let mut response = self.send(url, Uuid::now_v7(), body).await?;
        let mut reply = Reply { body: Vec::new(), retry_after: retry_after(&response) };
        while let Some(chunk) = response.chunk().await.map_err(|error| self.unreachable(error))? {
            reply.body.extend(chunk);
            if reply.body.len() > MAX_REPLY_BYTES {
                return Err(Fault::transient(format!("{} answered with more than 64 KiB", self.host())));
            }
        }
        Ok(reply)
    }

    async fn send(&self, url: Url, id: Uuid, body: &impl Serialize) -> Result<Response> {
        let (body, id, now) =
            (serde_json::to_vec(body).expect("a request is plain data"), id.to_string(), Utc::now().timestamp());
        let signature = self.signer.sign(&id, now, &body).expect("JSON is UTF-8");
        let client = CLIENT.as_ref().map_err(|error| Fault::blocked(format!("cannot set up HTTPS: {error}")))?;
        let request = client.post(url).timeout(self.timeout).header(CONTENT_TYPE, "application/json").body(body);
        let request = request
            .header(HEADER_WEBHOOK_ID, id)
            .header(HEADER_WEBHOOK_TIMESTAMP, now)
            .header(HEADER_WEBHOOK_SIGNATURE, signature);
        let response = request.send().await.map_err(|error| self.unreachable(error))?;
        let status = response.status();
        let summary = format!("{} answered {status}", self.host());
        match status {
            _ if status.is_success() => Ok(response),
            _ if status.is_redirection() => Err(Fault::blocked(format!("{summary}, and redirects are not followed"))),
            _ if status.is_server_error()
                || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS) =>
            {
                Err(Fault { retry_after: retry_after(&response), ..Fault::transient(summary) })
            }
            _ => Err(Fault::blocked(summary)),
        }
    }

    /// A webhook's path is often its secret.
    fn host(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    fn unreachable(&self, error: reqwest::Error) -> Fault {
        match error.is_timeout() {
            true => Fault::transient(format!(
                "{} gave no answer within {}",
                self.host(),
                humantime::format_duration(self.timeout)
            )),
            false => Fault::transient(format!("cannot reach {}: {}", self.host(), root_cause(&error.without_url()))),
        }
    }
}

fn retry_after(response: &Response) -> Option<Duration> {
    let value = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date = || (DateTime::parse_from_rfc2822(value).ok()?.to_utc() - Utc::now()).to_std().ok();
    value.parse().ok().map(Duration::from_secs).or_else(until_date).map(|wait| wait.min(LONGEST_WAIT))
}

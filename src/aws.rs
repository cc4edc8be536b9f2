//! The AWS SDK: its configuration, and its errors.

use std::time::Duration;

use aws_config::SdkConfig;
use aws_config::timeout::TimeoutConfig;
use aws_sdk_s3::error::{DisplayErrorContext, ProvideErrorMetadata, SdkError};
use tokio::sync::OnceCell;

use crate::domain::fault::{Fault, root_cause};

/// Loaded on first use, so that a process which needs no AWS never looks for credentials.
pub async fn config() -> &'static SdkConfig {
    static CONFIG: OnceCell<SdkConfig> = OnceCell::const_new();
    let timeouts = TimeoutConfig::builder().operation_attempt_timeout(Duration::from_secs(60)).build();
    CONFIG.get_or_init(|| aws_config::from_env().timeout_config(timeouts).load()).await
}

pub async fn s3() -> &'static aws_sdk_s3::Client {
    static CLIENT: OnceCell<aws_sdk_s3::Client> = OnceCell::const_new();
    let build = || async {
        // Other stores seldom have a host name for each bucket.
        let builder = aws_sdk_s3::config::Builder::from(config().await).force_path_style(other_store().is_some());
        aws_sdk_s3::Client::from_conf(builder.build())
    };
    CLIENT.get_or_init(build).await
}

/// The host and port of the S3 endpoint, unless it is Amazon's own.
pub fn other_store() -> Option<String> {
    let mut names = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"].into_iter();
    let url: url::Url = names.find_map(|name| std::env::var(name).ok()?.parse().ok())?;
    let host = url.host_str().filter(|host| !host.ends_with(".amazonaws.com"))?;
    Some(format!("{host}:{}", url.port_or_known_default()?))
}

pub fn is_passing(code: &str) -> bool {
    code.contains("Throttl")
        || ["SlowDown", "TooManyRequests", "Concurrent", "UserImportInProgress"]
            .iter()
            .any(|start| code.starts_with(start))
        || [
            "InternalError",
            "ServiceUnavailable",
            "RequestTimeout",
            "ExpiredToken",
            "OperationAborted",
            "ConditionalRequestConflict",
        ]
        .contains(&code)
}

/// A service's own message may quote an object's key, so only its code goes into the summary.
pub fn fault<E: ProvideErrorMetadata + std::error::Error + 'static>(doing: &str, error: SdkError<E>) -> Fault {
    let Some(status) = error.raw_response().map(|response| response.status().as_u16()).filter(|status| *status >= 300)
    else {
        tracing::debug!(error = %DisplayErrorContext(&error), "no answer from AWS");
        return Fault::passing(format!("cannot {doing}: {}", root_cause(&error)));
    };
    let code = error.code().unwrap_or("no error code");
    let summary = format!("cannot {doing}: {code} (HTTP {status})");
    let fault = match status >= 500 || status == 429 || is_passing(code) {
        true => Fault::passing(summary),
        false => Fault::blocked(summary),
    };
    match error.message() {
        Some(message) => fault.because(message),
        None => fault,
    }
}

//! Configures the AWS SDK, and turns its errors into faults.

use std::time::Duration;

use aws_config::timeout::TimeoutConfig;
use aws_config::{ConfigLoader, Region, SdkConfig};
use aws_sdk_s3::error::{DisplayErrorContext, ProvideErrorMetadata, SdkError};
use aws_types::service_config::ServiceConfigKey;
use tokio::sync::OnceCell;

use crate::domain::fault::{Fault, root_cause};

/// Returns the SDK's configuration. It is loaded on first use, so that a process which needs no AWS never looks for
/// credentials.
pub async fn config() -> &'static SdkConfig {
    static CONFIG: OnceCell<SdkConfig> = OnceCell::const_new();
    let timeouts = TimeoutConfig::builder().operation_attempt_timeout(Duration::from_secs(60)).build();
    CONFIG.get_or_init(|| aws_config::from_env().timeout_config(timeouts).load()).await
}

pub async fn s3() -> &'static aws_sdk_s3::Client {
    static CLIENT: OnceCell<aws_sdk_s3::Client> = OnceCell::const_new();
    let build = || async {
        // Amazon gives each bucket its own host name. S3-compatible stores seldom do, so there the bucket goes in the
        // path.
        let path_style = custom_s3_address().await.is_some();
        let builder = aws_sdk_s3::config::Builder::from(config().await).force_path_style(path_style);
        aws_sdk_s3::Client::from_conf(builder.build())
    };
    CLIENT.get_or_init(build).await
}

/// Returns the host and port of an S3-compatible store such as MinIO, or `None` if the endpoint is Amazon's.
pub async fn custom_s3_address() -> Option<&'static str> {
    static ADDRESS: OnceCell<Option<String>> = OnceCell::const_new();
    let resolve = || async {
        let url: url::Url = s3_endpoint(aws_config::from_env()).await?.parse().ok()?;
        let host = url.host_str().filter(|host| !host.ends_with(".amazonaws.com"))?;
        Some(format!("{host}:{}", url.port_or_known_default()?))
    };
    ADDRESS.get_or_init(resolve).await.as_deref()
}

/// Returns the S3 endpoint that the environment or the profile sets. The client does not expose the endpoint that it
/// uses, so this repeats the lookup that the client's builder makes.
async fn s3_endpoint(loader: ConfigLoader) -> Option<String> {
    // Every command needs the endpoint, for its plan. With a region given, the loader reads only variables and
    // files, and does not wait for the instance metadata service.
    let config = loader.region(Region::from_static("us-east-1")).no_credentials().load().await;
    let key = ServiceConfigKey::builder().service_id("S3").env("AWS_ENDPOINT_URL").profile("endpoint_url").build();
    let for_s3 = config.service_config().and_then(|services| services.load_config(key.expect("each part is set")));
    for_s3.or_else(|| config.endpoint_url().map(str::to_owned))
}

/// Whether an AWS error code stands for a condition that may go away by itself.
pub fn is_transient(code: &str) -> bool {
    const PREFIXES: [&str; 4] = ["SlowDown", "TooManyRequests", "Concurrent", "UserImportInProgress"];
    const CODES: [&str; 6] = [
        "InternalError",
        "ServiceUnavailable",
        "RequestTimeout",
        "ExpiredToken",
        "OperationAborted",
        "ConditionalRequestConflict",
    ];
    code.contains("Throttl") || PREFIXES.iter().any(|prefix| code.starts_with(prefix)) || CODES.contains(&code)
}

/// Converts the error of a call into a fault that reads "cannot {doing}: …". The service's own message may quote an
/// object key, so only the error code goes into the summary.
pub fn fault<E: ProvideErrorMetadata + std::error::Error + 'static>(doing: &str, error: SdkError<E>) -> Fault {
    let status = error.raw_response().map(|response| response.status().as_u16());
    // Without an error status, the call got no answer, or one that could not be read.
    let Some(status @ 300..) = status else {
        tracing::debug!(error = %DisplayErrorContext(&error), "no answer from AWS");
        return Fault::transient(format!("cannot {doing}: {}", root_cause(&error)));
    };
    let code = error.code().unwrap_or("no error code");
    let summary = format!("cannot {doing}: {code} (HTTP {status})");
    let may_recover = status >= 500 || status == 429 || is_transient(code);
    let fault = if may_recover { Fault::transient(summary) } else { Fault::blocked(summary) };
    match error.message() {
        Some(message) => fault.because(message),
        None => fault,
    }
}

#[cfg(test)]
mod tests {
    #[tokio::test]
    #[allow(deprecated, reason = "the types' new names are in a crate that we do not otherwise need")]
    async fn an_endpoint_that_the_sdk_ignores_is_not_taken_for_the_store() {
        use aws_config::profile::profile_file::{ProfileFileKind, ProfileFiles};
        let endpoint = async |ignore: bool| {
            let profile =
                format!("[default]\nendpoint_url = http://127.0.0.1:1\nignore_configured_endpoint_urls = {ignore}");
            let files = ProfileFiles::builder().with_contents(ProfileFileKind::Config, profile).build();
            super::s3_endpoint(aws_config::from_env().profile_name("default").profile_files(files)).await
        };
        assert!(endpoint(false).await.is_some());
        assert_eq!(endpoint(true).await, None);
    }
}

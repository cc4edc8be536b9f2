//! An S3 bucket that belongs to one test.

use aws_sdk_s3::Client;
use aws_sdk_s3::config::{Credentials, Region};
use aws_sdk_s3::types::{BucketVersioningStatus, EncodingType, VersioningConfiguration};
use futures_util::StreamExt;

use super::server;

/// Returns control characters that XML cannot represent, for a test to put in an object key. Returns an empty string if
/// the S3 server is moto, which replaces MinIO on some machines and cannot store them.
pub fn control_characters() -> &'static str {
    if server("SERVERS") == "conda" { "\u{7}\r\n" } else { "" }
}

pub struct Bucket {
    pub name: String,
    pub client: Client,
}

impl Bucket {
    /// Creates an empty bucket without versioning.
    pub async fn new() -> Self {
        Self::create(None).await
    }

    /// Creates an empty bucket with S3 Object Lock, which also turns versioning on.
    pub async fn with_object_lock() -> Self {
        Self::create(Some(true)).await
    }

    async fn create(object_lock: Option<bool>) -> Self {
        let credentials =
            Credentials::new(server("AWS_ACCESS_KEY_ID"), server("AWS_SECRET_ACCESS_KEY"), None, None, "test");
        let config =
            aws_sdk_s3::Config::builder().endpoint_url(server("AWS_ENDPOINT_URL")).credentials_provider(credentials);
        let client = Client::from_conf(config.region(Region::new("us-east-1")).force_path_style(true).build());
        let name = format!("test-{}", uuid::Uuid::new_v4().simple());
        client.create_bucket().bucket(&name).set_object_lock_enabled_for_bucket(object_lock).send().await.unwrap();
        Self { name, client }
    }

    /// Creates a versioned bucket with an object at each of `keys`.
    pub async fn with(keys: &[&str]) -> Self {
        let bucket = Self::new().await;
        bucket.keep_versions().await;
        bucket.put_all(keys.iter().map(ToString::to_string)).await;
        bucket
    }

    /// Turns versioning on.
    pub async fn keep_versions(&self) {
        let versioning = VersioningConfiguration::builder().status(BucketVersioningStatus::Enabled).build();
        self.client
            .put_bucket_versioning()
            .bucket(&self.name)
            .versioning_configuration(versioning)
            .send()
            .await
            .unwrap();
    }

    /// Writes an object, and returns its version's id if the bucket is versioned.
    pub async fn put(&self, key: &str) -> Option<String> {
        let body = if key.ends_with('/') { Vec::new() } else { b"body".to_vec() };
        self.client.put_object().bucket(&self.name).key(key).body(body.into()).send().await.unwrap().version_id
    }

    /// Starts a multipart upload, and leaves it unfinished.
    pub async fn start_upload(&self, key: &str) {
        self.client.create_multipart_upload().bucket(&self.name).key(key).send().await.unwrap();
    }

    pub async fn put_all(&self, keys: impl IntoIterator<Item = String>) {
        let put = async |key: String| {
            self.put(&key).await;
        };
        futures_util::stream::iter(keys).for_each_concurrent(8, put).await;
    }

    /// Lists every version, delete marker and unfinished upload, sorted. The object keys of versions and delete markers
    /// are percent-encoded.
    pub async fn contents(&self) -> Vec<String> {
        let mut all = Vec::new();
        let first_page = self.client.list_object_versions().bucket(&self.name).encoding_type(EncodingType::Url);
        let mut call = first_page.clone();
        loop {
            let page = call.send().await.unwrap();
            for version in page.versions() {
                all.push(format!("{} {:?}", version.key().unwrap(), version.version_id()));
            }
            for marker in page.delete_markers() {
                all.push(format!("{} {:?}", marker.key().unwrap(), marker.version_id()));
            }
            if page.is_truncated != Some(true) {
                break;
            }
            call = first_page
                .clone()
                .set_key_marker(page.next_key_marker)
                .set_version_id_marker(page.next_version_id_marker);
        }
        let uploads = self.client.list_multipart_uploads().bucket(&self.name).send().await.unwrap();
        // MinIO also lists the uploads of other buckets. Listing an upload's parts succeeds only in its own bucket.
        for upload in uploads.uploads() {
            let parts = self
                .client
                .list_parts()
                .bucket(&self.name)
                .set_key(upload.key.clone())
                .set_upload_id(upload.upload_id.clone());
            if parts.send().await.is_ok() {
                all.push(format!("{} upload", upload.key().unwrap()));
            }
        }
        all.sort();
        all
    }

    /// Returns the TOML of a participant `files`, which purges the prefix `w/{tenant}/` of this bucket.
    pub fn section(&self) -> String {
        format!(
            "[[participants]]\nname = 'files'\nkind = 's3'\nbucket = '{}'\nprefixes = ['w/{{tenant}}/']\n",
            self.name
        )
    }
}

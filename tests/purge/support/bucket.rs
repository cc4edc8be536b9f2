//! A bucket of its own for each test.

use aws_sdk_s3::Client;
use aws_sdk_s3::config::{Credentials, Region};
use aws_sdk_s3::types::{BucketVersioningStatus, EncodingType, VersioningConfiguration};
use futures_util::StreamExt;

use super::server;

/// What XML cannot carry. moto, which stands in where there is no MinIO, cannot store it.
pub fn control_characters() -> &'static str {
    if server("SERVERS") == "conda" { "\u{7}\r\n" } else { "" }
}

pub struct Bucket {
    pub name: String,
    pub client: Client,
}

impl Bucket {
    pub async fn new(lockable: bool) -> Self {
        let credentials =
            Credentials::new(server("AWS_ACCESS_KEY_ID"), server("AWS_SECRET_ACCESS_KEY"), None, None, "test");
        let config =
            aws_sdk_s3::Config::builder().endpoint_url(server("AWS_ENDPOINT_URL")).credentials_provider(credentials);
        let client = Client::from_conf(config.region(Region::new("us-east-1")).force_path_style(true).build());
        let name = format!("test-{}", uuid::Uuid::new_v4().simple());
        client
            .create_bucket()
            .bucket(&name)
            .set_object_lock_enabled_for_bucket(lockable.then_some(true))
            .send()
            .await
            .unwrap();
        Self { name, client }
    }

    /// A versioned bucket with these keys.
    pub async fn with(keys: &[&str]) -> Self {
        let bucket = Self::new(false).await;
        bucket.keep_versions().await;
        bucket.put_all(keys.iter().map(ToString::to_string)).await;
        bucket
    }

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

    /// Returns the version's id.
    pub async fn put(&self, key: &str) -> Option<String> {
        let body = if key.ends_with('/') { Vec::new() } else { b"body".to_vec() };
        self.client.put_object().bucket(&self.name).key(key).body(body.into()).send().await.unwrap().version_id
    }

    /// Leaves an unfinished upload.
    pub async fn start_upload(&self, key: &str) {
        self.client.create_multipart_upload().bucket(&self.name).key(key).send().await.unwrap();
    }

    pub async fn put_all(&self, keys: impl IntoIterator<Item = String>) {
        futures_util::stream::iter(keys).for_each_concurrent(8, async |key| _ = self.put(&key).await).await;
    }

    /// Every version, delete marker and unfinished upload, with its key percent-encoded.
    pub async fn contents(&self) -> Vec<String> {
        let (mut all, mut after) = (Vec::new(), (None, None));
        loop {
            let call = self.client.list_object_versions().bucket(&self.name).encoding_type(EncodingType::Url);
            let page = call.set_key_marker(after.0).set_version_id_marker(after.1).send().await.unwrap();
            all.extend(
                page.versions().iter().map(|version| format!("{} {:?}", version.key().unwrap(), version.version_id())),
            );
            all.extend(
                page.delete_markers()
                    .iter()
                    .map(|marker| format!("{} {:?}", marker.key().unwrap(), marker.version_id())),
            );
            if page.is_truncated != Some(true) {
                break;
            }
            after = (page.next_key_marker, page.next_version_id_marker);
        }
        let uploads = self.client.list_multipart_uploads().bucket(&self.name).send().await.unwrap();
        // MinIO lists those of other buckets too.
        for upload in uploads.uploads() {
            let parts = self
                .client
                .list_parts()
                .bucket(&self.name)
                .set_key(upload.key.clone())
                .set_upload_id(upload.upload_id.clone());
            all.extend(parts.send().await.ok().map(|_| format!("{} upload", upload.key().unwrap())));
        }
        all.sort();
        all
    }

    /// A participant `files` for the prefix `w/{tenant}/`.
    pub fn section(&self) -> String {
        format!(
            "[[participants]]\nname = 'files'\nkind = 's3'\nbucket = '{}'\nprefixes = ['w/{{tenant}}/']\n",
            self.name
        )
    }
}

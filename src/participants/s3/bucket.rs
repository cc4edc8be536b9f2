//! The S3 calls that a purge makes, with each store's quirks kept in here.

use std::collections::BTreeSet;

use aws_sdk_s3::config::interceptors::BeforeTransmitInterceptorContextMut;
use aws_sdk_s3::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_s3::error::{BoxError, ProvideErrorMetadata};
use aws_sdk_s3::types::{Delete, EncodingType, ObjectIdentifier};
use base64::Engine;
use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};

use crate::aws;
use crate::domain::fault::{Fault, Result};

pub const PAGE: i32 = 1000;

pub struct Bucket(pub String);

/// A version, a delete marker or an unfinished upload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub key: String,
    pub id: String,
    pub is_marker: bool,
}

/// The key and the id after which a listing goes on.
pub type Marker = (String, Option<String>);

pub struct Page {
    pub items: Vec<Item>,
    pub next: Option<Marker>,
    /// Keys that were asked for by name, and have no version.
    pub absent: Vec<String>,
}

impl Bucket {
    pub async fn versions(&self, prefix: &str, after: Option<Marker>, limit: i32) -> Result<Page> {
        let (key, id) = after.unzip();
        let call = aws::s3().await.list_object_versions().bucket(&self.0).prefix(prefix).max_keys(limit);
        let call = call.encoding_type(EncodingType::Url).set_key_marker(key).set_version_id_marker(id.flatten());
        let page = call.send().await.map_err(|error| aws::fault(&format!("list the bucket {}", self.0), error))?;
        let encoded = page.encoding_type().is_some();
        let versions = page.versions().iter().map(|version| (version.key(), version.version_id(), false));
        let markers = page.delete_markers().iter().map(|marker| (marker.key(), marker.version_id(), true));
        let next =
            page.is_truncated().unwrap_or(false).then(|| (page.next_key_marker(), page.next_version_id_marker()));
        read_page(versions.chain(markers), next, encoded, prefix)
    }

    pub async fn uploads(&self, prefix: &str, after: Option<Marker>) -> Result<Page> {
        if aws::other_store().is_none() {
            return self.list_uploads(prefix, after, prefix).await;
        }
        // MinIO lists no upload under a folder. Under an empty prefix it lists those of every
        // bucket, and only under an exact key those of this one.
        let mut page = self.list_uploads("", after, prefix).await?;
        for upload in std::mem::take(&mut page.items) {
            let here = self.list_uploads(&upload.key, None, prefix).await?;
            if here.next.is_some() || here.items.contains(&upload) {
                page.items.push(upload);
            }
        }
        Ok(page)
    }

    async fn list_uploads(&self, asked: &str, after: Option<Marker>, prefix: &str) -> Result<Page> {
        let (key, id) = after.unzip();
        let call = aws::s3().await.list_multipart_uploads().bucket(&self.0).prefix(asked);
        let call = call.encoding_type(EncodingType::Url).set_key_marker(key).set_upload_id_marker(id.flatten());
        let page = call.send().await.map_err(|error| aws::fault(&format!("list the uploads in {}", self.0), error))?;
        let uploads = page.uploads().iter().map(|upload| (upload.key(), upload.upload_id(), false));
        let next = page.is_truncated().unwrap_or(false).then(|| (page.next_key_marker(), page.next_upload_id_marker()));
        read_page(uploads, next, page.encoding_type().is_some(), prefix)
    }

    /// On MinIO an object named `a/b` hides all of `a/b/` from every listing.
    pub async fn require_unhidden(&self, paths: Vec<&str>) -> Result<()> {
        if aws::other_store().is_none() {
            return Ok(());
        }
        let folders = paths.iter().flat_map(|path| path.match_indices('/').map(|(at, _)| &path[..at]));
        for bare in folders.filter(|bare| !bare.is_empty()).collect::<BTreeSet<&str>>() {
            if self.versions(bare, None, 1).await?.items.iter().any(|item| item.key == bare) {
                return Err(Fault::blocked(
                    "an object is named like a folder that has the tenant's objects, without the final `/`. This store may hide \
                     what lies under it, so they cannot be counted; move or delete every version of that object",
                )
                .because(bare));
            }
        }
        Ok(())
    }

    /// Returns each item that is still there, with the store's code for why.
    pub async fn delete(&self, items: &[Item]) -> Result<Vec<(Item, String)>> {
        let client = aws::s3().await;
        let doing = format!("delete from the bucket {}", self.0);
        let (plain, awkward): (Vec<&Item>, Vec<&Item>) = items.iter().partition(|item| fits_xml(&item.key));
        let mut refused = Vec::new();
        if !plain.is_empty() {
            let identify = |item: &&Item| ObjectIdentifier::builder().key(&item.key).version_id(&item.id).build();
            let objects = plain.iter().map(identify).collect::<Result<_, _>>().expect("each has its key");
            let list = Delete::builder().set_objects(Some(objects)).quiet(true).build().expect("the list is set");
            let call = client.delete_objects().bucket(&self.0).delete(list).customize().interceptor(ContentMd5);
            // The status is 200 even where every key failed.
            for error in call.send().await.map_err(|error| aws::fault(&doing, error))?.errors() {
                let named = |item: &&&Item| {
                    Some(&*item.key) == error.key() && error.version_id().is_none_or(|id| id == item.id)
                };
                let code = refusal(error.code(), error.message());
                let item = plain.iter().find(named).ok_or_else(|| Fault::passing(format!("cannot {doing}: {code}")))?;
                refused.push(((*item).clone(), code));
            }
        }
        for item in awkward {
            match client.delete_object().bucket(&self.0).key(&item.key).version_id(&item.id).send().await {
                Ok(_) => {}
                Err(error) if error.code().is_some() => {
                    refused.push((item.clone(), refusal(error.code(), error.message())))
                }
                Err(error) => return Err(aws::fault(&doing, error)),
            }
        }
        refused.retain(|(_, code)| !matches!(code.as_str(), "NoSuchKey" | "NoSuchVersion"));
        Ok(refused)
    }

    pub async fn abort(&self, upload: &Item) -> Result<()> {
        match aws::s3()
            .await
            .abort_multipart_upload()
            .bucket(&self.0)
            .key(&upload.key)
            .upload_id(&upload.id)
            .send()
            .await
        {
            Err(error) if error.code() != Some("NoSuchUpload") => {
                Err(aws::fault(&format!("abort an upload in {}", self.0), error))
            }
            _ => Ok(()),
        }
    }
}

fn read_page<'a>(
    entries: impl Iterator<Item = (Option<&'a str>, Option<&'a str>, bool)>,
    next: Option<(Option<&str>, Option<&str>)>,
    encoded: bool,
    prefix: &str,
) -> Result<Page> {
    let decode = |key: Option<&str>| {
        let key = key.ok_or_else(|| Fault::blocked("the store's listing lacks a key"))?;
        match encoded {
            true => Ok(percent_encoding::percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into_owned()),
            false => Ok::<_, Fault>(key.to_owned()),
        }
    };
    let mut items = Vec::new();
    for (key, id, is_marker) in entries {
        items.push(Item { key: decode(key)?, id: id.unwrap_or("null").to_owned(), is_marker });
    }
    // Whatever the store lists, nothing outside the prefix may reach a delete.
    items.retain(|item| item.key.starts_with(prefix));
    let next = next.map(|(key, id)| decode(key).map(|key| (key, id.map(str::to_owned)))).transpose()?;
    Ok(Page { items, next, absent: Vec::new() })
}

/// XML 1.0 cannot carry most control characters, and parsers rewrite line ends.
fn fits_xml(key: &str) -> bool {
    !key.chars().any(|c| c.is_control() || matches!(c, '\u{2028}' | '\u{fffe}' | '\u{ffff}'))
}

/// Stores report a lock under several codes, and tell it apart only in words that may quote the key.
fn refusal(code: Option<&str>, message: Option<&str>) -> String {
    let (code, message) = (code.unwrap_or("no error code"), message.unwrap_or_default().to_lowercase());
    match ["worm", "object lock", "legal hold", "retention"].iter().any(|word| message.contains(word)) {
        true => format!("{code}, under a legal hold or retention period"),
        false => code.to_owned(),
    }
}

/// Older stores demand this header on a bulk delete, and the SDK no longer sends it.
#[derive(Debug)]
struct ContentMd5;

impl Intercept for ContentMd5 {
    fn name(&self) -> &'static str {
        "ContentMd5"
    }

    fn modify_before_signing(
        &self,
        context: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let request = context.request_mut();
        let hash = Md5::digest(request.body().bytes().ok_or("the body is not in memory")?);
        request.headers_mut().insert("content-md5", base64::engine::general_purpose::STANDARD.encode(hash));
        Ok(())
    }
}

//! The S3 calls that a purge makes, with each store's quirks kept in here.

use std::collections::BTreeSet;

use aws_sdk_s3::config::interceptors::BeforeTransmitInterceptorContextMut;
use aws_sdk_s3::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_s3::error::{BoxError, ProvideErrorMetadata, SdkError};
use aws_sdk_s3::types::{Delete, EncodingType, ObjectIdentifier};
use base64::Engine;
use md5::{Digest, Md5};

use super::listing::{Decoder, Item, Listing, Marker, Page, fits_xml};
use crate::aws;
use crate::domain::fault::{Fault, Result};

pub const PAGE: i32 = 1000;

/// The codes with which stores say that no object can have a name.
const NAME_ERRORS: [&str; 4] = ["InvalidObjectName", "InvalidResourceName", "KeyTooLong", "ObjectNameTooLong"];

pub const HIDDEN: &str = "an object is named like a folder that has the tenant's objects, without the final `/`. This \
    store may hide what lies under it, so they cannot be counted; move or delete every version of that object";

pub struct Bucket {
    pub name: String,
    /// The store's host and port, unless it is Amazon's own.
    pub endpoint: Option<&'static str>,
    /// A prefix that the credentials must be allowed to list.
    listable: String,
    // A store may encode the keys of one listing and not those of the other.
    version_keys: Decoder,
    upload_keys: Decoder,
}

impl Bucket {
    pub async fn new(name: &str, listable: &str) -> Self {
        Self {
            name: name.to_owned(),
            endpoint: aws::custom_s3_address().await,
            listable: listable.to_owned(),
            version_keys: Decoder::default(),
            upload_keys: Decoder::default(),
        }
    }

    /// Proves that the bucket is there and may be listed.
    pub async fn require_listable(&self) -> Result<()> {
        self.versions(&self.listable, None, 1).await.map(drop)
    }

    pub async fn versions(&self, prefix: &str, after: Option<Marker>, limit: i32) -> Result<Page> {
        let (key, id) = after.unzip();
        let call = aws::s3().await.list_object_versions().bucket(&self.name).prefix(prefix).max_keys(limit);
        let call = call.set_key_marker(key).set_version_id_marker(id.flatten());
        let list = |encoding| {
            let sent = call.clone().set_encoding_type(encoding).send();
            async move {
                let page = sent.await.map_err(|error| self.listing_fault(prefix, error))?;
                let versions = page.versions().iter().map(|version| (version.key(), version.version_id(), false));
                let markers = page.delete_markers().iter().map(|marker| (marker.key(), marker.version_id(), true));
                let next = (page.next_key_marker(), page.next_version_id_marker());
                Listing::new(versions.chain(markers), page.is_truncated(), next, page.encoding_type())
            }
        };
        Ok(self.version_keys.read(list(Some(EncodingType::Url)).await?, || list(None)).await?.under(prefix))
    }

    /// Like `versions`, for a prefix that comes from a row's value. None if the store allows no such name.
    pub async fn versions_by_name(&self, name: &str, after: Option<Marker>, limit: i32) -> Result<Option<Page>> {
        match self.versions(name, after, limit).await {
            // MinIO judges some names before the bucket and the credentials, so those need a proof of their own.
            Err(fault) if fault.is_not_found => self.require_listable().await.map(|()| None),
            other => other.map(Some),
        }
    }

    /// The fault is `not_found` only where the store objects to the prefix itself.
    fn listing_fault<E>(&self, prefix: &str, error: SdkError<E>) -> Fault
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let code = error.code().unwrap_or_default();
        let is_bad_request = error.raw_response().is_some_and(|response| response.status().as_u16() == 400);
        let is_about_name = NAME_ERRORS.iter().any(|known| code.contains(known))
            || (is_bad_request && !aws::is_transient(code) && is_no_file_path(prefix));
        let fault = aws::fault(&format!("list the bucket {}", self.name), error);
        if is_about_name { fault.not_found() } else { fault }
    }

    pub async fn uploads(&self, prefix: &str, after: Option<Marker>) -> Result<Page> {
        if self.endpoint.is_none() {
            return Ok(self.list_uploads(prefix, after).await?.under(prefix));
        }
        // MinIO lists no upload under a folder. Under an empty prefix it lists those of every
        // bucket, and only under an exact key those of this one.
        let mut page = self.list_uploads("", after).await?.under(prefix);
        for upload in std::mem::take(&mut page.items) {
            let here = self.list_uploads(&upload.key, None).await?;
            // A key that the listing has garbled cannot be asked for, but its upload must still be counted.
            if here.next.is_some() || here.items.contains(&upload) || self.upload_keys.may_have_garbled(&upload.key) {
                page.items.push(upload);
            }
        }
        Ok(page)
    }

    async fn list_uploads(&self, prefix: &str, after: Option<Marker>) -> Result<Page> {
        let (key, id) = after.unzip();
        let call = aws::s3().await.list_multipart_uploads().bucket(&self.name).prefix(prefix);
        let call = call.set_key_marker(key).set_upload_id_marker(id.flatten());
        let list = |encoding| {
            let sent = call.clone().set_encoding_type(encoding).send();
            async move {
                let page =
                    sent.await.map_err(|error| aws::fault(&format!("list the uploads in {}", self.name), error))?;
                let uploads = page.uploads().iter().map(|upload| (upload.key(), upload.upload_id(), false));
                let next = (page.next_key_marker(), page.next_upload_id_marker());
                Listing::new(uploads, page.is_truncated(), next, page.encoding_type())
            }
        };
        self.upload_keys.read(list(Some(EncodingType::Url)).await?, || list(None)).await
    }

    /// On MinIO an object named `a/b` hides all of `a/b/` from every listing. Returns such an object's key.
    pub async fn hiding_object<'a>(&self, paths: Vec<&'a str>) -> Result<Option<&'a str>> {
        if self.endpoint.is_none() {
            return Ok(None);
        }
        let folders = paths.iter().flat_map(|path| path.match_indices('/').map(|(at, _)| &path[..at]));
        // MinIO has no object with a name that is no file path, and answers a listing of one with an error.
        for bare in folders.filter(|bare| !bare.is_empty() && !is_no_file_path(bare)).collect::<BTreeSet<&str>>() {
            let page = self.versions_by_name(bare, None, 1).await?;
            if page.is_some_and(|page| page.items.iter().any(|item| item.key == bare)) {
                return Ok(Some(bare));
            }
        }
        Ok(None)
    }

    pub async fn require_unhidden(&self, paths: Vec<&str>) -> Result<()> {
        self.hiding_object(paths).await?.map_or(Ok(()), |key| Err(Fault::blocked(HIDDEN).because(key)))
    }

    /// Returns each item that is still there, with the store's code for why.
    pub async fn delete(&self, items: &[Item]) -> Result<Vec<(Item, String)>> {
        let client = aws::s3().await;
        let doing = format!("delete from the bucket {}", self.name);
        let (plain, awkward): (Vec<&Item>, Vec<&Item>) = items.iter().partition(|item| fits_xml(&item.key));
        let mut refused = Vec::new();
        if !plain.is_empty() {
            let identify = |item: &&Item| ObjectIdentifier::builder().key(&item.key).version_id(&item.id).build();
            let objects = plain.iter().map(identify).collect::<Result<_, _>>().expect("each has its key");
            let list = Delete::builder().set_objects(Some(objects)).quiet(true).build().expect("the list is set");
            let call = client.delete_objects().bucket(&self.name).delete(list).customize().interceptor(ContentMd5);
            // The status is 200 even where every key failed.
            for error in call.send().await.map_err(|error| aws::fault(&doing, error))?.errors() {
                let named = |item: &&&Item| {
                    Some(&*item.key) == error.key() && error.version_id().is_none_or(|id| id == item.id)
                };
                let code = refusal(error.code(), error.message());
                let item =
                    plain.iter().find(named).ok_or_else(|| Fault::transient(format!("cannot {doing}: {code}")))?;
                refused.push(((*item).clone(), code));
            }
        }
        for item in awkward {
            match client.delete_object().bucket(&self.name).key(&item.key).version_id(&item.id).send().await {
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
            .bucket(&self.name)
            .key(&upload.key)
            .upload_id(&upload.id)
            .send()
            .await
        {
            Err(error) if error.code() != Some("NoSuchUpload") => {
                Err(aws::fault(&format!("abort an upload in {}", self.name), error))
            }
            _ => Ok(()),
        }
    }
}

/// Whether a store that keeps objects as files may refuse this name: a URL, say, or a path with `..` in it.
fn is_no_file_path(name: &str) -> bool {
    name.starts_with('/')
        || name.contains("//")
        || name.split('/').any(|part| matches!(part, "." | "..") || part.len() > 255)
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

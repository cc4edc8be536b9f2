//! The S3 calls that a purge makes, with the workarounds for S3-compatible stores.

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

/// The most items that S3 returns in one listing.
pub const PAGE: i32 = 1000;

/// The error codes with which stores say that no object can have the given name.
const INVALID_NAME_CODES: [&str; 4] = ["InvalidObjectName", "InvalidResourceName", "KeyTooLong", "ObjectNameTooLong"];

/// The summary of the blocker for an object that `Bucket::hiding_object` finds.
pub const HIDDEN_FOLDER_SUMMARY: &str = "an object has the same name as a folder of the tenant's objects, without the \
    final `/`. This store may then hide the folder's objects from listings, so they cannot be counted; move or delete \
    every version of that object";

pub struct Bucket {
    pub name: String,
    /// The host and port of an S3-compatible store, or `None` for Amazon's.
    pub endpoint: Option<&'static str>,
    /// A prefix that the credentials must be allowed to list. It is used to test them.
    listable_prefix: String,
    // Each kind of listing has its own decoder, since a store may encode the object keys of only one of them.
    version_decoder: Decoder,
    upload_decoder: Decoder,
}

/// An item that the store would not delete.
pub struct Refusal {
    pub item: Item,
    /// The store's error code.
    pub code: String,
}

impl Bucket {
    pub async fn new(name: &str, listable_prefix: &str) -> Self {
        Self {
            name: name.to_owned(),
            endpoint: aws::custom_s3_address().await,
            listable_prefix: listable_prefix.to_owned(),
            version_decoder: Decoder::default(),
            upload_decoder: Decoder::default(),
        }
    }

    /// Fails unless the bucket exists and the credentials may list it.
    pub async fn require_listable(&self) -> Result<()> {
        self.versions(&self.listable_prefix, None, 1).await.map(drop)
    }

    /// Lists one page of the versions and delete markers under a prefix.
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
        let encoded = list(Some(EncodingType::Url)).await?;
        let page = self.version_decoder.read(encoded, || list(None)).await?;
        Ok(page.under(prefix))
    }

    /// Lists one page of versions under a prefix that comes from a row's value, and so may be any text. Returns `None`
    /// if the store allows no object with such a name.
    pub async fn versions_by_name(&self, name: &str, after: Option<Marker>, limit: i32) -> Result<Option<Page>> {
        match self.versions(name, after, limit).await {
            // MinIO rejects some names before it checks the bucket and the credentials, so those are tested separately.
            Err(fault) if fault.is_not_found => self.require_listable().await.map(|()| None),
            other => other.map(Some),
        }
    }

    /// Converts a listing's error. The fault is marked `not_found` only if the store rejects the prefix itself.
    fn listing_fault<E>(&self, prefix: &str, error: SdkError<E>) -> Fault
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let code = error.code().unwrap_or_default();
        let is_bad_request = error.raw_response().is_some_and(|response| response.status().as_u16() == 400);
        let is_about_name = INVALID_NAME_CODES.iter().any(|known| code.contains(known))
            || (is_bad_request && !aws::is_transient(code) && is_invalid_as_a_path(prefix));
        let fault = aws::fault(&format!("list the bucket {}", self.name), error);
        if is_about_name { fault.not_found() } else { fault }
    }

    /// Lists one page of the unfinished multipart uploads under a prefix.
    pub async fn uploads(&self, prefix: &str, after: Option<Marker>) -> Result<Page> {
        if self.endpoint.is_none() {
            return Ok(self.list_uploads(prefix, after).await?.under(prefix));
        }
        // MinIO's listing of uploads depends on the prefix. For a folder it is empty, and for an empty prefix it has
        // the uploads of every bucket. Only for an exact object key does it have just this bucket's. So we list all
        // uploads, and then confirm that each is in this bucket by listing its exact key.
        let mut page = self.list_uploads("", after).await?.under(prefix);
        for upload in std::mem::take(&mut page.items) {
            let confirmation = self.list_uploads(&upload.key, None).await?;
            // An upload is also kept if it cannot be ruled out: if the confirmation has more pages, or if the listing
            // may have garbled the object key.
            if confirmation.next.is_some()
                || confirmation.items.contains(&upload)
                || self.upload_decoder.may_have_garbled(&upload.key)
            {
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
        let encoded = list(Some(EncodingType::Url)).await?;
        self.upload_decoder.read(encoded, || list(None)).await
    }

    /// Returns the key of an object that may hide one of `paths`. On MinIO, an object named `a/b` hides everything
    /// under `a/b/` from every listing.
    pub async fn hiding_object<'a>(&self, paths: Vec<&'a str>) -> Result<Option<&'a str>> {
        if self.endpoint.is_none() {
            return Ok(None);
        }
        // Every folder above a path, without its final slash: `a` and `a/b` for `a/b/c`.
        let folders = paths.iter().flat_map(|path| path.match_indices('/').map(|(at, _)| &path[..at]));
        // MinIO cannot hold an object whose name is invalid as a path, and answers a listing of one with an error.
        let folders: BTreeSet<&str> =
            folders.filter(|folder| !folder.is_empty() && !is_invalid_as_a_path(folder)).collect();
        for folder in folders {
            let page = self.versions_by_name(folder, None, 1).await?;
            if page.is_some_and(|page| page.items.iter().any(|item| item.key == folder)) {
                return Ok(Some(folder));
            }
        }
        Ok(None)
    }

    /// Fails if `hiding_object` finds an object that may hide one of `paths` from listings.
    pub async fn require_unhidden(&self, paths: Vec<&str>) -> Result<()> {
        match self.hiding_object(paths).await? {
            Some(key) => Err(Fault::blocked(HIDDEN_FOLDER_SUMMARY).because(key)),
            None => Ok(()),
        }
    }

    /// Deletes versions and delete markers, and returns those that the store refused to delete.
    pub async fn delete(&self, items: &[Item]) -> Result<Vec<Refusal>> {
        let client = aws::s3().await;
        let doing = format!("delete from the bucket {}", self.name);
        // A bulk delete names its objects in XML, which cannot carry every object key.
        let (in_bulk, one_by_one): (Vec<&Item>, Vec<&Item>) = items.iter().partition(|item| fits_xml(&item.key));
        let mut refused = Vec::new();
        if !in_bulk.is_empty() {
            let identify = |item: &&Item| ObjectIdentifier::builder().key(&item.key).version_id(&item.id).build();
            let objects = in_bulk.iter().map(identify).collect::<Result<_, _>>().expect("each has its key");
            let list = Delete::builder().set_objects(Some(objects)).quiet(true).build().expect("the list is set");
            let call = client.delete_objects().bucket(&self.name).delete(list).customize().interceptor(ContentMd5);
            // S3 answers 200 even if every delete has failed, and lists the failures in the body.
            for error in call.send().await.map_err(|error| aws::fault(&doing, error))?.errors() {
                let is_the_failed_one = |item: &&&Item| {
                    Some(&*item.key) == error.key() && error.version_id().is_none_or(|id| id == item.id)
                };
                let code = refusal_code(error.code(), error.message());
                let item = in_bulk
                    .iter()
                    .find(is_the_failed_one)
                    .ok_or_else(|| Fault::transient(format!("cannot {doing}: {code}")))?;
                refused.push(Refusal { item: (*item).clone(), code });
            }
        }
        for item in one_by_one {
            match client.delete_object().bucket(&self.name).key(&item.key).version_id(&item.id).send().await {
                Ok(_) => {}
                Err(error) if error.code().is_some() => {
                    refused.push(Refusal { item: item.clone(), code: refusal_code(error.code(), error.message()) });
                }
                Err(error) => return Err(aws::fault(&doing, error)),
            }
        }
        refused.retain(|refusal| !matches!(refusal.code.as_str(), "NoSuchKey" | "NoSuchVersion"));
        Ok(refused)
    }

    pub async fn abort(&self, upload: &Item) -> Result<()> {
        let call = aws::s3().await.abort_multipart_upload().bucket(&self.name).key(&upload.key).upload_id(&upload.id);
        match call.send().await {
            Err(error) if error.code() != Some("NoSuchUpload") => {
                Err(aws::fault(&format!("abort an upload in {}", self.name), error))
            }
            _ => Ok(()),
        }
    }
}

/// Whether a store that keeps objects as files may refuse this name. Examples are a URL, which contains `//`, and a
/// path with a `..` segment.
fn is_invalid_as_a_path(name: &str) -> bool {
    name.starts_with('/')
        || name.contains("//")
        || name.split('/').any(|part| matches!(part, "." | "..") || part.len() > 255)
}

/// Returns the error code of a refused delete, with a note if the object is locked. Stores report a lock under several
/// codes, so it can only be recognised from the message. The message itself is left out, since it may quote the object
/// key.
fn refusal_code(code: Option<&str>, message: Option<&str>) -> String {
    let code = code.unwrap_or("no error code");
    let message = message.unwrap_or_default().to_lowercase();
    if ["worm", "object lock", "legal hold", "retention"].iter().any(|word| message.contains(word)) {
        format!("{code}, under a legal hold or retention period")
    } else {
        code.to_owned()
    }
}

/// Adds the `Content-MD5` header, which older stores require on a bulk delete and the SDK no longer sends.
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

//! The backend that keeps the ledger in an S3 bucket.

use async_trait::async_trait;
use aws_sdk_s3::error::ProvideErrorMetadata;

use super::Backend;
use crate::aws;
use crate::domain::fault::{Fault, Result};

pub struct Bucket {
    pub name: String,
    pub prefix: String,
}

impl Bucket {
    /// Parses `bucket/prefix`, with or without a slash at the end.
    pub fn new(location: &str) -> Self {
        match location.trim_end_matches('/').split_once('/') {
            Some((name, prefix)) => Self { name: name.to_owned(), prefix: format!("{prefix}/") },
            None => Self { name: location.trim_end_matches('/').to_owned(), prefix: String::new() },
        }
    }
}

#[async_trait]
impl Backend for Bucket {
    async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        match aws::s3().await.get_object().bucket(&self.name).key(format!("{}{path}", self.prefix)).send().await {
            Ok(object) => match object.body.collect().await {
                Ok(body) => Ok(Some(body.to_vec())),
                Err(error) => Err(Fault::transient(format!("cannot read {path} to its end")).because(error)),
            },
            Err(error) if error.code() == Some("NoSuchKey") => Ok(None),
            Err(error) => Err(aws::fault(&format!("read {path}"), error)),
        }
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let call = aws::s3().await.list_objects_v2().bucket(&self.name).prefix(format!("{}{folder}", self.prefix));
        let mut pages = call.into_paginator().send();
        let mut paths = Vec::new();
        while let Some(page) = pages.try_next().await.map_err(|error| aws::fault(&format!("list {folder}"), error))? {
            paths.extend(
                page.contents().iter().filter_map(|object| object.key()?.strip_prefix(&self.prefix)).map(String::from),
            );
        }
        Ok(paths)
    }

    async fn add(&self, path: &str, bytes: Vec<u8>) -> Result<()> {
        let put = aws::s3().await.put_object().bucket(&self.name).key(format!("{}{path}", self.prefix));
        match put.if_none_match("*").content_type("application/json").body(bytes.into()).send().await {
            Ok(_) => Ok(()),
            // The file exists already.
            Err(error) if error.code() == Some("PreconditionFailed") => Ok(()),
            Err(error) => Err(aws::fault(&format!("write {path}"), error)),
        }
    }
}

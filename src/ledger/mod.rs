//! The record of deletions that lives outside the database. Files are only ever added.

mod bucket;
mod folder;

use std::path::Path;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::domain::entry::{self, Entry};
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::text::digest;

const MARK: &str = "deployment.json";

#[async_trait]
trait Shelf: Send + Sync {
    async fn get(&self, path: &str) -> Result<Option<Vec<u8>>>;
    /// Durably, whole or not at all, and never over a file that is there.
    async fn add(&self, path: &str, bytes: Vec<u8>) -> Result<()>;
}

#[derive(Serialize, Deserialize)]
struct Mark {
    version: u32,
    deployment: String,
}

pub struct Ledger {
    shelf: Box<dyn Shelf>,
    deployment: String,
    /// As the configuration has it.
    pub url: String,
    /// The bucket and prefix, which no tenant's prefix may overlap.
    pub in_bucket: Option<(String, String)>,
}

impl Ledger {
    /// A relative folder starts at `base`.
    pub fn new(url: &str, base: &Path, deployment: &str) -> Result<Self> {
        let (shelf, in_bucket): (Box<dyn Shelf>, _) = match url.split_once("://") {
            None => (Box::new(folder::Folder(base.join(url))), None),
            Some(("file", path)) => (Box::new(folder::Folder(base.join(path))), None),
            Some(("s3", rest)) if !rest.contains('@') => {
                let bucket = bucket::Bucket::new(rest);
                let place = (bucket.name.clone(), bucket.prefix.clone());
                (Box::new(bucket), Some(place))
            }
            Some(_) => return Err(Fault::blocked("[ledger]: `url` must be a folder or s3://bucket/prefix/")),
        };
        Ok(Self { shelf, deployment: deployment.to_owned(), url: url.to_owned(), in_bucket })
    }

    /// Marks the ledger as this deployment's, unless it is another's.
    pub async fn claim(&self) -> Result<()> {
        if !self.is_marked().await? {
            let mark = Mark { version: entry::VERSION, deployment: self.deployment.clone() };
            self.shelf.add(MARK, to_file(&mark)).await.within(self.name())?;
        }
        self.require().await
    }

    /// A wrong path or an unmounted volume must never pass for an empty ledger.
    pub async fn require(&self) -> Result<()> {
        match self.is_marked().await? {
            true => Ok(()),
            false => Err(Fault::blocked(format!(
                "{} has no {MARK}, so it is not the one that `migrate` marked; correct `url` under [ledger], or put \
                 the ledger back",
                self.name()
            ))),
        }
    }

    /// Appending an entry again changes nothing.
    pub async fn append(&self, entry: &Entry) -> Result<()> {
        self.require().await?;
        let path = format!("{}/{}.{}.json", folder_of(&entry.tenant), entry.request, entry.kind);
        self.shelf.add(&path, to_file(entry)).await.within(self.name())
    }

    /// Fails if the mark is another deployment's.
    pub async fn is_marked(&self) -> Result<bool> {
        let Some(bytes) = self.shelf.get(MARK).await.within(self.name())? else { return Ok(false) };
        let problem = match serde_json::from_slice::<Mark>(&bytes) {
            Err(_) => format!("has a {MARK} that cannot be read"),
            Ok(mark) if mark.version > entry::VERSION => format!("has format {}, from a newer release", mark.version),
            Ok(mark) if mark.deployment != self.deployment => {
                format!("belongs to the deployment `{}`, not to `{}`", mark.deployment, self.deployment)
            }
            Ok(_) => return Ok(true),
        };
        Err(Fault::blocked(format!("{} {problem}", self.name())))
    }

    fn name(&self) -> String {
        format!("the ledger at {}", self.url)
    }
}

/// Readable, and through its hash distinct on any file system, whatever the key holds.
fn folder_of(tenant: &str) -> String {
    let readable: String =
        tenant.chars().take(40).map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect();
    format!("tenants/{readable}.{}", &digest(tenant)[..16])
}

fn to_file(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = serde_json::to_vec_pretty(value).expect("the ledger holds plain data");
    bytes.push(b'\n');
    bytes
}

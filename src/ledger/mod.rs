//! The record of deletions that lives outside the database. Files are only ever added.

mod bucket;
mod folder;

use std::path::Path;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::domain::entry::{self, Entry};
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::gate::History;
use crate::domain::text::digest;

const MARK: &str = "deployment.json";
const DATABASES: &str = "databases/";

#[async_trait]
trait Shelf: Send + Sync {
    async fn get(&self, path: &str) -> Result<Option<Vec<u8>>>;
    /// The files whose paths begin with this folder, in any order.
    async fn list(&self, folder: &str) -> Result<Vec<String>>;
    /// Durably, whole or not at all, and never over a file that is there.
    async fn add(&self, path: &str, bytes: Vec<u8>) -> Result<()>;
}

#[derive(Serialize, Deserialize)]
struct Mark {
    version: u32,
    deployment: String,
}

/// A control database that has been set up or adopted under this ledger.
#[derive(Serialize)]
pub struct KnownDatabase {
    pub address: String,
    pub system_identifier: String,
}

impl KnownDatabase {
    fn path(&self) -> String {
        format!("{DATABASES}{}.json", &digest(format!("{} {}", self.system_identifier, self.address))[..16])
    }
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

    pub async fn add_database(&self, database: &KnownDatabase) -> Result<()> {
        self.shelf.add(&database.path(), to_file(database)).await.within(self.name())
    }

    /// Whether the ledger knows of control databases, and this is none of them.
    pub async fn belongs_to_other_databases(&self, database: &KnownDatabase) -> Result<bool> {
        let known = self.list(DATABASES).await?;
        Ok(!known.is_empty() && !known.contains(&database.path()))
    }

    /// Appending an entry again changes nothing.
    pub async fn append(&self, entry: &Entry) -> Result<()> {
        self.require().await?;
        self.shelf.add(&entry.path(), to_file(entry)).await.within(self.name())
    }

    /// The paths of the entries under a folder, sorted.
    pub async fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.require().await?;
        let mut paths = self.shelf.list(folder).await.within(self.name())?;
        paths.retain(|path| path.ends_with(".json"));
        paths.sort_unstable();
        Ok(paths)
    }

    /// The paths of all entries: the tenants', and then the pauses'.
    pub async fn list_all(&self) -> Result<Vec<String>> {
        Ok([self.list(entry::TENANTS).await?, self.list(entry::PAUSES).await?].concat())
    }

    pub async fn read(&self, path: &str) -> Result<Entry> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let bytes = self.shelf.get(path).await.within(self.name())?.unwrap_or_default();
        let problem = match (serde_json::from_slice(&bytes), serde_json::from_slice::<Entry>(&bytes)) {
            (Ok(Versioned { version }), _) if version > entry::VERSION => {
                format!("has format {version}, from a newer release")
            }
            (_, Err(_)) => "cannot be read".to_owned(),
            (_, Ok(entry)) if entry.deployment != self.deployment || entry.path() != path => {
                "belongs to another tenant or deployment".to_owned()
            }
            (_, Ok(entry)) => return Ok(entry),
        };
        Err(Fault::blocked(format!("{}: the entry {path} {problem}", self.name())))
    }

    /// Fails if any of the tenant's entries cannot be read, since that one might say "do not".
    pub async fn history(&self, tenant: &str) -> Result<History> {
        let paths = self.list(&entry::folder_of(tenant)).await?;
        let mut entries = futures_util::future::try_join_all(paths.iter().map(|path| self.read(path))).await?;
        entries.sort_by_key(|entry| entry.at);
        Ok(History(entries))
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

fn to_file(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = serde_json::to_vec_pretty(value).expect("the ledger holds plain data");
    bytes.push(b'\n');
    bytes
}

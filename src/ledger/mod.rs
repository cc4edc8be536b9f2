//! The ledger: the record of requests and deletions, and of the decisions that stop or withdraw them, such as a hold or
//! a cancellation. It lives outside the database, so that a restore cannot undo it. Files are only ever added, never
//! changed or removed.

mod bucket;
mod folder;

use std::path::Path;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::domain::entry::{self, Entry};
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::gate::History;
use crate::domain::text::digest;

/// The file that says which deployment the ledger belongs to.
const MARKER_FILE: &str = "deployment.json";
/// The folder that has a file for each `KnownDatabase`.
const DATABASES: &str = "databases/";

/// Where the ledger's files are kept. Paths are relative to the ledger's root.
#[async_trait]
trait Backend: Send + Sync {
    async fn get(&self, path: &str) -> Result<Option<Vec<u8>>>;
    /// Returns the paths of all files under this folder, in any order.
    async fn list(&self, folder: &str) -> Result<Vec<String>>;
    /// Writes a file durably and atomically. If the file exists, it is left as it is, and that is no error.
    async fn add(&self, path: &str, bytes: Vec<u8>) -> Result<()>;
}

/// The content of `MARKER_FILE`.
#[derive(Serialize, Deserialize)]
struct Marker {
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
    backend: Box<dyn Backend>,
    deployment: String,
    /// The ledger's location, as the configuration gives it.
    pub url: String,
    /// The bucket and prefix, if the ledger is in S3. No tenant's prefix may overlap them.
    pub in_bucket: Option<(String, String)>,
}

impl Ledger {
    /// Opens the ledger at `url` without reading it. A relative path starts at `base`.
    pub fn new(url: &str, base: &Path, deployment: &str) -> Result<Self> {
        let (backend, in_bucket): (Box<dyn Backend>, _) = match url.split_once("://") {
            None => (Box::new(folder::Folder(base.join(url))), None),
            Some(("file", path)) => (Box::new(folder::Folder(base.join(path))), None),
            Some(("s3", rest)) if !rest.contains('@') => {
                let bucket = bucket::Bucket::new(rest);
                let name_and_prefix = (bucket.name.clone(), bucket.prefix.clone());
                (Box::new(bucket), Some(name_and_prefix))
            }
            Some(_) => return Err(Fault::blocked("[ledger]: `url` must be a folder or s3://bucket/prefix/")),
        };
        Ok(Self { backend, deployment: deployment.to_owned(), url: url.to_owned(), in_bucket })
    }

    /// Marks the ledger as this deployment's. Fails if it is already another deployment's.
    pub async fn claim(&self) -> Result<()> {
        if !self.is_marked().await? {
            let marker = Marker { version: entry::VERSION, deployment: self.deployment.clone() };
            self.backend.add(MARKER_FILE, to_json_bytes(&marker)).await.within(self.name())?;
        }
        self.require().await
    }

    /// Fails unless the ledger is marked as this deployment's. A wrong path or an unmounted volume must never be taken
    /// for an empty ledger.
    pub async fn require(&self) -> Result<()> {
        if self.is_marked().await? {
            return Ok(());
        }
        Err(Fault::blocked(format!(
            "{} has no {MARKER_FILE}, so it is not the one that `migrate` marked; correct `url` under [ledger], or put \
             the ledger back",
            self.name()
        )))
    }

    pub async fn add_database(&self, database: &KnownDatabase) -> Result<()> {
        self.backend.add(&database.path(), to_json_bytes(database)).await.within(self.name())
    }

    /// Whether the ledger knows at least one control database, but not this one.
    pub async fn belongs_to_other_databases(&self, database: &KnownDatabase) -> Result<bool> {
        let known = self.list(DATABASES).await?;
        Ok(!known.is_empty() && !known.contains(&database.path()))
    }

    /// Adds an entry. Adding the same entry again changes nothing.
    pub async fn append(&self, entry: &Entry) -> Result<()> {
        self.require().await?;
        self.backend.add(&entry.path(), to_json_bytes(entry)).await.within(self.name())
    }

    /// Returns the sorted paths of the entries under a folder.
    pub async fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.require().await?;
        let mut paths = self.backend.list(folder).await.within(self.name())?;
        paths.retain(|path| path.ends_with(".json"));
        paths.sort_unstable();
        Ok(paths)
    }

    /// Returns the paths of all entries: first the tenants', then the pauses'.
    pub async fn list_all(&self) -> Result<Vec<String>> {
        Ok([self.list(entry::TENANTS).await?, self.list(entry::PAUSES).await?].concat())
    }

    pub async fn read(&self, path: &str) -> Result<Entry> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let bytes = self.backend.get(path).await.within(self.name())?.unwrap_or_default();
        let refuse = |problem: &str| Fault::blocked(format!("{}: the entry {path} {problem}", self.name()));
        if let Ok(Versioned { version }) = serde_json::from_slice(&bytes)
            && version > entry::VERSION
        {
            return Err(refuse(&format!("has format {version}, from a newer release")));
        }
        let entry: Entry = serde_json::from_slice(&bytes).map_err(|_| refuse("cannot be read"))?;
        if entry.deployment != self.deployment || entry.path() != path {
            return Err(refuse("belongs to another tenant or deployment"));
        }
        Ok(entry)
    }

    /// Reads all entries under a tenant key. Fails if any cannot be read, since it might be a hold or a cancel.
    pub async fn history(&self, tenant: &str) -> Result<History> {
        let paths = self.list(&entry::folder_of(tenant)).await?;
        let mut entries = futures_util::future::try_join_all(paths.iter().map(|path| self.read(path))).await?;
        entries.sort_by_key(|entry| entry.at);
        Ok(History(entries))
    }

    /// Whether the ledger is marked as this deployment's. Another deployment's marker is an error.
    pub async fn is_marked(&self) -> Result<bool> {
        let Some(bytes) = self.backend.get(MARKER_FILE).await.within(self.name())? else { return Ok(false) };
        let problem = match serde_json::from_slice::<Marker>(&bytes) {
            Err(_) => format!("has a {MARKER_FILE} that cannot be read"),
            Ok(marker) if marker.version > entry::VERSION => {
                format!("has format {}, from a newer release", marker.version)
            }
            Ok(marker) if marker.deployment != self.deployment => {
                format!("belongs to the deployment `{}`, not to `{}`", marker.deployment, self.deployment)
            }
            Ok(_) => return Ok(true),
        };
        Err(Fault::blocked(format!("{} {problem}", self.name())))
    }

    fn name(&self) -> String {
        format!("the ledger at {}", self.url)
    }
}

fn to_json_bytes(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = serde_json::to_vec_pretty(value).expect("the ledger holds plain data");
    bytes.push(b'\n');
    bytes
}

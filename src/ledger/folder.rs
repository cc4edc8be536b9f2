//! The backend that keeps the ledger in a folder of the file system.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use async_trait::async_trait;

use super::Backend;
use crate::domain::fault::{Fault, Result};

pub struct Folder(pub PathBuf);

#[async_trait]
impl Backend for Folder {
    async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        match tokio::fs::read(self.0.join(path)).await {
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Fault::transient(format!("cannot read {path}: {error}"))),
        }
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let root = self.0.clone();
        let start = folder.to_owned();
        let listed = blocking(move || list_files(&root, start)).await;
        listed.map_err(|error| Fault::transient(format!("cannot list {folder}: {error}")))
    }

    async fn add(&self, path: &str, bytes: Vec<u8>) -> Result<()> {
        let target = self.0.join(path);
        let depth = Path::new(path).components().count();
        let written = blocking(move || write_durably(&target, depth, &bytes)).await;
        written.map_err(|error| Fault::transient(format!("cannot write {path}: {error}")))
    }
}

/// Runs file system calls on a thread where they may block.
async fn blocking<T: Send + 'static>(calls: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(calls).await?
}

/// Returns the paths, relative to `root`, of all files under the folder `start` at any depth.
fn list_files(root: &Path, start: String) -> io::Result<Vec<String>> {
    let mut unvisited = vec![start];
    let mut files = Vec::new();
    while let Some(folder) = unvisited.pop() {
        let items = match fs::read_dir(root.join(&folder)) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            other => other?,
        };
        for item in items {
            let item = item?;
            let path = format!("{folder}{}", item.file_name().to_string_lossy());
            if item.file_type()?.is_dir() {
                unvisited.push(path + "/");
            } else {
                files.push(path);
            }
        }
    }
    Ok(files)
}

/// Writes a temporary file and moves it to `target`, unless that exists. `depth` is how many folders to sync
/// afterwards: the target's own, and each one above it up to and including the ledger's root.
fn write_durably(target: &Path, depth: usize, bytes: &[u8]) -> io::Result<()> {
    let target = std::path::absolute(target)?;
    let folder = target.parent().ok_or(ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let mut temporary = tempfile::Builder::new().permissions(Permissions::from_mode(0o644)).tempfile_in(folder)?;
    temporary.write_all(bytes)?;
    temporary.as_file().sync_all()?;
    if let Err(refused) = temporary.persist_noclobber(&target)
        && refused.error.kind() != ErrorKind::AlreadyExists
    {
        return Err(refused.error);
    }
    // A new file survives a crash only once each folder above it has been synced too.
    folder.ancestors().take(depth).try_for_each(|folder| File::open(folder)?.sync_all())
}

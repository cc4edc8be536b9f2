//! A ledger in a folder.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use async_trait::async_trait;

use super::Shelf;
use crate::domain::fault::{Fault, Result};

pub struct Folder(pub PathBuf);

#[async_trait]
impl Shelf for Folder {
    async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        match tokio::fs::read(self.0.join(path)).await {
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Fault::transient(format!("cannot read {path}: {error}"))),
        }
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let (root, mut open, mut files) = (self.0.clone(), vec![folder.to_owned()], Vec::new());
        let walk = move || {
            while let Some(folder) = open.pop() {
                let items = match fs::read_dir(root.join(&folder)) {
                    Err(error) if error.kind() == ErrorKind::NotFound => continue,
                    other => other?,
                };
                for item in items {
                    let item = item?;
                    let path = format!("{folder}{}", item.file_name().to_string_lossy());
                    if item.file_type()?.is_dir() { open.push(path + "/") } else { files.push(path) }
                }
            }
            io::Result::Ok(files)
        };
        let listed = tokio::task::spawn_blocking(walk).await.unwrap_or_else(|panic| Err(panic.into()));
        listed.map_err(|error| Fault::transient(format!("cannot list {folder}: {error}")))
    }

    async fn add(&self, path: &str, bytes: Vec<u8>) -> Result<()> {
        let target = self.0.join(path);
        let depth = Path::new(path).components().count();
        let written = tokio::task::spawn_blocking(move || write(&target, depth, &bytes)).await;
        written
            .unwrap_or_else(|panic| Err(panic.into()))
            .map_err(|error| Fault::transient(format!("cannot write {path}: {error}")))
    }
}

fn write(target: &Path, depth: usize, bytes: &[u8]) -> io::Result<()> {
    let target = std::path::absolute(target)?;
    let folder = target.parent().ok_or(ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let mut draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o644)).tempfile_in(folder)?;
    draft.write_all(bytes)?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(&target) {
        Err(refused) if refused.error.kind() != ErrorKind::AlreadyExists => Err(refused.error),
        // A new name is durable only once each new folder above it is.
        _ => folder.ancestors().take(depth).try_for_each(|folder| File::open(folder)?.sync_all()),
    }
}

//! Chooses the tenants that `reapply` looks at, from the names of the ledger's files alone.

use std::collections::HashSet;

use uuid::Uuid;

use crate::domain::entry::{self, EntryKind};
use crate::domain::fault::Result;
use crate::purge::Deployment;
use crate::store::requests;

/// One tenant's files in the ledger.
pub struct Folder {
    /// Unless only the files can tell.
    pub(super) key: Option<String>,
    /// The operator has named the tenant.
    pub(super) is_named: bool,
    pub(super) paths: Vec<String>,
}

impl Folder {
    /// The folders of the tenants that are deleted, or whose request is lost or waits for an operator. `all` is the
    /// sorted listing of the ledger.
    pub(super) async fn all_in_doubt(deployment: &Deployment, all: &[String], is_installed: bool) -> Result<Vec<Self>> {
        let (mut settled, mut unconfirmed) = (HashSet::new(), Vec::new());
        if is_installed {
            let mut tx = deployment.control.begin().await?;
            settled = requests::confirmed_ids(&mut tx).await?;
            unconfirmed = requests::unconfirmed(&mut tx).await?;
        }
        let same_folder =
            |a: &String, b: &String| a.rsplit_once('/').map(|parts| parts.0) == b.rsplit_once('/').map(|parts| parts.0);
        let mut folders: Vec<Self> = all
            .chunk_by(same_folder)
            .filter(|paths| needs_a_look(paths, &settled))
            .map(|paths| Folder { key: None, is_named: false, paths: paths.to_vec() })
            .collect();
        // An earlier release wrote no entry for a scheduled request.
        for request in unconfirmed {
            let folder = entry::folder_of(&request.tenant);
            if folders.iter().all(|known| !known.paths.iter().any(|path| path.starts_with(&folder))) {
                let paths = all.iter().filter(|path| path.starts_with(&folder)).cloned().collect();
                folders.push(Folder { key: Some(request.tenant), is_named: false, paths });
            }
        }
        folders.sort_by_cached_key(Folder::position);
        Ok(folders)
    }

    /// Orders the folders, for paging.
    pub(super) fn position(&self) -> String {
        self.paths.last().cloned().or(self.key.as_deref().map(entry::folder_of)).unwrap_or_default()
    }
}

/// Whether one tenant's files tell of a deletion, or of a request that is neither cancelled nor `settled` here.
fn needs_a_look(paths: &[String], settled: &HashSet<Uuid>) -> bool {
    let stem = |path: &'_ String, kind: EntryKind| path.strip_suffix(&format!(".{kind}.json")).map(str::to_owned);
    paths.iter().any(|path| match stem(path, EntryKind::Requested) {
        Some(request) => {
            let id = request.rsplit('/').next().and_then(|id| id.parse().ok());
            let is_cancelled = paths.iter().any(|other| stem(other, EntryKind::Cancelled).as_ref() == Some(&request));
            !is_cancelled && id.is_none_or(|id| !settled.contains(&id))
        }
        None => [EntryKind::Cancelled, EntryKind::Held, EntryKind::Released]
            .into_iter()
            .all(|kind| stem(path, kind).is_none()),
    })
}

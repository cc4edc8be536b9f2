//! Chooses the tenants that `reapply` looks at, from the names of the ledger's files alone.

use std::collections::HashSet;

use uuid::Uuid;

use crate::domain::entry::{self, EntryKind};
use crate::domain::fault::Result;
use crate::purge::{ControlDatabase, ControlSchema};
use crate::store::requests;

/// One tenant's files in the ledger.
pub struct Folder {
    /// The tenant key, if it is known without reading the files.
    pub(super) key: Option<String>,
    /// True when the operator has named the tenant with `--tenant`.
    pub(super) is_named: bool,
    pub(super) paths: Vec<String>,
}

impl Folder {
    /// Returns the folders of the tenants that are deleted, or whose request is lost or waits for an operator. `all` is
    /// the sorted listing of the ledger.
    pub(super) async fn all_in_doubt(
        control: &ControlDatabase,
        all: &[String],
        schema: ControlSchema,
    ) -> Result<Vec<Self>> {
        let mut confirmed = HashSet::new();
        let mut unconfirmed = Vec::new();
        if schema == ControlSchema::Installed {
            let mut tx = control.begin_unchecked().await?;
            confirmed = requests::confirmed_ids(&mut tx).await?;
            unconfirmed = requests::unconfirmed(&mut tx).await?;
        }
        let mut folders: Vec<Self> = all
            .chunk_by(|a, b| parent_of(a) == parent_of(b))
            .filter(|paths| is_in_doubt(paths, &confirmed))
            .map(|paths| Folder { key: None, is_named: false, paths: paths.to_vec() })
            .collect();
        // An unconfirmed request may have no file in the ledger, because earlier releases wrote no entry for a
        // scheduled request.
        for request in unconfirmed {
            let folder = entry::folder_of(&request.tenant);
            let is_listed = folders.iter().any(|known| known.paths.iter().any(|path| path.starts_with(&folder)));
            if !is_listed {
                let paths = all.iter().filter(|path| path.starts_with(&folder)).cloned().collect();
                folders.push(Folder { key: Some(request.tenant), is_named: false, paths });
            }
        }
        folders.sort_by_cached_key(Folder::position);
        Ok(folders)
    }

    /// Returns the folder's sort key, which is also the cursor for paging.
    pub(super) fn position(&self) -> String {
        self.paths.last().cloned().or(self.key.as_deref().map(entry::folder_of)).unwrap_or_default()
    }
}

fn parent_of(path: &str) -> Option<&str> {
    path.rsplit_once('/').map(|(parent, _)| parent)
}

/// Whether one tenant's file names show a deletion, or a request that has not been cancelled and whose id is not in
/// `confirmed`.
fn is_in_doubt(paths: &[String], confirmed: &HashSet<Uuid>) -> bool {
    let stem = |path: &'_ String, kind: EntryKind| path.strip_suffix(&format!(".{kind}.json")).map(str::to_owned);
    paths.iter().any(|path| match stem(path, EntryKind::Requested) {
        Some(request) => {
            let id = request.rsplit('/').next().and_then(|id| id.parse().ok());
            let is_cancelled = paths.iter().any(|other| stem(other, EntryKind::Cancelled).as_ref() == Some(&request));
            !is_cancelled && id.is_none_or(|id| !confirmed.contains(&id))
        }
        None => {
            let unrelated_to_deletion = [EntryKind::Cancelled, EntryKind::Held, EntryKind::Released];
            unrelated_to_deletion.into_iter().all(|kind| stem(path, kind).is_none())
        }
    })
}

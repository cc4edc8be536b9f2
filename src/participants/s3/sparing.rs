//! Decides which of the objects that a tenant has or names must stay.
//!
//! Nothing here is cached: each answer comes from the catalog, the rows and the tenants as they are now.

use std::collections::{BTreeSet, HashSet};

use sqlx::PgConnection;

use super::bucket::PAGE;
use super::lookup::Lookup;
use super::prefix::{Prefix, owners_of};
use super::{Rows, S3};
use crate::domain::fault::Result;
use crate::domain::gate::FingerprintMatch;
use crate::domain::tenant::{Subject, TenantKey};
use crate::participants::postgres::objects::{Source, Values, Whose};
use crate::store::requests;
use crate::store::schema::{self, Part, Version};

impl S3 {
    /// False for a key that goes with the tenant's prefixes anyway, or lies in the ledger.
    pub(super) fn goes_by_name(&self, key: &str, own: &[Prefix]) -> bool {
        !own.iter().map(Prefix::as_str).chain(self.layout.ledger.as_deref()).any(|prefix| key.starts_with(prefix))
    }

    /// Those of `keys` that may not be deleted now.
    pub(super) async fn protected(&self, subject: &Subject, own: &[Prefix], keys: &[&str]) -> Result<HashSet<String>> {
        self.claimed(subject, own, Whose::Protecting, keys).await
    }

    /// Those of `keys` that stay for others' sake, and not just for the tenant's own retained rows.
    pub(super) async fn spared(&self, subject: &Subject, own: &[Prefix], keys: &[&str]) -> Result<HashSet<String>> {
        self.claimed(subject, own, Whose::Others, keys).await
    }

    /// For `plan`: the objects that will be spared, among those named by rows that are yet to be removed.
    pub(super) async fn to_be_spared(&self, subject: &Subject, own: &[Prefix]) -> Result<HashSet<String>> {
        let mut spared = HashSet::new();
        for database in &self.rows.databases {
            for rule in &database.object_rules(subject, &self.rows.store).await? {
                let values = Values { database, subject, rule, source: Source::Rows(Whose::Removed), pattern: None };
                let mut page = values.page_after(&[]).await?;
                while !page.is_empty() {
                    let keys: Vec<&str> =
                        page.iter().map(String::as_str).filter(|key| self.goes_by_name(key, own)).collect();
                    for some in keys.chunks(PAGE as usize) {
                        spared.extend(self.spared(subject, own, some).await?);
                    }
                    page = values.page_after(&page).await?;
                }
            }
        }
        Lookup::new(&self.bucket).existing(spared).await
    }

    /// Those of `keys` that lie under a living neighbour's prefix, or that these rows name.
    pub(super) async fn claimed(
        &self,
        subject: &Subject,
        own: &[Prefix],
        whose: Whose,
        keys: &[&str],
    ) -> Result<HashSet<String>> {
        let outside: Vec<&str> = keys.iter().copied().filter(|key| self.goes_by_name(key, own)).collect();
        let owners = |key: &str| owners_of(key, &self.layout, subject.key.key_type());
        let neighbours = self.living_neighbours(subject, outside.iter().flat_map(|key| owners(key)).collect()).await?;
        let is_neighbours = |key: &&str| owners(key).iter().any(|other| neighbours.contains(other));
        let mut claimed: HashSet<String> = outside.into_iter().filter(is_neighbours).map(str::to_owned).collect();
        claimed.extend(self.named_by(subject, whose, keys).await?);
        Ok(claimed)
    }

    /// Those of `keys` that these rows name, in any database.
    pub(super) async fn named_by(&self, subject: &Subject, whose: Whose, keys: &[&str]) -> Result<HashSet<String>> {
        let mut named = HashSet::new();
        for database in self.rows.databases.iter().filter(|_| !keys.is_empty()) {
            named.extend(database.named_by(subject, &self.rows.store, whose, keys).await?);
        }
        Ok(named)
    }

    /// Those of `keys` that the tenant's removed rows named, in any database.
    pub(super) async fn saved_among(&self, subject: &Subject, keys: &[&str]) -> Result<HashSet<String>> {
        let mut saved = HashSet::new();
        for database in self.rows.databases.iter().filter(|_| !keys.is_empty()) {
            saved.extend(database.saved_among(subject, &self.rows.store, keys).await?);
        }
        Ok(saved)
    }

    /// A tenant that is scheduled or being deleted still lives: it may be cancelled or held, and its own purge
    /// empties its prefix. The stripped row that a completed purge has left for retained records does not.
    async fn living_neighbours(&self, subject: &Subject, candidates: BTreeSet<String>) -> Result<HashSet<String>> {
        let (Rows { tenants, control, .. }, mut living) = (&self.rows, HashSet::new());
        if candidates.is_empty() {
            return Ok(living);
        }
        // `plan` works before `migrate`, when there are no requests to read.
        let has_requests =
            subject.request.is_some() || schema::version(control, Part::Control).await? == Version::Current;
        for candidate in candidates {
            let (Ok(key), mut tx) = (tenants.parse(&candidate), control.begin().await?) else { continue };
            let row = match tenants.find(&mut tx, &key).await {
                // The key's column cannot hold this text.
                Err(fault) if fault.is_not_found => None,
                found => found?,
            };
            let Some(row) = row.filter(|row| row.key != subject.key) else { continue };
            if !has_requests || !self.is_stripped_row(&mut tx, &row.key).await? {
                living.insert(candidate);
            }
        }
        Ok(living)
    }

    async fn is_stripped_row(&self, tx: &mut PgConnection, key: &TenantKey) -> Result<bool> {
        let tenant = key.to_string();
        if !requests::keeps_row(tx, &tenant).await? {
            return Ok(false);
        }
        // The stripped row may have been deleted by hand, and its key given to a new tenant.
        let latest = requests::latest(tx, &tenant).await?;
        match latest.filter(|request| request.keeps_row() || request.retained_since.is_some()) {
            Some(request) => Ok(self.rows.tenants.compare_fingerprint(tx, key, &request.fingerprint).await?
                != FingerprintMatch::Different),
            None => Ok(false),
        }
    }
}

//! Decides which of the objects that a tenant has or names must stay.
//!
//! An object stays if a surviving row names it, or if it lies under the prefix of a neighbour that still exists.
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
use crate::participants::postgres::inspect::objects::{Source, Values, Whose};
use crate::store::requests;
use crate::store::schema::{self, Part, Version};

/// Answers who else needs an object, for one tenant's purge.
#[derive(Clone, Copy)]
pub struct Sparing<'a> {
    pub s3: &'a S3,
    pub subject: &'a Subject,
    /// The tenant's own prefixes.
    pub prefixes: &'a [Prefix],
}

impl Sparing<'_> {
    /// Whether this object key is one that the purge deletes only if a row names it. Keys under the tenant's own
    /// prefixes are not, since those are deleted in any case. Nor are the ledger's, which are never deleted.
    pub fn is_deleted_by_name(&self, key: &str) -> bool {
        let is_under_own_prefix = self.prefixes.iter().any(|prefix| key.starts_with(prefix.as_str()));
        let is_in_ledger = self.s3.layout.ledger.as_ref().is_some_and(|ledger| key.starts_with(ledger));
        !is_under_own_prefix && !is_in_ledger
    }

    /// Returns those of `keys` that must not be deleted now.
    pub async fn protected(&self, keys: &[&str]) -> Result<HashSet<String>> {
        self.claimed(Whose::Protecting, keys).await
    }

    /// Returns those of `keys` that stay because other tenants need them, and not only because the tenant's own
    /// retained rows do.
    pub async fn spared(&self, keys: &[&str]) -> Result<HashSet<String>> {
        self.claimed(Whose::Others, keys).await
    }

    /// Returns the objects that will be spared, among those named by rows that are yet to be removed, for `plan`.
    pub async fn preview_spared(&self) -> Result<HashSet<String>> {
        let subject = self.subject;
        let mut spared = HashSet::new();
        for database in &self.s3.rows.databases {
            for rule in &database.object_rules(subject, &self.s3.rows.store).await? {
                let values = Values { database, subject, rule, source: Source::Rows(Whose::Removed), pattern: None };
                let mut page = values.page_after(&[]).await?;
                while !page.is_empty() {
                    let keys: Vec<&str> =
                        page.iter().map(String::as_str).filter(|key| self.is_deleted_by_name(key)).collect();
                    for chunk in keys.chunks(PAGE as usize) {
                        spared.extend(self.spared(chunk).await?);
                    }
                    page = values.page_after(&page).await?;
                }
            }
        }
        Lookup::new(&self.s3.bucket).existing(spared).await
    }

    /// Returns those of `keys` that lie under a living neighbour's prefix, or that the rows selected by `whose` name.
    pub async fn claimed(&self, whose: Whose, keys: &[&str]) -> Result<HashSet<String>> {
        let outside_own_prefixes: Vec<&str> = keys.iter().copied().filter(|key| self.is_deleted_by_name(key)).collect();
        let owners = |key: &str| owners_of(key, &self.s3.layout, self.subject.key.key_type());
        let possible_owners = outside_own_prefixes.iter().flat_map(|key| owners(key)).collect();
        let neighbours = self.living_neighbours(possible_owners).await?;
        let has_living_owner = |key: &&str| owners(key).iter().any(|owner| neighbours.contains(owner));
        let mut claimed: HashSet<String> =
            outside_own_prefixes.into_iter().filter(has_living_owner).map(str::to_owned).collect();
        claimed.extend(self.named_by(whose, keys).await?);
        Ok(claimed)
    }

    /// Returns those of `keys` that the rows selected by `whose` name, in any database.
    pub async fn named_by(&self, whose: Whose, keys: &[&str]) -> Result<HashSet<String>> {
        let mut named = HashSet::new();
        if keys.is_empty() {
            return Ok(named);
        }
        for database in &self.s3.rows.databases {
            named.extend(database.named_by(self.subject, &self.s3.rows.store, whose, keys).await?);
        }
        Ok(named)
    }

    /// Returns those of `keys` that the tenant's removed rows named, in any database.
    pub async fn saved_among(&self, keys: &[&str]) -> Result<HashSet<String>> {
        let mut saved = HashSet::new();
        if keys.is_empty() {
            return Ok(saved);
        }
        for database in &self.s3.rows.databases {
            saved.extend(database.saved_among(self.subject, &self.s3.rows.store, keys).await?);
        }
        Ok(saved)
    }

    /// Returns those of the `candidates` that are the tenant keys of other living tenants.
    ///
    /// A tenant that is scheduled or being deleted counts as living: it may yet be cancelled or held, and its own purge
    /// will empty its prefix. The stripped row that a completed purge has left for retained records does not count.
    async fn living_neighbours(&self, candidates: BTreeSet<String>) -> Result<HashSet<String>> {
        let mut living = HashSet::new();
        if candidates.is_empty() {
            return Ok(living);
        }
        let Rows { tenants, control, .. } = &self.s3.rows;
        // `plan` works before `migrate`, when there are no requests to read.
        let has_requests =
            self.subject.request.is_some() || schema::version(control, Part::Control).await? == Version::Current;
        let mut tx = control.begin().await?;
        for candidate in candidates {
            let Ok(key) = tenants.parse(&candidate) else { continue };
            let row = match tenants.find(&mut tx, &key).await {
                // The key column cannot hold this text, and that error has aborted the transaction.
                Err(fault) if fault.is_not_found => {
                    drop(tx);
                    tx = control.begin().await?;
                    continue;
                }
                found => found?,
            };
            let Some(row) = row.filter(|row| row.key != self.subject.key) else { continue };
            if !has_requests || !self.is_stripped_row(&mut tx, &row.key).await? {
                living.insert(candidate);
            }
        }
        Ok(living)
    }

    /// Whether the row with this tenant key is only what a completed purge has left in place for retained records.
    async fn is_stripped_row(&self, tx: &mut PgConnection, key: &TenantKey) -> Result<bool> {
        let tenant = key.to_string();
        if !requests::keeps_row(tx, &tenant).await? {
            return Ok(false);
        }
        // The stripped row may have been deleted by hand, and its tenant key given to a new tenant.
        let latest = requests::latest(tx, &tenant).await?;
        let Some(request) = latest.filter(|request| request.keeps_row() || request.retained_since.is_some()) else {
            return Ok(false);
        };
        let comparison = self.s3.rows.tenants.compare_fingerprint(tx, key, &request.fingerprint).await?;
        Ok(comparison != FingerprintMatch::Different)
    }
}

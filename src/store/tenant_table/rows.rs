//! Reads the rows of the tenant table: one tenant and its fingerprint, or the keys of many.

use sqlx::{PgConnection, Row};

use super::TenantTable;
use crate::config::Tenants;
use crate::database::{self, Database, keyed, quote, set_local, unkeyed};
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::gate::FingerprintMatch;
use crate::domain::tenant::{Fingerprint, KeyType, TenantKey};
use crate::domain::text::list;
use crate::store::requests::Request;

/// A row of the tenant table.
pub struct Tenant {
    /// The tenant key as the row has it, which may differ from how it was typed.
    pub key: TenantKey,
    pub label: String,
    pub fingerprint: Fingerprint,
}

impl TenantTable {
    pub async fn find(&self, connection: &mut PgConnection, key: &TenantKey) -> Result<Option<Tenant>> {
        self.read(connection, key, &self.config.fingerprint).await
    }

    /// Whether the row with this tenant key has the `known` fingerprint. Returns `None` if there is no such row.
    pub async fn has_fingerprint(
        &self,
        connection: &mut PgConnection,
        key: &TenantKey,
        known: &Fingerprint,
    ) -> Result<Option<bool>> {
        Ok(self.read(connection, key, &known.columns).await?.map(|tenant| tenant.fingerprint == *known))
    }

    /// Compares the row with this tenant key to a `known` fingerprint, whose columns may have been dropped since.
    pub async fn compare_fingerprint(
        &self,
        connection: &mut PgConnection,
        key: &TenantKey,
        known: &Fingerprint,
    ) -> Result<FingerprintMatch> {
        let columns_exist = known.columns.iter().all(|column| self.columns.contains(column));
        let columns = if columns_exist { known.columns.clone() } else { Vec::new() };
        let comparable = Fingerprint { columns, hash: known.hash.clone() };
        Ok(match self.has_fingerprint(connection, key, &comparable).await? {
            None => FingerprintMatch::NoRow,
            // An empty hash matches no row, whatever the columns: see `Fingerprint::matching_no_row`.
            Some(false) if columns_exist || known.hash.is_empty() => FingerprintMatch::Different,
            Some(_) if comparable.columns.is_empty() => FingerprintMatch::Unclear,
            Some(_) => FingerprintMatch::Same,
        })
    }

    /// Whether the request is certainly not about the tenant that has its tenant key now, because it names another
    /// tenant table or the fingerprints differ.
    pub async fn is_about_another(&self, connection: &mut PgConnection, request: &Request) -> Result<bool> {
        if self.require_same_table(request).is_err() {
            return Ok(true);
        }
        let key = self.parse(&request.tenant)?;
        Ok(self.compare_fingerprint(connection, &key, &request.fingerprint).await? == FingerprintMatch::Different)
    }

    pub fn fingerprint_mismatch(&self, fingerprint: &Fingerprint) -> Fault {
        Fault::blocked(format!(
            "the row with this key in {} is not the tenant that was requested: its fingerprint ({}) differs. \
             `cancel` closes that request",
            self.config.table,
            list(&fingerprint.columns)
        ))
    }

    pub fn unknown_tenant(&self, key: &TenantKey) -> Fault {
        let Tenants { table, key: column, .. } = &self.config;
        Fault::blocked(format!("unknown tenant: {table} has no row whose {column} is `{key}`")).not_found()
    }

    /// Returns every tenant key, or `None` if row security may hide some.
    pub async fn all_keys(&self, database: &Database) -> Result<Option<Vec<String>>> {
        if self.is_filtered {
            return Ok(None);
        }
        let sql = format!("SELECT ARRAY(SELECT {}::text FROM {})", quote(&self.config.key), self.sql);
        Ok(Some(unkeyed(sql).fetch_one(&mut *database.begin().await?).await?.try_get(0)?))
    }

    /// Returns the keys of up to `limit` other tenants. The highest come first, since new tenants are the likeliest to
    /// have data.
    pub async fn other_keys(
        &self,
        connection: &mut PgConnection,
        key: &TenantKey,
        limit: usize,
    ) -> Result<Vec<TenantKey>> {
        self.apply_settings(connection, key).await?;
        let table = &self.sql;
        let column = quote(&self.config.key);
        let sql = format!(
            "SELECT ARRAY(SELECT t.{column}::text FROM {table} t WHERE t.{column} <> $1::text::{}
                          ORDER BY t.{column} DESC LIMIT {limit})",
            self.key_cast
        );
        let keys: Vec<String> = keyed(sql, key).fetch_one(connection).await?.try_get(0)?;
        Ok(keys.iter().filter_map(|key| self.parse(key).ok()).collect())
    }

    /// Returns the tenant keys that the ledger lists as deleted but that have a row. It returns none if row security
    /// applies to the table.
    ///
    /// Each key comes with a version (the row's `xmin` and the number of ledger entries), which changes whenever the
    /// row is written or the key gets another entry.
    pub async fn deleted_keys_in_use(&self, connection: &mut PgConnection) -> Result<Vec<(String, String)>> {
        if self.is_filtered {
            return Ok(Vec::new());
        }
        let sql = format!(
            "SELECT tenant, concat(t.xmin, '/', entries)
             FROM (SELECT tenant, count(*) FROM tenant_purge.entries GROUP BY tenant
                   HAVING bool_or(kind IN ('intent', 'completed'))) deleted(tenant, entries)
             JOIN (SELECT {}::text COLLATE \"default\", xmin FROM {}) t(key, xmin) ON t.key = tenant",
            quote(&self.config.key),
            self.sql
        );
        Ok(sqlx::query_as(sqlx::AssertSqlSafe(sql)).persistent(false).fetch_all(connection).await?)
    }

    /// Whether another tenant's key differs from this one only by case or trailing spaces.
    pub async fn has_lookalike(&self, connection: &mut PgConnection, key: &TenantKey) -> Result<bool> {
        if self.key_type != KeyType::Text {
            return Ok(false);
        }
        let table = &self.sql;
        let column = quote(&self.config.key);
        let sql = format!(
            "SELECT FROM {table} WHERE lower(rtrim({column}::text)) = lower(rtrim($1)) AND {column}::text <> $1 LIMIT 1"
        );
        Ok(keyed(sql, key).fetch_optional(connection).await?.is_some())
    }

    /// Reads the row with this tenant key, and computes its fingerprint from `columns`.
    async fn read(&self, connection: &mut PgConnection, key: &TenantKey, columns: &[String]) -> Result<Option<Tenant>> {
        if self.is_filtered {
            set_local(connection, &self.settings, Some(key)).await?;
        }
        let column = quote(&self.config.key);
        let label = self.config.label.as_deref().map_or(column.clone(), quote);
        let values = columns.iter().map(|name| quote(name)).collect::<Vec<_>>().join(", ");
        // The hash is taken of JSON, and our transactions run in UTC, so a timestamp hashes alike in every session.
        let sql = format!(
            "SELECT {column}::text, coalesce(nullif(btrim({label}::text), ''), {column}::text),
                    encode(sha256(convert_to(jsonb_build_array({values})::text, 'UTF8')), 'hex')
             FROM {} WHERE {column} = $1::text::{}",
            self.sql, self.key_cast
        );
        let row = match keyed(sql, key).persistent(true).fetch_optional(connection).await {
            // Class 22 is "data exception": the text cannot be cast to the key column's type.
            Err(error) if database::SqlClass::of(&error) == Some(database::SqlClass::DataException) => {
                return Err(self.wrong_type(&key.to_string()));
            }
            other => other.within(&self.config.table)?,
        };
        let Some(row) = row else { return Ok(None) };
        let fingerprint = Fingerprint { columns: columns.to_vec(), hash: row.try_get(2)? };
        Ok(Some(Tenant { key: self.parse(row.try_get(0)?)?, label: row.try_get(1)?, fingerprint }))
    }
}

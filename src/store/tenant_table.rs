//! The application's own tenant table, and the statements that it has us run on it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;
use sqlx::{PgConnection, Row};

use super::requests::Request;
use crate::config::{self, Tenants};
use crate::database::{self, Database, keyed, quote, set_local, unkeyed};
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::gate::FingerprintMatch;
use crate::domain::tenant::{Fingerprint, KeyType, MAX_KEY_BYTES, TenantKey};
use crate::domain::text::{list, nearest};

const TABLES: &str = "
    SELECT CASE nspname WHEN 'public' THEN '' ELSE nspname || '.' END || relname AS name, c.oid::int8,
           format('%I.%I', nspname, relname) AS sql, row_security_active(c.oid) AS filtered
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'tenant_purge')";

const COLUMNS: &str = "
    SELECT attname::text, format_type(coalesce(nullif(typbasetype, 0), t.oid), -1),
           EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisunique AND indisvalid
                   AND indnkeyatts = 1 AND indkey[0] = attnum AND indpred IS NULL),
           (SELECT format('%s.%I', typnamespace::regnamespace, typname) FROM pg_type WHERE oid = coalesce(nullif(t.typbasetype, 0), t.oid))
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = $1::int8::oid AND attnum > 0 AND NOT attisdropped";

pub struct TenantTable {
    pub config: Tenants,
    sql: String,
    key_type: KeyType,
    /// Without its length, since a cast to that would cut a long key down to a neighbour's.
    key_cast: String,
    /// The same, for a function that has no search path.
    qualified_key_cast: String,
    columns: Vec<String>,
    filtered: bool,
    trusts_row_security: bool,
    settings: BTreeMap<String, String>,
}

pub struct Tenant {
    /// As read back from the row.
    pub key: TenantKey,
    pub label: String,
    pub fingerprint: Fingerprint,
}

impl TenantTable {
    /// `home` is the participant whose database this is.
    pub async fn load(database: &Database, config: &Tenants, home: &config::Postgres) -> Result<Self> {
        let name = config.table.as_str();
        let tables: Vec<(String, i64, String, bool)> =
            sqlx::query_as(TABLES).fetch_all(&mut *database.begin().await?).await?;
        let Some((_, oid, sql, filtered)) = tables.iter().find(|table| table.0 == name).cloned() else {
            let hint = nearest(name, tables.iter().map(|table| table.0.as_str()));
            return Err(Fault::blocked(format!("[tenants]: {} has no table `{name}`{hint}", database.address)));
        };
        let columns: Vec<(String, String, bool, String)> =
            sqlx::query_as(COLUMNS).bind(oid).fetch_all(&mut *database.begin().await?).await?;
        let column = |wanted: &String| {
            columns.iter().find(|column| column.0 == *wanted).ok_or_else(|| {
                let hint = nearest(wanted, columns.iter().map(|column| column.0.as_str()));
                Fault::blocked(format!("[tenants]: {name} has no column `{wanted}`{hint}"))
            })
        };
        config.label.iter().chain(&config.fingerprint).try_for_each(|wanted| column(wanted).map(drop))?;
        let (_, key_cast, unique, qualified_key_cast) = column(&config.key)?.clone();
        if !unique {
            let key = &config.key;
            return Err(Fault::blocked(format!(
                "[tenants]: {name}.{key} has no unique index, so it may name several tenants"
            )));
        }
        if filtered && !home.tables.get(name).is_some_and(|rule| rule.trust_row_security) {
            return Err(Fault::blocked(format!(
                "row security may hide rows of {name} from this role; give the role BYPASSRLS, or add the rule \
                 {name} = {{ trust_row_security = true }}"
            )));
        }
        Ok(Self {
            config: config.clone(),
            sql,
            key_type: KeyType::of(&key_cast),
            key_cast,
            qualified_key_cast,
            columns: columns.into_iter().map(|column| column.0).collect(),
            filtered,
            trusts_row_security: home.tables.values().any(|rule| rule.trust_row_security),
            settings: home.settings.clone(),
        })
    }

    /// The table with its key column, as requests record it. The SQL function `tenant_column` spells it alike.
    pub fn column(&self) -> String {
        format!("{}.{}", self.sql, self.config.key)
    }

    /// Fails for a request that is about another table, whose key may name an unrelated tenant here.
    pub fn require_same_table(&self, request: &Request) -> Result<()> {
        match request.tenant_column.as_ref().filter(|column| **column != self.column()) {
            None => Ok(()),
            Some(other) => Err(Fault::blocked(format!(
                "the open request for this key is about {other}, and this configuration's tenants are {}",
                self.column()
            ))),
        }
    }

    /// Whether the row with the request's key, if there is one, is certainly not the tenant that it is about.
    pub async fn is_about_another(&self, connection: &mut PgConnection, request: &Request) -> Result<bool> {
        if self.require_same_table(request).is_err() {
            return Ok(true);
        }
        let key = self.parse(&request.tenant)?;
        Ok(self.compare_fingerprint(connection, &key, &request.fingerprint).await? == FingerprintMatch::Different)
    }

    /// Whether row security shows this role only the row of the tenant that `settings` name.
    pub fn is_filtered(&self) -> bool {
        self.filtered
    }

    pub async fn oid(&self, connection: &mut PgConnection) -> Result<i64> {
        Ok(sqlx::query_scalar("SELECT $1::regclass::oid::int8").bind(&self.sql).fetch_one(connection).await?)
    }

    /// The keys that a deletion in the ledger names and that have a row; none if the table `is_filtered`. Each
    /// comes with a text that changes whenever its row is written or it gets another entry.
    pub async fn deleted_keys_in_use(&self, connection: &mut PgConnection) -> Result<Vec<(String, String)>> {
        if self.filtered {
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

    /// The keys of up to `limit` other tenants, the highest first since new tenants are the likeliest to be in use.
    pub async fn other_keys(
        &self,
        connection: &mut PgConnection,
        key: &TenantKey,
        limit: usize,
    ) -> Result<Vec<TenantKey>> {
        self.enter(connection, key).await?;
        let (table, column) = (&self.sql, quote(&self.config.key));
        let sql = format!(
            "SELECT ARRAY(SELECT t.{column}::text FROM {table} t WHERE t.{column} <> $1::text::{}
                          ORDER BY t.{column} DESC LIMIT {limit})",
            self.key_cast
        );
        let keys: Vec<String> = keyed(sql, key).fetch_one(connection).await?.try_get(0)?;
        Ok(keys.iter().filter_map(|key| self.parse(key).ok()).collect())
    }

    pub fn key_type(&self) -> KeyType {
        self.key_type
    }

    pub fn parse(&self, typed: &str) -> Result<TenantKey> {
        if typed.len() > MAX_KEY_BYTES {
            return Err(Fault::blocked(format!("a tenant's key may be at most {MAX_KEY_BYTES} bytes long")));
        }
        self.key_type.parse(typed).ok_or_else(|| self.wrong_type(typed))
    }

    pub async fn find(&self, connection: &mut PgConnection, key: &TenantKey) -> Result<Option<Tenant>> {
        self.read(connection, key, &self.config.fingerprint).await
    }

    /// Whether the row with this key has this fingerprint, if there is such a row.
    pub async fn has_fingerprint(
        &self,
        connection: &mut PgConnection,
        key: &TenantKey,
        known: &Fingerprint,
    ) -> Result<Option<bool>> {
        Ok(self.read(connection, key, &known.columns).await?.map(|tenant| tenant.fingerprint == *known))
    }

    pub async fn compare_fingerprint(
        &self,
        connection: &mut PgConnection,
        key: &TenantKey,
        known: &Fingerprint,
    ) -> Result<FingerprintMatch> {
        let is_usable = known.columns.iter().all(|column| self.columns.contains(column));
        let comparable = Fingerprint {
            columns: if is_usable { known.columns.clone() } else { Vec::new() },
            hash: known.hash.clone(),
        };
        Ok(match self.has_fingerprint(connection, key, &comparable).await? {
            None => FingerprintMatch::NoRow,
            Some(false) if is_usable || known.hash.is_empty() => FingerprintMatch::Different,
            Some(_) if comparable.columns.is_empty() => FingerprintMatch::Unclear,
            Some(_) => FingerprintMatch::Same,
        })
    }

    /// A restore rewinds the sequence, which would then hand out deleted tenants' keys again.
    pub async fn move_sequence_past(&self, database: &Database, key: Option<i64>) -> Result<()> {
        let sql = "SELECT setval(seqrelid, $3) FROM pg_sequence
                   WHERE seqrelid = pg_get_serial_sequence($1, $2)::regclass AND seqincrement > 0
                     AND coalesce(pg_sequence_last_value(seqrelid), seqstart - 1) < $3";
        let mut connection = database.begin().await?;
        let moved = sqlx::query(sql).bind(&self.sql).bind(&self.config.key).bind(key).execute(&mut *connection).await;
        moved.within("cannot move the sequence of the tenants' keys")?;
        Ok(connection.commit().await?)
    }

    /// Tells the SQL functions what they need of the configuration.
    pub async fn publish(&self, connection: &mut PgConnection, grace_period: Duration) -> Result<()> {
        let Tenants { key, fingerprint, on_scheduled, on_cancelled, parent, .. } = &self.config;
        let mut settings = self.settings.clone();
        settings.extend(self.trusts_row_security.then(|| ("row_security".to_owned(), "on".to_owned())));
        let application = json!({
            "fingerprint": fingerprint, "on_scheduled": on_scheduled, "on_cancelled": on_cancelled,
            "has_parent": parent.is_some(), "settings": settings, "bound_type": self.key_type.sql(),
            "grace_seconds": grace_period.as_secs_f64(),
        });
        super::settings::publish(connection, [&self.sql, key, &self.qualified_key_cast], application).await
    }

    /// Whether another tenant's key differs from this one only by case or trailing spaces.
    pub async fn has_lookalike(&self, connection: &mut PgConnection, key: &TenantKey) -> Result<bool> {
        if self.key_type != KeyType::Text {
            return Ok(false);
        }
        let (table, column) = (&self.sql, quote(&self.config.key));
        let sql = format!(
            "SELECT FROM {table} WHERE lower(rtrim({column}::text)) = lower(rtrim($1)) AND {column}::text <> $1 LIMIT 1"
        );
        Ok(keyed(sql, key).fetch_optional(connection).await?.is_some())
    }

    /// Every tenant's key, unless row security may hide some.
    pub async fn all_keys(&self, database: &Database) -> Result<Option<Vec<String>>> {
        if self.filtered {
            return Ok(None);
        }
        let sql = format!("SELECT ARRAY(SELECT {}::text FROM {})", quote(&self.config.key), self.sql);
        Ok(Some(unkeyed(sql).fetch_one(&mut *database.begin().await?).await?.try_get(0)?))
    }

    /// Returns whether the statement found a row.
    async fn run(&self, connection: &mut PgConnection, name: &str, sql: &str, key: &TenantKey) -> Result<bool> {
        self.enter(connection, key).await?;
        Ok(keyed(sql.to_owned(), key).fetch_optional(connection).await.within(name)?.is_some())
    }

    /// Runs `on_deleting` or its like, which must leave the tenant recognisable.
    pub async fn run_hook(
        &self,
        connection: &mut PgConnection,
        name: &str,
        sql: Option<&String>,
        key: &TenantKey,
        known: &Fingerprint,
    ) -> Result<()> {
        let Some(sql) = sql else { return Ok(()) };
        self.run(connection, name, sql, key).await?;
        match self.has_fingerprint(connection, key, known).await? {
            Some(false) => Err(Fault::blocked(format!(
                "{name} changes the fingerprint ({}), which must be of columns that never change",
                list(&known.columns)
            ))),
            _ => Ok(()),
        }
    }

    /// The distinct values that an `ids` query finds, as text.
    pub async fn query_ids(
        &self,
        connection: &mut PgConnection,
        query: &str,
        key: &TenantKey,
        limit: usize,
    ) -> Result<Vec<String>> {
        self.enter(connection, key).await?;
        let query = query.trim_end().trim_end_matches(';');
        let sql = format!(
            "SELECT ARRAY(SELECT DISTINCT id::text COLLATE \"C\" FROM ({query}\n) AS ids(id) WHERE id::text <> '' ORDER BY 1 LIMIT {limit})"
        );
        Ok(keyed(sql, key).fetch_one(connection).await.within("ids")?.try_get(0)?)
    }

    /// A query that row security filters must fail, unless the rules rely on it.
    async fn enter(&self, connection: &mut PgConnection, key: &TenantKey) -> Result<()> {
        set_local(connection, &self.settings, Some(key)).await?;
        let unfiltered = if self.trusts_row_security { "" } else { "SET LOCAL row_security = off" };
        Ok(database::run(connection, format!("{}; {unfiltered}", database::PLANNED)).await?)
    }

    /// A key of the right type, for trying a query out.
    pub fn nobody(&self) -> TenantKey {
        let key = ["0", "00000000-0000-0000-0000-000000000000"].iter().find_map(|key| self.key_type.parse(key));
        key.expect("every type of key reads one of these")
    }

    /// The first of the application's reasons not to delete this tenant that holds now.
    pub async fn refusal(&self, connection: &mut PgConnection, key: &TenantKey) -> Result<Option<String>> {
        for (reason, sql) in &self.config.refuse_if {
            if self.run(connection, "refuse_if", sql, key).await? {
                return Ok(Some(format!("refused: {reason}")));
            }
        }
        Ok(None)
    }

    pub fn unknown_tenant(&self, key: &TenantKey) -> Fault {
        let Tenants { table, key: column, .. } = &self.config;
        Fault::blocked(format!("unknown tenant: {table} has no row whose {column} is `{key}`")).not_found()
    }

    pub fn fingerprint_mismatch(&self, fingerprint: &Fingerprint) -> Fault {
        Fault::blocked(format!(
            "the row with this key in {} is not the tenant that was requested: its fingerprint ({}) differs. `cancel` closes that request",
            self.config.table,
            list(&fingerprint.columns)
        ))
    }

    fn wrong_type(&self, typed: &str) -> Fault {
        let Tenants { table, key, .. } = &self.config;
        Fault::blocked(format!("`{typed}` cannot be a tenant's key: {table}.{key} has the type {}", self.key_cast))
            .not_found()
    }

    async fn read(&self, connection: &mut PgConnection, key: &TenantKey, columns: &[String]) -> Result<Option<Tenant>> {
        if self.filtered {
            set_local(connection, &self.settings, Some(key)).await?;
        }
        let column = quote(&self.config.key);
        let label = self.config.label.as_deref().map_or(column.clone(), quote);
        let values = columns.iter().map(|name| quote(name)).collect::<Vec<_>>().join(", ");
        // As JSON in UTC, a time reads the same in every session.
        let sql = format!(
            "SELECT {column}::text, coalesce(nullif(btrim({label}::text), ''), {column}::text),
                    encode(sha256(convert_to(jsonb_build_array({values})::text, 'UTF8')), 'hex')
             FROM {} WHERE {column} = $1::text::{}",
            self.sql, self.key_cast
        );
        let row = match keyed(sql, key).persistent(true).fetch_optional(connection).await {
            Err(error) if database::code(&error).starts_with("22") => return Err(self.wrong_type(&key.to_string())),
            other => other.within(&self.config.table)?,
        };
        let Some(row) = row else { return Ok(None) };
        let fingerprint = Fingerprint { columns: columns.to_vec(), hash: row.try_get(2)? };
        Ok(Some(Tenant { key: self.parse(row.try_get(0)?)?, label: row.try_get(1)?, fingerprint }))
    }
}

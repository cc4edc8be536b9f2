//! The application's tenant table. This file describes the table, `rows` reads it, and `statements` runs the
//! configuration's own SQL about a tenant.

mod rows;
mod statements;

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;
use sqlx::PgConnection;

pub use self::rows::Tenant;
use super::requests::Request;
use crate::config::{self, Tenants};
use crate::database::{self, Database, catalog, set_local};
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::tenant::{KeyType, MAX_KEY_BYTES, TenantKey};
use crate::domain::text::nearest;

pub struct TenantTable {
    pub config: Tenants,
    /// The table's name, qualified and quoted for SQL.
    sql: String,
    key_type: KeyType,
    /// The key column's type, with its schema and without its length. A cast to `varchar(8)` would truncate a longer
    /// tenant key, which could then equal a neighbour's.
    key_cast: String,
    /// The key column's type as the control schema stores it.
    stored_key_type: String,
    columns: Vec<String>,
    /// Whether row security applies to this role on the table.
    is_filtered: bool,
    /// Whether any rule of the control database's participant has `trust_row_security`.
    trusts_row_security: bool,
    /// The `settings` of the control database's participant.
    settings: BTreeMap<String, String>,
}

impl TenantTable {
    /// Reads the tenant table from the catalog, and checks `[tenants]` against it. `participant` is the section of the
    /// PostgreSQL participant that covers the control database.
    pub async fn load(control: &Database, config: &Tenants, participant: &config::Postgres) -> Result<Self> {
        let name = config.table.as_str();
        let table = catalog::read_tenant_table(control, name).await?;
        let require_column = |wanted: &String| {
            table.column(wanted).ok_or_else(|| {
                let hint = nearest(wanted, table.columns.iter().map(|column| column.name.as_str()));
                Fault::blocked(format!("[tenants]: {name} has no column `{wanted}`{hint}"))
            })
        };
        for wanted in config.label.iter().chain(&config.fingerprint) {
            require_column(wanted)?;
        }
        let key_column = require_column(&config.key)?.clone();
        if !table.is_unique(&[&config.key]) {
            let key = &config.key;
            return Err(Fault::blocked(format!(
                "[tenants]: {name}.{key} has no unique index, so it may name several tenants"
            )));
        }
        if table.has_row_security && !participant.tables.get(name).is_some_and(|rule| rule.trust_row_security) {
            return Err(Fault::blocked(format!(
                "row security may hide rows of {name} from this role; give the role BYPASSRLS, or add the rule \
                 {name} = {{ trust_row_security = true }}"
            )));
        }
        Ok(Self {
            config: config.clone(),
            sql: table.sql,
            key_type: KeyType::of(&key_column.base_type),
            key_cast: key_column.base_type,
            stored_key_type: key_column.internal_type,
            columns: table.columns.into_iter().map(|column| column.name).collect(),
            is_filtered: table.has_row_security,
            trusts_row_security: participant.tables.values().any(|rule| rule.trust_row_security),
            settings: participant.settings.clone(),
        })
    }

    /// Returns the table with its key column, such as `public.workspaces.id`, as requests record it. The SQL function
    /// `tenant_column` spells it the same way.
    pub fn column(&self) -> String {
        format!("{}.{}", self.sql, self.config.key)
    }

    /// Fails if the request is about another tenant table, since its tenant key may name an unrelated tenant in this
    /// one.
    pub fn require_same_table(&self, request: &Request) -> Result<()> {
        match request.tenant_column.as_ref().filter(|column| **column != self.column()) {
            None => Ok(()),
            Some(other) => Err(Fault::blocked(format!(
                "the open request for this key is about {other}, and this configuration's tenants are {}",
                self.column()
            ))),
        }
    }

    /// Whether row security applies, so that this role sees only the row of the tenant that `settings` name.
    pub fn is_filtered(&self) -> bool {
        self.is_filtered
    }

    pub async fn oid(&self, connection: &mut PgConnection) -> Result<i64> {
        Ok(sqlx::query_scalar("SELECT $1::regclass::oid::int8").bind(&self.sql).fetch_one(connection).await?)
    }

    pub fn key_type(&self) -> KeyType {
        self.key_type
    }

    /// Parses a tenant key as a person typed it.
    pub fn parse(&self, typed: &str) -> Result<TenantKey> {
        if typed.len() > MAX_KEY_BYTES {
            return Err(Fault::blocked(format!("a tenant's key may be at most {MAX_KEY_BYTES} bytes long")));
        }
        self.key_type.parse(typed).ok_or_else(|| self.wrong_type(typed))
    }

    /// Moves the key column's sequence past `key`. A restore rewinds the sequence, which would then hand out deleted
    /// tenants' keys again.
    pub async fn move_sequence_past(&self, database: &Database, key: Option<i64>) -> Result<()> {
        let sql = "SELECT setval(seqrelid, $3) FROM pg_sequence
                   WHERE seqrelid = pg_get_serial_sequence($1, $2)::regclass AND seqincrement > 0
                     AND coalesce(pg_sequence_last_value(seqrelid), seqstart - 1) < $3";
        let mut connection = database.begin().await?;
        let moved = sqlx::query(sql).bind(&self.sql).bind(&self.config.key).bind(key).execute(&mut *connection).await;
        moved.within("cannot move the sequence of the tenants' keys")?;
        Ok(connection.commit().await?)
    }

    /// Stores the parts of the configuration that the SQL functions need.
    pub async fn publish(&self, connection: &mut PgConnection, grace_period: Duration) -> Result<()> {
        let Tenants { key, fingerprint, on_scheduled, on_cancelled, parent, .. } = &self.config;
        let mut settings = self.settings.clone();
        if self.trusts_row_security {
            settings.insert("row_security".to_owned(), "on".to_owned());
        }
        let application = json!({
            "fingerprint": fingerprint, "on_scheduled": on_scheduled, "on_cancelled": on_cancelled,
            "has_parent": parent.is_some(), "settings": settings, "bound_type": self.key_type.sql(),
            "grace_seconds": grace_period.as_secs_f64(),
        });
        super::settings::publish(connection, [&self.sql, key, &self.stored_key_type], application).await
    }

    /// Applies the participant's `settings` for this tenant to the transaction. Unless a rule trusts row security, this
    /// also sets `row_security = off`, under which a query fails if a policy would have hidden rows from it.
    async fn apply_settings(&self, connection: &mut PgConnection, key: &TenantKey) -> Result<()> {
        set_local(connection, &self.settings, Some(key)).await?;
        let row_security_off = if self.trusts_row_security { "" } else { "SET LOCAL row_security = off" };
        Ok(database::run(connection, format!("{}; {row_security_off}", database::CUSTOM_PLANS)).await?)
    }

    /// Returns a placeholder tenant key of the right type, for testing that a query can run.
    pub fn placeholder_key(&self) -> TenantKey {
        let key = ["0", "00000000-0000-0000-0000-000000000000"].iter().find_map(|key| self.key_type.parse(key));
        key.expect("every key type can parse one of these")
    }

    fn wrong_type(&self, typed: &str) -> Fault {
        let Tenants { table, key, .. } = &self.config;
        Fault::blocked(format!("`{typed}` cannot be a tenant's key: {table}.{key} has the type {}", self.key_cast))
            .not_found()
    }
}

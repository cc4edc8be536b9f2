//! Runs the SQL that the configuration supplies about a tenant: the hooks, `refuse_if` and `ids`.

use sqlx::{PgConnection, Row};

use super::TenantTable;
use crate::database::keyed;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::tenant::{Fingerprint, TenantKey};
use crate::domain::text::list;

impl TenantTable {
    /// Runs the hook `name`, such as `on_deleting`, if it is configured. Fails if it changes the tenant's fingerprint.
    pub async fn run_hook(
        &self,
        connection: &mut PgConnection,
        name: &str,
        sql: Option<&String>,
        key: &TenantKey,
        known: &Fingerprint,
    ) -> Result<()> {
        let Some(sql) = sql else { return Ok(()) };
        self.run_statement(connection, name, sql, key).await?;
        if self.has_fingerprint(connection, key, known).await? == Some(false) {
            return Err(Fault::blocked(format!(
                "{name} changes the fingerprint ({}), which must be of columns that never change",
                list(&known.columns)
            )));
        }
        Ok(())
    }

    /// Returns the first reason in `refuse_if` that applies to this tenant now.
    pub async fn refusal(&self, connection: &mut PgConnection, key: &TenantKey) -> Result<Option<String>> {
        for (reason, sql) in &self.config.refuse_if {
            if self.run_statement(connection, "refuse_if", sql, key).await? {
                return Ok(Some(format!("refused: {reason}")));
            }
        }
        Ok(None)
    }

    /// Returns the distinct values that an `ids` query finds, as text.
    pub async fn query_ids(
        &self,
        connection: &mut PgConnection,
        query: &str,
        key: &TenantKey,
        limit: usize,
    ) -> Result<Vec<String>> {
        self.apply_settings(connection, key).await?;
        let query = query.trim_end().trim_end_matches(';');
        // The line break after the query ends any comment on its last line.
        let sql = format!(
            "SELECT ARRAY(SELECT DISTINCT id::text COLLATE \"C\" FROM ({query}\n) AS ids(id)
                          WHERE id::text <> '' ORDER BY 1 LIMIT {limit})"
        );
        Ok(keyed(sql, key).fetch_one(connection).await.within("ids")?.try_get(0)?)
    }

    /// Runs a statement with the tenant key as `$1`, and returns whether it returned a row.
    async fn run_statement(
        &self,
        connection: &mut PgConnection,
        name: &str,
        sql: &str,
        key: &TenantKey,
    ) -> Result<bool> {
        self.apply_settings(connection, key).await?;
        Ok(keyed(sql.to_owned(), key).fetch_optional(connection).await.within(name)?.is_some())
    }
}

//! The server's settings, and which of them our role may change.

use std::time::Duration;

use sqlx::{FromRow, PgConnection};

use crate::database;

const SETTINGS: &str = "
    SELECT quote_ident(current_user) AS role,
           current_setting('server_version_num')::int4 AS version,
           has_parameter_privilege('session_replication_role', 'SET') AS may_use_replica_role,
           current_setting('session_replication_role') = 'replica' AS skips_triggers_by_default,
           has_parameter_privilege('deadlock_timeout', 'SET') AS may_set_deadlock_timeout,
           (extract(epoch FROM current_setting('deadlock_timeout')::interval) * 1000)::int8 AS deadlock_timeout_ms,
           current_setting('max_locks_per_transaction')::int8
               * (current_setting('max_connections')::int8 + current_setting('max_prepared_transactions')::int8) AS lock_slots";

#[derive(FromRow)]
pub struct Server {
    /// Our role's name, quoted.
    pub role: String,
    /// Such as 180006 for PostgreSQL 18.6.
    pub version: i32,
    /// True if our role may set `session_replication_role`, and so may use the replica role.
    pub may_use_replica_role: bool,
    /// True if our sessions start in the replica role.
    pub skips_triggers_by_default: bool,
    pub may_set_deadlock_timeout: bool,
    deadlock_timeout_ms: i64,
    /// The size of the lock table, which all sessions share.
    #[sqlx(try_from = "i64")]
    pub lock_slots: usize,
}

impl Server {
    pub(super) async fn read(tx: &mut PgConnection) -> sqlx::Result<Self> {
        let mut server: Self = sqlx::query_as(SETTINGS).fetch_one(&mut *tx).await?;
        if !server.may_use_replica_role {
            server.may_use_replica_role = server.try_to_set_replication_role(tx).await?;
        }
        Ok(server)
    }

    /// Hosted services such as Supabase and RDS allow the setting by a hook, of which the catalog knows nothing.
    /// The refusal is caught on the server, so that it does not fill the server's log.
    async fn try_to_set_replication_role(&self, tx: &mut PgConnection) -> sqlx::Result<bool> {
        let other = if self.skips_triggers_by_default { "origin" } else { "replica" };
        let attempt = format!(
            "SAVEPOINT attempt;
             DO $$ BEGIN SET LOCAL session_replication_role = {other}; EXCEPTION WHEN OTHERS THEN NULL; END $$"
        );
        let has_changed = sqlx::query_scalar("SELECT current_setting('session_replication_role') = $1").bind(other);
        let is_allowed = database::run(tx, attempt).await.is_ok() && has_changed.fetch_one(&mut *tx).await?;
        database::run(tx, "ROLLBACK TO attempt").await?;
        Ok(is_allowed)
    }

    pub fn bypass_row_security(&self) -> String {
        format!("ALTER ROLE {} BYPASSRLS;", self.role)
    }

    /// The statement that would let our role skip triggers, unless it already may.
    pub fn grant_replica_role(&self) -> Option<String> {
        (!self.may_use_replica_role)
            .then(|| format!("GRANT SET ON PARAMETER session_replication_role TO {};", self.role))
    }

    pub fn deadlock_timeout(&self) -> Duration {
        Duration::from_millis(self.deadlock_timeout_ms as u64)
    }
}

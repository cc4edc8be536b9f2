//! The simulation's own access to the databases and the ledger, which does not go through the proxy.

use std::fs;
use std::path::{Path, PathBuf};

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;
use url::Url;
use uuid::Uuid;

use super::scenario::Scenario;
use super::schema::{self, Addition, Migration, Schema};
use super::snapshot::Snapshot;
use crate::domain::entry::{PAUSES, TENANTS, folder_of};

const LEDGER_MARK: &str = "ledger/deployment.json";
const MOVED_LEDGER_MARK: &str = "deployment.json";

/// The databases' settings. The first selects the simulated clock, and the others make the simulation faster.
const SETTINGS: [&str; 4] = [
    "search_path = simulation, pg_catalog, public",
    "synchronous_commit = off",
    "jit = off",
    "plan_cache_mode = force_generic_plan",
];

/// Makes a migration give up on a lock. Only a halted handler holds one this long, and it would never release it.
const MIGRATION_TIMEOUT: &str = "SET LOCAL lock_timeout = '10ms'";
const LOCK_NOT_AVAILABLE: &str = "55P03";

const CRM_SNAPSHOT: &str = "
    SELECT (SELECT count(*) FROM visits WHERE workspace_id = 1),
           ARRAY(SELECT number FROM visits WHERE workspace_id = 2 ORDER BY 1)::text,
           (SELECT count(*) FROM tenant_purge.tallies)";

pub struct Store {
    pub name: String,
    connection: PgConnection,
    /// A backup of the database as `migrate` left it.
    blank: String,
}

impl Store {
    async fn create(server: &Url, schema: &str) -> Self {
        let name = format!("simulation_{}", Uuid::new_v4().simple());
        let mut admin = PgConnection::connect(server.as_str()).await.unwrap();
        run(&mut admin, &format!("CREATE DATABASE {name}")).await;
        for setting in SETTINGS {
            run(&mut admin, &format!("ALTER DATABASE {name} SET {setting}")).await;
        }
        let mut url = server.clone();
        url.set_path(&name);
        let mut connection = PgConnection::connect(url.as_str()).await.unwrap();
        run(&mut connection, include_str!("clock.sql")).await;
        run(&mut connection, &format!("SET search_path = public; {schema}; RESET search_path")).await;
        run(&mut connection, "SET session_replication_role = replica").await;
        Self { name, connection, blank: String::new() }
    }

    async fn back_up(&mut self) -> String {
        sqlx::query_scalar("SELECT simulation.back_up()").fetch_one(&mut self.connection).await.unwrap()
    }

    async fn restore(&mut self, backup: &str) {
        sqlx::query("SELECT simulation.restore($1::jsonb)").bind(backup).execute(&mut self.connection).await.unwrap();
    }

    async fn refill(&mut self, size: i32) {
        let sql = "SELECT simulation.restore($1::jsonb), simulation.fill($2), setval('simulation.microseconds', 1)";
        sqlx::query(sql).bind(&self.blank).bind(size).execute(&mut self.connection).await.unwrap();
    }
}

pub struct Backup {
    app: String,
    crm: Option<String>,
    schema: Schema,
    /// Each of that schema's tables, with its rows as JSON.
    added_rows: Vec<(&'static str, String)>,
}

pub struct Stores {
    pub app: Store,
    pub crm: Store,
    uses_crm: bool,
    /// Rows for each tenant in a new table or partition.
    size: i32,
    schema: Schema,
    folder: TempDir,
    is_ledger_down: bool,
}

impl Stores {
    pub async fn create(server: &Url) -> Self {
        Self {
            app: Store::create(server, include_str!("app.sql")).await,
            crm: Store::create(server, include_str!("crm.sql")).await,
            uses_crm: false,
            size: 0,
            schema: Schema::new(),
            // Prefer a folder in memory, because the ledger syncs every file.
            folder: TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap(),
            is_ledger_down: false,
        }
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Takes the backups that each schedule starts from. The schemas must be installed.
    pub async fn remember_as_blank(&mut self) {
        for store in [&mut self.app, &mut self.crm] {
            run(&mut store.connection, include_str!("backup.sql")).await;
            store.blank = store.back_up().await;
        }
    }

    pub async fn refill(&mut self, scenario: &Scenario) {
        self.set_ledger_down(false);
        for folder in [TENANTS, PAUSES] {
            fs::remove_dir_all(self.path("ledger").join(folder)).ok();
        }
        self.uses_crm = scenario.uses_crm;
        self.size = scenario.size;
        self.replace_schema(Schema::new()).await;
        self.app.refill(self.size).await;
        if self.uses_crm {
            self.crm.refill(self.size).await;
        }
        if scenario.has_blocker {
            run(&mut self.app.connection, "INSERT INTO mentions VALUES (2, 1001)").await;
        }
        if scenario.changes_schema {
            for addition in [Addition::PartitionedTable, Addition::Partition(0)] {
                assert!(self.migrate(Migration::Add(addition)).await, "no handler runs yet");
            }
        }
    }

    /// Applies a migration. Returns false, and changes nothing, if a handler holds a lock that the migration needs.
    pub async fn migrate(&mut self, migration: Migration) -> bool {
        let sql = format!("{MIGRATION_TIMEOUT}; {}", migration.sql(self.size));
        match (sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut self.app.connection).await, migration) {
            (Ok(_), Migration::Add(addition)) => self.schema.insert(addition),
            (Ok(_), Migration::Drop(addition)) => self.schema.remove(&addition),
            (Err(sqlx::Error::Database(error)), _) if error.code().as_deref() == Some(LOCK_NOT_AVAILABLE) => false,
            (Err(error), _) => panic!("{error} in {migration:?}"),
        }
    }

    /// Drops the added tables, and creates those of `new`, without rows.
    async fn replace_schema(&mut self, new: Schema) {
        for table in schema::tables(&self.schema) {
            run(&mut self.app.connection, &format!("DROP TABLE {table}")).await;
        }
        for addition in &new {
            run(&mut self.app.connection, &addition.create()).await;
        }
        self.schema = new;
    }

    /// Removes dead rows, which would make each schedule slower than the last.
    pub async fn vacuum(&mut self) {
        run(&mut self.app.connection, "VACUUM").await;
        run(&mut self.crm.connection, "VACUUM").await;
    }

    pub async fn back_up(&mut self) -> Backup {
        let crm = if self.uses_crm { Some(self.crm.back_up().await) } else { None };
        let mut added_rows = Vec::new();
        for table in schema::tables(&self.schema) {
            let sql = AssertSqlSafe(format!("SELECT coalesce(json_agg(whole), '[]')::text FROM {table} whole"));
            added_rows.push((table, sqlx::query_scalar(sql).fetch_one(&mut self.app.connection).await.unwrap()));
        }
        Backup { app: self.app.back_up().await, crm, schema: self.schema.clone(), added_rows }
    }

    pub async fn restore(&mut self, backup: &Backup, with_crm: bool) {
        self.app.restore(&backup.app).await;
        self.replace_schema(backup.schema.clone()).await;
        for (table, rows) in &backup.added_rows {
            let sql = format!("INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, '{rows}')");
            run(&mut self.app.connection, &sql).await;
        }
        if let Some(crm) = backup.crm.as_ref().filter(|_| with_crm) {
            self.crm.restore(crm).await;
        }
    }

    pub async fn pass_time(&mut self, seconds: i64) {
        let sql = "SELECT setval('simulation.microseconds', nextval('simulation.microseconds') + $1 * 1000000)";
        sqlx::query(sql).bind(seconds).execute(&mut self.app.connection).await.unwrap();
    }

    pub async fn delay_deliveries_except(&mut self, pending: Uuid) {
        let sql = "UPDATE tenant_purge.owed SET due_at = now() + interval '1s' WHERE id IN (
                       SELECT id FROM tenant_purge.owed WHERE id <> $1 AND due_at <= now() FOR UPDATE SKIP LOCKED)";
        sqlx::query(sql).bind(pending).execute(&mut self.app.connection).await.unwrap();
    }

    /// Simulates an outage by replacing `deployment.json` with a folder. Every use of the ledger then fails with a
    /// transient fault.
    pub fn set_ledger_down(&mut self, is_down: bool) {
        let mark = self.path(LEDGER_MARK);
        let aside = self.path(MOVED_LEDGER_MARK);
        match (std::mem::replace(&mut self.is_ledger_down, is_down), is_down) {
            (false, true) => fs::rename(&mark, aside).and_then(|()| fs::create_dir(&mark)).unwrap(),
            (true, false) => fs::remove_dir(&mark).and_then(|()| fs::rename(aside, &mark)).unwrap(),
            _ => {}
        }
    }

    pub async fn snapshot(&mut self) -> Snapshot {
        let json: String =
            sqlx::query_scalar(include_str!("snapshot.sql")).fetch_one(&mut self.app.connection).await.unwrap();
        let mut snapshot: Snapshot = serde_json::from_str(&json).unwrap();
        if self.uses_crm {
            let (visits, neighbour, tallies): (i64, String, i64) =
                sqlx::query_as(CRM_SNAPSHOT).fetch_one(&mut self.crm.connection).await.unwrap();
            snapshot.rows.insert("crm/visits".into(), visits as u64);
            snapshot.neighbour += &neighbour;
            snapshot.leftovers += tallies as u64;
        }
        for table in schema::tables(&self.schema) {
            let sql = format!(
                "SELECT count(*) FILTER (WHERE workspace_id = 1), count(*) FILTER (WHERE workspace_id = 2) FROM {table}"
            );
            let (own, neighbours): (i64, i64) =
                sqlx::query_as(AssertSqlSafe(sql)).fetch_one(&mut self.app.connection).await.unwrap();
            snapshot.rows.insert(format!("app/{table}"), own as u64);
            snapshot.neighbour += &format!(" {neighbours} {table}");
        }
        snapshot.rows.retain(|_, count| *count > 0);
        snapshot.schema = self.schema.clone();
        let folders = [folder_of("1"), PAUSES.to_owned()].map(|folder| self.path("ledger").join(folder));
        let files = folders.iter().flat_map(fs::read_dir).flatten();
        let paths = files.map(|file| file.unwrap().path()).filter(|path| path.extension().is_some_and(|e| e == "json"));
        snapshot.ledger = paths.map(|path| serde_json::from_slice(&fs::read(path).unwrap()).unwrap()).collect();
        snapshot.is_ledger_down = self.is_ledger_down;
        snapshot
    }

    pub async fn remove(self, server: &Url) {
        let mut admin = PgConnection::connect(server.as_str()).await.unwrap();
        for store in [self.app, self.crm] {
            run(&mut admin, &format!("DROP DATABASE {} WITH (FORCE)", store.name)).await;
        }
    }
}

async fn run(connection: &mut PgConnection, sql: &str) {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await.unwrap_or_else(|error| panic!("{error} in: {sql}"));
}

//! The simulation's own hands on the databases and the ledger, which go around the proxy.

use std::fs;
use std::path::{Path, PathBuf};

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;
use url::Url;
use uuid::Uuid;

use super::sight::Sight;
use crate::domain::entry::{TENANTS, folder_of};

const MARK: &str = "ledger/deployment.json";
const MARK_ASIDE: &str = "deployment.json";

/// The first brings in the clock, and the others save time.
const SETTINGS: [&str; 4] = [
    "search_path = simulation, pg_catalog, public",
    "synchronous_commit = off",
    "jit = off",
    "plan_cache_mode = force_generic_plan",
];

const CRM_SIGHT: &str = "
    SELECT (SELECT count(*) FROM visits WHERE workspace_id = 1),
           ARRAY(SELECT number FROM visits WHERE workspace_id = 2 ORDER BY 1)::text,
           (SELECT count(*) FROM tenant_purge.tallies)";

pub struct Store {
    pub name: String,
    connection: PgConnection,
    /// As `migrate` left it.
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
}

pub struct Stores {
    pub app: Store,
    pub crm: Store,
    pub uses_crm: bool,
    folder: TempDir,
    is_ledger_down: bool,
}

impl Stores {
    pub async fn create(server: &Url) -> Self {
        Self {
            app: Store::create(server, include_str!("app.sql")).await,
            crm: Store::create(server, include_str!("crm.sql")).await,
            uses_crm: false,
            // In memory where there is such a place, since the ledger syncs every file.
            folder: TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap(),
            is_ledger_down: false,
        }
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Once the schemas are installed.
    pub async fn remember_as_blank(&mut self) {
        for store in [&mut self.app, &mut self.crm] {
            run(&mut store.connection, include_str!("backup.sql")).await;
            store.blank = store.back_up().await;
        }
    }

    pub async fn refill(&mut self, size: i32, uses_crm: bool, has_blocker: bool) {
        self.set_ledger_down(false);
        fs::remove_dir_all(self.path("ledger").join(TENANTS)).ok();
        self.uses_crm = uses_crm;
        self.app.refill(size).await;
        if uses_crm {
            self.crm.refill(size).await;
        }
        if has_blocker {
            run(&mut self.app.connection, "INSERT INTO mentions VALUES (2, 1001)").await;
        }
    }

    /// Dead rows would otherwise slow each schedule more than the last.
    pub async fn vacuum(&mut self) {
        run(&mut self.app.connection, "VACUUM").await;
        run(&mut self.crm.connection, "VACUUM").await;
    }

    pub async fn back_up(&mut self) -> Backup {
        let crm = if self.uses_crm { Some(self.crm.back_up().await) } else { None };
        Backup { app: self.app.back_up().await, crm }
    }

    pub async fn restore(&mut self, backup: &Backup, with_crm: bool) {
        self.app.restore(&backup.app).await;
        if let Some(crm) = backup.crm.as_ref().filter(|_| with_crm) {
            self.crm.restore(crm).await;
        }
    }

    pub async fn pass_time(&mut self, seconds: i64) {
        let sql = "SELECT setval('simulation.microseconds', nextval('simulation.microseconds') + $1 * 1000000)";
        sqlx::query(sql).bind(seconds).execute(&mut self.app.connection).await.unwrap();
    }

    pub async fn delay_debts_except(&mut self, debt: Uuid) {
        let sql = "UPDATE tenant_purge.owed SET due_at = now() + interval '1s' WHERE id IN (
                       SELECT id FROM tenant_purge.owed WHERE id <> $1 AND due_at <= now() FOR UPDATE SKIP LOCKED)";
        sqlx::query(sql).bind(debt).execute(&mut self.app.connection).await.unwrap();
    }

    /// A folder in the place of the mark fails every use of the ledger, and as a passing fault.
    pub fn set_ledger_down(&mut self, is_down: bool) {
        let (mark, aside) = (self.path(MARK), self.path(MARK_ASIDE));
        match (std::mem::replace(&mut self.is_ledger_down, is_down), is_down) {
            (false, true) => fs::rename(&mark, aside).and_then(|()| fs::create_dir(&mark)).unwrap(),
            (true, false) => fs::remove_dir(&mark).and_then(|()| fs::rename(aside, &mark)).unwrap(),
            _ => {}
        }
    }

    pub async fn look(&mut self) -> Sight {
        let json: String =
            sqlx::query_scalar(include_str!("sight.sql")).fetch_one(&mut self.app.connection).await.unwrap();
        let mut sight: Sight = serde_json::from_str(&json).unwrap();
        if self.uses_crm {
            let (visits, neighbour, tallies): (i64, String, i64) =
                sqlx::query_as(CRM_SIGHT).fetch_one(&mut self.crm.connection).await.unwrap();
            sight.rows.insert("crm/visits".into(), visits as u64);
            sight.neighbour += &neighbour;
            sight.scraps += tallies as u64;
        }
        let files = fs::read_dir(self.path("ledger").join(folder_of("1"))).into_iter().flatten();
        let paths = files.map(|file| file.unwrap().path()).filter(|path| path.extension().is_some_and(|e| e == "json"));
        sight.ledger = paths.map(|path| serde_json::from_slice(&fs::read(path).unwrap()).unwrap()).collect();
        sight.is_ledger_down = self.is_ledger_down;
        sight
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

//! A test's database, and what it held before and after tenant 1 was added.

use std::collections::BTreeMap;

use serde_json::Value;
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool, Row};

use super::{Role, eventually, server};

/// Each table's rows as text, sorted. A partition's rows count as its parent's.
pub type Dump = BTreeMap<String, Vec<String>>;

pub struct Database {
    pub name: String,
    pool: PgPool,
    pub neighbour: Dump,
    before: Dump,
}

const TABLES: &str = "
    SELECT CASE nspname WHEN 'public' THEN '' ELSE nspname || '.' END || relname,
           CASE relkind WHEN 'p' THEN '' ELSE 'ONLY ' END || c.oid::regclass
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'm') AND NOT relispartition AND nspname !~ '^(pg_|information_schema|tenant_purge|harness)'";

/// While a test holds the gate, a statement whose trigger calls `harness.wait()` stands still.
const HARNESS: &str = "
    CREATE SCHEMA harness; GRANT USAGE ON SCHEMA harness TO PUBLIC;
    CREATE FUNCTION harness.wait() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS
    $$ BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN OLD; END $$;";

async fn on_server(sql: String) {
    let mut connection = PgConnection::connect(&server("DATABASE_URL")).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.unwrap();
}

impl Database {
    pub async fn new(schema: &str, rows: &str) -> Self {
        let mut db = Self::create("template1").await;
        db.run(&format!("{HARNESS}{schema}")).await;
        db.add_rows(&rows.replace(":w", "2")).await;
        db.neighbour = db.dump().await;
        db.add_rows(&rows.replace(":w", "1")).await;
        db.before = db.dump().await;
        db
    }

    async fn create(template: &str) -> Self {
        let name = format!("test_{}", uuid::Uuid::new_v4().simple());
        on_server(format!("CREATE DATABASE {name} TEMPLATE {template}")).await;
        let pool = PgPoolOptions::new().max_connections(4).connect_lazy(url_of(&name).as_str()).unwrap();
        Self { name, pool, neighbour: Dump::new(), before: Dump::new() }
    }

    /// Nothing else may be connected.
    pub async fn copy(&mut self) -> Self {
        let options = (*self.pool.connect_options()).clone();
        std::mem::replace(&mut self.pool, PgPoolOptions::new().connect_lazy_with(options)).close().await;
        let mut copy = Self::create(&self.name).await;
        (copy.neighbour, copy.before) = (self.neighbour.clone(), self.before.clone());
        copy
    }

    /// A real `pg_dump`.
    pub async fn back_up(&self) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        client("pg_dump", &["--format=custom", "--file", file.path().to_str().unwrap(), &self.url(Role::Superuser)])
            .await;
        file
    }

    /// Replaces the database, at the same address.
    pub async fn restore(&self, backup: &tempfile::NamedTempFile) {
        on_server(format!("DROP DATABASE {} WITH (FORCE)", self.name)).await;
        on_server(format!("CREATE DATABASE {}", self.name)).await;
        client(
            "pg_restore",
            &["--single-transaction", "--dbname", &self.url(Role::Superuser), backup.path().to_str().unwrap()],
        )
        .await;
    }

    /// With keys unchecked, so that rows may refer to each other.
    async fn add_rows(&self, rows: &str) {
        self.run(&format!("BEGIN; SET LOCAL session_replication_role = replica; {rows}; COMMIT")).await;
    }

    /// Changes rows that are not tenant 1's, and expects them to stay as they then are.
    pub async fn change_neighbour(&mut self, sql: &str) {
        let earlier = self.dump().await;
        self.run(sql).await;
        for (table, rows) in self.dump().await {
            let old = earlier.get(&table).cloned().unwrap_or_default();
            for dump in [&mut self.neighbour, &mut self.before] {
                let kept = dump.entry(table.clone()).or_default();
                kept.retain(|row| rows.binary_search(row).is_ok() || old.binary_search(row).is_err());
                kept.extend(rows.iter().filter(|row| old.binary_search(row).is_err()).cloned());
                kept.sort();
            }
        }
    }

    pub fn url(&self, role: Role) -> String {
        let mut url = url_of(&self.name);
        if role == Role::Plain {
            url.set_username(&self.name).unwrap();
            url.set_password(Some("hunter2")).unwrap();
        }
        url.into()
    }

    /// The role has the database's name.
    pub async fn grant_plain_role(&self) {
        let name = &self.name;
        self.run(&format!(
            "DO $$ DECLARE schema text; BEGIN
                 IF to_regrole('{name}') IS NULL THEN CREATE ROLE {name} LOGIN PASSWORD 'hunter2'; END IF;
                 GRANT CREATE ON DATABASE {name} TO {name};
                 FOR schema IN SELECT nspname FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema)' LOOP
                     EXECUTE format('GRANT USAGE ON SCHEMA %1$I TO {name};
                                     GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA %1$I TO {name};
                                     GRANT USAGE ON ALL SEQUENCES IN SCHEMA %1$I TO {name}', schema);
                 END LOOP;
             END $$"
        ))
        .await;
    }

    pub async fn try_run(&self, sql: &str) -> Result<(), String> {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&self.pool).await.map(drop).map_err(|error| error.to_string())
    }

    pub async fn run(&self, sql: &str) {
        self.try_run(sql).await.unwrap_or_else(|error| panic!("{error} in: {sql}"));
    }

    pub async fn texts(&self, sql: &str) -> Vec<String> {
        sqlx::query_scalar(AssertSqlSafe(sql))
            .persistent(false)
            .fetch_all(&self.pool)
            .await
            .unwrap_or_else(|error| panic!("{error} in: {sql}"))
    }

    pub async fn count(&self, rows: &str) -> usize {
        self.texts(&format!("SELECT count(*)::text FROM {rows}")).await[0].parse().unwrap()
    }

    /// Waits until a query finds a row. Until then it may also fail.
    pub async fn until(&self, sql: &str) {
        eventually(sql, async || sqlx::query(AssertSqlSafe(sql)).fetch_optional(&self.pool).await.ok().flatten()).await;
    }

    /// Waits until some statement in this database waits for a lock.
    pub async fn until_blocked(&self) {
        self.until("SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
            .await;
    }

    /// A transaction that has run `sql` and stays open.
    pub async fn begin(&self, sql: &str) -> Open {
        let mut open = Open(PgConnection::connect(&self.url(Role::Superuser)).await.unwrap());
        open.run(&format!("BEGIN; {sql}")).await;
        open
    }

    pub async fn close_gate(&self) -> Open {
        self.begin("SELECT pg_advisory_xact_lock(1)").await
    }

    pub async fn dump(&self) -> Dump {
        let mut dump = Dump::new();
        for table in sqlx::query(TABLES).fetch_all(&self.pool).await.unwrap() {
            let mut rows = self.texts(&format!("SELECT whole::text FROM {} whole", table.get::<&str, _>(1))).await;
            rows.sort();
            dump.insert(table.get(0), rows);
        }
        dump
    }

    /// As `status` prints totals.
    pub fn tenant_counts(&self) -> Value {
        let added = self.before.iter().map(|(table, rows)| (table, rows.len() - self.neighbour[table].len()));
        added.filter(|(_, count)| *count > 0).map(|(table, count)| (table.clone(), Value::from(count))).collect()
    }

    pub async fn assert_only_neighbour(&self) {
        assert_same(&self.dump().await, &self.neighbour);
    }

    pub async fn assert_untouched(&self) {
        assert_same(&self.dump().await, &self.before);
    }

    pub async fn assert_neighbour_whole(&self) {
        let now = self.dump().await;
        assert!(self.neighbour.values().any(|rows| !rows.is_empty()), "there is no neighbour");
        for (table, rows) in &self.neighbour {
            let lost: Vec<&String> = rows.iter().filter(|row| now[table].binary_search(row).is_err()).collect();
            assert!(lost.is_empty(), "the neighbour lost {lost:?} of {table}");
        }
    }
}

async fn client(program: &str, args: &[&str]) {
    assert!(tokio::process::Command::new(program).args(args).status().await.unwrap().success(), "{program}");
}

fn url_of(name: &str) -> url::Url {
    let mut url: url::Url = server("DATABASE_URL").parse().unwrap();
    url.set_path(name);
    url
}

/// A table that a test has added since must be empty.
fn assert_same(found: &Dump, expected: &Dump) {
    for (table, rows) in found {
        let wanted = expected.get(table).map_or(&[][..], Vec::as_slice);
        assert!(
            rows == wanted,
            "{table} has {} rows, not {}: {:?}",
            rows.len(),
            wanted.len(),
            &rows[..rows.len().min(20)]
        );
    }
}

pub struct Open(PgConnection);

impl Open {
    pub async fn run(&mut self, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(&mut self.0)
            .await
            .unwrap_or_else(|error| panic!("{error} in: {sql}"));
    }

    pub async fn commit(mut self) {
        self.run("COMMIT").await;
    }
}

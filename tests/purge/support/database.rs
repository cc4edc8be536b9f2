//! A database that belongs to one test. It remembers its rows from before and after tenant 1 was added, so that a test
//! can assert that a purge removed exactly that tenant.

use std::collections::BTreeMap;

use serde_json::Value;
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool, Row};

use super::{Role, eventually, server};

/// The rows of each table, as sorted text. A partition's rows are listed under its parent.
pub type Dump = BTreeMap<String, Vec<String>>;

pub struct Database {
    pub name: String,
    pool: PgPool,
    /// The rows before tenant 1 was added, which are what a purge must leave.
    pub neighbour: Dump,
    /// The rows after tenant 1 was added.
    both_tenants: Dump,
}

/// Lists the application's tables, each with the name that a configuration uses and the SQL that selects from it.
const LIST_TABLES: &str = "
    SELECT CASE nspname WHEN 'public' THEN '' ELSE nspname || '.' END || relname,
           CASE relkind WHEN 'p' THEN '' ELSE 'ONLY ' END || c.oid::regclass
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'm') AND NOT relispartition
      AND nspname !~ '^(pg_|information_schema|tenant_purge|harness)'";

/// Defines the trigger function `harness.wait()`, with which a test can stop a purge at a chosen statement. It blocks
/// for as long as the transaction from [`Database::block_wait_triggers`] is open.
const HARNESS: &str = "
    CREATE SCHEMA harness; GRANT USAGE ON SCHEMA harness TO PUBLIC;
    CREATE FUNCTION harness.wait() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS
    $$ BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN OLD; END $$;";

/// Runs SQL, such as `CREATE DATABASE`, in the server's default database rather than in a test's own.
async fn run_on_server(sql: String) {
    let mut connection = PgConnection::connect(&server("DATABASE_URL")).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.unwrap();
}

impl Database {
    /// Creates a database with `schema`. Then runs `rows` for tenant 2 and for tenant 1, with `:w` replaced by the key.
    pub async fn new(schema: &str, rows: &str) -> Self {
        let mut db = Self::create("template1").await;
        db.run(&format!("{HARNESS}{schema}")).await;
        db.add_rows(&rows.replace(":w", "2")).await;
        db.neighbour = db.dump().await;
        db.add_rows(&rows.replace(":w", "1")).await;
        db.both_tenants = db.dump().await;
        db
    }

    async fn create(template: &str) -> Self {
        let name = format!("test_{}", uuid::Uuid::new_v4().simple());
        run_on_server(format!("CREATE DATABASE {name} TEMPLATE {template}")).await;
        let pool = PgPoolOptions::new().max_connections(4).connect_lazy(url_of(&name).as_str()).unwrap();
        Self { name, pool, neighbour: Dump::new(), both_tenants: Dump::new() }
    }

    /// Copies the database under a new name. PostgreSQL copies only a database that has no connections, so this
    /// replaces the pool with one that has not connected yet.
    pub async fn copy(&mut self) -> Self {
        let options = (*self.pool.connect_options()).clone();
        let old_pool = std::mem::replace(&mut self.pool, PgPoolOptions::new().connect_lazy_with(options));
        old_pool.close().await;
        let mut copy = Self::create(&self.name).await;
        copy.neighbour = self.neighbour.clone();
        copy.both_tenants = self.both_tenants.clone();
        copy
    }

    /// Backs the database up with `pg_dump`.
    pub async fn back_up(&self) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        run_client(
            "pg_dump",
            &["--format=custom", "--file", file.path().to_str().unwrap(), &self.url(Role::Superuser)],
        )
        .await;
        file
    }

    /// Drops the database, and restores `backup` under the same name.
    pub async fn restore(&self, backup: &tempfile::NamedTempFile) {
        run_on_server(format!("DROP DATABASE {} WITH (FORCE)", self.name)).await;
        run_on_server(format!("CREATE DATABASE {}", self.name)).await;
        run_client(
            "pg_restore",
            &["--single-transaction", "--dbname", &self.url(Role::Superuser), backup.path().to_str().unwrap()],
        )
        .await;
    }

    /// Runs the SQL in `rows` without checking foreign keys, so that it can insert rows in any order, and in cycles.
    async fn add_rows(&self, rows: &str) {
        self.run(&format!("BEGIN; SET LOCAL session_replication_role = replica; {rows}; COMMIT")).await;
    }

    /// Runs SQL that changes rows other than tenant 1's. Later assertions expect the changed rows.
    pub async fn change_neighbour(&mut self, sql: &str) {
        let dump_before = self.dump().await;
        self.run(sql).await;
        for (table, after) in self.dump().await {
            let before = dump_before.get(&table).cloned().unwrap_or_default();
            let was_removed = |row: &String| before.binary_search(row).is_ok() && after.binary_search(row).is_err();
            let was_added = |row: &&String| before.binary_search(row).is_err();
            for dump in [&mut self.neighbour, &mut self.both_tenants] {
                let expected = dump.entry(table.clone()).or_default();
                expected.retain(|row| !was_removed(row));
                expected.extend(after.iter().filter(was_added).cloned());
                expected.sort();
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

    /// Creates the role for [`Role::Plain`], which is named after the database, and grants it rights on all tables.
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

    /// Runs a query with one text column, and returns its rows.
    pub async fn texts(&self, sql: &str) -> Vec<String> {
        sqlx::query_scalar(AssertSqlSafe(sql))
            .persistent(false)
            .fetch_all(&self.pool)
            .await
            .unwrap_or_else(|error| panic!("{error} in: {sql}"))
    }

    /// Counts rows. `rows` is the SQL after `FROM`, such as `notes WHERE id > 5`.
    pub async fn count(&self, rows: &str) -> usize {
        self.texts(&format!("SELECT count(*)::text FROM {rows}")).await[0].parse().unwrap()
    }

    /// Waits until a query returns a row. Errors are ignored, because its table may not exist yet.
    pub async fn until(&self, sql: &str) {
        eventually(sql, async || sqlx::query(AssertSqlSafe(sql)).fetch_optional(&self.pool).await.ok().flatten()).await;
    }

    /// Waits until some statement in this database waits for a lock.
    pub async fn until_blocked(&self) {
        self.until("SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
            .await;
    }

    /// Runs `sql` in a new transaction on its own connection, and leaves the transaction open.
    pub async fn begin(&self, sql: &str) -> OpenTransaction {
        let mut open = OpenTransaction(PgConnection::connect(&self.url(Role::Superuser)).await.unwrap());
        open.run(&format!("BEGIN; {sql}")).await;
        open
    }

    /// Makes every trigger that calls `harness.wait()` block until the returned transaction ends.
    pub async fn block_wait_triggers(&self) -> OpenTransaction {
        self.begin("SELECT pg_advisory_xact_lock(1)").await
    }

    pub async fn dump(&self) -> Dump {
        let mut dump = Dump::new();
        for table in sqlx::query(LIST_TABLES).fetch_all(&self.pool).await.unwrap() {
            let mut rows = self.texts(&format!("SELECT whole::text FROM {} whole", table.get::<&str, _>(1))).await;
            rows.sort();
            dump.insert(table.get(0), rows);
        }
        dump
    }

    /// Returns how many rows tenant 1 has in each table, in the form of the totals that `status` prints.
    pub fn tenant_counts(&self) -> Value {
        let added = self.both_tenants.iter().map(|(table, rows)| (table, rows.len() - self.neighbour[table].len()));
        added.filter(|(_, count)| *count > 0).map(|(table, count)| (table.clone(), Value::from(count))).collect()
    }

    /// Asserts that tenant 1's rows are gone, and that all others are unchanged.
    pub async fn assert_only_neighbour(&self) {
        assert_same(&self.dump().await, &self.neighbour);
    }

    /// Asserts that no row of either tenant has changed.
    pub async fn assert_untouched(&self) {
        assert_same(&self.dump().await, &self.both_tenants);
    }

    /// Asserts that all the neighbour's rows are still there, whatever has happened to tenant 1's.
    pub async fn assert_neighbour_whole(&self) {
        let now = self.dump().await;
        assert!(self.neighbour.values().any(|rows| !rows.is_empty()), "there is no neighbour");
        for (table, rows) in &self.neighbour {
            let lost: Vec<&String> = rows.iter().filter(|row| now[table].binary_search(row).is_err()).collect();
            assert!(lost.is_empty(), "the neighbour lost {lost:?} of {table}");
        }
    }
}

/// Runs one of PostgreSQL's client programs, and asserts that it succeeds.
async fn run_client(program: &str, args: &[&str]) {
    assert!(tokio::process::Command::new(program).args(args).status().await.unwrap().success(), "{program}");
}

fn url_of(name: &str) -> url::Url {
    let mut url: url::Url = server("DATABASE_URL").parse().unwrap();
    url.set_path(name);
    url
}

/// Asserts that each table in `found` has the expected rows. A table that `expected` lacks must be empty.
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

/// A transaction that a test keeps open, usually to hold a lock. Dropping it rolls it back.
pub struct OpenTransaction(PgConnection);

impl OpenTransaction {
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

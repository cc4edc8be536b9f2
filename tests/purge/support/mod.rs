//! The harness of the integration tests.
//!
//! Each test builds a [`World`]: a database of its own, a configuration, and a temporary folder in which the binary
//! runs. Tenant 1 is the one to purge, and tenant 2 is its neighbour, whose data must not change. A method that takes
//! no tenant is about tenant 1. The other modules here are servers and clients that some tests add.

pub mod api;
pub mod browser;
pub mod bucket;
pub mod database;
pub mod keys;
pub mod process;
pub mod proxy;
pub mod stub;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub use self::database::Database;
pub use self::process::{Process, Run};

/// What carries a purge's messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Queue {
    InProcess,
    RabbitMq,
}

pub const QUEUES: [Queue; 2] = [Queue::InProcess, Queue::RabbitMq];

/// The database role that the binary connects as.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Superuser,
    /// A role that has rights on the tables, but cannot bypass triggers or row security.
    Plain,
}

pub const ROLES: [Role; 2] = [Role::Superuser, Role::Plain];

const CREATE_WORKSPACES: &str =
    "CREATE TABLE workspaces (id bigint PRIMARY KEY, name text, created_at timestamptz DEFAULT now());";
const INSERT_WORKSPACE: &str = "INSERT INTO workspaces (id, name) VALUES (:w, 'Workspace :w');";

/// Does in SQL what the boundary does: starts the scheduled request's job and queues its first message. The job's plan
/// is a copy of the one that `migrate` recorded for this configuration, without the section `receivers`, which no job's
/// plan has.
const START_UNCHECKED: &str = "
    WITH plan AS (
        INSERT INTO tenant_purge.plans SELECT gen_random_uuid(), body #- '{sections, receivers}' FROM tenant_purge.plans
        WHERE body -> 'sections' ? 'receivers' ORDER BY xmin::text::int8 DESC LIMIT 1 RETURNING digest),
    request AS (
        UPDATE tenant_purge.requests SET state = 'executing', job_id = gen_random_uuid(), started_at = now()
        WHERE tenant = '1' AND state = 'scheduled' RETURNING id, job_id),
    job AS (
        INSERT INTO tenant_purge.jobs (id, request_id, number, plan, position)
        SELECT job_id, id, 1, digest, '{\"step\": \"prepare\", \"round\": 1, \"finished\": [], \"late_rows\": 0}'
        FROM request, plan RETURNING id),
    tenant AS (UPDATE tenant_purge.tenants SET standing = 'deleting' WHERE tenant = '1' AND EXISTS (SELECT FROM job)),
    lane AS (
        INSERT INTO tenant_purge.lanes
        SELECT id, 0, 'prepare', nextval('tenant_purge.message_numbers'), 'queued', '{}', 0, now(), now() + '15s'
        FROM job RETURNING *)
    INSERT INTO tenant_purge.outbox
    SELECT seq, job_id, 'verifier',
           json_build_object('version', 1, 'job', job_id, 'step', step, 'lane', 0, 'seq', seq), now()
    FROM lane";

/// Reads one of the environment variables that describe the test servers.
pub fn server(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; run the tests with ./dev test"))
}

/// Calls `probe` until it returns a value. The time limit only keeps a broken test from hanging.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(answer) = probe().await {
            return answer;
        }
        assert!(started.elapsed() < Duration::from_secs(120), "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

/// The parts of `purge.toml` that tests vary. Except for `deployment` and `ledger`, each is TOML text.
#[derive(Clone, Default)]
pub struct Config {
    pub deployment: String,
    /// More settings for `[tenants]`.
    pub tenants: String,
    /// The ledger's URL.
    pub ledger: String,
    /// More settings for `[limits]`.
    pub limits: String,
    /// Sections that come before the participant `app`. Participants among them are purged after `app`.
    pub others: String,
    /// More settings for `app`, the participant for the test's database.
    pub app: String,
    /// The rules for the tables of `app`.
    pub tables: String,
}

/// One test's database, configuration and working folder.
pub struct World {
    pub db: Database,
    pub config: Config,
    pub queue: Queue,
    pub role: Role,
    /// Environment variables for the binary, which override the defaults.
    pub env: Vec<(&'static str, String)>,
    folder: TempDir,
}

impl World {
    /// Creates the table `workspaces` and then runs `schema`. The SQL in `rows` runs once for each tenant, with `:w`
    /// replaced by its key. `tables` is the rules for the tables.
    pub async fn new(schema: &str, rows: &str, tables: &str) -> Self {
        Self::bare(&format!("{CREATE_WORKSPACES}{schema}"), &format!("{INSERT_WORKSPACE}{rows}"), tables).await
    }

    /// Creates a world without the usual `workspaces` table, for a test whose `schema` and `rows` define their own.
    pub async fn bare(schema: &str, rows: &str, tables: &str) -> Self {
        let db = Database::new(schema, rows).await;
        let config =
            Config { deployment: db.name.clone(), ledger: "ledger".into(), tables: tables.into(), ..Config::default() };
        Self {
            db,
            config,
            queue: Queue::InProcess,
            role: Role::Superuser,
            env: Vec::new(),
            folder: TempDir::new().unwrap(),
        }
    }

    /// Makes the binary use this queue.
    pub fn on(self, queue: Queue) -> Self {
        Self { queue, ..self }
    }

    /// Makes the binary connect as this role.
    pub async fn acting_as(self, role: Role) -> Self {
        if role == Role::Plain {
            self.db.grant_plain_role().await;
        }
        Self { role, ..self }
    }

    /// Returns the path of a file in the folder where the binary runs.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Adds another database as a participant that is purged after `app`.
    pub fn add_database(&mut self, name: &str, db: &Database, tables: &str) {
        let url = db.url(Role::Superuser);
        self.config.others +=
            &format!("[[participants]]\nname = '{name}'\nkind = 'postgres'\nurl = '{url}'\n{tables}\n");
    }

    pub fn config_text(&self) -> String {
        let Config { deployment, tenants, ledger, limits, others, app, tables } = &self.config;
        format!(
            "deployment = '{deployment}'\n\
             [tenants]\ntable = 'workspaces'\nkey = 'id'\nlabel = 'name'\nfingerprint = ['created_at']\n{tenants}\n\
             [ledger]\nurl = '{ledger}'\n[limits]\nretry_delay = '20ms'\n{limits}\n{others}\n\
             [[participants]]\nname = 'app'\nkind = 'postgres'\nurl = '${{DATABASE_URL}}'\n{app}\n\
             [participants.tables]\n{tables}\n"
        )
    }

    /// Starts the binary with `--json` and the configuration as it is now.
    pub fn start(&self, args: &[&str]) -> Process {
        self.start_as_text(&[args, &["--json"]].concat())
    }

    /// Starts the binary without `--json`. Each process gets its own configuration file, so that a test can change the
    /// configuration while an earlier process is still starting.
    fn start_as_text(&self, args: &[&str]) -> Process {
        let file = format!("{}.toml", uuid::Uuid::new_v4());
        std::fs::write(self.path(&file), self.config_text()).unwrap();
        self.start_raw(&[args, &["--config", &file]].concat())
    }

    /// Starts the binary with exactly these arguments. It adds no `--json`, and writes no configuration.
    pub fn start_raw(&self, args: &[&str]) -> Process {
        let amqp = if self.queue == Queue::RabbitMq { server("AMQP_URL") } else { String::new() };
        let env = [
            ("DATABASE_URL", self.db.url(self.role)),
            ("AMQP_URL", amqp),
            ("TENANT_PURGE_METRICS", "127.0.0.1:0".into()),
            ("TENANT_PURGE_LISTEN", "127.0.0.1:0".into()),
        ];
        Process::start(self.folder.path(), args, env.into_iter().chain(self.env.clone()))
    }

    /// Runs a command with `--json`, and waits for it to exit.
    pub async fn run(&self, args: &[&str]) -> Run {
        self.start(args).finish().await
    }

    /// Runs a command without `--json`.
    pub async fn run_as_text(&self, args: &[&str]) -> Run {
        self.start_as_text(args).finish().await
    }

    /// Runs a command that needs `--reason`, and supplies one.
    pub async fn decide(&self, args: &[&str]) -> Run {
        self.run(&[args, &["--reason", "a test"]].concat()).await
    }

    pub fn start_delete(&self) -> Process {
        self.start(&["delete", "1", "--reason", "a test", "--yes"])
    }

    pub async fn delete(&self) -> Run {
        self.start_delete().finish().await
    }

    /// Retries the purge, and runs it to its end. With RabbitMQ, `retry` only queues the work, so this also runs
    /// `delete` to do that work.
    pub async fn retry(&self) -> Run {
        let run = self.decide(&["retry", "1"]).await;
        if self.queue == Queue::RabbitMq && run.code == 0 { self.delete().await } else { run }
    }

    /// Migrates, and requests the purge with no grace period.
    pub async fn request(&self) {
        self.run(&["migrate"]).await.succeeded();
        self.decide(&["request", "1", "--after", "0s", "--yes"]).await.succeeded();
    }

    /// Starts `serve` with these comma-separated roles, and waits until it is ready.
    pub async fn serve(&self, roles: &str) -> Process {
        let mut process = self.start(&["serve", "--roles", roles]);
        process.ready().await;
        process
    }

    pub async fn serve_all(&self) -> Process {
        self.serve("watcher,participant,verifier,failure,api").await
    }

    /// Requests the purge, and runs a watcher until it has started the purge. No other role runs, so nothing is
    /// removed yet.
    pub async fn cross_boundary(&self) {
        self.request().await;
        let watcher = self.serve("watcher").await;
        self.reaches("executing").await;
        watcher.stop().await.succeeded();
    }

    pub async fn status(&self) -> Value {
        self.run(&["status", "1"]).await.succeeded()
    }

    /// Waits until the request is in this state and no delivery is pending, and returns its status.
    pub async fn reaches(&self, state: &str) -> Value {
        let sql = format!(
            "SELECT FROM tenant_purge.requests WHERE tenant = '1' AND state = '{state}'
             AND NOT EXISTS (SELECT FROM tenant_purge.owed)"
        );
        self.db.until(&sql).await;
        self.status().await
    }

    pub async fn standing(&self, tenant: &str) -> Value {
        self.run(&["standing", tenant]).await.succeeded()["standing"].clone()
    }

    /// Creates a token with these comma-separated scopes, and returns its secret.
    pub async fn token(&self, name: &str, scopes: &str) -> String {
        let created = self.decide(&["token", "create", name, "--scope", scopes]).await.succeeded();
        created["token"].as_str().unwrap().to_owned()
    }

    pub async fn event_kinds(&self) -> Vec<String> {
        let events = self.run(&["events", "1"]).await.lines();
        events.iter().map(|event| event["kind"].as_str().unwrap().to_owned()).collect()
    }

    /// Reads the tenants' entries from a ledger that is a folder, the oldest first.
    pub fn ledger(&self) -> Vec<Value> {
        let tenant_folders = std::fs::read_dir(self.path(&self.config.ledger).join("tenants")).into_iter().flatten();
        let mut entries: Vec<Value> = Vec::new();
        for folder in tenant_folders {
            for file in std::fs::read_dir(folder.unwrap().path()).unwrap() {
                let json = std::fs::read(file.unwrap().path()).unwrap();
                entries.push(serde_json::from_slice(&json).unwrap());
            }
        }
        entries.sort_by_key(|entry| entry["at"].as_str().unwrap().parse::<chrono::DateTime<chrono::Utc>>().unwrap());
        entries
    }

    pub fn ledger_kinds(&self) -> Vec<String> {
        self.ledger().iter().map(|entry| entry["kind"].as_str().unwrap().to_owned()).collect()
    }

    /// Asserts that the purge has completed, that the database is as if tenant 1 had never existed, and that the totals
    /// in `status` match the number of rows that tenant 1 had in each table.
    pub async fn assert_purged(&self, status: &Value) {
        assert_eq!(status["state"], "completed", "{status}");
        self.db.assert_only_neighbour().await;
        assert_eq!(status["removed"]["app"], self.db.tenant_counts());
    }

    /// Runs `delete`, and asserts that it removes all of tenant 1 and nothing else.
    pub async fn purges_cleanly(&self) {
        self.assert_purged(&self.delete().await.succeeded()).await;
    }

    /// Starts the purge without a preflight, as if every blocker had appeared just after the boundary.
    pub async fn start_unchecked(&self) {
        self.run(&["migrate"]).await.succeeded();
        self.decide(&["request", "1", "--yes"]).await.succeeded();
        self.db.run(START_UNCHECKED).await;
    }

    /// Purges without a preflight, and asserts that a batch's own checks fail the purge with a message that contains
    /// `words`, and that the neighbour has lost nothing. Returns the status.
    pub async fn blocks(&self, words: &str) -> Value {
        self.start_unchecked().await;
        let status = self.delete().await.failed(words);
        self.db.assert_neighbour_whole().await;
        status
    }

    /// Asserts that the preflight stops `delete` with a blocker that contains `words`, and that nothing is requested or
    /// changed. Returns that blocker.
    pub async fn assert_preflight_blocks(&self, words: &str) -> Value {
        let before = self.db.dump().await;
        let blocker = self.delete().await.blocked(words);
        assert_eq!(self.status().await["state"], "none");
        assert!(self.db.dump().await == before, "the database has changed");
        blocker
    }

    /// Asserts that `delete` exits with 2 and an error that contains `words`, and that no row has changed.
    pub async fn refuses(&self, words: &str) {
        self.delete().await.refused(words);
        self.db.assert_untouched().await;
    }
}

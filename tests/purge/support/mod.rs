//! A database of its own for each test, with tenant 1 to purge and tenant 2 as its neighbour.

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Queue {
    InProcess,
    RabbitMq,
}

pub const QUEUES: [Queue; 2] = [Queue::InProcess, Queue::RabbitMq];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Superuser,
    /// Has rights on the tables, but cannot skip triggers or row security.
    Plain,
}

pub const ROLES: [Role; 2] = [Role::Superuser, Role::Plain];

const WORKSPACES: &str =
    "CREATE TABLE workspaces (id bigint PRIMARY KEY, name text, created_at timestamptz DEFAULT now());";
const WORKSPACE: &str = "INSERT INTO workspaces (id, name) VALUES (:w, 'Workspace :w');";

/// The job's plan is the one that `migrate` has recorded for this configuration.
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
        SELECT id, 0, 'prepare', nextval('tenant_purge.message_numbers'), 'queued', '{}', 0, now(), now() + '15s' FROM job
        RETURNING *)
    INSERT INTO tenant_purge.outbox
    SELECT seq, job_id, 'verifier', json_build_object('version', 1, 'job', job_id, 'step', step, 'lane', 0, 'seq', seq), now()
    FROM lane";

pub fn server(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; run the tests with ./dev test"))
}

/// Polls until `probe` has an answer. The limit only keeps a broken test from hanging.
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

/// The parts of `purge.toml` that tests vary.
#[derive(Clone, Default)]
pub struct Config {
    pub deployment: String,
    pub tenants: String,
    pub ledger: String,
    pub limits: String,
    /// Participants that are built before `app`, and so purged after it.
    pub others: String,
    pub app: String,
    pub tables: String,
}

pub struct World {
    pub db: Database,
    pub config: Config,
    pub queue: Queue,
    pub role: Role,
    pub env: Vec<(&'static str, String)>,
    folder: TempDir,
}

impl World {
    /// `rows` runs once for each tenant, with `:w` for its key. The table `workspaces` is given.
    pub async fn new(schema: &str, rows: &str, tables: &str) -> Self {
        Self::bare(&format!("{WORKSPACES}{schema}"), &format!("{WORKSPACE}{rows}"), tables).await
    }

    /// For a test that brings its own `workspaces`.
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

    pub fn on(self, queue: Queue) -> Self {
        Self { queue, ..self }
    }

    pub async fn acting_as(self, role: Role) -> Self {
        if role == Role::Plain {
            self.db.grant_plain_role().await;
        }
        Self { role, ..self }
    }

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

    /// Each process gets a file of its own, so that a test can change the configuration while an earlier one starts.
    fn start_as_text(&self, args: &[&str]) -> Process {
        let file = format!("{}.toml", uuid::Uuid::new_v4());
        std::fs::write(self.path(&file), self.config_text()).unwrap();
        self.start_raw(&[args, &["--config", &file]].concat())
    }

    /// Starts the binary with just these arguments.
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

    pub async fn run(&self, args: &[&str]) -> Run {
        self.start(args).finish().await
    }

    /// Runs a command without `--json`.
    pub async fn run_as_text(&self, args: &[&str]) -> Run {
        self.start_as_text(args).finish().await
    }

    pub async fn decide(&self, args: &[&str]) -> Run {
        self.run(&[args, &["--reason", "a test"]].concat()).await
    }

    pub fn start_delete(&self) -> Process {
        self.start(&["delete", "1", "--reason", "a test", "--yes"])
    }

    pub async fn delete(&self) -> Run {
        self.start_delete().finish().await
    }

    /// Retries, and sees the purge through on either queue.
    pub async fn retry(&self) -> Run {
        let run = self.decide(&["retry", "1"]).await;
        if self.queue == Queue::RabbitMq && run.code == 0 { self.delete().await } else { run }
    }

    /// Migrates, and requests the purge with no grace period.
    pub async fn request(&self) {
        self.run(&["migrate"]).await.succeeded();
        self.decide(&["request", "1", "--after", "0s", "--yes"]).await.succeeded();
    }

    pub async fn serve(&self, roles: &str) -> Process {
        let mut process = self.start(&["serve", "--roles", roles]);
        process.ready().await;
        process
    }

    pub async fn serve_all(&self) -> Process {
        self.serve("watcher,participant,verifier,failure,api").await
    }

    /// Has a watcher cross the boundary, and nothing else happen.
    pub async fn cross_boundary(&self) {
        self.request().await;
        let watcher = self.serve("watcher").await;
        self.reaches("executing").await;
        watcher.stop().await.succeeded();
    }

    pub async fn status(&self) -> Value {
        self.run(&["status", "1"]).await.succeeded()
    }

    /// Waits for the request to be in this state with nothing owed, and returns its status.
    pub async fn reaches(&self, state: &str) -> Value {
        let sql = format!(
            "SELECT FROM tenant_purge.requests WHERE tenant = '1' AND state = '{state}' AND NOT EXISTS (SELECT FROM tenant_purge.owed)"
        );
        self.db.until(&sql).await;
        self.status().await
    }

    pub async fn standing(&self, tenant: &str) -> Value {
        self.run(&["standing", tenant]).await.succeeded()["standing"].clone()
    }

    /// Returns the token's secret.
    pub async fn token(&self, name: &str, scopes: &str) -> String {
        self.decide(&["token", "create", name, "--scope", scopes]).await.succeeded()["token"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    pub async fn event_kinds(&self) -> Vec<String> {
        self.run(&["events", "1"])
            .await
            .lines()
            .iter()
            .map(|event| event["kind"].as_str().unwrap().to_owned())
            .collect()
    }

    /// The ledger's entries, the oldest first.
    pub fn ledger(&self) -> Vec<Value> {
        let tenants = std::fs::read_dir(self.path(&self.config.ledger).join("tenants")).into_iter().flatten();
        let files = tenants.flat_map(|tenant| std::fs::read_dir(tenant.unwrap().path()).unwrap());
        let mut entries: Vec<Value> =
            files.map(|file| serde_json::from_slice(&std::fs::read(file.unwrap().path()).unwrap()).unwrap()).collect();
        entries.sort_by_key(|entry| entry["at"].as_str().unwrap().parse::<chrono::DateTime<chrono::Utc>>().unwrap());
        entries
    }

    pub fn ledger_kinds(&self) -> Vec<String> {
        self.ledger().iter().map(|entry| entry["kind"].as_str().unwrap().to_owned()).collect()
    }

    /// The database must be as if tenant 1 had never existed, and the totals must be its rows.
    pub async fn assert_purged(&self, status: &Value) {
        assert_eq!(status["state"], "completed", "{status}");
        self.db.assert_only_neighbour().await;
        assert_eq!(status["removed"]["app"], self.db.tenant_counts());
    }

    pub async fn purges_cleanly(&self) {
        self.assert_purged(&self.delete().await.succeeded()).await;
    }

    /// Starts tenant 1's purge as the boundary would, but with no preflight: as if each blocker came just after it.
    pub async fn start_unchecked(&self) {
        self.run(&["migrate"]).await.succeeded();
        self.decide(&["request", "1", "--yes"]).await.succeeded();
        self.db.run(START_UNCHECKED).await;
    }

    /// A batch's own guards must fail the purge with these words, and leave the neighbour whole.
    pub async fn blocks(&self, words: &str) -> Value {
        self.start_unchecked().await;
        let status = self.delete().await.failed(words);
        self.db.assert_neighbour_whole().await;
        status
    }

    /// The preflight must stop `delete` with these words, before any request is made. Returns that blocker.
    pub async fn is_blocked_first(&self, words: &str) -> Value {
        let before = self.db.dump().await;
        let blocker = self.delete().await.blocked(words);
        assert_eq!(self.status().await["state"], "none");
        assert!(self.db.dump().await == before, "the database has changed");
        blocker
    }

    /// The call must be refused with these words, before anything is removed.
    pub async fn refuses(&self, words: &str) {
        self.delete().await.refused(words);
        self.db.assert_untouched().await;
    }
}

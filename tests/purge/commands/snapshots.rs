//! Snapshots of what the main commands print, as text and with `--json`, and of the names in the API. They are
//! in `tests/snapshots/commands/`.
//!
//! After changing the output on purpose, rewrite them and review the difference:
//!
//! ```sh
//! INSTA_UPDATE=always ./dev test commands::snapshots
//! git diff tests/snapshots/commands
//! ```
//!
//! Users' scripts read the JSON, so in a `_json` snapshot only the wording of a message may change.

use serde_json::Value;

use crate::support::api::Api;
use crate::support::{Database, Process, Run, World};

/// Patterns for what differs between runs, machines or releases, each with its placeholder.
const REDACTIONS: [(&str, &str); 6] = [
    (r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "[id]"),
    (r"[0-9a-f]{64}", "[digest]"),
    (r"test_[0-9a-f]{32}(-[0-9a-f]{4})?", "[deployment]"),
    (r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z| UTC)", "[time]"),
    (r#"[^\s"]+ \(database role \w+\)"#, "[operator]"),
    (r"tenant-purge \d+\.\d+\.\d+", "tenant-purge [version]"),
];

fn assert_snapshot(name: &str, text: &str) {
    insta::with_settings!({
        snapshot_path => "../../snapshots/commands",
        prepend_module_to_snapshot => false,
        omit_expression => true,
        filters => REDACTIONS.to_vec(),
    }, {
        insta::assert_snapshot!(name, text);
    });
}

/// Each tenant has contacts with notes, and two members: a user of its own, and one who belongs to both tenants.
async fn small_crm() -> World {
    World::new(
        "CREATE TABLE contacts (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces);
         CREATE TABLE notes (id bigint PRIMARY KEY, contact_id bigint NOT NULL REFERENCES contacts);
         CREATE TABLE users (id bigint PRIMARY KEY);
         CREATE TABLE memberships (
             workspace_id bigint REFERENCES workspaces, user_id bigint REFERENCES users,
             PRIMARY KEY (workspace_id, user_id));
         CREATE TABLE countries (code text PRIMARY KEY);
         INSERT INTO users VALUES (100);",
        "INSERT INTO contacts SELECT :w * 100 + n, :w FROM generate_series(1, 3) n;
         INSERT INTO notes SELECT :w * 100 + n, :w * 100 + n % 3 + 1 FROM generate_series(1, 12) n;
         INSERT INTO users VALUES (:w);
         INSERT INTO memberships VALUES (:w, :w), (:w, 100)",
        "contacts = { column = 'workspace_id' }
         notes = { via = 'contacts' }
         memberships = { column = 'workspace_id' }
         users = { referenced_by = 'memberships' }
         countries = { keep = 'the same for all tenants' }",
    )
    .await
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
enum Format {
    Text,
    Json,
}

const FORMATS: [Format; 2] = [Format::Text, Format::Json];

/// A series of commands, each with what it printed and its exit code.
struct Transcript<'a> {
    world: &'a World,
    format: Format,
    text: String,
}

impl<'a> Transcript<'a> {
    fn new(world: &'a World, format: Format) -> Self {
        std::fs::write(world.path("purge.toml"), world.config_text()).unwrap();
        Self { world, format, text: String::new() }
    }

    /// Runs `command`, whose arguments are separated by spaces, and adds it to the transcript.
    async fn run(&mut self, command: &str) {
        let mut args: Vec<&str> = command.split(' ').collect();
        if self.format == Format::Json {
            args.push("--json");
        }
        let run = self.world.start_raw(&args).finish().await;
        self.text += &format!("$ tenant-purge {}\n", args.join(" "));
        match self.format {
            Format::Text => self.add_text(&run),
            Format::Json => self.add_json(&run),
        }
        self.text += &format!("(exit code {})\n\n", run.code);
    }

    /// Adds a run's output, without the log lines and progress reports, which depend on timing.
    fn add_text(&mut self, run: &Run) {
        self.text += &run.stdout;
        for line in run.stderr.lines() {
            if !line.contains(" WARN ") && !line.contains(" ERROR ") && !line.starts_with("waiting: ") {
                self.text += &format!("(stderr) {line}\n");
            }
        }
    }

    /// Adds a run's JSON, pretty-printed so that a diff points at one field.
    fn add_json(&mut self, run: &Run) {
        for value in run.lines() {
            self.text += &format!("{value:#}\n");
        }
    }

    fn assert_snapshot(&self, scenario: &str) {
        assert_snapshot(&format!("{scenario}_{}", self.format), &self.text);
    }
}

#[tokio::test]
async fn before_any_request() {
    for format in FORMATS {
        let world = small_crm().await;
        let mut transcript = Transcript::new(&world, format);
        transcript.run("init --tenant-table workspaces --config draft.toml").await;
        transcript.run("check").await;
        transcript.run("plan 1").await;
        transcript.run("status 1").await;
        transcript.run("standing 1").await;
        transcript.assert_snapshot("before_any_request");
        world.db.assert_untouched().await;
    }
}

#[tokio::test]
async fn a_scheduled_purge() {
    for format in FORMATS {
        let world = small_crm().await;
        let mut transcript = Transcript::new(&world, format);
        transcript.run("migrate").await;
        transcript.run("request 1 --reason closed --yes").await;
        transcript.run("status 1").await;
        transcript.run("standing 1").await;
        transcript.assert_snapshot("scheduled");
        world.db.assert_untouched().await;
    }
}

#[tokio::test]
async fn a_completed_purge() {
    for format in FORMATS {
        let world = small_crm().await;
        let mut transcript = Transcript::new(&world, format);
        transcript.run("delete 1 --reason closed --yes").await;
        transcript.run("status").await;
        transcript.run("events 1").await;
        transcript.run("standing 1").await;
        // The receipt is JSON in either format.
        if format == Format::Json {
            transcript.run("receipt 1").await;
        }
        transcript.assert_snapshot("completed");
        world.db.assert_only_neighbour().await;
    }
}

/// The blocker is in a second database, so the counts at the failure do not depend on how the first is batched.
#[tokio::test]
async fn a_blocked_and_then_failed_purge() {
    for format in FORMATS {
        let billing = Database::new(
            "CREATE TABLE invoices (id bigint PRIMARY KEY, workspace_id bigint);
             CREATE TABLE payouts (id bigint PRIMARY KEY, invoice_id bigint REFERENCES invoices);",
            "INSERT INTO invoices VALUES (:w, :w); INSERT INTO payouts VALUES (:w, :w)",
        )
        .await;
        let mut world = small_crm().await;
        let rules = "tables = { invoices = { column = 'workspace_id' }, payouts = { keep = 'the books' } }";
        world.add_database("billing", &billing, rules);
        let mut transcript = Transcript::new(&world, format);
        transcript.run("delete 1 --reason closed --yes").await;
        world.start_unchecked().await;
        world.delete().await.failed("payouts");
        transcript.run("status 1").await;
        transcript.run("standing 1").await;
        transcript.assert_snapshot("failed");
        world.db.assert_neighbour_whole().await;
        billing.assert_untouched().await;
    }
}

/// Finds the commands in the help itself, so that a new one is covered without a change here.
#[tokio::test]
async fn help_of_every_command() {
    let folder = tempfile::tempdir().unwrap();
    let mut text = String::new();
    let mut pending = vec![String::new()];
    while let Some(command) = pending.pop() {
        let args: Vec<&str> = command.split_whitespace().chain(["--help"]).collect();
        let width = ("COLUMNS", "100".to_owned());
        let run = Process::start(folder.path(), &args, [width].into_iter()).finish().await;
        assert_eq!(run.code, 0, "{run:?}");
        text += &format!("$ tenant-purge {}\n{}\n", args.join(" "), run.stdout);
        pending.extend(subcommands(&run.stdout).iter().rev().map(|name| format!("{command} {name}")));
    }
    assert_snapshot("help", &text);
}

/// Returns the names in the `Commands:` section of a help text, except `help`.
fn subcommands(help: &str) -> Vec<&str> {
    let section = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    // A wrapped description is indented further than a name is.
    let entries = section.filter(|line| !line.starts_with("   "));
    entries.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help").collect()
}

/// Clients are generated from the OpenAPI document, so renaming a handler or a type in Rust must not change it.
#[tokio::test]
async fn names_in_the_openapi_document() {
    let world = small_crm().await;
    world.run(&["migrate"]).await.succeeded();
    let mut server = world.serve("api").await;
    let api = Api::new(&server.ready().await, &world.token("reader", "read").await);
    let (_, document) = api.get("/v1/openapi.json").await;

    let mut text = String::new();
    for (path, operations) in document["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            text += &format!("{method} {path}: {}\n", operation["operationId"].as_str().unwrap());
        }
    }
    for (name, schema) in document["components"]["schemas"].as_object().unwrap() {
        text += &format!("schema {name} [{}]\n", members(schema).join(", "));
    }
    assert_snapshot("openapi", &text);
}

/// Returns the names of a JSON schema's fields or values, including those of the schemas that it combines.
fn members(schema: &Value) -> Vec<&str> {
    let array = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
    let mut names: Vec<&str> = array("enum").filter_map(Value::as_str).collect();
    if let Some(fields) = schema["properties"].as_object() {
        names.extend(fields.keys().map(String::as_str));
    }
    names.extend(array("allOf").chain(array("oneOf")).flat_map(members));
    names
}

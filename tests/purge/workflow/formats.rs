//! What each release stored stays readable, and what a later one stored is refused.
//! `tests/fixtures/record` made the fixtures, and says which tenant is in which state.

use std::path::Path;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::support::api::{Api, metric};
use crate::support::keys::Keys;
use crate::support::stub::Stub;
use crate::support::{Process, Run, World, eventually};

/// The application's rows, each with its tenant.
const ROWS: &str = "
    SELECT id, w::text FROM workspaces w UNION ALL SELECT workspace_id, c::text FROM contacts c
    UNION ALL SELECT contact_id / 100, n::text FROM notes n UNION ALL SELECT workspace_id, v::text FROM visits v";

/// Makes all queued work due now. The clock of the machine that recorded the fixture may have been ahead of this one.
const MAKE_DUE: &str = "
    UPDATE tenant_purge.lanes SET due_at = least(due_at, now()), overdue_at = least(overdue_at, now());
    UPDATE tenant_purge.outbox SET due_at = least(due_at, now()); UPDATE tenant_purge.owed SET due_at = least(due_at, now())";

const RELEASES: [&str; 4] = ["0.1.0", "0.2.0", "0.2.3", "0.3.0"];
const LATEST: &str = RELEASES[RELEASES.len() - 1];
/// The last release whose requests did not record their tenant table.
const BEFORE_BINDING: &str = "0.2.3";

/// Whether `new` contains everything in `old`, except the fields `next` and `waiting`, whose wording may change.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => {
            old.iter().all(|(name, value)| matches!(name.as_str(), "next" | "waiting") || keeps(&new[name], value))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
        }
        _ => new == old,
    }
}

#[track_caller]
fn assert_all_kept(new: &[Value], old: &[Value]) {
    assert!(!old.is_empty() && new.len() == old.len(), "{old:?} became {new:?}");
    for old in old {
        assert!(new.iter().any(|new| keeps(new, old)), "{old} is not among {new:?}");
    }
}

struct Release {
    world: World,
    receiver: Stub,
    /// The rows of all tenants but the first.
    neighbours: Vec<String>,
}

impl Release {
    /// Loads a release's fixture as a backup that is restored to another server.
    async fn restored(version: &str) -> Self {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(version);
        let mut world = World::bare(&std::fs::read_to_string(fixture.join("database.sql")).unwrap(), "", "").await;
        world.db.run(MAKE_DUE).await;
        let mut copy = tokio::process::Command::new("cp");
        assert!(copy.arg("-r").arg(fixture.join(".")).arg(world.path(".")).status().await.unwrap().success());
        let receiver = Stub::new(|_, _| Some(StatusCode::NO_CONTENT.into_response())).await;
        // This is not the key that signed the fixture's receipts, which is gone.
        world.env.extend([("RECEIVER_URL", receiver.url.clone()), ("SIGNING_KEY", Keys::new().private)]);
        let neighbours = world.db.texts(&format!("SELECT row FROM ({ROWS}) r(w, row) WHERE w <> 1 ORDER BY 1")).await;
        Self { world, receiver, neighbours }
    }

    /// Loads a release's fixture as if it had been written in this database: the identity and the table OIDs in its
    /// cursors are rewritten to match.
    async fn in_place(version: &str) -> Self {
        let old = Self::restored(version).await;
        let url: url::Url = old.world.db.url(old.world.role).parse().unwrap();
        let address = format!("{}:{}{}", url.host_str().unwrap(), url.port().unwrap(), url.path());
        let oids = old.text("oids.json");
        let sql = format!(
            r#"UPDATE tenant_purge.identity
               SET system_identifier = (pg_control_system()).system_identifier, addresses = '{{{address}}}';
               DO $$ DECLARE t record; BEGIN FOR t IN SELECT * FROM jsonb_each_text('{oids}') LOOP
                   UPDATE tenant_purge.lanes
                   SET progress = replace(progress::text, '"Rows": [' || t.value || ',', '"Rows": [' || t.key::regclass::int8 || ',')::jsonb;
               END LOOP; END $$"#
        );
        old.world.db.run(&sql).await;
        old
    }

    async fn upgraded(version: &str) -> Self {
        let old = Self::in_place(version).await;
        old.run("migrate").await.succeeded();
        old
    }

    fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.world.path(name)).unwrap()
    }

    fn start(&self, call: &str) -> Process {
        self.world.start_raw(&call.split(' ').chain(["--json"]).collect::<Vec<_>>())
    }

    async fn run(&self, call: &str) -> Run {
        self.start(call).finish().await
    }

    async fn decide(&self, call: &str) -> Run {
        self.run(&format!("{call} --reason test")).await
    }

    async fn rows(&self) -> Vec<String> {
        self.world.db.texts(&format!("SELECT row FROM ({ROWS}) r(w, row) ORDER BY 1")).await
    }

    /// Each table of our own schema, with its rows.
    async fn stored(&self) -> Vec<(String, Vec<Value>)> {
        let tables = "SELECT tablename::text FROM pg_tables WHERE schemaname = 'tenant_purge' ORDER BY 1";
        let mut all = Vec::new();
        for table in self.world.db.texts(tables).await {
            let rows = format!("SELECT to_jsonb(whole)::text FROM tenant_purge.{table} whole ORDER BY 1");
            all.push((table, self.world.db.texts(&rows).await.iter().map(|row| row.parse().unwrap()).collect()));
        }
        all
    }

    async fn put_in_outbox(&self, body: &str) {
        let sql = format!(
            "INSERT INTO tenant_purge.outbox (seq, job_id, queue, body, due_at)
             VALUES (-nextval('tenant_purge.message_numbers'), gen_random_uuid(), 'verifier', '{body}', now())"
        );
        self.world.db.run(&sql).await;
    }

    /// Waits until a running `serve` has finished the purge and made all pending deliveries.
    async fn until_settled(&self) {
        let settled = "SELECT FROM tenant_purge.requests
                       WHERE tenant = '1' AND state <> 'executing' AND NOT EXISTS (SELECT FROM tenant_purge.owed)";
        self.world.db.until(settled).await;
    }

    /// Asserts that tenant 1 is purged, and that its totals include what the recorded release had removed.
    async fn assert_finished(&self) {
        let status = self.run("status 1").await.succeeded();
        assert_eq!(status["state"], "completed", "{status}");
        assert_eq!(status["removed"], json!({ "app": { "contacts": 28, "notes": 3, "visits": 6, "workspaces": 1 } }));
        assert_eq!(self.rows().await, self.neighbours);
    }
}

#[tokio::test]
async fn migrating_keeps_every_row_and_every_answer_of_each_release() {
    for version in RELEASES {
        keeps_every_row_and_answer(Release::in_place(version).await).await;
    }
}

async fn keeps_every_row_and_answer(old: Release) {
    let before = old.stored().await;
    old.run("migrate").await.succeeded();
    let after = old.stored().await;
    let (_, entries) = after.iter().find(|(table, _)| table == "entries").unwrap();
    for (table, rows) in &before {
        let (_, now) = after.iter().find(|(name, _)| name == table).unwrap_or_else(|| panic!("{table} is gone"));
        // Tables may gain rows, such as a scheduled request's ledger entry. The pause has become an entry too.
        for mut row in rows.iter().cloned() {
            let pause = row.as_object_mut().unwrap().remove("pause");
            assert!(now.iter().any(|new| keeps(new, &row)), "{table} has lost {row}");
            assert!(pause.is_none_or(|pause| entries.iter().any(|entry| keeps(&entry["body"], &pause))));
        }
    }

    for (call, recorded) in [("status", "status.jsonl"), ("dlq list", "dlq.jsonl")] {
        let recorded: Vec<Value> = old.text(recorded).lines().map(|line| line.parse().unwrap()).collect();
        let mut lines = old.run(call).await.lines();
        // A scheduled request now has a pending ledger entry.
        for line in lines.iter_mut().filter(|line| line["state"] == "scheduled") {
            line["owed"].as_array_mut().unwrap().retain(|pending| pending["what"] != "ledger_entry");
        }
        // Releases before 0.3.0 showed no hold on a cancelled request.
        for line in lines.iter_mut().filter(|line| line["state"] == "cancelled" && line["held"] == true) {
            line["held"] = recorded.iter().find(|old| old["request"] == line["request"]).unwrap()["held"].clone();
        }
        assert_all_kept(&lines, &recorded);
    }
    let entries = old.world.ledger();
    for kind in ["intent", "completed", "cancelled", "held", "released", "revoked"] {
        assert!(entries.iter().any(|entry| entry["kind"] == kind), "the fixture has no {kind} entry");
    }
    let mut listed = old.run("ledger list").await.lines();
    listed.retain(|entry| entry["kind"] != "paused");
    assert_all_kept(&listed, &entries);

    let standings = "deleting active scheduled active deleting deleting deleted scheduled deleted active";
    for (tenant, standing) in (1..).zip(standings.split(' ')) {
        assert_eq!(old.run(&format!("standing {tenant}")).await.succeeded()["standing"], standing, "{tenant}");
        assert_eq!(old.world.db.texts(&format!("SELECT tenant_purge.standing('{tenant}')")).await, [standing]);
    }
    let mut server = old.start("serve --roles api");
    let api = Api::new(&server.ready().await, old.text("token").trim());
    assert_eq!(api.get("/v1/restored").await.1["items"][0]["tenant"], "9");
    old.world.db.assert_untouched().await;
}

#[tokio::test]
async fn each_releases_purges_are_finished_and_its_pending_deliveries_are_made() {
    for version in RELEASES {
        finishes_and_delivers(Release::upgraded(version).await).await;
    }
}

async fn finishes_and_delivers(old: Release) {
    let owed = "SELECT id::text FROM tenant_purge.owed WHERE debt ->> 'kind' IN ('notice', 'flush')";
    let owed = old.world.db.texts(owed).await;
    old.decide("resume").await.succeeded();
    let mut worker = old.start("serve");
    let serving = worker.ready().await;
    old.until_settled().await;
    old.assert_finished().await;
    // The fixture was recorded while a pass was split across lanes. Cursors without a version must not cost a round.
    let verifications = "SELECT message FROM tenant_purge.events WHERE tenant = '1' AND kind = 'verified'";
    assert_eq!(old.world.db.texts(verifications).await, ["round 1: nothing is left"]);

    let calls = [old.receiver.calls("/notices"), old.receiver.calls("/flush")].concat();
    assert!(!owed.is_empty() && owed.iter().all(|id| calls.iter().any(|call| call.headers["webhook-id"] == **id)));
    let ledger = old.run("ledger list").await.lines();
    for (tenant, kind) in [("1", "completed"), ("3", "requested"), ("4", "held"), ("7", "completed"), ("", "paused")] {
        assert!(ledger.iter().any(|entry| entry["tenant"] == tenant && entry["kind"] == kind), "{tenant} {kind}");
    }
    let unneeded = "tenant_purge.saved_keys JOIN tenant_purge.requests ON id = request_id WHERE tenant = '7' AND keys_until IS NULL";
    assert_eq!(old.world.db.count(unneeded).await, 0);

    let ignored = async || metric(&serving, "tenant_purge_messages_total{outcome=\"ignored\"}").await;
    let messages = old.text("messages.jsonl");
    let all = ignored().await + messages.lines().count() as u64;
    for message in messages.lines() {
        old.put_in_outbox(message).await;
    }
    eventually("each step's message to be read", async || (ignored().await >= all).then_some(())).await;
    assert_eq!(old.run("dlq list").await.lines().len(), 4);
    worker.stop().await.succeeded();

    old.world.db.run("UPDATE visits SET contact_id = NULL WHERE contact_id = 501").await;
    let others = format!("SELECT row FROM ({ROWS}) r(w, row) WHERE w NOT IN (5, 6) ORDER BY 1");
    let others = old.world.db.texts(&others).await;
    for tenant in [5, 6] {
        let removed = &old.decide(&format!("retry {tenant}")).await.succeeded()["removed"];
        assert_eq!(*removed, json!({ "app": { "contacts": 1, "notes": 1, "workspaces": 1 } }));
    }
    assert_eq!(old.rows().await, others);

    // Finally, purge tenant 8, which is held, and tenant 3, which is scheduled.
    let others = format!("SELECT row FROM ({ROWS}) r(w, row) WHERE w NOT IN (3, 8) ORDER BY 1");
    let others = old.world.db.texts(&others).await;
    assert_eq!(old.run("status 8").await.succeeded()["held"], true);
    old.decide("release 8").await.succeeded();
    old.world.db.run("UPDATE tenant_purge.requests SET due_at = now() WHERE tenant = '3'").await;
    let _worker = old.start("serve");
    old.world
        .db
        .until("SELECT FROM tenant_purge.requests WHERE tenant IN ('3', '8') AND state = 'completed' OFFSET 1")
        .await;
    assert_eq!(old.rows().await, others);
}

#[tokio::test]
async fn an_earlier_request_waits_for_an_operator_unless_its_table_is_certain() {
    let another_table = "UPDATE tenant_purge.jobs SET plan = 'other' WHERE state = 'completed'";
    for doubt in [
        r#"UPDATE tenant_purge.requests SET fingerprint = jsonb_build_object('columns', '[]'::jsonb, 'hash', encode(sha256('[]'), 'hex'))
           WHERE tenant = '3'"#,
        &format!(
            r#"INSERT INTO tenant_purge.plans SELECT 'other', jsonb_set(body, '{{sections, tenants, table}}', '"contacts"')
               FROM tenant_purge.plans LIMIT 1; {another_table}"#
        ),
    ] {
        let old = Release::in_place(BEFORE_BINDING).await;
        old.world.db.run(doubt).await;
        assert_eq!(old.run("migrate").await.succeeded()["unconfirmed"][0], "3");
        old.decide("resume").await.succeeded();
        old.world.db.run("UPDATE tenant_purge.requests SET due_at = now() WHERE tenant = '3'").await;
        let _worker = old.start("serve");
        old.until_settled().await;
        old.assert_finished().await;
        assert!(old.run("status 3").await.succeeded()["waiting"].as_str().unwrap().contains("which table"));

        assert_eq!(old.run("reapply --apply --tenant 3").await.succeeded()["outcome"], "reapplied");
        assert_eq!(old.run("status 3").await.succeeded()["state"], "completed");
    }
}

#[tokio::test]
async fn a_database_that_another_configuration_has_published_last_is_upgraded_only_by_rebinding() {
    let old = Release::in_place(BEFORE_BINDING).await;
    old.world.db.run("UPDATE tenant_purge.settings SET tenant_table = 'public.contacts'").await;
    let before = old.stored().await;
    old.run("migrate").await.refused("migrate --rebind");
    assert!(old.stored().await == before, "something was written");

    old.decide("migrate --rebind").await.refused("the hold on 4, the hold on 8");
    old.world.db.run("DELETE FROM tenant_purge.entries WHERE kind = 'held'").await;
    assert_eq!(old.decide("migrate --rebind").await.succeeded()["unconfirmed"], json!(["3", "8"]));
    old.decide("resume").await.succeeded();
    old.decide("delete 1 --yes").await.succeeded();
    old.assert_finished().await;
}

#[tokio::test]
async fn a_waiver_that_an_earlier_release_recorded_as_an_event_is_in_the_receipt() {
    let old = Release::in_place(BEFORE_BINDING).await;
    let waive = "INSERT INTO tenant_purge.events (tenant, request_id, kind, message, actor)
                 SELECT tenant, id, 'waived', 'files: gone: by hand', 'staff' FROM tenant_purge.requests WHERE tenant = '1'";
    old.world.db.run(waive).await;
    old.run("migrate").await.succeeded();
    old.decide("resume").await.succeeded();
    old.decide("delete 1 --yes").await.succeeded();
    old.assert_finished().await;
    let waived = json!([{ "participant": "files", "by": "staff", "reason": "gone: by hand" }]);
    assert_eq!(old.run("receipt 1").await.succeeded()["waived"], waived);
}

#[tokio::test]
async fn a_backup_of_each_release_is_adopted_and_its_purge_finished() {
    for version in RELEASES {
        let old = Release::restored(version).await;
        old.run("migrate").await.refused("adopt --as original");
        old.decide("adopt --as original").await.succeeded();
        old.run("migrate").await.succeeded();
        old.decide("resume").await.succeeded();
        old.decide("delete 1 --yes").await.succeeded();
        old.assert_finished().await;
    }
}

#[tokio::test]
async fn each_releases_receipt_retention_and_cancel_in_sql_still_hold() {
    for version in &RELEASES[1..] {
        keeps_receipt_retention_and_cancel(Release::upgraded(version).await).await;
    }
}

async fn keeps_receipt_retention_and_cancel(old: Release) {
    assert_eq!(old.run("receipt 11").await.succeeded(), old.text("receipt.json").parse::<Value>().unwrap());
    old.run("receipt --verify receipt.json --public-key public.pem").await.succeeded();
    assert_eq!(old.run("reapply --tenant 11").await.succeeded()["outcome"], "still_deleted");

    old.decide("resume").await.succeeded();
    let _worker = old.start("serve");
    old.until_settled().await;
    old.assert_finished().await;
    assert!(old.world.ledger().iter().any(|entry| entry["tenant"] == "12" && entry["kind"] == "cancelled"));
    let invoices = old.world.db.texts("SELECT i::text FROM invoices i ORDER BY workspace_id").await;
    assert_eq!(invoices, ["(2,\"a neighbour\",200)", "(11,,1100)"]);
}

#[tokio::test]
async fn a_newer_schema_or_ledger_mark_is_refused_and_nothing_is_changed() {
    let old = Release::upgraded(LATEST).await;
    old.decide("resume").await.succeeded();
    let refuses = async |words: &str| {
        let before = (old.stored().await, old.world.ledger());
        for call in ["migrate", "serve", "delete 1 --yes --reason test", "reapply --apply", "retry 6 --reason test"] {
            old.run(call).await.refused(words);
        }
        assert!((old.stored().await, old.world.ledger()) == before, "something was written");
        old.world.db.assert_untouched().await;
    };
    for history in ["tenant_purge.control_migrations", "tenant_purge.local_migrations"] {
        old.world.db.run(&format!("INSERT INTO {history} VALUES (9999, 'later', now(), true, '', 0)")).await;
        refuses("has version 9999, from a newer release").await;
        old.world.db.run(&format!("DELETE FROM {history} WHERE version = 9999")).await;
    }
    let mark = old.world.path("ledger/deployment.json");
    let newer = r#"{ "version": 99, "deployment": "fixture" }"#;
    std::fs::write(&mark, newer).unwrap();
    refuses("has format 99, from a newer release").await;
    assert_eq!(std::fs::read_to_string(mark).unwrap(), newer);
}

#[tokio::test]
async fn a_newer_ledger_entry_keeps_its_tenant_from_being_purged() {
    let old = Release::upgraded(LATEST).await;
    old.decide("resume").await.succeeded();
    old.decide("release 4").await.succeeded();
    let folders = std::fs::read_dir(old.world.path("ledger/tenants")).unwrap().map(|folder| folder.unwrap().path());
    let mut folders = folders.filter(|folder| folder.file_stem().unwrap() == "4");
    let file = folders.next().unwrap().join("later.kept.json");
    let newer = r#"{ "version": 99, "kind": "kept" }"#;
    std::fs::write(&file, newer).unwrap();

    let words = "has format 99, from a newer release";
    assert!(old.decide("delete 4 --yes").await.exited(1)["waiting"].as_str().unwrap().contains(words));
    old.run("standing 4").await.refused(words);
    let report = old.run("reapply --apply --tenant 4").await.exited(1);
    assert!(report["outcome"] == "unreadable" && report["detail"].as_str().unwrap().contains(words), "{report}");
    let listed = old.run("ledger show 4").await;
    assert!(listed.code == 1 && listed.lines().iter().any(|entry| entry["kind"] == "unreadable"), "{listed:?}");
    assert_eq!(std::fs::read_to_string(file).unwrap(), newer);
    old.world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_newer_message_is_set_aside_by_name_and_its_lane_is_revived() {
    let old = Release::upgraded(LATEST).await;
    old.decide("resume").await.succeeded();
    old.world.db.run(r#"UPDATE tenant_purge.outbox SET body = replace(body, '"version":1', '"version":99')"#).await;
    let _worker = old.start("serve");
    old.until_settled().await;
    old.assert_finished().await;
    let letter = old.run("dlq list").await.lines().remove(0);
    assert!(letter["kind"] == "unreadable" && letter["summary"].as_str().unwrap().contains("format 99"), "{letter}");
}

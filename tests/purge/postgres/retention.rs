//! Records that stay, stripped, until their period ends.

use serde_json::{Value, json};

use crate::support::{Queue, ROLES, World};

/// Simulates the passing of time, by moving the start and the end of every retention period back.
pub async fn years_pass(world: &World, years: u32) {
    let earlier = |at: &str| format!("to_jsonb(({at})::timestamptz - interval '{years} years')");
    world
        .db
        .run(&format!(
            "UPDATE tenant_purge.entries SET body = jsonb_set(body, '{{retention, since}}', {}) WHERE body ? 'retention';
             UPDATE tenant_purge.requests SET retention = jsonb_set(retention, '{{since}}', {}),
                 expires_at = expires_at - interval '{years} years' WHERE retention IS NOT NULL",
            earlier("body #>> '{retention, since}'"),
            earlier("retention ->> 'since'")
        ))
        .await;
}

const TABLES: &str = "
    contacts = { column = 'workspace_id' }
    reminders = { via = 'invoices' }
    lines = { via = 'invoices', retain = 'tax law', for = '10y', set = { detail = '{}' } }
    addresses = { referenced_by = 'invoices', retain = 'tax law', for = '10y', set_null = 'street' }
    payslips = { column = 'workspace_id', retain = 'labour law', for = '6y', set = { code = { sql = \"'slip ' || id\" } } }
    invoices = { column = 'workspace_id', retain = 'tax law', for = '10y', where = { issued = true }, set = { payer = 'erased {tenant}' }, set_null = ['contact_id'] }
";

/// Of 40 invoices for each tenant, 30 are issued. Only tenant 1's values have the word `secret`.
async fn billing() -> World {
    let mut world = World::new(
        "CREATE TABLE contacts (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, name text);
         CREATE TABLE addresses (id bigint PRIMARY KEY, street text);
         CREATE TABLE invoices (
             id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, issued boolean NOT NULL,
             contact_id bigint REFERENCES contacts ON DELETE CASCADE, address_id bigint REFERENCES addresses,
             corrects bigint REFERENCES invoices, payer text NOT NULL);
         CREATE TABLE lines (invoice_id bigint NOT NULL REFERENCES invoices ON DELETE CASCADE, detail json);
         CREATE TABLE reminders (invoice_id bigint NOT NULL REFERENCES invoices, body text);
         CREATE TABLE payslips (id bigint, workspace_id bigint, code text UNIQUE);
         CREATE INDEX ON reminders (invoice_id);
         CREATE FUNCTION harness.word(bigint) RETURNS text RETURN CASE $1 WHEN 1 THEN 'secret' ELSE 'plain' END;",
        "INSERT INTO contacts VALUES (:w, :w, harness.word(:w));
         INSERT INTO addresses SELECT :w * 100 + n, harness.word(:w) FROM generate_series(1, 40) n;
         INSERT INTO invoices
             SELECT :w * 100 + n, :w, n <= 30, :w, :w * 100 + n, :w * 100 + nullif(n - 1, 0), harness.word(:w) FROM generate_series(1, 40) n;
         INSERT INTO lines SELECT id, to_json(payer) FROM invoices WHERE workspace_id = :w;
         INSERT INTO reminders SELECT id, payer FROM invoices WHERE workspace_id = :w;
         INSERT INTO payslips SELECT :w * 100 + n, :w, harness.word(:w) || n FROM generate_series(1, 5) n",
        TABLES,
    )
    .await;
    world.config.tenants = "set = { name = 'erased' }".into();
    world
}

fn retained(status: &Value) -> Value {
    status["retained"]
        .as_array()
        .unwrap()
        .iter()
        .map(|kept| (kept["resource"].as_str().unwrap(), kept["rows"].clone()))
        .collect()
}

async fn assert_stripped(world: &World) {
    world.db.assert_neighbour_whole().await;
    let dump = format!("{:?}", world.db.dump().await);
    assert!(!dump.contains("secret") && !dump.contains("Workspace 1"), "{dump}");
    assert_eq!(world.db.count("invoices WHERE payer = 'erased 1' AND contact_id IS NULL").await, 30);
}

async fn outcome(world: &World, args: &[&str]) -> Value {
    world.run(&[&["reapply"], args].concat()).await.lines()[0]["outcome"].clone()
}

#[tokio::test]
async fn retained_rows_stay_stripped_and_each_table_goes_when_its_period_ends() {
    for (role, batch_rows) in ROLES.into_iter().zip([4, 1000]).chain(ROLES.into_iter().zip([1000, 5])) {
        let mut world = billing().await.acting_as(role).await;
        world.config.limits = format!("batch_rows = {batch_rows}");
        assert_eq!(world.run(&["check"]).await.code, 0);
        let plan = &world.run(&["plan", "1"]).await.succeeded()["participants"][0];
        let status = world.delete().await.succeeded();
        let removed = json!({ "addresses": 10, "contacts": 1, "invoices": 10, "lines": 10, "reminders": 40 });
        let kept = json!({ "addresses": 30, "invoices": 30, "lines": 30, "payslips": 5, "workspaces": 1 });
        assert_eq!([&status["removed"]["app"], &retained(&status)], [&removed, &kept]);
        assert_eq!([&plan["counts"], &retained(plan)], [&removed, &kept]);
        assert_stripped(&world).await;
        assert_eq!(world.delete().await.succeeded()["request"], status["request"]);
        assert_eq!([world.standing("1").await, outcome(&world, &[]).await], ["deleted", "still_deleted"]);

        years_pass(&world, 7).await;
        let status = world.delete().await.succeeded();
        assert_eq!(status["removed"]["app"], json!({ "payslips": 5 }));
        assert_stripped(&world).await;

        world.decide(&["hold", "1"]).await.succeeded();
        years_pass(&world, 4).await;
        let _worker = world.serve_all().await;
        world.db.until("SELECT FROM tenant_purge.requests WHERE waiting LIKE 'held%'").await;
        world.decide(&["cancel", "1"]).await.refused("deleted already");
        assert_eq!(world.db.texts("SELECT tenant_purge.standing('1')").await, ["deleted"]);
        assert_stripped(&world).await;
        world.decide(&["release", "1"]).await.succeeded();
        world.db.until("SELECT FROM tenant_purge.requests WHERE state = 'completed' AND retention IS NULL").await;
        world.db.assert_only_neighbour().await;
    }
}

#[tokio::test]
async fn a_restore_is_stripped_again_and_does_not_restart_the_period() {
    let world = billing().await.on(Queue::InProcess);
    world.run(&["migrate"]).await.succeeded();
    let backup = world.db.back_up().await;
    let first = world.delete().await.succeeded();
    world.db.restore(&backup).await;
    assert_eq!([world.standing("1").await, outcome(&world, &[]).await], ["deleted", "back"]);
    assert_eq!(outcome(&world, &["--apply"]).await, "reapplied");
    assert_eq!(world.status().await["retained"], first["retained"]);
    assert_stripped(&world).await;
    assert_eq!(outcome(&world, &[]).await, "still_deleted");
    for unstrip in [
        "UPDATE lines SET detail = '\"secret\"' WHERE invoice_id = 101",
        "UPDATE workspaces SET name = 'secret' WHERE id = 1",
    ] {
        world.db.run(unstrip).await;
        assert_eq!([outcome(&world, &[]).await, outcome(&world, &["--apply"]).await], ["back", "reapplied"]);
        assert_stripped(&world).await;
    }

    world.decide(&["ledger", "revoke", "1", "--yes"]).await.succeeded();
    assert_eq!(world.standing("1").await, "active");
    assert_eq!(world.db.count("tenant_purge.requests WHERE expires_at IS NOT NULL").await, 0);
}

#[tokio::test]
async fn a_restore_does_not_bring_back_the_purge_of_expired_records_that_a_revocation_cancelled() {
    let mut world = billing().await.on(Queue::InProcess);
    world.delete().await.succeeded();
    let invoices = world.db.count("invoices").await;
    let tenants = world.config.tenants.clone();
    world.config.tenants += "\nrefuse_if = { 'an audit' = 'SELECT $1' }";
    years_pass(&world, 11).await;
    let worker = world.serve_all().await;
    world.db.until("SELECT FROM tenant_purge.requests WHERE state = 'scheduled' AND waiting LIKE '%an audit%'").await;
    worker.stop().await;
    let backup = world.db.back_up().await;
    world.decide(&["ledger", "revoke", "1", "--yes"]).await.succeeded();

    world.db.restore(&backup).await;
    world.config.tenants = tenants;
    let _worker = world.serve_all().await;
    world.db.until("SELECT FROM tenant_purge.requests WHERE follows IS NOT NULL AND finished_at IS NOT NULL").await;
    assert_eq!(world.status().await["state"], "cancelled");
    assert_eq!(world.db.count("invoices").await, invoices);
    world.db.assert_neighbour_whole().await;
}

#[tokio::test]
async fn a_recount_strips_a_late_write_and_a_fence_stays_closed_for_the_row_that_stays() {
    let mut world = billing().await;
    world.config.limits = "recounts = ['1h']".into();
    world.delete().await.succeeded();
    world
        .db
        .run("INSERT INTO payslips VALUES (199, 1, 'secret'); UPDATE tenant_purge.requests SET recount_at = now()")
        .await;
    let _worker = world.serve_all().await;
    world.db.until("SELECT FROM tenant_purge.requests WHERE state = 'completed' AND retained_since IS NOT NULL").await;
    assert_stripped(&world).await;
    assert_eq!(world.db.count("tenant_purge.restored").await, 0);
    world.db.run(world.run(&["sql", "fence"]).await.succeeded()["sql"].as_str().unwrap()).await;
    assert!(world.db.try_run("INSERT INTO contacts VALUES (9, 1)").await.unwrap_err().contains("is gone"));
}

#[tokio::test]
async fn a_tenant_with_nothing_to_retain_is_deleted_entirely() {
    let mut world = billing().await;
    world.db.run("UPDATE invoices SET issued = false WHERE workspace_id = 1").await;
    world.config.tables = TABLES.replace("for = '6y'", "for = '6y', where = 'id < 0'");
    world.purges_cleanly().await;
    assert_eq!(world.status().await["retained"], json!([]));
}

#[tokio::test]
async fn check_refuses_retain_rules_that_are_invalid_or_would_lose_track_of_the_tenant() {
    let mut world = billing().await;
    for (old, new, words) in [
        (", set_null = ['contact_id']", "", "through invoices_contact_id_fkey to rows of contacts that would go"),
        (
            "'tax law', for = '10y', set = { detail",
            "'tax law', for = '11y', set = { detail",
            "rows of invoices that would go sooner",
        ),
        ("['contact_id']", "['contact_id', 'workspace_id']", "cannot strip workspace_id"),
        ("payer = 'erased {tenant}'", "issued = false", "decides which rows are retained"),
        ("payer = 'erased {tenant}'", "corrects = 101", "can only be set to NULL"),
        ("set_null = 'street'", "set_null = 'stret'", "did you mean `street`?"),
        ("detail = '{}'", "detail = '{'", "invalid input syntax"),
        (
            "for = '6y'",
            "for = '6y', where = { id = 101 }",
            "could say which rows are retained, or which are the tenant's",
        ),
        ("{ sql = \"'slip ' || id\" }", "'erased'", "a unique index allows once"),
        ("for = '6y'", "for = '6y', where = 'EXISTS (SELECT FROM contacts)'", "`where` reads contacts"),
        ("for = '6y'", "for = '6m'", "`months` or `min`"),
        ("for = '6y'", "for = '6m 15d'", "`months` or `min`"),
        (", for = '6y'", "", "`retain` needs `for`"),
    ] {
        world.config.tables = TABLES.replace(old, new);
        let run = world.run(&["check"]).await;
        assert!(run.code > 0 && (run.stdout.contains(words) || run.stderr.contains(words)), "{new}: {run:?}");
    }
    world.config.tables = TABLES.into();
    world.config.tenants = "set_null = ['created_at']".into();
    world.assert_preflight_blocks("part of the fingerprint").await;
}

#[tokio::test]
async fn a_retained_row_blocks_if_it_refers_to_a_deleted_row_or_cannot_be_stripped() {
    let world = billing().await;
    world.db.run("UPDATE invoices SET corrects = 140 WHERE id = 130").await;
    assert!(world.run(&["check"]).await.stdout.contains("invoices would retain 1 row"));
    assert!(world.run(&["plan", "1"]).await.stdout.contains("invoices_corrects_fkey"));
    world.blocks("invoices_corrects_fkey").await;
    assert_eq!(world.db.count("invoices WHERE id <= 130").await, 30);

    let world = billing().await;
    world
        .db
        .run(
            "CREATE FUNCTION harness.undo() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN OLD; END $$;
             CREATE TRIGGER undo BEFORE UPDATE ON payslips FOR EACH ROW EXECUTE FUNCTION harness.undo()",
        )
        .await;
    world.blocks("rows of payslips do not have the values").await;
}

#[tokio::test]
async fn stripping_that_would_end_a_rows_retention_or_hide_its_tenant_blocks_and_changes_nothing() {
    for rule in [
        "column = 'workspace_id', where = 'has_email', set_null = ['email']",
        "column = 'workspace_id', where = 'was_sent(invoices)', set_null = ['email']",
        "column = 'workspace_id', where = 'id IN (SELECT id FROM sent)', set_null = ['email']",
        "column = 'owner', set_null = ['data']",
    ] {
        let world = World::new(
            "CREATE TABLE invoices (
                 id bigint PRIMARY KEY, workspace_id bigint, email text, data jsonb,
                 has_email boolean GENERATED ALWAYS AS (email IS NOT NULL) STORED,
                 owner bigint GENERATED ALWAYS AS ((data ->> 'workspace')::bigint) STORED);
             CREATE VIEW sent AS SELECT id FROM invoices WHERE email IS NOT NULL;
             CREATE FUNCTION was_sent(invoices) RETURNS boolean LANGUAGE sql AS 'SELECT $1.email IS NOT NULL'",
            "INSERT INTO invoices VALUES (:w, :w, 'a@example.com', jsonb_build_object('workspace', :w))",
            &format!("invoices = {{ retain = 'tax law', for = '10y', {rule} }}"),
        )
        .await;
        world.delete().await.failed("would no longer be retained");
        assert_eq!(world.db.count("invoices WHERE has_email AND owner = 1").await, 1, "{rule}");
        world.db.assert_neighbour_whole().await;
    }
}

/// Fee 1 is on an issued invoice, 2 on a draft, and 3 on none. All are for a subscription that has ended.
async fn fees(subscriptions: &str, fees: &str) -> World {
    let tables = format!(
        "invoices = {{ column = 'workspace_id', retain = 'tax law', for = '10y', where = 'issued' }}
         subscriptions = {{ column = 'workspace_id'{subscriptions} }}
         fees = [{{ via = 'invoices' }}, {{ via = 'subscriptions' }}, {{ retain = 'tax law', for = '10y'{fees} }}]"
    );
    World::new(
        "CREATE TABLE invoices (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, issued boolean);
         CREATE TABLE subscriptions (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, ended boolean);
         CREATE TABLE fees (id bigint, invoice_id bigint REFERENCES invoices, subscription_id bigint REFERENCES subscriptions)",
        "INSERT INTO invoices VALUES (:w1, :w, true), (:w2, :w, false);
         INSERT INTO subscriptions VALUES (:w, :w, true);
         INSERT INTO fees VALUES (:w1, :w1, :w), (:w2, :w2, :w), (:w3, NULL, :w)",
        &tables,
    )
    .await
}

#[tokio::test]
async fn a_row_with_one_retained_and_one_deleted_parent_blocks_and_check_and_plan_report_it() {
    for subscriptions in ["", ", retain = 'tax law', for = '10y', where = 'NOT ended'"] {
        let world = fees(subscriptions, ", where = 'invoice_id IS NOT NULL'").await;
        assert!(world.run(&["check"]).await.stdout.contains("fees would retain 2 rows"));
        assert!(world.run(&["plan", "1"]).await.stdout.contains("fees has 1 row to retain"));
        world.blocks("fees_subscription_id_fkey").await;
        assert_eq!(world.db.count("fees WHERE id = 11").await, 1);
    }
}

#[tokio::test]
async fn one_link_of_a_retained_row_may_be_cleared_if_another_still_ties_it_to_the_tenant() {
    let world = fees("", ", set_null = ['subscription_id']").await;
    let status = world.delete().await.succeeded();
    assert_eq!(status["removed"]["app"], json!({ "fees": 2, "invoices": 1, "subscriptions": 1 }));
    assert_eq!(world.db.texts("SELECT f::text FROM fees f WHERE id < 20").await, ["(11,11,)"]);
    world.db.assert_neighbour_whole().await;
    years_pass(&world, 11).await;
    world.delete().await.succeeded();
    world.db.assert_only_neighbour().await;

    fees("", ", set_null = ['subscription_id', 'invoice_id']")
        .await
        .assert_preflight_blocks("to find the row's tenant")
        .await;
}

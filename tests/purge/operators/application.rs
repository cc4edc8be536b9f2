//! Decisions that the application makes in SQL.

use axum::response::IntoResponse;

use crate::support::stub::Stub;
use crate::support::{Queue, Role, World};
use crate::workflow::crm;

/// Makes a role with the manual's grants, and nothing else.
pub async fn application_role(world: &World) -> String {
    let role = format!("app_{}", world.db.name);
    let grants = include_str!("../../../deploy/application-grants.sql").replace(":\"role\"", &role);
    world.db.run(&format!("CREATE ROLE {role}; {grants}")).await;
    role
}

async fn as_role(world: &World, role: &str, sql: &str) -> Result<(), String> {
    world.db.try_run(&format!("SET LOCAL ROLE {role}; {sql}")).await
}

const REQUEST: &str = "SELECT tenant_purge.request('001', ' closed their account ', 'user 42')";
const CANCEL: &str = "SELECT tenant_purge.cancel('1', 'changed their mind', 'user 43')";

#[tokio::test]
async fn the_application_can_request_and_cancel_and_nothing_else() {
    let mut world = crm(Queue::InProcess).await;
    let notices = Stub::new(|_, _| Some(().into_response())).await;
    world.db.run("CREATE TABLE harness.billing AS SELECT id, 'on' AS state FROM workspaces").await;
    world.config.tables += "'harness.billing' = { keep = 'for the test' }";
    world.config.app = "settings = { 'app.tenant' = 'tenant {tenant}' }".into();
    world.config.tenants = "on_scheduled = \"UPDATE harness.billing SET state = current_setting('app.tenant') WHERE id IN (SELECT id FROM workspaces WHERE id = $1)\"\n\
                            on_cancelled = \"UPDATE harness.billing SET state = 'on' WHERE id = $1\""
        .into();
    world.config.others = format!("[notices]\nurl = '{}'\nsecret = 'a secret'", notices.url);
    let world = world.acting_as(Role::Plain).await;
    world.run(&["migrate"]).await.succeeded();
    let role = application_role(&world).await;
    let billing = async || world.db.texts("SELECT state FROM harness.billing ORDER BY id").await;

    let own_setting = "DO $$ BEGIN ASSERT current_setting('app.tenant') = 'mine'; END $$";
    as_role(&world, &role, &format!("SET LOCAL app.tenant = mine; {REQUEST}; {own_setting}; {REQUEST}")).await.unwrap();
    let status = world.status().await;
    assert_eq!([&status["state"], &status["reason"]], ["scheduled", "closed their account"]);
    assert!(status["requested_by"].as_str().unwrap().starts_with("user 42 (database role"));
    assert_eq!(world.db.count("tenant_purge.requests WHERE due_at - requested_at = '30 days'").await, 1);
    assert_eq!(
        (billing().await, world.standing("1").await),
        (vec!["tenant 1".into(), "on".into()], "scheduled".into())
    );

    world.decide(&["hold", "1"]).await.succeeded();
    for (sql, words) in [
        ("UPDATE tenant_purge.requests SET due_at = now()", "permission denied"),
        ("UPDATE tenant_purge.settings SET application = '{}'", "permission denied"),
        ("DELETE FROM tenant_purge.entries", "permission denied"),
        ("INSERT INTO tenant_purge.tenants VALUES ('2', 'deleting')", "permission denied"),
        ("SELECT tenant_purge.run_with('SELECT 1', 1)", "permission denied"),
        ("SELECT tenant_purge.run_hook('on_cancelled', '1', '{}')", "permission denied"),
        ("SELECT tenant_purge.request('9', 'why', 'who')", "there is no tenant '9'"),
        ("SELECT tenant_purge.request('2', ' ', 'who')", "a reason of 1 to 2000"),
        ("SELECT tenant_purge.request('2', repeat('x', 2001), 'who')", "a reason of 1 to 2000"),
        ("SELECT tenant_purge.request('2', 'why', NULL)", "a user of 1 to 200"),
        ("SELECT tenant_purge.request('2', 'why', 'who', true)", "needs `parent`"),
    ] {
        let error = as_role(&world, &role, sql).await.unwrap_err();
        assert!(error.contains(words), "{sql}: {error}");
    }
    let writable = format!(
        "pg_class WHERE relnamespace = 'tenant_purge'::regnamespace AND relkind = 'r'
         AND has_table_privilege('{role}', oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE')"
    );
    assert_eq!(world.db.count(&writable).await, 0);

    let backup = world.db.back_up().await;
    as_role(&world, &role, &format!("{CANCEL}; {CANCEL}")).await.unwrap();
    assert_eq!((billing().await, world.standing("1").await), (vec!["on".into(); 2], "active".into()));
    let worker = world.serve_all().await;
    world.reaches("cancelled").await;
    worker.stop().await.succeeded();
    let entry = world.ledger().pop().unwrap();
    assert_eq!([&entry["kind"], &entry["reason"]], ["cancelled", "changed their mind"]);
    let mut types: Vec<_> = notices.calls("/").iter().map(|call| call.json()["type"].to_string()).collect();
    types.sort();
    assert_eq!(types, ["\"purge.cancelled\"", "\"purge.scheduled\""]);

    world.db.restore(&backup).await;
    assert_eq!(world.standing("1").await, "active", "the restore has undone the cancel");
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_request_in_sql_waits_for_holds_refusals_and_the_rate_limit_and_cannot_be_cancelled_once_started() {
    let mut world = crm(Queue::RabbitMq).await;
    world.db.run("CREATE TABLE harness.debts AS SELECT 1 AS id; INSERT INTO workspaces VALUES (3)").await;
    world.config.tables += "'harness.debts' = { keep = 'for the test' }";
    world.config.tenants = "refuse_if = { 'owes money' = 'SELECT FROM harness.debts WHERE id = $1' }".into();
    world.run(&["migrate"]).await.succeeded();
    world.config.limits += "grace_period = '0s'\npurges_per_hour = 1";
    world.decide(&["delete", "3", "--yes"]).await.succeeded();
    world.decide(&["hold", "1"]).await.succeeded();
    let role = application_role(&world).await;
    let _worker = world.serve_all().await;
    let gate = world.db.block_wait_triggers().await;
    as_role(&world, &role, REQUEST).await.unwrap();
    let waits = async |why: &str| {
        world.db.run("UPDATE tenant_purge.requests SET recheck_at = NULL").await;
        world.db.until(&format!("SELECT FROM tenant_purge.requests WHERE waiting LIKE '%{why}%'")).await;
        world.db.assert_untouched().await;
    };
    waits("held by").await;
    world.decide(&["release", "1"]).await.succeeded();
    waits("owes money").await;
    world.db.run("DELETE FROM harness.debts").await;
    waits("the rate limit").await;
    world
        .db
        .run("UPDATE tenant_purge.requests SET started_at = started_at - interval '1 hour', recheck_at = NULL")
        .await;
    world.db.until_blocked().await;
    assert!(as_role(&world, &role, CANCEL).await.unwrap_err().contains("too late"));
    gate.commit().await;
    world.assert_purged(&world.reaches("completed").await).await;
    assert!(as_role(&world, &role, REQUEST).await.unwrap_err().contains("deleted already"));
}

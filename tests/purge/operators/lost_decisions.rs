//! What happens after a restore to a time in the grace period, or to before a request or a pause.

use serde_json::json;

use crate::support::api::metric;
use crate::support::{Queue, World};
use crate::workflow::crm;

const UNCONFIRMED: &str = "SELECT FROM tenant_purge.requests WHERE state = 'scheduled' AND unconfirmed IS NOT NULL";

/// A deployment whose hooks keep a flag in the tenant's row.
async fn world_with_hooks() -> World {
    let mut world = crm(Queue::InProcess).await;
    world.config.tenants = "on_scheduled = \"UPDATE workspaces SET name = name || ' (closing)' WHERE id = $1\"
         on_cancelled = \"UPDATE workspaces SET name = replace(name, ' (closing)', '') WHERE id = $1\""
        .into();
    world.run(&["migrate"]).await.succeeded();
    world
}

/// Restores a backup in which the request is due, while the ledger knows that its purge has completed.
async fn restored_from_the_grace_period() -> World {
    let world = world_with_hooks().await;
    world.decide(&["request", "1", "--after", "0s", "--yes"]).await.succeeded();
    let backup = world.db.back_up().await;
    world.purges_cleanly().await;
    world.db.restore(&backup).await;

    let mut worker = world.serve_all().await;
    let serving = worker.ready().await;
    world.db.until(&format!("{UNCONFIRMED} AND EXISTS (SELECT FROM tenant_purge.restored)")).await;
    assert!(world.status().await["waiting"].as_str().unwrap().contains("had started before the database was restored"));
    assert_eq!(metric(&serving, "tenant_purge_waiting_requests").await, 1);
    assert_eq!(world.standing("1").await, "deleted");
    assert_eq!(world.db.count("contacts").await, 20);
    world
}

#[tokio::test]
async fn a_restored_request_that_had_run_waits_and_reapply_gives_it_a_second_receipt() {
    let world = restored_from_the_grace_period().await;
    assert_eq!(world.run(&["reapply"]).await.exited(1)["outcome"], "back");
    assert_eq!(world.run(&["reapply", "--apply"]).await.succeeded()["outcome"], "reapplied");
    world.assert_purged(&world.status().await).await;
    let receipts = world.run(&["receipt", "1"]).await.lines();
    assert!(receipts.len() == 2 && receipts[0]["completed_at"] != receipts[1]["completed_at"], "{receipts:?}");
}

#[tokio::test]
async fn revoking_a_restored_request_says_what_it_does_asks_and_runs_on_cancelled() {
    let world = restored_from_the_grace_period().await;
    world.decide(&["cancel", "1"]).await.refused("`ledger revoke` lets it live");
    let revoke = || world.start(&["ledger", "revoke", "1", "--reason", "a mistake"]);
    let refused = revoke().type_in("yes\n").await;
    assert!(refused.code == 2 && refused.stderr.contains("Its scheduled purge is cancelled"), "{refused:?}");
    assert_eq!(world.standing("1").await, "deleted");

    revoke().type_in("Workspace 1 (closing)\n").await.succeeded();
    assert_eq!([world.standing("1").await, world.status().await["state"].clone()], ["active", "cancelled"]);
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn revoking_a_tenant_that_is_not_back_says_so_and_needs_confirming() {
    let world = crm(Queue::InProcess).await;
    world.purges_cleanly().await;
    let refused = world.start(&["ledger", "revoke", "1", "--reason", "a test"]).type_in("").await;
    assert!(refused.code == 2 && refused.stderr.contains("Tenant 1 is NOT back"), "{refused:?}");

    let token = world.token("staff", "operate").await;
    let mut server = world.serve("api").await;
    let api = crate::support::api::Api::new(&server.ready().await, &token);
    assert_eq!(api.post("/v1/tenants/1/revoke", json!({})).await.0, 409);
    assert_eq!(world.ledger_kinds(), ["intent", "completed"]);
    assert_eq!(api.post("/v1/tenants/1/revoke", json!({ "even_if_not_back": true })).await.0, 200);
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn a_request_that_a_restore_took_away_comes_back_with_its_date_unless_it_was_cancelled() {
    let world = world_with_hooks().await;
    let backup = world.db.back_up().await;
    let requested = world.decide(&["request", "1", "--yes"]).await.succeeded();
    world.decide(&["request", "2", "--yes"]).await.succeeded();
    world.decide(&["cancel", "2"]).await.succeeded();
    world.db.restore(&backup).await;
    assert_eq!(world.run(&["reapply"]).await.succeeded()["outcome"], "scheduled");

    let _worker = world.serve_all().await;
    let recovered = world.reaches("scheduled").await;
    for field in ["request", "due_at", "reason", "requested_by", "unconfirmed"] {
        assert_eq!(recovered[field], requested[field], "{field}");
    }
    assert_eq!(
        world.db.texts("SELECT name FROM workspaces ORDER BY id").await,
        ["Workspace 1 (closing)", "Workspace 2"]
    );
    assert_eq!(world.standing("2").await, "active");
    world.db.run("UPDATE tenant_purge.requests SET due_at = now()").await;
    world.assert_purged(&world.reaches("completed").await).await;
}

#[tokio::test]
async fn a_lost_request_is_seen_and_can_be_cancelled_before_any_watcher_has_run() {
    let world = world_with_hooks().await;
    world.decide(&["request", "1", "--yes"]).await.succeeded();
    let backup = world.db.back_up().await;
    world.decide(&["cancel", "1"]).await.succeeded();
    let lost = world.decide(&["request", "1", "--yes"]).await.succeeded();
    world.db.restore(&backup).await;

    assert_eq!(world.run(&["reapply"]).await.succeeded()["outcome"], "scheduled");
    let cancelled = world.decide(&["cancel", "1"]).await.succeeded();
    assert_eq!([&cancelled["request"], &cancelled["state"]], [&lost["request"], &json!("cancelled")]);
    assert_eq!(world.db.count("tenant_purge.requests WHERE state <> 'cancelled'").await, 0);
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_cancel_in_sql_that_finds_no_request_cancels_the_one_that_a_restore_took_away() {
    let world = world_with_hooks().await;
    world.db.run("SELECT tenant_purge.cancel('1', 'before the request', 'user 1')").await;
    let backup = world.db.back_up().await;
    world.decide(&["request", "1", "--yes"]).await.succeeded();
    world.db.restore(&backup).await;
    assert_eq!(world.db.texts("SELECT tenant_purge.cancel('1', 'keep it', 'user 1')::text").await, ["false"]);

    let _worker = world.serve_all().await;
    world.reaches("cancelled").await;
    assert_eq!(world.ledger().iter().find(|entry| entry["kind"] == "cancelled").unwrap()["reason"], "keep it");
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_purge_that_was_revoked_does_not_go_on_after_a_restore_to_its_middle() {
    let world = world_with_hooks().await;
    let before = world.db.back_up().await;
    world.cross_boundary().await;
    let started = world.db.back_up().await;
    world.assert_purged(&world.delete().await.succeeded()).await;
    world.db.restore(&before).await;
    world.decide(&["ledger", "revoke", "1", "--yes"]).await.succeeded();
    world.db.restore(&started).await;

    let _worker = world.serve_all().await;
    world.reaches("cancelled").await;
    assert_eq!(world.standing("1").await, "active");
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_recovered_request_that_is_due_waits_for_an_operator_also_if_it_was_made_in_sql() {
    let mut world = world_with_hooks().await;
    world.config.limits += "grace_period = '0s'";
    world.run(&["migrate"]).await.succeeded();
    let backup = world.db.back_up().await;
    world.db.run("SELECT tenant_purge.request('1', 'closed', 'user 1')").await;
    let verifier = world.serve("verifier").await;
    world.reaches("scheduled").await;
    verifier.stop().await.succeeded();
    world.db.restore(&backup).await;

    let worker = world.serve_all().await;
    world.db.until(UNCONFIRMED).await;
    assert!(world.status().await["waiting"].as_str().unwrap().contains("a cancel may have been lost"));
    assert_eq!(world.db.count("contacts").await, 20);
    worker.stop().await.succeeded();
    assert_eq!(world.run(&["reapply", "--apply"]).await.succeeded()["outcome"], "reapplied");
    world.assert_purged(&world.status().await).await;
}

#[tokio::test]
async fn a_recovered_request_with_no_fingerprint_needs_its_tenant_named_and_revoke_cancels_it() {
    let world = crm(Queue::InProcess).await;
    std::fs::write(world.path("purge.toml"), world.config_text().replace("['created_at']", "[]")).unwrap();
    let run =
        async |call: &str| world.start_raw(&format!("{call} --json").split(' ').collect::<Vec<_>>()).finish().await;
    run("migrate").await.succeeded();
    let backup = world.db.back_up().await;
    run("request 1 --yes --reason test").await.succeeded();
    world.db.restore(&backup).await;

    let _worker = world.start_raw(&["serve"]);
    world.db.until(UNCONFIRMED).await;
    assert_eq!(run("reapply --apply").await.exited(1)["outcome"], "ambiguous");
    run("ledger revoke 1 --yes --reason test").await.succeeded();
    assert_eq!(run("status 1").await.succeeded()["state"], "cancelled");
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_pause_outlives_a_restore_and_so_does_its_end() {
    let world = crm(Queue::InProcess).await;
    world.request().await;
    let before_the_pause = world.db.back_up().await;
    world.decide(&["pause"]).await.succeeded();
    let during_the_pause = world.db.back_up().await;
    world.db.restore(&before_the_pause).await;

    let worker = world.serve_all().await;
    world.db.until("SELECT FROM tenant_purge.requests WHERE waiting LIKE 'all removal is paused%'").await;
    worker.stop().await.succeeded();
    world.db.assert_untouched().await;

    world.decide(&["resume"]).await.succeeded();
    world.db.restore(&during_the_pause).await;
    let _worker = world.serve_all().await;
    world.assert_purged(&world.reaches("completed").await).await;
}

//! Nothing is removed without the authority of an executing request and its current job.

use super::crm;
use crate::support::bucket::Bucket;
use crate::support::process::assert_failed;
use crate::support::{Database, QUEUES, Queue, World};

#[tokio::test]
async fn a_worker_with_an_older_configuration_completes_nothing() {
    for queue in QUEUES {
        let mut world = crm(queue).await;
        let bucket = Bucket::new().await;
        bucket.put("w/1/logo").await;
        let older = world.config.clone();
        world.config.others = bucket.section();
        world.cross_boundary().await;

        let newer = std::mem::replace(&mut world.config, older.clone());
        let old_worker = world.serve_all().await;
        old_worker.logs("handing a message back").await;
        world.db.assert_untouched().await;
        old_worker.stop().await.succeeded();

        world.config.limits += "rollout = '1s'";
        assert_eq!(world.blocks("differs from the job's plan in the participants").await["failure"]["attempts"], 0);
        world.db.assert_untouched().await;

        // During a rollout, the worker that agrees with the plan does all of the work.
        world.config = older;
        let _old_worker = world.serve("participant,verifier").await;
        world.config = newer;
        world.assert_purged(&world.retry().await.succeeded()).await;
        assert!(bucket.contents().await.is_empty());
    }
}

#[tokio::test]
async fn a_copy_of_the_database_removes_nothing() {
    for queue in QUEUES {
        let mut world = crm(queue).await;
        world.cross_boundary().await;
        let copy = world.db.copy().await;
        let original = std::mem::replace(&mut world.db, copy);
        for command in [
            &["serve"][..],
            &["migrate"],
            &["delete", "2", "--yes", "--reason", "x"],
            &["request", "2", "--yes", "--reason", "x"],
        ] {
            world.run(command).await.refused("looks like a copy");
        }
        world.refuses("looks like a copy").await;

        world.decide(&["adopt", "--as", "copy"]).await.refused("needs another `deployment`");
        let production = world.config.clone();
        world.config.deployment += "-staging";
        world.decide(&["adopt", "--as", "copy"]).await.refused("a ledger of its own");
        world.config.ledger = "staging-ledger".into();
        assert_eq!(world.decide(&["adopt", "--as", "copy"]).await.succeeded()["voided"], 1);
        world.serve_all().await.stop().await.succeeded();
        assert_eq!(world.status().await["state"], "cancelled");
        world.db.assert_untouched().await;
        original.assert_untouched().await;
        world.purges_cleanly().await;

        world.db = original;
        world.decide(&["adopt", "--as", "copy"]).await.refused("this is the original");
        world.config = production;
        assert_eq!(world.ledger_kinds(), ["requested"]);
        world.purges_cleanly().await;
    }
}

#[tokio::test]
async fn a_restored_database_continues_its_purge_once_it_is_adopted() {
    let mut world = crm(Queue::InProcess).await;
    world.cross_boundary().await;
    world.db.run("UPDATE tenant_purge.identity SET system_identifier = 1").await;
    world.refuses("on another server").await;
    world.db = world.db.copy().await;
    world.decide(&["adopt", "--as", "original"]).await.succeeded();
    world.purges_cleanly().await;
}

#[tokio::test]
async fn a_running_worker_stops_removing_when_it_finds_itself_on_a_copy() {
    let world = crm(Queue::InProcess).await;
    world.cross_boundary().await;
    let lanes = world
        .db
        .begin("SELECT FROM tenant_purge.lanes FOR UPDATE; UPDATE tenant_purge.identity SET system_identifier = 1")
        .await;
    let worker = world.serve_all().await;
    world.db.until_blocked().await;
    lanes.commit().await;
    worker.logs("looks like a copy").await;
    worker.stop().await.succeeded();
    world.db.assert_untouched().await;
    assert_eq!(world.ledger_kinds(), ["requested"]);
}

#[tokio::test]
async fn an_adopted_copy_cannot_reach_into_productions_other_database() {
    let mut world = crm(Queue::InProcess).await;
    let billing = Database::new("CREATE TABLE invoices (tenant int)", "INSERT INTO invoices VALUES (:w)").await;
    world.add_database("billing", &billing, "tables.invoices.column = 'tenant'");
    world.run(&["migrate"]).await.succeeded();
    world.db = world.db.copy().await;
    world.config.deployment += "-staging";
    world.config.ledger = "staging-ledger".into();
    world.decide(&["adopt", "--as", "copy"]).await.refused("this is the original");
    world.refuses("looks like a copy").await;
    billing.assert_untouched().await;
}

#[tokio::test]
async fn a_ledger_with_another_mark_or_none_is_an_error() {
    let mut world = crm(Queue::InProcess).await;
    std::fs::create_dir(world.path("theirs")).unwrap();
    std::fs::write(world.path("theirs/deployment.json"), r#"{"version":1,"deployment":"other"}"#).unwrap();
    world.config.ledger = "theirs".into();
    world.refuses("belongs to the deployment `other`").await;
    world.config.ledger = "ledger".into();
    world.run(&["migrate"]).await.succeeded();
    world.config.ledger = "mistyped".into();
    world.refuses("has no deployment.json").await;
    world.run(&["migrate"]).await.refused("has no deployment.json");
}

#[tokio::test]
async fn the_boundary_runs_on_deleting_and_a_later_cancel_fails() {
    let mut world = crm(Queue::InProcess).await;
    world.config.tenants = "on_deleting = \"UPDATE workspaces SET name = 'closed' WHERE id = $1\"".into();
    world.run(&["migrate"]).await.succeeded();
    let watcher = world.serve("watcher").await;
    assert_eq!(world.decide(&["request", "1", "--yes"]).await.succeeded()["state"], "scheduled");
    assert_eq!(world.standing("1").await, "scheduled");
    assert_eq!(world.decide(&["cancel", "1"]).await.succeeded()["state"], "cancelled");
    assert_eq!(world.standing("1").await, "active");
    world.db.assert_untouched().await;

    world.request().await;
    world.reaches("executing").await;
    assert_eq!(world.db.texts("SELECT name FROM workspaces ORDER BY id").await, ["closed", "Workspace 2"]);
    assert_eq!(world.decide(&["cancel", "1"]).await.exited(1)["state"], "executing");
    watcher.stop().await.succeeded();
    world.purges_cleanly().await;
}

async fn waits_because(world: &World, words: &str) {
    world
        .db
        .until(&format!("SELECT FROM tenant_purge.requests WHERE state = 'scheduled' AND waiting LIKE '%{words}%'"))
        .await;
    world.db.assert_neighbour_whole().await;
}

#[tokio::test]
async fn a_refused_tenant_waits_at_the_boundary() {
    let mut world = crm(Queue::InProcess).await;
    world.config.tenants = "refuse_if = { 'still visiting' = 'SELECT FROM visits WHERE workspace_id = $1' }".into();
    let run = world.delete().await;
    assert!(run.code == 1 && run.stderr.contains("still visiting"), "{run:?}");
    world.request().await;
    let _worker = world.serve_all().await;
    waits_because(&world, "still visiting").await;
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn the_rate_limit_holds_across_commands_and_watchers() {
    let mut world = crm(Queue::InProcess).await;
    world.config.limits += "purges_per_hour = 1";
    let run = world.decide(&["delete", "1", "2", "--yes"]).await;
    assert!(run.code == 1 && run.stderr.contains("the rate limit"), "{run:?}");
    world.db.assert_untouched().await;
    world.purges_cleanly().await;
    world.decide(&["request", "2", "--after", "0s", "--yes"]).await.succeeded();
    let _worker = world.serve_all().await;
    waits_because(&world, "the rate limit").await;
}

/// Changes the fingerprint of tenant 1, as if its key had been given to a new tenant.
const REPLACE_TENANT: &str = "UPDATE workspaces SET created_at = '2030-01-01' WHERE id = 1";

#[tokio::test]
async fn a_new_tenant_with_the_same_key_is_not_purged_for_the_old_ones_request() {
    let mut world = crm(Queue::InProcess).await;
    world.request().await;
    world.db.change_neighbour(REPLACE_TENANT).await;
    let worker = world.serve_all().await;
    waits_because(&world, "fingerprint").await;
    worker.stop().await;

    let mut world = crm(Queue::InProcess).await;
    world.cross_boundary().await;
    world.db.change_neighbour(REPLACE_TENANT).await;
    assert_failed(&world.delete().await.exited(1), "fingerprint (created_at) differs");
    world.db.assert_untouched().await;
    assert_eq!(world.decide(&["cancel", "1"]).await.succeeded()["state"], "cancelled");
    assert_eq!(world.standing("1").await, "active");
    assert_eq!(world.delete().await.succeeded()["removed"]["app"]["notes"], 30, "it can be purged in its own right");
}

#[tokio::test]
async fn a_worker_that_wakes_after_the_purge_removes_nothing_of_a_successor() {
    let mut world = crm(Queue::InProcess).await;
    world.config.limits += "lease = '1s'";
    world.cross_boundary().await;
    let verifier = world.serve("verifier").await;
    world.db.until("SELECT FROM tenant_purge.lanes WHERE step = 'remove:app'").await;
    verifier.stop().await;
    // Freeze the worker while it reads the catalog, which is after it has checked its authority and before its batch.
    // It also reads the catalog as it starts, so its lane is kept from it until then.
    let lane = world.db.begin("SELECT FROM tenant_purge.lanes FOR UPDATE").await;
    let frozen = world.serve("participant").await;
    let catalog = world.db.begin("LOCK pg_catalog.pg_depend").await;
    lane.commit().await;
    let is_here = "database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    world
        .db
        .until(&format!("SELECT FROM pg_locks WHERE relation = 'pg_depend'::regclass AND NOT granted AND {is_here}"))
        .await;
    frozen.signal("STOP");
    catalog.commit().await;
    world.purges_cleanly().await;

    world.db.change_neighbour("INSERT INTO workspaces VALUES (1, 'Successor'); INSERT INTO visits VALUES (1)").await;
    frozen.signal("CONT");
    frozen.stop().await.succeeded();
    world.db.assert_only_neighbour().await;
    assert_eq!(world.standing("1").await, "active");
}

#[tokio::test]
async fn an_on_deleting_that_changes_the_fingerprint_does_not_cross_the_boundary() {
    let mut world = crm(Queue::InProcess).await;
    world.config.tenants = "on_deleting = 'UPDATE workspaces SET created_at = now()'".into();
    world.refuses("`on_deleting` must use $1").await;
    world.config.tenants = "on_deleting = 'UPDATE workspaces SET created_at = now() WHERE id = $1'".into();
    assert!(world.delete().await.exited(1)["waiting"].as_str().unwrap().contains("changes the fingerprint"));
    world.db.assert_untouched().await;
}

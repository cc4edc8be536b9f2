//! After a restore, a deleted tenant stays locked out, and `reapply` purges it again.

use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::support::api::{Api, metric};
use crate::support::bucket::Bucket;
use crate::support::stub::Stub;
use crate::support::{QUEUES, Queue, Run, World};
use crate::workflow::crm;

fn outcomes(run: &Run) -> Vec<String> {
    run.lines()
        .iter()
        .map(|report| format!("{} {}", report["tenant"].as_str().unwrap(), report["outcome"].as_str().unwrap()))
        .collect()
}

/// Returns the tenant's standing, and asserts that the command and the SQL function agree on it.
async fn checked_standing(world: &World, tenant: &str) -> Value {
    let standing = world.standing(tenant).await;
    assert_eq!(
        standing,
        world.db.texts(&format!("SELECT tenant_purge.standing('{tenant}')")).await[0],
        "tenant {tenant}"
    );
    standing
}

/// Reads the state that a dry run must leave unchanged.
async fn writable_state(world: &World) -> (Vec<String>, Vec<Value>) {
    let sql = "SELECT concat((SELECT count(*) FROM tenant_purge.events), '/', (SELECT count(*) FROM tenant_purge.entries), '/', (SELECT last_value FROM keys))";
    (world.db.texts(sql).await, world.ledger())
}

#[tokio::test]
async fn a_restored_tenant_is_refused_at_once_and_purged_again_and_a_new_one_with_an_old_key_is_not() {
    for queue in QUEUES {
        let mut world = crm(queue).await;
        let notices = Stub::new(|_, _| Some(().into_response())).await;
        world.config.others = format!("[notices]\nurl = '{}'\nsecret = 'a secret'", notices.url);
        world.config.limits += "purges_per_hour = 3";
        world.db.run("CREATE SEQUENCE keys START 3 OWNED BY workspaces.id").await;
        world.run(&["migrate"]).await.succeeded();
        let token = world.token("gate", "standing").await;
        let backup = world.db.back_up().await;
        let sign_up = "INSERT INTO workspaces VALUES (nextval('keys')); INSERT INTO visits VALUES (currval('keys'))";
        world.db.run(&format!("{sign_up}; {sign_up}")).await;
        world.decide(&["delete", "1", "3", "4", "--yes"]).await.succeeded();

        world.db.restore(&backup).await;
        world.db.change_neighbour(sign_up).await;
        assert_eq!(
            [world.standing("1").await, world.standing("3").await, world.standing("4").await],
            ["deleted", "active", "deleted"]
        );
        let before = writable_state(&world).await;
        let dry_run = world.run(&["reapply"]).await;
        assert_eq!(
            (dry_run.code, outcomes(&dry_run)),
            (1, ["1 back", "3 different_tenant", "4 still_deleted"].map(String::from).into())
        );
        assert_eq!(writable_state(&world).await, before);
        world.db.assert_untouched().await;

        let mut worker = world.serve_all().await;
        let serving = worker.ready().await;
        world.db.until("SELECT FROM tenant_purge.restored WHERE NOT EXISTS (SELECT FROM tenant_purge.owed)").await;
        assert_eq!(metric(&serving, "tenant_purge_restored_tenants").await, 1);
        assert!(
            notices
                .calls("/")
                .iter()
                .any(|call| call.json()["type"] == "tenant.restored" && call.json()["data"]["tenant"] == "1")
        );
        assert_eq!(
            [
                checked_standing(&world, "001").await,
                checked_standing(&world, "2").await,
                checked_standing(&world, "3").await
            ],
            ["deleted", "active", "active"]
        );
        assert_eq!(Api::new(&serving, &token).get("/v1/tenants/1/standing").await.1["standing"], "deleted");

        let applied = world.run(&["reapply", "--apply"]).await;
        assert_eq!(
            (applied.code, outcomes(&applied)),
            (0, ["1 reapplied", "3 different_tenant", "4 still_deleted"].map(String::from).into())
        );
        world.assert_purged(&world.reaches("completed").await).await;
        assert_eq!(world.db.texts("SELECT nextval('keys')::text").await, ["5"]);
        assert_eq!(metric(&serving, "tenant_purge_restored_tenants").await, 0);
        assert_eq!(
            outcomes(&world.run(&["reapply", "--tenant", "1", "--tenant", "2"]).await),
            ["1 still_deleted", "2 no_entry"]
        );
        world.decide(&["delete", "3", "--yes"]).await.succeeded();
    }
}

#[tokio::test]
async fn a_running_watcher_notices_a_restore_by_itself() {
    let world = crm(Queue::RabbitMq).await;
    world.run(&["migrate"]).await.succeeded();
    let backup = world.db.back_up().await;
    let _worker = world.serve_all().await;
    world.purges_cleanly().await;
    world.db.restore(&backup).await;
    world
        .db
        .until("SELECT WHERE tenant_purge.standing('1') = 'deleted' AND EXISTS (SELECT FROM tenant_purge.restored)")
        .await;
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_restore_from_before_the_first_migrate_or_from_the_middle_of_a_purge_ends_purged() {
    let world = crm(Queue::InProcess).await;
    let early = world.db.back_up().await;
    let closed = world.db.block_wait_triggers().await;
    let purge = world.start_delete();
    world.db.until_blocked().await;
    let middle = world.db.back_up().await;
    closed.commit().await;
    purge.finish().await.succeeded();
    for (backup, standing, outcome) in [(middle, "deleting", "1 already_deleting"), (early, "deleted", "1 reapplied")] {
        world.db.restore(&backup).await;
        assert_eq!(world.standing("1").await, standing);
        assert_eq!(outcomes(&world.run(&["reapply", "--apply"]).await), [outcome]);
        world.assert_purged(&world.status().await).await;
    }
}

#[tokio::test]
async fn an_unreadable_entry_or_ledger_is_never_taken_for_none_and_stops_no_other_tenant() {
    let mut world = crm(Queue::InProcess).await;
    world.db.change_neighbour("INSERT INTO workspaces VALUES (3)").await;
    world.run(&["migrate"]).await.succeeded();
    let backup = world.db.back_up().await;
    world.decide(&["delete", "1", "3", "--yes"]).await.succeeded();
    world.db.restore(&backup).await;
    let folder =
        std::fs::read_dir(world.path("ledger/tenants")).unwrap().map(|folder| folder.unwrap().path()).max().unwrap();
    std::fs::write(folder.join("later.revoked.json"), "{ \"version\": 3 }").unwrap();
    world.run(&["standing", "3"]).await.refused("format 3, from a newer release");
    world.run(&["ledger", "list"]).await.exited(1);
    let run = world.run(&["reapply", "--apply"]).await;
    assert_eq!((run.code, outcomes(&run)), (1, vec!["1 reapplied".into(), "3 unreadable".into()]));
    world.db.assert_only_neighbour().await;

    std::fs::rename(world.path("ledger"), world.path("elsewhere")).unwrap();
    world.run(&["reapply"]).await.refused("has no deployment.json");
    world.run(&["standing", "2"]).await.refused("has no deployment.json");
    assert_eq!(checked_standing(&world, "1").await, "deleted");
}

#[tokio::test]
async fn a_bucket_that_is_restored_alone_is_purged_again() {
    let mut world = crm(Queue::InProcess).await;
    let bucket = Bucket::new().await;
    bucket.put("w/2/logo").await;
    let expected = bucket.contents().await;
    world.config.others = bucket.section();
    world.config.ledger = format!("s3://{}/ledger", Bucket::new().await.name);
    world.purges_cleanly().await;
    bucket.put("w/1/logo").await;
    assert_eq!(world.run(&["reapply"]).await.exited(1)["detail"], "1 in files/versions");
    assert_eq!(world.run(&["reapply", "--apply"]).await.succeeded()["outcome"], "reapplied");
    assert_eq!(bucket.contents().await, expected);
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn an_upload_that_lands_after_completion_is_purged_under_a_new_request() {
    let mut world = crm(Queue::RabbitMq).await;
    let bucket = Bucket::new().await;
    bucket.put("w/2/logo").await;
    let expected = bucket.contents().await;
    world.config.others = bucket.section();
    world.config.limits += "recounts = ['1s']";
    world.purges_cleanly().await;
    bucket.put("w/1/late").await;
    let _worker = world.serve_all().await;
    world.db.until("SELECT FROM tenant_purge.events WHERE kind = 'recounted'").await;
    let status = world.status().await;
    assert_eq!(
        [&status["requested_by"], &status["removed"]],
        [&json!("the watcher"), &json!({ "files": { "versions": 1 } })]
    );
    assert_eq!(bucket.contents().await, expected);
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn a_revoked_deletion_lets_the_restored_tenant_live() {
    let world = crm(Queue::InProcess).await;
    world.request().await;
    let backup = world.db.back_up().await;
    world.purges_cleanly().await;
    world.db.restore(&backup).await;
    world.decide(&["ledger", "revoke", "2"]).await.refused("no deletion of tenant 2");
    world.decide(&["ledger", "revoke", "1", "--yes"]).await.succeeded();
    let kinds: Vec<Value> =
        world.run(&["ledger", "show", "1"]).await.lines().iter().map(|entry| entry["kind"].clone()).collect();
    assert_eq!(kinds, ["requested", "intent", "completed", "revoked"]);
    assert_eq!(checked_standing(&world, "1").await, "active");

    // A second restore brings back the due request, but the revocation still keeps the tenant from being purged.
    world.db.restore(&backup).await;
    assert_eq!(world.run(&["reapply", "--apply"]).await.succeeded()["outcome"], "no_entry");
    let _worker = world.serve_all().await;
    world.reaches("cancelled").await;
    assert_eq!(checked_standing(&world, "1").await, "active");
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn without_a_fingerprint_the_operator_must_name_the_tenant() {
    let world = crm(Queue::InProcess).await;
    std::fs::write(world.path("purge.toml"), world.config_text().replace("['created_at']", "[]")).unwrap();
    let run = async |args: &str| world.start_raw(&args.split(' ').chain(["--json"]).collect::<Vec<_>>()).finish().await;
    let backup = world.db.back_up().await;
    run("delete 1 --yes --reason x").await.succeeded();
    world.db.run("INSERT INTO workspaces VALUES (1, 'Successor')").await;
    assert_eq!(checked_standing(&world, "1").await, "active");
    world.db.restore(&backup).await;
    assert_eq!(run("reapply --apply").await.exited(1)["outcome"], "ambiguous");
    world.db.assert_untouched().await;
    assert_eq!(run("reapply --apply --tenant 1").await.succeeded()["outcome"], "reapplied");
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn the_watcher_writes_an_entry_again_that_the_ledger_has_lost() {
    let world = crm(Queue::InProcess).await;
    world.purges_cleanly().await;
    let entries = world.ledger();
    std::fs::remove_dir_all(world.path("ledger/tenants")).unwrap();
    let _watcher = world.serve("watcher").await;
    let listed = async || (world.run(&["ledger", "list"]).await.lines() == entries).then_some(());
    crate::support::eventually("the entries", listed).await;
}

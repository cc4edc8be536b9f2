//! Workers that have read the catalog for an earlier purge, and have not been told that it has changed since.

use super::by_column;
use crate::support::bucket::Bucket;
use crate::support::{Process, Queue, World};
use crate::workflow::NO_TIMEOUTS;

/// Starts a worker for each set of roles, and has them purge a few tenants, which each have these `rows`.
async fn workers_that_have_purged(world: &World, roles: &[&str], rows: &str) -> Vec<Process> {
    world.run(&["migrate"]).await.succeeded();
    let mut workers = Vec::new();
    for roles in roles {
        workers.push(world.serve(roles).await);
    }
    for tenant in ["3", "4", "5"] {
        world.db.run(&format!("INSERT INTO workspaces VALUES ({tenant}); {}", rows.replace(":w", tenant))).await;
        assert_eq!(purge(world, tenant).await, "completed");
    }
    workers
}

/// Leaves the work to the workers, and returns how it ends.
async fn purge(world: &World, tenant: &str) -> String {
    world.decide(&["request", tenant, "--after", "0s", "--yes"]).await.succeeded();
    let state = format!(
        "SELECT state FROM tenant_purge.requests WHERE tenant = '{tenant}' AND state IN ('completed', 'failed')"
    );
    world.db.until(&state).await;
    world.db.texts(&state).await.remove(0)
}

#[tokio::test]
async fn an_object_stays_for_a_table_or_column_that_is_newer_than_the_worker() {
    let changes = [
        "CREATE TABLE uploads_2027 (workspace_id bigint, key text); INSERT INTO uploads_2027 VALUES (2, 'shared')",
        "DROP TABLE uploads_2025; INSERT INTO uploads_2026 VALUES (2, 'shared')",
        "ALTER TABLE archive DETACH PARTITION uploads_old; INSERT INTO uploads_old VALUES (2, 'shared')",
    ];
    for change in changes {
        let bucket = Bucket::new().await;
        bucket.put("shared").await;
        let expected = bucket.contents().await;
        let rule = "{ column = 'workspace_id', objects = [{ store = 'files', key = 'key' }] }";
        let mut world = World::new(
            "CREATE TABLE uploads_2025 (workspace_id bigint, key text); CREATE TABLE uploads_2026 (LIKE uploads_2025);
             CREATE TABLE archive (LIKE uploads_2025) PARTITION BY LIST (key); CREATE TABLE uploads_old PARTITION OF archive DEFAULT",
            "INSERT INTO uploads_2026 VALUES (:w, CASE :w WHEN 1 THEN 'shared' END)",
            &format!("'uploads_*' = {rule}\narchive = {rule}"),
        )
        .await
        .on(Queue::RabbitMq);
        world.config.others = bucket.section();
        bucket.put_all(["own-3", "own-4", "own-5"].map(String::from)).await;
        let roles = ["participant:files", "watcher,participant:app,verifier,failure"];
        let _workers = workers_that_have_purged(&world, &roles, "INSERT INTO uploads_2026 VALUES (:w, 'own-:w')").await;

        world.db.change_neighbour(change).await;
        assert_eq!(purge(&world, "1").await, "completed", "{change}");
        assert_eq!(bucket.contents().await, expected, "{change}");
        world.db.assert_only_neighbour().await;
    }
}

#[tokio::test]
async fn a_partition_that_is_newer_than_the_workers_is_emptied_in_the_first_round() {
    let mut world = World::new(
        "CREATE TABLE events (workspace_id bigint, year int) PARTITION BY LIST (year);
         CREATE TABLE events_2026 PARTITION OF events FOR VALUES IN (2026)",
        "INSERT INTO events VALUES (:w, 2026)",
        &by_column("events"),
    )
    .await
    .on(Queue::RabbitMq);
    world.config.limits = "batch_rows = 100\nrounds = 1".into();
    let roles = ["participant", "participant", "participant", "watcher,verifier,failure"];
    let rows = "INSERT INTO events SELECT :w, 2026 FROM generate_series(1, 500)";
    let _workers = workers_that_have_purged(&world, &roles, rows).await;

    let partition = "CREATE TABLE events_2027 PARTITION OF events FOR VALUES IN (2027);
                     INSERT INTO events SELECT 1, 2027 FROM generate_series(1, 3000)";
    world.db.run(partition).await;
    assert_eq!(purge(&world, "1").await, "completed");
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn a_large_object_stays_for_a_column_that_changes_during_the_purge() {
    let mut world = World::new(
        "CREATE TABLE files (workspace_id bigint, body oid); CREATE TABLE templates (body int);
         CREATE TRIGGER gate AFTER DELETE ON files FOR EACH STATEMENT EXECUTE FUNCTION harness.wait()",
        "INSERT INTO files SELECT :w, lo_create(:w * 1000 + n) FROM generate_series(1, 20) n; INSERT INTO templates SELECT 1001 WHERE :w = 2",
        &(by_column("files") + "templates = { keep = 'shared' }"),
    )
    .await;
    (world.config.app, world.config.limits) = (NO_TIMEOUTS.into(), "batch_rows = 5\nlanes = 1".into());
    let (gate, purge) = (world.db.block_wait_triggers().await, world.start_delete());
    world.db.until_blocked().await;
    world.db.run("ALTER TABLE templates ALTER body TYPE oid").await;
    gate.commit().await;
    purge.finish().await.succeeded();
    assert_eq!(world.db.texts("SELECT oid::text FROM pg_largeobject_metadata WHERE oid < 2000").await, ["1001"]);
    world.db.assert_only_neighbour().await;
}

//! Lanes, and the rests between batches.

use serde_json::Value;

use super::by_column;
use crate::support::{Queue, World, eventually};
use crate::workflow::NO_TIMEOUTS;

/// Two tables with this many rows for each tenant. A DELETE on either waits for as long as the test's gate is closed.
pub async fn two_tables(rows: usize) -> World {
    let mut world = World::new(
        "CREATE TABLE clicks (workspace_id bigint, n int); CREATE TABLE views (workspace_id bigint, n int);
         CREATE TRIGGER gate AFTER DELETE ON clicks FOR EACH STATEMENT EXECUTE FUNCTION harness.wait();
         CREATE TRIGGER gate AFTER DELETE ON views FOR EACH STATEMENT EXECUTE FUNCTION harness.wait();",
        &format!(
            "INSERT INTO clicks SELECT :w, n FROM generate_series(1, {rows}) n;
             INSERT INTO views SELECT :w, n FROM generate_series(1, {rows}) n"
        ),
        &by_column("clicks views"),
    )
    .await;
    world.db.run("ANALYZE").await;
    world.config.app = NO_TIMEOUTS.into();
    world
}

async fn slowed_by(world: &World, words: &str) -> Value {
    let is_slowed = |status: &Value| status["slowed"].as_str().is_some_and(|why| why.contains(words));
    eventually(words, async || Some(world.status().await).filter(is_slowed)).await
}

#[tokio::test]
async fn tables_that_do_not_depend_on_each_other_are_deleted_in_parallel() {
    let mut world = two_tables(150).await.on(Queue::RabbitMq);
    world.config.limits = "batch_rows = 100\nlanes = 2".into();
    let (gate, purge) = (world.db.block_wait_triggers().await, world.start_delete());
    let is_waiting_at_gate = |table| {
        format!(
            "EXISTS (SELECT FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE relation = '{table}'::regclass AND wait_event = 'advisory')"
        )
    };
    world.db.until(&format!("SELECT WHERE {} AND {}", is_waiting_at_gate("clicks"), is_waiting_at_gate("views"))).await;
    gate.commit().await;
    world.assert_purged(&purge.finish().await.succeeded()).await;
}

#[tokio::test]
async fn a_large_table_is_divided_among_as_many_lanes_as_are_configured() {
    for lanes in [1, 2] {
        // Tenant 1 is dense, and all of it lies in the last half of the table.
        let mut world = World::new(
            "CREATE TABLE clicks (workspace_id bigint, n int)",
            "INSERT INTO clicks SELECT :w, n FROM generate_series(1, :w * 5000) n",
            &by_column("clicks"),
        )
        .await;
        world.config.limits = format!("batch_rows = 250\nlanes = {lanes}");
        world.run(&["migrate"]).await.succeeded();
        world
            .db
            .run(
                "ANALYZE; CREATE TABLE tenant_purge.created_lanes (lane int);
                 CREATE FUNCTION harness.note() RETURNS trigger LANGUAGE plpgsql AS
                 $$ BEGIN INSERT INTO tenant_purge.created_lanes VALUES (NEW.lane); RETURN NULL; END $$;
                 CREATE TRIGGER note AFTER INSERT ON tenant_purge.lanes FOR EACH ROW EXECUTE FUNCTION harness.note()",
            )
            .await;
        world.purges_cleanly().await;
        assert_eq!(world.db.count("tenant_purge.created_lanes WHERE lane > 0").await, lanes);
        assert_eq!(world.db.count(&format!("tenant_purge.created_lanes WHERE lane > {lanes}")).await, 0);
        assert_eq!(world.db.count("tenant_purge.events WHERE kind = 'verified'").await, 1);
    }
}

#[tokio::test]
async fn one_lane_verifies_a_large_tenant_without_parallel_workers() {
    // A count that may use parallel workers finds the neighbour's row, and so fails the purge.
    let may_use_parallel_workers =
        "current_setting('transaction_read_only')::bool AND current_setting('max_parallel_workers_per_gather') <> '0'";
    let mut world = World::new(
        "CREATE TABLE clicks (workspace_id bigint); CREATE TABLE views (workspace_id bigint)",
        "INSERT INTO clicks SELECT :w FROM generate_series(1, CASE :w WHEN 1 THEN 100001 ELSE 1 END); INSERT INTO views VALUES (:w)",
        &format!("{}views = {{ match = \"workspace_id = $1 OR ({may_use_parallel_workers})\" }}", by_column("clicks")),
    )
    .await;
    world.config.limits = "lanes = 1".into();
    world.purges_cleanly().await;
}

#[tokio::test]
async fn a_rate_limited_purge_shows_its_rate_and_time_left_and_does_not_starve_a_small_one() {
    let mut world = two_tables(5000).await.on(Queue::RabbitMq);
    world.config.limits = "rows_per_second = 20".into();
    world.db.run("INSERT INTO workspaces VALUES (3); INSERT INTO clicks VALUES (3)").await;
    world.request().await;
    let worker = world.serve_all().await;
    slowed_by(&world, "the cap of 20 rows a second").await;
    let status =
        eventually("a rate", async || Some(world.status().await).filter(|status| status["rate"].is_u64())).await;
    assert!(status["seconds_left"].is_u64(), "{status}");
    world.decide(&["request", "3", "--after", "0s", "--yes"]).await.succeeded();
    world.db.until("SELECT FROM tenant_purge.requests WHERE tenant = '3' AND state = 'completed'").await;
    worker.stop().await.succeeded();
    // Each deleted row was counted against the rate limit, and only the last batches can be ahead of the clock.
    let within_limit = "tenant_purge.requests, tenant_purge.pace WHERE tenant = '1' AND state = 'executing'
                AND (SELECT sum(removed) FROM tenant_purge.tallies) <= 20 * extract(epoch FROM spent_until - started_at)
                AND spent_until < clock_timestamp() + '2 s'";
    assert_eq!(world.db.count(within_limit).await, 1);
    world.config.limits.clear();
    world.purges_cleanly().await;
}

/// Records, in `tenant_purge.rests`, each reason that a lane gives for pausing between batches.
async fn record_rests(world: &World) {
    world.run(&["migrate"]).await.succeeded();
    world
        .db
        .run(
            "CREATE TABLE tenant_purge.rests (why text);
             CREATE FUNCTION harness.note() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN INSERT INTO tenant_purge.rests VALUES (NEW.progress #>> '{pace, slowed}'); RETURN NULL; END $$;
             CREATE TRIGGER note AFTER UPDATE ON tenant_purge.lanes FOR EACH ROW EXECUTE FUNCTION harness.note()",
        )
        .await;
}

#[tokio::test]
async fn it_rests_after_a_batch_that_kept_the_application_waiting() {
    let mut world = two_tables(500).await;
    world.config.limits = "batch_rows = 100\nlanes = 1".into();
    record_rests(&world).await;
    let (gate, purge) = (world.db.block_wait_triggers().await, world.start_delete());
    world.db.until_blocked().await;
    let application =
        world.db.run("SELECT FROM clicks WHERE xmax <> 0 FOR UPDATE; SELECT FROM views WHERE xmax <> 0 FOR UPDATE");
    let open_the_gate = async {
        world
            .db
            .until("SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'")
            .await;
        gate.commit().await;
    };
    tokio::join!(application, open_the_gate);
    world.assert_purged(&purge.finish().await.succeeded()).await;
    assert!(world.db.count("tenant_purge.rests WHERE why LIKE '%waited for its locks'").await > 0);
}

/// A real standby would slow every other test's purge, so the view that reports on it is shadowed here.
#[tokio::test]
async fn it_rests_while_a_replica_lags_unless_that_is_delayed_on_purpose_or_replays_nothing() {
    let senders = [
        ("'standby', '0/1', '300 ms'", true),
        ("'standby', '0/1', '1 hour'", false),
        ("'pg_receivewal', NULL, '300 ms'", false),
        ("'walproposer', '0/1', '300 ms'", false),
    ];
    for (sender, rests) in senders {
        let mut world = two_tables(150).await;
        let view = format!(
            "CREATE VIEW harness.pg_stat_replication AS
             SELECT application_name, lsn::pg_lsn AS replay_lsn, lag::interval AS replay_lag
             FROM (VALUES ({sender})) AS sender(application_name, lsn, lag)"
        );
        world.db.run(&view).await;
        world.config.app = "settings = { search_path = 'harness, pg_catalog' }".into();
        world.config.limits = "batch_rows = 100\nreplica_lag = '200ms'".into();
        record_rests(&world).await;
        world.purges_cleanly().await;
        assert_eq!(world.db.count("tenant_purge.rests WHERE why LIKE 'a replica is 0.3 s behind%'").await > 0, rests);
        assert_eq!(world.db.count("tenant_purge.rests WHERE why IS NOT NULL").await > 0, rests);
    }
}

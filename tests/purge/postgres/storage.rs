//! Tables that extensions store in ways that can hide rows from our statements. The extensions' catalogs are imitated.

use super::by_column;
use crate::support::World;
use crate::workflow::NO_TIMEOUTS;

/// `metrics` is a hypertable with one chunk. As in TimescaleDB, the chunk inherits, and has a copy of each key.
const TIMESCALE: &str = "
    CREATE TABLE devices (id int PRIMARY KEY, workspace_id bigint);
    CREATE TABLE metrics (workspace_id bigint, device_id int REFERENCES devices ON DELETE CASCADE);
    CREATE SCHEMA _timescaledb_internal; CREATE SCHEMA timescaledb_information;
    CREATE TABLE _timescaledb_internal._hyper_1_1_chunk (FOREIGN KEY (device_id) REFERENCES devices ON DELETE CASCADE) INHERITS (metrics);
    CREATE TABLE _timescaledb_internal._materialized_hypertable_2 ();
    CREATE TABLE harness.compressed (chunk name);
    CREATE VIEW timescaledb_information.chunks AS
        SELECT '_timescaledb_internal'::name AS chunk_schema, '_hyper_1_1_chunk'::name AS chunk_name,
               EXISTS (SELECT FROM harness.compressed) AS is_compressed;";
const COMPRESS: &str = "INSERT INTO harness.compressed VALUES ('_hyper_1_1_chunk')";

async fn with_hypertable(rule: &str) -> World {
    World::new(
        TIMESCALE,
        "INSERT INTO devices VALUES (:w, :w); INSERT INTO _timescaledb_internal._hyper_1_1_chunk VALUES (:w, :w)",
        &format!(
            "{}metrics = {{ {rule} }}\n'harness.compressed' = {{ keep = 'x' }}\n\
             '_timescaledb_internal._materialized*' = {{ keep = 'x' }}",
            by_column("devices")
        ),
    )
    .await
}

async fn is_refused(world: &World, words: &str) {
    let run = world.run(&["check"]).await;
    run.exited(1);
    let is_expected =
        |finding: &serde_json::Value| finding["kind"] == "storage" && finding["message"].to_string().contains(words);
    assert!(run.lines().iter().any(is_expected), "{run:?}");
    world.assert_preflight_blocks(words).await;
}

#[tokio::test]
async fn a_compressed_chunk_is_refused_if_it_has_tenant_data_or_refers_to_some() {
    for (rule, words) in [("column = 'workspace_id'", "has tenant data"), ("keep = 'x'", "refers to devices")] {
        let world = with_hypertable(rule).await;
        world.db.run(COMPRESS).await;
        is_refused(&world, &format!("metrics {words}, but has compressed TimescaleDB chunks")).await;
    }
}

#[tokio::test]
async fn a_chunk_follows_its_hypertable_whatever_pattern_matches_it() {
    let mut world = with_hypertable("column = 'workspace_id'").await;
    world.config.tables = world.config.tables.replace("._materialized*", ".*");
    assert_eq!(world.delete().await.succeeded()["removed"]["app"]["metrics"], 1);
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn a_foreign_key_to_a_hypertable_covers_its_chunks() {
    let mut world = with_hypertable("column = 'workspace_id'").await;
    // PostgreSQL itself would look for the row in the empty parent.
    let alert = "ALTER TABLE metrics ADD UNIQUE (device_id); CREATE TABLE alerts (device_id int REFERENCES metrics (device_id));
                 SET LOCAL session_replication_role = replica; INSERT INTO alerts VALUES (1)";
    world.db.change_neighbour(alert).await;
    world.config.tables += "\nalerts = { keep = 'x' }";
    world.blocks("alerts_device_id_fkey").await;
}

#[tokio::test]
async fn a_chunk_that_is_compressed_during_a_purge_stops_it() {
    let mut world = with_hypertable("column = 'workspace_id'").await;
    let slow = "CREATE TABLE clicks (workspace_id bigint, device_id int REFERENCES devices);
                INSERT INTO clicks SELECT 1, 1 FROM generate_series(1, 50);
                CREATE TRIGGER gate AFTER DELETE ON clicks FOR EACH STATEMENT EXECUTE FUNCTION harness.wait()";
    world.db.run(slow).await;
    world.config.tables += &format!("\n{}", by_column("clicks"));
    (world.config.app, world.config.limits) = (NO_TIMEOUTS.into(), "batch_rows = 10\nlanes = 1".into());
    let (gate, purge) = (world.db.block_wait_triggers().await, world.start_delete());
    world.db.until_blocked().await;
    world.db.run(COMPRESS).await;
    gate.commit().await;
    purge.finish().await.failed("has compressed TimescaleDB chunks");
    assert_eq!(world.db.count("devices").await, 2);
    world.db.assert_neighbour_whole().await;
}

#[tokio::test]
async fn citus_tables_and_other_access_methods_are_refused_unless_no_purge_reads_them() {
    let citus = "SET LOCAL allow_system_table_mods = on;
                 CREATE TABLE IF NOT EXISTS pg_catalog.pg_dist_partition (logicalrelid regclass);
                 INSERT INTO pg_dist_partition VALUES (':table')";
    let columnar = "ALTER TABLE :table SET ACCESS METHOD columnar";
    for (convert, words) in [(citus, "is managed by Citus"), (columnar, "uses the table access method columnar")] {
        let world = World::new(
            "CREATE TABLE events (workspace_id bigint); CREATE TABLE plans ();
             CREATE ACCESS METHOD columnar TYPE TABLE HANDLER heap_tableam_handler",
            "INSERT INTO events VALUES (:w)",
            &(by_column("events") + "plans = { keep = 'shared' }"),
        )
        .await;
        world.db.run(&convert.replace(":table", "plans")).await;
        world.run(&["check"]).await.succeeded();
        world.db.run(&convert.replace(":table", "events")).await;
        is_refused(&world, &format!("events has tenant data, but {words}")).await;
    }
}

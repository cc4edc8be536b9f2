//! The purge's locks never make the application's statements fail.

use super::by_column;
use crate::support::{ROLES, Role, World};

/// Deleting a contact waits while the test's gate is closed, and then updates a counter that all tenants share.
async fn with_counter(role: Role, deadlock_timeout: &str) -> World {
    let world = World::new(
        "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint); CREATE TABLE counter (n int); INSERT INTO counter VALUES (0);
         CREATE TABLE harness.waits (ms float8, is_last boolean);
         CREATE FUNCTION count_it() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             UPDATE counter SET n = n;
             INSERT INTO harness.waits SELECT setting::float8, TG_TABLE_NAME = 'workspaces' FROM pg_settings WHERE name = 'lock_timeout';
             RETURN NULL;
         END $$;
         CREATE TRIGGER a_gate AFTER DELETE ON contacts FOR EACH ROW EXECUTE FUNCTION harness.wait();
         CREATE TRIGGER count_it AFTER DELETE ON contacts FOR EACH ROW EXECUTE FUNCTION count_it();
         CREATE TRIGGER count_it AFTER DELETE ON workspaces FOR EACH ROW EXECUTE FUNCTION count_it()",
        "INSERT INTO contacts VALUES (:w, :w)",
        &(by_column("contacts") + "counter = { keep = 'shared' }\n'harness.waits' = { keep = 'what the test saw' }"),
    )
    .await;
    world.db.run(&format!("ALTER DATABASE {} SET deadlock_timeout = '{deadlock_timeout}'", world.db.name)).await;
    world.acting_as(role).await
}

const WAITS_FOR_A_ROW: &str =
    "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'";

#[tokio::test]
async fn the_purge_gives_way_to_a_writer_that_began_to_wait_first() {
    for role in ROLES {
        let world = with_counter(role, "1s").await;
        let mut writer = world.db.begin("UPDATE counter SET n = n").await;
        let (gate, purge) = (world.db.block_wait_triggers().await, world.start_delete());
        world.db.until_blocked().await;
        let open_the_gate = async {
            world.db.until(WAITS_FOR_A_ROW).await;
            gate.commit().await;
        };
        tokio::join!(writer.run("UPDATE contacts SET id = id WHERE id = 1"), open_the_gate);
        writer.commit().await;
        world.assert_purged(&purge.finish().await.succeeded()).await;
    }
}

#[tokio::test]
async fn lock_waits_follow_the_servers_deadlock_timeout_and_no_setting_lengthens_them_in_the_finalization() {
    let world = with_counter(Role::Plain, "200ms").await;
    world.purges_cleanly().await;
    assert_eq!(world.db.count("harness.waits WHERE ms BETWEEN 1 AND 50").await, 2);

    let mut world = with_counter(Role::Plain, "1min").await;
    world.config.app = "settings = { lock_timeout = '0' }".into();
    world.purges_cleanly().await;
    assert_eq!(
        world.db.count("harness.waits WHERE CASE WHEN is_last THEN ms BETWEEN 1 AND 250 ELSE ms = 0 END").await,
        2
    );
}

/// Three tables whose partitions and indexes each take about a twelfth of the server's lock table. `harness.note_locks`
/// records the most locks that any transaction holds when it calls that function.
async fn with_many_partitions() -> World {
    let schema = "
        CREATE SEQUENCE harness.most_locks MINVALUE 0;
        CREATE FUNCTION harness.locks() RETURNS bigint RETURN (SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid());
        CREATE FUNCTION harness.note_locks() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM setval('harness.most_locks', greatest(harness.locks(), last_value)) FROM harness.most_locks; RETURN NULL; END $$;
        DO $$ DECLARE t text; BEGIN
            FOREACH t IN ARRAY '{a, b, c}'::text[] LOOP
                EXECUTE format('CREATE TABLE %I (workspace_id bigint REFERENCES workspaces, n int) PARTITION BY LIST (n)', t);
                FOR i IN 1..9 LOOP EXECUTE format('CREATE INDEX ON %I (workspace_id)', t); END LOOP;
                FOR n IN 1..100 LOOP
                    EXECUTE format('CREATE TABLE %1$s_%2$s PARTITION OF %1$I FOR VALUES IN (%2$s)', t, n);
                END LOOP;
            END LOOP;
        END $$";
    let rows = ["a", "b", "c"].map(|table| format!("INSERT INTO {table} SELECT :w, generate_series(1, 100)"));
    World::new(schema, &rows.join(";"), &by_column("a b c")).await
}

#[tokio::test]
async fn no_transaction_locks_all_partitions_of_a_table_that_has_very_many() {
    let mut world = with_many_partitions().await;
    world.run(&["migrate"]).await.succeeded();
    for table in ["tallies", "requests"] {
        let note = format!(
            "CREATE TRIGGER note AFTER INSERT OR UPDATE ON tenant_purge.{table} FOR EACH ROW EXECUTE FUNCTION harness.note_locks();
             ALTER TABLE tenant_purge.{table} ENABLE ALWAYS TRIGGER note"
        );
        world.db.run(&note).await;
    }
    // A count that holds too many locks finds the neighbour's rows, and so fails the purge.
    world.config.tables = by_column("a b") + "c = { match = 'workspace_id = $1 OR (SELECT harness.locks()) > 1000' }";
    world.purges_cleanly().await;
    assert_eq!(world.db.count("harness.most_locks WHERE last_value BETWEEN 1 AND 1000").await, 1);
}

#[tokio::test]
async fn a_neighbours_row_in_the_last_of_very_many_partitions_still_blocks() {
    let mut world = with_many_partitions().await;
    world.config.tables = by_column("a b") + "c = { match = 'workspace_id = $1 AND n < 100' }";
    let blockers = world.run(&["plan", "1"]).await.exited(1)["participants"][0]["blockers"].to_string();
    assert!(blockers.contains("c has 1 row"), "{blockers}");
    world.blocks("c_workspace_id_fkey").await;
}

#[tokio::test]
async fn check_reports_when_deleting_the_tenants_row_would_overflow_the_lock_table() {
    let world = with_many_partitions().await.acting_as(Role::Plain).await;
    world.run(&["check"]).await.succeeded();
    // The server is shared, so its limit is only made to seem lower.
    let fewer_slots = "
        ALTER FUNCTION current_setting(text) RENAME TO real_setting;
        CREATE FUNCTION pg_catalog.current_setting(text) RETURNS text STABLE
        RETURN CASE $1 WHEN 'max_locks_per_transaction' THEN '10' ELSE real_setting($1) END";
    world.db.run(fewer_slots).await;
    let findings = world.run(&["check"]).await;
    findings.exited(1);
    let finding = findings.lines().into_iter().find(|finding| finding["kind"] == "locks").unwrap();
    assert!(finding["message"].to_string().contains("no row of workspaces can be deleted"), "{finding}");
    world.assert_preflight_blocks("max_locks_per_transaction").await;

    world.db.run(finding["fix"].as_str().unwrap()).await;
    world.purges_cleanly().await;
}

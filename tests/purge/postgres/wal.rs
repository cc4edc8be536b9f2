//! What a large purge does about the WAL.

use super::pacing::two_tables;
use crate::support::{Role, World};

#[tokio::test]
async fn the_wal_writer_is_woken_while_a_large_batch_runs() {
    let mut world = two_tables(150).await.acting_as(Role::Plain).await;
    world.config.limits = "batch_rows = 100".into();
    let (gate, purge) = (world.db.close_gate().await, world.start_delete());
    world.db.until_blocked().await;
    let woke = "datname = current_database() AND state = 'idle' AND query LIKE '%, pg_current_xact_id()'";
    world.db.until(&format!("SELECT FROM pg_stat_activity WHERE {woke}")).await;
    gate.commit().await;
    world.assert_purged(&purge.finish().await.succeeded()).await;
}

/// Purges, and returns each `wal_compression` under which rows went.
async fn compression(mut world: World, role: Role) -> Vec<String> {
    world
        .db
        .run(
            "CREATE TABLE harness.seen (setting text);
             CREATE FUNCTION harness.see() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS
             $$ BEGIN INSERT INTO harness.seen VALUES (current_setting('wal_compression')); RETURN NULL; END $$;
             CREATE TRIGGER see AFTER DELETE ON clicks FOR EACH STATEMENT EXECUTE FUNCTION harness.see()",
        )
        .await;
    world.config.limits = "batch_rows = 100".into();
    world.config.tables += "\n'harness.seen' = { keep = 'what the test saw' }";
    let world = world.acting_as(role).await;
    world.purges_cleanly().await;
    world.db.texts("SELECT DISTINCT setting FROM harness.seen").await
}

/// One test, since a slot belongs to the whole server.
#[tokio::test]
async fn page_images_are_compressed_only_where_nobody_has_said_otherwise_and_no_other_server_reads_them() {
    assert_eq!(compression(two_tables(150).await, Role::Superuser).await, ["lz4"]);
    assert_eq!(compression(two_tables(150).await, Role::Plain).await, ["off"]);

    let mut configured = two_tables(150).await;
    configured.config.app = "settings = { wal_compression = 'off' }".into();
    assert_eq!(compression(configured, Role::Superuser).await, ["off"]);

    let altered = two_tables(150).await;
    altered.db.run(&format!("ALTER DATABASE {} SET wal_compression = off", altered.db.name)).await;
    assert_eq!(compression(altered, Role::Superuser).await, ["off"]);

    let replicated = two_tables(150).await;
    let _slot = replicated.db.begin("SELECT pg_create_physical_replication_slot('a_standby', false, true)").await;
    assert_eq!(compression(replicated, Role::Superuser).await, ["off"]);
}

//! What a large purge does about the WAL.

use super::pacing::two_tables;
use crate::support::{Role, World};

#[tokio::test]
async fn the_wal_writer_is_woken_while_a_large_batch_runs() {
    let mut world = two_tables(150).await.acting_as(Role::Plain).await;
    world.config.limits = "batch_rows = 100".into();
    let (gate, purge) = (world.db.block_wait_triggers().await, world.start_delete());
    world.db.until_blocked().await;
    let woke = "datname = current_database() AND state = 'idle' AND query LIKE '%, pg_current_xact_id()'";
    world.db.until(&format!("SELECT FROM pg_stat_activity WHERE {woke}")).await;
    gate.commit().await;
    world.assert_purged(&purge.finish().await.succeeded()).await;
}

/// Purges, and returns each `wal_compression` under which rows were deleted.
async fn compression(mut world: World) -> Vec<String> {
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
    world.purges_cleanly().await;
    world.db.texts("SELECT DISTINCT setting FROM harness.seen").await
}

/// A standby that is built without LZ4 could not replay compressed images, and a disconnected one cannot be detected.
#[tokio::test]
async fn page_images_are_compressed_only_if_the_settings_say_so() {
    assert_eq!(compression(two_tables(150).await).await, ["off"]);

    let mut configured = two_tables(150).await;
    configured.config.app = "settings = { wal_compression = 'lz4' }".into();
    assert_eq!(compression(configured).await, ["lz4"]);
}

//! The ways in which hosted services differ from plain PostgreSQL, which these tests imitate.

use super::by_column;
use super::pacing::two_tables;
use crate::support::{Role, World};

/// Supabase allows `session_replication_role` by a hook, while the catalog says that the role may not set it.
#[tokio::test]
async fn the_right_to_skip_triggers_is_found_by_trying_it() {
    let world = World::new(
        "CREATE TABLE contacts (workspace_id bigint);
         CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no'; END $$;
         CREATE TRIGGER refuse BEFORE DELETE ON contacts FOR EACH ROW EXECUTE FUNCTION refuse();
         ALTER FUNCTION has_parameter_privilege(text, text) RENAME TO really_has_parameter_privilege;
         CREATE FUNCTION pg_catalog.has_parameter_privilege(text, text) RETURNS boolean RETURN false",
        "INSERT INTO contacts VALUES (:w)",
        &by_column("contacts").replace(" }", ", skip_delete_triggers = true }"),
    )
    .await;
    world.purges_cleanly().await;
}

/// Aurora refuses `pg_current_wal_lsn()`.
#[tokio::test]
async fn a_server_that_shows_no_wal_position_is_asked_once_and_without_a_warning() {
    let mut world = two_tables(150).await.acting_as(Role::Plain).await;
    let refuse = "CREATE SEQUENCE harness.asked; GRANT ALL ON harness.asked TO PUBLIC;
                  ALTER FUNCTION pg_current_wal_lsn RENAME TO real_wal_lsn;
                  CREATE FUNCTION pg_catalog.pg_current_wal_lsn() RETURNS pg_lsn LANGUAGE plpgsql AS
                  $$ BEGIN PERFORM nextval('harness.asked'); RAISE object_not_in_prerequisite_state; END $$";
    world.db.run(refuse).await;
    world.config.limits = "batch_rows = 100".into();
    let (gate, purge) = (world.db.block_wait_triggers().await, world.start_delete());
    world.db.until("SELECT FROM harness.asked WHERE is_called").await;
    gate.commit().await;
    let run = purge.finish().await;
    world.assert_purged(&run.succeeded()).await;
    assert!(!run.stderr.contains("WARN"), "{run:?}");
    assert_eq!(world.db.count("harness.asked WHERE last_value = 1").await, 1);
}

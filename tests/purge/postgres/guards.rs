//! The SQL that `sql guards` and `sql fence` print.

use super::by_column;
use crate::support::{ROLES, Role, World};

async fn apply(world: &World, what: &str) {
    world.run(&["migrate"]).await.succeeded();
    world.db.run(world.run(&["sql", what]).await.succeeded()["sql"].as_str().unwrap()).await;
}

/// Runs as the plain role, and returns the error, if any.
async fn as_plain(world: &World, sql: &str) -> String {
    world.db.try_run(&format!("SET LOCAL ROLE {}; {sql}", world.db.name)).await.err().unwrap_or_default()
}

async fn with_history() -> World {
    let world = World::new(
        "CREATE SCHEMA crm; CREATE TABLE crm.imports (workspace_id bigint);
         CREATE TABLE crm.history (id int PRIMARY KEY, workspace_id bigint REFERENCES workspaces, previous_id int REFERENCES crm.history ON DELETE CASCADE);
         CREATE TABLE crm.signatures (history_id int REFERENCES crm.history);
         CREATE FUNCTION crm.protect() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'history is forever'; END $$;
         CREATE TRIGGER protect BEFORE UPDATE OR DELETE ON crm.history FOR EACH ROW EXECUTE FUNCTION crm.protect()",
        "INSERT INTO crm.history SELECT :w * 100 + n, :w, nullif(:w * 100 + n - 1, :w * 100) FROM generate_series(1, 9) n;
         INSERT INTO crm.signatures VALUES (:w * 100 + 1)",
        &(by_column("crm.imports")
            + "'crm.history' = { column = 'workspace_id', delete_with = 'crm.purge_history' }\n\
               'crm.signatures' = { via = 'crm.history', delete_with = 'crm.purge_history' }"),
    ).await;
    let mut world = world.acting_as(Role::Plain).await;
    world.db.run(&format!("REVOKE UPDATE, DELETE ON crm.history, crm.signatures FROM {}", world.db.name)).await;
    world.config.app = "loading_if = 'SELECT FROM crm.imports WHERE workspace_id = $1'".into();
    world.config.limits = "batch_rows = 4".into();
    world
}

#[tokio::test]
async fn protected_history_goes_through_its_guard_and_stays_protected() {
    let world = with_history().await;
    world.assert_preflight_blocks("the function crm.purge_history is missing").await;
    apply(&world, "guards").await;
    let hijack =
        "CREATE TEMP TABLE authority (tenant text, open boolean, request_id uuid); SET LOCAL search_path = pg_temp;
                  INSERT INTO authority VALUES ('2', true, gen_random_uuid());";
    assert!(
        as_plain(&world, &format!("{hijack} SELECT crm.purge_history('2', 100)"))
            .await
            .contains("only for a tenant that is being deleted")
    );
    world.purges_cleanly().await;

    assert!(
        as_plain(&world, "SELECT crm.purge_history('1', 100)")
            .await
            .contains("only for a tenant that is being deleted")
    );
    assert!(as_plain(&world, "DELETE FROM crm.history").await.contains("permission denied"));
    assert!(
        world.db.try_run("DELETE FROM crm.history WHERE id = 209").await.unwrap_err().contains("history is forever")
    );
    assert_eq!(
        world
            .db
            .count("pg_proc WHERE proname = 'purge_history' AND has_function_privilege('public', oid, 'EXECUTE')")
            .await,
        0
    );
}

#[tokio::test]
async fn a_guard_admits_a_loading_tenant_and_removes_only_its_own_unreferenced_rows() {
    let mut world = with_history().await;
    apply(&world, "guards").await;
    world.db.run("INSERT INTO crm.imports VALUES (1)").await;
    let neighbours = "SELECT crm.purge_history('1', 100, 'crm.history'::regclass, ARRAY(SELECT ctid FROM crm.history WHERE workspace_id = 2))";
    assert_eq!(as_plain(&world, neighbours).await, "");
    world.db.change_neighbour("INSERT INTO crm.history VALUES (299, 2, 105)").await;
    assert!(as_plain(&world, "SELECT crm.purge_history('1', 100)").await.contains("history_previous_id_fkey"));
    world
        .db
        .change_neighbour("SET LOCAL session_replication_role = replica; DELETE FROM crm.history WHERE id = 299")
        .await;

    world.db.run("CREATE TABLE later (history_id int REFERENCES crm.history)").await;
    assert!(
        as_plain(&world, "SELECT crm.purge_history('1', 100)").await.contains("apply `tenant-purge sql guards` again")
    );
    world.db.run("DROP TABLE later").await;
    assert_eq!(as_plain(&world, "SELECT crm.purge_history('1', 100)").await, "");
    assert_eq!(world.db.count("crm.history").await, 9);
    world.db.assert_neighbour_whole().await;
}

/// Supabase refuses `session_replication_role` in a function's `SET` clause.
#[tokio::test]
async fn a_guard_skips_triggers_in_its_body_and_turns_them_on_again() {
    let world = with_history().await;
    apply(&world, "guards").await;
    assert_eq!(world.db.count("pg_proc WHERE proconfig::text LIKE '%session_replication_role%'").await, 0);
    world.db.run("INSERT INTO crm.imports VALUES (1)").await;
    let then_delete = "SELECT crm.purge_history('1', 100); DELETE FROM crm.history WHERE id = 209";
    assert!(world.db.try_run(then_delete).await.unwrap_err().contains("history is forever"));

    let sql = world.run(&["sql", "guards"]).await.succeeded();
    assert!(as_plain(&world, sql["sql"].as_str().unwrap()).await.contains("session_replication_role"));
    world.db.assert_neighbour_whole().await;
}

#[tokio::test]
async fn a_fence_refuses_writes_for_a_tenant_that_is_deleting_or_deleted() {
    for role in ROLES {
        let world = World::new(
            "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id int, friend_id int REFERENCES contacts); CREATE TABLE notes (contact_id int)",
            "INSERT INTO contacts SELECT :w * 1000 + n, :w, :w * 1000 + (n + 1) % 200 FROM generate_series(0, 199) n",
            &(by_column("contacts") + "notes = { via = 'contacts', on = { contact_id = 'id' } }"),
        ).await;
        let mut world = world.acting_as(role).await;
        world.config.limits = "batch_rows = 50".into();
        apply(&world, "fence").await;
        let is_refused = async |sql: &str| {
            world
                .db
                .try_run(&format!("{sql}; SELECT 1 / 0"))
                .await
                .unwrap_err()
                .contains("is being deleted, or is gone")
        };
        let contact = "INSERT INTO contacts VALUES (1, 1)";
        assert!(!is_refused(contact).await);

        world.cross_boundary().await;
        for write in
            [contact, "INSERT INTO notes VALUES (1000)", "UPDATE contacts SET workspace_id = 1 WHERE id = 2000"]
        {
            assert!(is_refused(write).await, "{write}");
        }
        assert!(!is_refused("INSERT INTO contacts VALUES (2, 2); INSERT INTO notes VALUES (2)").await);
        world.purges_cleanly().await;
        assert!(is_refused(contact).await);
        assert!(
            !is_refused(&format!("INSERT INTO workspaces VALUES (1); {contact}")).await,
            "a new tenant may take the key"
        );
    }
}

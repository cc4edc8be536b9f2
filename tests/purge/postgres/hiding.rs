//! What can hide a row from a purge, write it again or keep a copy: row security, triggers, large objects and views.

use super::{by_column, purges};
use crate::support::{ROLES, Role, World};

const CONTACTS: &str = "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint REFERENCES workspaces ON DELETE CASCADE, gone boolean);";
const ROWS: &str = "INSERT INTO contacts SELECT :w * 100 + n, :w FROM generate_series(1, 7) n";

fn trigger(when: &str, body: &str) -> String {
    let name = format!("f{}", uuid::Uuid::new_v4().simple());
    format!(
        "CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; END $$; CREATE TRIGGER the_trigger {when} EXECUTE FUNCTION {name}();"
    )
}

#[tokio::test]
async fn row_security_blocks_unless_the_rule_trusts_it() {
    let policy = "ALTER TABLE contacts ENABLE ROW LEVEL SECURITY; ALTER TABLE workspaces ENABLE ROW LEVEL SECURITY;
                  CREATE POLICY own ON contacts USING (workspace_id::text = current_setting('app.tenant', true));
                  CREATE POLICY own ON workspaces USING (id::text = current_setting('app.tenant', true))";
    let mut world =
        World::new(&format!("{CONTACTS}{policy}"), ROWS, &by_column("contacts")).await.acting_as(Role::Plain).await;
    world.config.app = "settings = { 'app.tenant' = '{tenant}' }".into();
    world.refuses("row security may hide rows of workspaces").await;
    world.config.tables += "workspaces = { trust_row_security = true }\n";
    world.assert_preflight_blocks("row security").await;
    world.config.tables = world.config.tables.replace("'workspace_id'", "'workspace_id', trust_row_security = true");
    world.purges_cleanly().await;
}

#[tokio::test]
async fn rows_that_can_be_seen_but_not_deleted_block_the_purge() {
    let policy =
        "ALTER TABLE contacts ENABLE ROW LEVEL SECURITY; CREATE POLICY look ON contacts FOR SELECT USING (true);
                  CREATE POLICY lock ON contacts FOR UPDATE USING (true)";
    let world = World::new(
        &format!("{CONTACTS}{policy}"),
        ROWS,
        "contacts = { column = 'workspace_id', trust_row_security = true }",
    )
    .await;
    world.acting_as(Role::Plain).await.blocks("because of row security").await;
}

#[tokio::test]
async fn a_trigger_or_rule_that_swallows_a_delete_blocks_unless_it_is_skipped() {
    let soft = "UPDATE contacts SET gone = true WHERE id = OLD.id";
    for swallow in [
        trigger("BEFORE DELETE ON contacts FOR EACH ROW", &format!("{soft}; RETURN NULL")),
        format!("CREATE RULE the_trigger AS ON DELETE TO contacts DO INSTEAD {soft}"),
    ] {
        let mut world = World::new(&format!("{CONTACTS}{swallow}"), ROWS, &by_column("contacts")).await;
        world.blocks("a trigger or rule (the_trigger)").await;
        world.db.assert_untouched().await;
        world.config.tables = "contacts = { column = 'workspace_id', skip_delete_triggers = true }".into();
        world.assert_purged(&world.retry().await.succeeded()).await;
    }
}

#[tokio::test]
async fn triggers_that_cannot_be_skipped_as_the_rule_asks_are_named() {
    let publish = trigger("AFTER DELETE ON contacts FOR EACH ROW", "INSERT INTO outbox VALUES (OLD.id); RETURN OLD");
    let schema = format!("{CONTACTS}CREATE TABLE outbox (id int); {publish}");
    let tables = "contacts = { column = 'workspace_id', skip_delete_triggers = true }\noutbox = { keep = 'shared' }";
    let world = World::new(&schema, ROWS, tables).await.acting_as(Role::Plain).await;
    world.assert_preflight_blocks("GRANT SET ON PARAMETER session_replication_role").await;
    world.db.run(&format!("GRANT SET ON PARAMETER session_replication_role TO {}", world.db.name)).await;
    world.purges_cleanly().await;
}

#[tokio::test]
async fn triggers_are_skipped_by_a_role_that_gets_that_right_only_once_it_has_signed_in() {
    let schema = format!("{CONTACTS}{}", trigger("AFTER DELETE ON contacts FOR EACH ROW", "RAISE 'it ran'"));
    let tables = "contacts = { column = 'workspace_id', skip_delete_triggers = true }";
    let world = World::new(&schema, ROWS, tables).await.acting_as(Role::Plain).await;
    world.db.run(&format!("GRANT postgres TO {0}; ALTER ROLE {0} SET role = postgres", world.db.name)).await;
    world.purges_cleanly().await;
}

#[tokio::test]
async fn an_enable_always_trigger_runs_with_foreign_keys_checked() {
    let check = trigger(
        "AFTER DELETE ON contacts FOR EACH ROW",
        "ASSERT current_setting('session_replication_role') = 'origin'; RETURN OLD",
    );
    let schema = format!("{CONTACTS}{check} ALTER TABLE contacts ENABLE ALWAYS TRIGGER the_trigger");
    World::new(&schema, ROWS, "contacts = { column = 'workspace_id', skip_delete_triggers = true }")
        .await
        .purges_cleanly()
        .await;
}

#[tokio::test]
async fn history_that_triggers_write_is_deleted_even_if_deleting_the_tenants_own_row_writes_it() {
    let schema = [
        format!(
            "{CONTACTS}CREATE TABLE history (workspace_id bigint); CREATE TABLE versions (contact_id int); CREATE TABLE archive (workspace_id bigint);"
        ),
        trigger(
            "AFTER DELETE ON contacts FOR EACH ROW",
            "INSERT INTO history VALUES (OLD.workspace_id); INSERT INTO versions VALUES (OLD.id); RETURN OLD",
        ),
        trigger("AFTER DELETE ON history FOR EACH ROW", "INSERT INTO archive VALUES (OLD.workspace_id); RETURN OLD"),
        trigger("AFTER DELETE ON workspaces FOR EACH ROW", "INSERT INTO history VALUES (OLD.id); RETURN OLD"),
    ];
    for role in ROLES {
        let tables =
            by_column("contacts history archive") + "versions = { via = 'contacts', on = { contact_id = 'id' } }";
        let mut world = World::new(&schema.concat(), ROWS, &tables).await.acting_as(role).await;
        world.config.limits = "rounds = 1".into();
        assert_eq!(world.delete().await.succeeded()["removed"]["app"]["archive"], 8);
        world.db.assert_only_neighbour().await;
    }
}

#[tokio::test]
async fn settings_can_turn_off_a_change_capture_trigger_for_the_purge() {
    let capture = "IF current_setting('app.capture', true) IS DISTINCT FROM 'off' THEN INSERT INTO changes VALUES (OLD.id); END IF; RETURN OLD";
    let schema = format!(
        "{CONTACTS}CREATE TABLE changes (id int); {}",
        trigger("AFTER DELETE ON contacts FOR EACH ROW", capture)
    );
    let mut world = World::new(&schema, ROWS, &(by_column("contacts") + "changes = { keep = 'published' }")).await;
    world.config.app = "settings = { 'app.capture' = 'off' }".into();
    world.purges_cleanly().await;
}

#[tokio::test]
async fn triggers_that_keep_a_shared_counter_still_run() {
    let schema = [
        format!("{CONTACTS}CREATE TABLE usage (rows int); INSERT INTO usage VALUES (0);"),
        "CREATE TABLE events (workspace_id bigint) PARTITION BY HASH (workspace_id);
         CREATE TABLE events_all PARTITION OF events FOR VALUES WITH (MODULUS 1, REMAINDER 0);"
            .into(),
        trigger("AFTER DELETE ON contacts FOR EACH ROW", "UPDATE usage SET rows = rows - 1; RETURN OLD"),
        trigger(
            "AFTER DELETE ON events REFERENCING OLD TABLE gone",
            "UPDATE usage SET rows = rows - (SELECT count(*) FROM gone); RETURN NULL",
        ),
    ];
    for role in ROLES {
        let rows = format!("{ROWS}; INSERT INTO events VALUES (:w), (:w); UPDATE usage SET rows = rows + 9");
        let world =
            World::new(&schema.concat(), &rows, &(by_column("contacts events") + "usage = { keep = 'shared' }")).await;
        world.acting_as(role).await.purges_cleanly().await;
    }
}

#[tokio::test]
async fn a_trigger_that_updates_the_parent_does_not_confuse_a_cycle() {
    purges(
        &format!(
            "{CONTACTS}CREATE TABLE notes (id int PRIMARY KEY, contact_id int NOT NULL REFERENCES contacts);
             ALTER TABLE contacts ADD last_note_id int REFERENCES notes; {}",
            trigger("AFTER DELETE ON notes FOR EACH ROW", "UPDATE contacts SET gone = true WHERE id = OLD.contact_id; RETURN OLD")
        ),
        &format!("{ROWS}; INSERT INTO notes SELECT id, id FROM contacts WHERE workspace_id = :w; UPDATE contacts SET last_note_id = id WHERE workspace_id = :w"),
        &(by_column("contacts") + "notes = { via = 'contacts' }"),
    )
    .await;
}

#[tokio::test]
async fn large_objects_go_unless_a_surviving_row_names_them() {
    let world = World::new(
        "CREATE EXTENSION lo; CREATE TABLE files (workspace_id bigint, body oid, thumbnail lo); ALTER TABLE workspaces ADD logo oid;
         SELECT lo_create(900)",
        "INSERT INTO files SELECT :w, lo_create(:w * 1000 + n), 900 FROM generate_series(1, 600) n;
         UPDATE workspaces SET logo = lo_create(:w * 1000) WHERE id = :w",
        &by_column("files"),
    )
    .await;
    assert_eq!(world.delete().await.succeeded()["removed"]["app"]["large objects"], 601);
    world.db.assert_only_neighbour().await;
    assert_eq!(world.db.count("pg_largeobject_metadata").await, 602);
    assert_eq!(world.db.count("pg_largeobject_metadata WHERE oid = 900 OR oid >= 2000").await, 602);
}

#[tokio::test]
async fn materialized_views_are_refreshed_in_order_and_without_the_tenants_settings() {
    let views = "CREATE MATERIALIZED VIEW z_sizes AS SELECT workspace_id, count(*) FROM contacts
                     WHERE coalesce(current_setting('app.tenant', true), '') = '' GROUP BY 1;
                 CREATE UNIQUE INDEX ON z_sizes (workspace_id); CREATE VIEW between_them AS TABLE z_sizes;
                 CREATE MATERIALIZED VIEW a_copy AS TABLE between_them;
                 CREATE MATERIALIZED VIEW names AS SELECT name FROM workspaces; CREATE MATERIALIZED VIEW constants AS SELECT 1";
    let refresh =
        "REFRESH MATERIALIZED VIEW z_sizes; REFRESH MATERIALIZED VIEW a_copy; REFRESH MATERIALIZED VIEW names";
    let mut world =
        World::new(&format!("{CONTACTS}{views}"), &format!("{ROWS}; {refresh}"), &by_column("contacts")).await;
    world.assert_preflight_blocks("has no rule").await;
    world.config.tables += "z_sizes.refresh = true\na_copy.refresh = true\nnames.refresh = true";
    world.config.app = "settings = { 'app.tenant' = '{tenant}' }".into();
    world.delete().await.succeeded();
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn a_published_table_with_no_replica_identity_blocks_with_the_fix() {
    let schema = "CREATE TABLE logs (workspace_id bigint); CREATE PUBLICATION everything FOR ALL TABLES";
    let world = World::new(schema, "INSERT INTO logs VALUES (:w)", &by_column("logs")).await;
    let fix = world.run(&["check"]).await.lines()[0]["fix"].as_str().unwrap().to_owned();
    world.run(&["plan", "1"]).await.exited(1);
    world.blocks("replica identity").await;
    world.db.run(&fix).await;
    world.assert_purged(&world.retry().await.succeeded()).await;
}

#[tokio::test]
async fn a_batch_that_times_out_shrinks_and_goes_on() {
    let slow = "IF (SELECT count(*) FROM gone) > 2 THEN PERFORM pg_sleep(60); END IF; RETURN NULL";
    let schema = format!("{CONTACTS}{}", trigger("AFTER DELETE ON contacts REFERENCING OLD TABLE gone", slow));
    let mut world = World::new(&schema, ROWS, &by_column("contacts")).await;
    world.config.app = "settings = { statement_timeout = '500ms' }".into();
    world.config.limits = "batch_rows = 16".into();
    world.purges_cleanly().await;
}

#[tokio::test]
async fn a_batch_that_waits_on_a_lock_shrinks_and_goes_on() {
    let mut world = World::new(CONTACTS, ROWS, &by_column("contacts")).await;
    world.config.app = "settings = { lock_timeout = '50ms' }".into();
    world.config.limits = "attempts = 1000".into();
    let reader = world.db.begin("SELECT FROM contacts WHERE id = 101 FOR KEY SHARE").await;
    let purge = world.start_delete();
    world.db.until("SELECT FROM contacts WHERE workspace_id = 1 HAVING count(*) = 1").await;
    reader.commit().await;
    world.assert_purged(&purge.finish().await.succeeded()).await;
}

#[tokio::test]
async fn trust_row_security_does_not_allow_a_cascade_into_a_neighbours_hidden_row() {
    let schema = "CREATE TABLE notes (workspace_id bigint NOT NULL REFERENCES workspaces, contact_id int REFERENCES contacts ON DELETE CASCADE);
                  ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON notes USING (workspace_id = 1)";
    let tables = by_column("contacts") + "notes = { via = 'contacts', trust_row_security = true }";
    let mut world = World::new(&format!("{CONTACTS}{schema}"), ROWS, &tables).await.acting_as(Role::Plain).await;
    world.db.change_neighbour("INSERT INTO notes VALUES (2, 101)").await;
    world.assert_preflight_blocks("notes_contact_id_fkey").await;
}

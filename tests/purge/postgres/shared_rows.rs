//! What keeps a `referenced_by` row, and how a recount uses the keys that a purge has saved.

use serde_json::json;

use super::by_column;
use crate::support::{ROLES, World};

/// Person 0 has a seat in each tenant, and each tenant has one person of its own. All have logged in.
async fn people(rule: &str) -> World {
    World::new(
        "CREATE TABLE people (id int PRIMARY KEY); CREATE TABLE logins (person_id int NOT NULL REFERENCES people);
         CREATE TABLE seats (workspace_id bigint, person_id int REFERENCES people);
         INSERT INTO people VALUES (0); INSERT INTO logins VALUES (0)",
        "INSERT INTO people VALUES (:w); INSERT INTO logins VALUES (:w); INSERT INTO seats VALUES (:w, 0), (:w, :w)",
        &format!("{}logins = {{ keep = 'security' }}\npeople = {{ referenced_by = {rule} }}", by_column("seats")),
    )
    .await
}

#[tokio::test]
async fn a_kept_table_does_not_make_a_row_shared_but_blocks() {
    for role in ROLES {
        let mut world = people("'seats'").await.acting_as(role).await;
        let warnings = world.run(&["check"]).await.stdout;
        assert!(warnings.contains("logins is kept and refers to people"), "{warnings}");
        let blocker = world.run(&["plan", "1"]).await.exited(1)["participants"][0]["blockers"][0].to_string();
        assert!(blocker.contains("logins has 1 row") && blocker.contains("to its `referenced_by`"), "{blocker}");
        world.blocks("logins has 1 row").await;

        world.config.tables = world.config.tables.replace("keep = 'security'", "via = 'people'");
        world.retry().await.succeeded();
        world.db.assert_only_neighbour().await;
    }
}

#[tokio::test]
async fn a_kept_table_that_the_rule_names_keeps_the_row() {
    let world = people("['seats', 'logins']").await;
    assert_eq!(world.run(&["plan", "1"]).await.succeeded()["participants"][0]["stays"]["people"], 2);
    world.delete().await.succeeded();
    assert_eq!(world.db.count("people").await, 3);
    world.db.assert_neighbour_whole().await;
}

/// Has the watcher recount the purge now, and returns what it noted.
async fn recount(world: &World) -> String {
    world.db.run("UPDATE tenant_purge.requests SET recount_at = now()").await;
    let _watcher = world.serve("watcher").await;
    let noted = "SELECT message FROM tenant_purge.events WHERE kind = 'recounted'";
    world
        .db
        .until(&format!("{noted} UNION ALL SELECT reason FROM tenant_purge.requests WHERE state <> 'completed'"))
        .await;
    world.db.texts(noted).await.concat()
}

#[tokio::test]
async fn a_spared_row_is_reported_and_no_recount_claims_it_once_its_other_tenant_stops_using_it() {
    let mut world = World::new(
        "CREATE TABLE people (id int PRIMARY KEY); INSERT INTO people VALUES (0);
         CREATE TABLE seats (workspace_id bigint, person_id int REFERENCES people, photo oid); SELECT lo_create(1000)",
        "INSERT INTO people VALUES (:w); INSERT INTO seats VALUES (:w, 0, 1000), (:w, :w, NULL)",
        &(by_column("seats") + "people = { referenced_by = 'seats' }"),
    )
    .await;
    assert_eq!(world.delete().await.succeeded()["spared"], json!({ "app": { "people": 1 } }));
    world.db.change_neighbour("DELETE FROM seats WHERE person_id = 0").await;
    assert_eq!(recount(&world).await, "still nothing is left");
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn a_table_that_only_saved_keys_lead_to_is_uncounted_once_those_are_gone() {
    let world = World::new(
        "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint); CREATE TABLE notes (contact_id int)",
        "INSERT INTO contacts VALUES (:w, :w); INSERT INTO notes VALUES (:w)",
        &(by_column("contacts") + "notes = { via = 'contacts', on = { contact_id = 'id' } }"),
    )
    .await;
    world.purges_cleanly().await;
    world.db.run("UPDATE tenant_purge.requests SET keys_until = NULL").await;
    assert!(recount(&world).await.ends_with("uncounted, since the purge's saved keys are gone: app"));
}

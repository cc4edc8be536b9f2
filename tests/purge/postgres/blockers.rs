//! What the preflight finds by reading alone.

use serde_json::{Value, json};

use super::by_column;
use crate::support::{Role, World};

async fn blockers(world: &World) -> Vec<Value> {
    let plan = world.run(&["plan", "1"]).await.exited(1);
    world.db.assert_untouched().await;
    plan["participants"][0]["blockers"].as_array().unwrap().clone()
}

#[tokio::test]
async fn a_blocker_shows_the_first_keys_of_its_rows_and_keeps_them_out_of_its_summary() {
    let mut world = World::new(
        "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint);
         CREATE TABLE awards (id int PRIMARY KEY, contact_id int REFERENCES contacts);
         CREATE TABLE badges (\"Kind\" text, n int, contact_id int REFERENCES contacts, PRIMARY KEY (\"Kind\", n));
         CREATE TABLE cheers (contact_id int REFERENCES contacts)",
        "INSERT INTO contacts VALUES (:w, :w)",
        &(by_column("contacts") + "awards = { keep = 'x' }\nbadges = { keep = 'x' }\ncheers = { keep = 'x' }"),
    )
    .await;
    let rows = "INSERT INTO awards SELECT n, 1 FROM generate_series(998, 1004) n;
                INSERT INTO badges VALUES ('it''s', 1, 1); INSERT INTO cheers VALUES (2), (1)";
    world.db.change_neighbour(rows).await;
    let found = blockers(&world).await;
    assert_eq!(
        found.iter().map(|blocker| blocker["keys"].clone()).collect::<Value>(),
        json!([
            ["id = 998", "id = 999", "id = 1000", "id = 1001", "id = 1002"],
            ["\"Kind\" = 'it''s' AND n = 1"],
            ["ctid = '(0,2)'"]
        ])
    );
    let summary = found[0]["summary"].as_str().unwrap();
    assert!(summary.starts_with("awards has 7 rows") && !summary.contains("998"), "{summary}");
}

#[tokio::test]
async fn a_child_tenant_is_to_be_purged_or_repointed_first() {
    let mut world = World::new("ALTER TABLE workspaces ADD parent_id bigint REFERENCES workspaces", "", "").await;
    world.db.change_neighbour("UPDATE workspaces SET parent_id = 1 WHERE id = 2").await;
    let summary = blockers(&world).await[0]["summary"].to_string();
    assert!(summary.contains("Purge or repoint those tenants first") && !summary.contains("via"), "{summary}");
}

#[tokio::test]
async fn rows_of_a_tenant_that_is_purged_first_do_not_block_but_those_of_a_third_do() {
    let mut world = World::new(
        "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint); CREATE TABLE deals (id int PRIMARY KEY, owner text, contact_id int REFERENCES contacts)",
        "INSERT INTO contacts VALUES (:w, :w)",
        &(by_column("contacts") + "deals = { match = 'owner = $1::text' }"),
    )
    .await;
    world.db.run("INSERT INTO workspaces VALUES (3); INSERT INTO deals VALUES (3, '3', 1)").await;
    world.db.change_neighbour("INSERT INTO deals VALUES (2, '2', 1)").await;
    let run = world.decide(&["delete", "3", "1", "--yes"]).await;
    let refused = run.lines().into_iter().find(|status| status["tenant"] == "1").unwrap();
    assert_eq!(refused["blockers"][0]["keys"], json!(["id = 2"]), "{run:?}");
    world.db.assert_neighbour_whole().await;
}

#[tokio::test]
async fn a_large_object_that_our_role_may_not_unlink_is_found_beforehand() {
    let world = World::new(
        "CREATE TABLE files (workspace_id bigint, body oid)",
        "INSERT INTO files VALUES (:w, lo_create(0))",
        &by_column("files"),
    )
    .await;
    let summary = blockers(&world.acting_as(Role::Plain).await).await[0]["summary"].to_string();
    assert!(summary.contains("files has 1 row naming large objects that this role does not own"), "{summary}");
}

#[tokio::test]
async fn too_many_pinned_rows_are_found_beforehand() {
    let world = World::new(
        "CREATE TABLE steps (id int PRIMARY KEY, workspace_id bigint, a int NOT NULL REFERENCES steps, b int NOT NULL REFERENCES steps);
         ALTER TABLE workspaces ADD first_step int NOT NULL DEFAULT 0 REFERENCES steps",
        "INSERT INTO steps SELECT :w * 100000 + n, :w, :w * 100000 + least(2 * n, 10001), :w * 100000 + least(2 * n + 1, 10001)
         FROM generate_series(1, 10001) n; UPDATE workspaces SET first_step = :w * 100000 + 1 WHERE id = :w",
        &by_column("steps"),
    )
    .await;
    let summary = blockers(&world).await[0]["summary"].to_string();
    assert!(summary.contains("tied to more than 10000 rows"), "{summary}");
}

#[tokio::test]
async fn a_check_constraint_that_would_refuse_set_null_or_stripping_is_found_beforehand() {
    let world = World::new(
        "CREATE TABLE shelves (id int PRIMARY KEY, workspace_id bigint REFERENCES workspaces, scope text,
                               CONSTRAINT team_has_one CHECK (scope = 'personal' OR workspace_id IS NOT NULL));
         CREATE TABLE invoices (id int PRIMARY KEY, workspace_id bigint, email text CONSTRAINT is_address CHECK (email LIKE '%@%'))",
        "INSERT INTO shelves VALUES (:w0, :w, 'personal'), (:w1, :w, 'team'); INSERT INTO invoices VALUES (:w, :w, 'a@b')",
        "shelves = { keep = 'personal', set_null = 'workspace_id' }
         invoices = { column = 'workspace_id', retain = 'tax law', for = '10y', set = { email = 'erased' } }",
    )
    .await;
    let found = blockers(&world).await;
    let [invoices, shelves] = found.as_slice() else { panic!("{found:?}") };
    assert!(
        invoices["summary"].to_string().contains("is_address")
            && shelves["summary"].to_string().contains("team_has_one")
    );
    assert_eq!([&invoices["keys"], &shelves["keys"]], [&json!(["id = 1"]), &json!(["id = 11"])]);
}

#[tokio::test]
async fn a_reference_to_the_tenants_row_does_not_block_if_retained_rows_keep_that_row() {
    let mut world = World::new(
        "ALTER TABLE workspaces ADD referrer_id bigint REFERENCES workspaces;
         CREATE TABLE invoices (workspace_id bigint REFERENCES workspaces)",
        "INSERT INTO invoices VALUES (:w)",
        "invoices = { column = 'workspace_id', retain = 'tax law', for = '10y' }",
    )
    .await;
    world.db.change_neighbour("UPDATE workspaces SET referrer_id = 1 WHERE id = 2").await;
    world.run(&["plan", "1"]).await.succeeded();
    world.delete().await.succeeded();
    world.db.assert_untouched().await;
}

//! Tests that an object stays while another tenant needs it, and goes with the last tenant that does.

use serde_json::{Value, json};

use super::named::{RULE, UPLOADS};
use crate::support::World;
use crate::support::bucket::Bucket;

const INVOICES: &str = "CREATE TABLE invoices (workspace_id bigint NOT NULL REFERENCES workspaces, key text);";
const RETAINED: &str = "invoices = { column = 'workspace_id', retain = 'tax law', for = '10y', objects = { store = 'files', key = 'key' } }\n";

/// Adds tenant 3, with one upload that has this object key. Tests purge tenants 1 and 3, while tenant 2 stays.
async fn add_third_tenant(world: &World, key: &str) {
    world.db.run(&format!("INSERT INTO workspaces (id) VALUES (3); INSERT INTO uploads VALUES (3, '{key}')")).await;
}

async fn delete(world: &World, tenant: &str) -> Value {
    world.decide(&["delete", tenant, "--yes"]).await.succeeded()
}

#[tokio::test]
async fn objects_that_stay_for_others_are_counted_once_each() {
    let bucket = Bucket::with(&["shared", "shared", "w/1/lent", "w/2/borrowed", "invoice"]).await;
    let expected = bucket.contents().await;
    bucket.put("own").await;
    let mut world = World::new(
        &format!("{UPLOADS} {INVOICES} INSERT INTO uploads VALUES (2, 'w/1/lent')"),
        "INSERT INTO uploads VALUES (:w, 'shared'), (:w, 'shared'), (:w, 'shared but lost');
         INSERT INTO uploads SELECT 1, unnest('{own, w/2/borrowed, w/1/lent, invoice}'::text[]) WHERE :w = 1;
         INSERT INTO invoices SELECT 1, 'invoice' WHERE :w = 1",
        &format!("{RULE}{RETAINED}"),
    )
    .await;
    world.config.others = bucket.section();
    assert_eq!(world.run(&["plan", "1"]).await.succeeded()["participants"][1]["stays"], json!({ "objects": 3 }));
    assert_eq!(world.delete().await.succeeded()["spared"], json!({ "files": { "objects": 3 } }));
    world.db.assert_neighbour_whole().await;
    assert_eq!(bucket.contents().await, expected);
}

#[tokio::test]
async fn the_stripped_row_of_a_deleted_tenant_does_not_protect_its_prefix() {
    let bucket = Bucket::with(&["w/1/invoice", "w/2/a"]).await;
    let expected = bucket.contents().await;
    bucket.put("w/1/a").await;
    let rows = "INSERT INTO uploads VALUES (:w, 'w/:w/a'); INSERT INTO invoices SELECT 1, 'w/1/invoice' WHERE :w = 1";
    let mut world = World::new(&format!("{UPLOADS} {INVOICES}"), rows, &format!("{RULE}{RETAINED}")).await;
    world.config.others = bucket.section();
    add_third_tenant(&world, "w/1/a").await;
    world.db.run("INSERT INTO uploads VALUES (3, 'w/1/invoice'), (3, 'w/2/a')").await;
    world.run(&["migrate"]).await.succeeded();
    world.decide(&["request", "2", "--yes"]).await.succeeded();

    delete(&world, "1").await;
    assert_eq!(bucket.contents().await.len(), 3);
    delete(&world, "3").await;
    assert_eq!(bucket.contents().await, expected);
    world.db.assert_neighbour_whole().await;
}

/// Only the server can tell that `1x` is not a `numeric`, and its error aborts the lookup's transaction.
#[tokio::test]
async fn a_folder_whose_name_is_no_valid_tenant_key_does_not_stop_the_search_for_neighbours() {
    let bucket = Bucket::with(&["w/2/a"]).await;
    let expected = bucket.contents().await;
    bucket.put("w/1x/a").await;
    let mut world = World::bare(
        &format!(
            "CREATE TABLE workspaces (id numeric PRIMARY KEY, name text, created_at date); {}",
            UPLOADS.replace("bigint", "numeric")
        ),
        "INSERT INTO workspaces VALUES (:w); INSERT INTO uploads SELECT 1, unnest('{w/1x/a, w/2/a}'::text[]) WHERE :w = 1",
        RULE,
    )
    .await;
    world.config.others = bucket.section();
    world.purges_cleanly().await;
    assert_eq!(bucket.contents().await, expected);
}

#[tokio::test]
async fn two_purges_at_once_do_not_both_spare_an_object_that_only_they_share() {
    let bucket = Bucket::with(&["w/2/a"]).await;
    let expected = bucket.contents().await;
    bucket.put("w/1/a").await;
    let mut world = World::new(UPLOADS, "INSERT INTO uploads VALUES (:w, 'w/:w/a')", RULE).await;
    world.config.others = bucket.section();
    add_third_tenant(&world, "w/1/a").await;
    world.run(&["migrate"]).await.succeeded();
    // Tenant 1's purge is paused between its verification, which has spared the object, and its completion.
    world
        .db
        .run(
            "CREATE FUNCTION harness.hold_up() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS
             $$ BEGIN PERFORM pg_advisory_xact_lock_shared(1) FROM tenant_purge.lanes WHERE step = 'verify'; RETURN NEW; END $$;
             CREATE TRIGGER hold_up BEFORE INSERT ON tenant_purge.tenants FOR EACH ROW WHEN (NEW.tenant = '1')
                 EXECUTE FUNCTION harness.hold_up();
             ALTER TABLE tenant_purge.tenants ENABLE ALWAYS TRIGGER hold_up",
        )
        .await;
    let gate = world.db.block_wait_triggers().await;
    let first = world.start_delete();
    world.db.until_blocked().await;
    delete(&world, "3").await;
    assert_eq!(bucket.contents().await.len(), 2, "a tenant that is being deleted may yet be held");
    gate.commit().await;
    world.assert_purged(&first.finish().await.succeeded()).await;
    assert_eq!(bucket.contents().await, expected);
}

/// Purges tenant 3, so that the worker for the bucket has read the catalog. Then runs the schema change `change`,
/// purges tenant 1 with the same workers, and asserts that exactly the objects in `staying` are left.
async fn purge_after_a_change_of_tables(change: &str, staying: &[&str]) {
    let bucket = Bucket::with(staying).await;
    let expected = bucket.contents().await;
    bucket.put_all(["own-1", "own-3"].into_iter().filter(|key| !staying.contains(key)).map(String::from)).await;
    let mut world = World::new(
        "CREATE TABLE uploads (workspace_id bigint, key text);
         CREATE TABLE uploads_2025 (LIKE uploads); CREATE TABLE uploads_2026 (LIKE uploads)",
        "INSERT INTO uploads VALUES (:w, 'own-:w')",
        &format!("{RULE}{}", RULE.replace("uploads", "'uploads_*'")),
    )
    .await;
    world.config.others = bucket.section();
    add_third_tenant(&world, "own-3").await;
    world.run(&["migrate"]).await.succeeded();
    let _workers =
        (world.serve("participant:files").await, world.serve("watcher,participant:app,verifier,failure").await);
    world.decide(&["request", "3", "--after", "0s", "--yes"]).await.succeeded();
    world.db.until("SELECT FROM tenant_purge.requests WHERE state = 'completed'").await;

    world.db.change_neighbour(change).await;
    world.request().await;
    world.db.until("SELECT FROM tenant_purge.requests WHERE tenant = '1' AND state IN ('completed', 'failed')").await;
    world.assert_purged(&world.status().await).await;
    assert_eq!(bucket.contents().await, expected);
}

#[tokio::test]
async fn a_row_in_a_table_that_is_newer_than_the_worker_protects_its_object() {
    let change = "CREATE TABLE uploads_2027 (LIKE uploads); INSERT INTO uploads_2027 VALUES (2, 'own-1')";
    purge_after_a_change_of_tables(change, &["own-1", "own-2"]).await;
}

#[tokio::test]
async fn a_worker_does_not_ask_a_dropped_table_about_objects() {
    purge_after_a_change_of_tables("DROP TABLE uploads_2026", &["own-2"]).await;
}

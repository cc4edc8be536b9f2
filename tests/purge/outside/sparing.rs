//! Objects that stay for another tenant's sake, and go with the last tenant that needs them.

use serde_json::{Value, json};

use super::named::{RULE, UPLOADS};
use crate::support::World;
use crate::support::bucket::Bucket;

const INVOICES: &str = "CREATE TABLE invoices (workspace_id bigint NOT NULL REFERENCES workspaces, key text);";
const RETAINED: &str = "invoices = { column = 'workspace_id', retain = 'tax law', for = '10y', objects = { store = 'files', key = 'key' } }\n";

/// Tenant 3 has one upload. It is purged too, while tenant 2 stays.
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
    world.delete().await.succeeded();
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

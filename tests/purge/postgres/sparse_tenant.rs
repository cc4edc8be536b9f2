//! A chain of tables that each have a tenant column, and in which the tenant has few of the rows.

use super::by_column;
use super::with_parent::batches;
use crate::support::World;

/// Tenant 1 has orders 10001 to 10100, and its neighbour twenty times as many. Each has a payment, with a refund.
async fn shop(more_rows: &str) -> World {
    let owned = "id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces";
    let mut world = World::new(
        &format!(
            "CREATE TABLE orders ({owned});
             CREATE TABLE payments ({owned}, order_id bigint NOT NULL REFERENCES orders ON DELETE CASCADE);
             CREATE TABLE refunds ({owned}, payment_id bigint NOT NULL REFERENCES payments ON DELETE CASCADE);
             CREATE INDEX ON orders (workspace_id); CREATE INDEX ON payments (workspace_id); CREATE INDEX ON refunds (workspace_id);
             CREATE INDEX ON payments (order_id); CREATE INDEX ON refunds (payment_id)"
        ),
        &format!(
            "INSERT INTO orders SELECT :w * 10000 + n, :w FROM generate_series(1, CASE :w WHEN 1 THEN 100 ELSE 2000 END) n;
             INSERT INTO payments SELECT id, :w, id FROM orders WHERE workspace_id = :w;
             INSERT INTO refunds SELECT id, :w, id FROM orders WHERE workspace_id = :w; {more_rows}"
        ),
        &by_column("orders payments refunds"),
    )
    .await;
    world.db.run("ANALYZE").await;
    world.config.limits = "batch_rows = 60".into();
    world
}

async fn verifications(world: &World) -> usize {
    world.db.count("tenant_purge.events WHERE kind = 'verified'").await
}

#[tokio::test]
async fn the_tenants_rows_are_deleted_in_bounded_batches_and_one_round() {
    let world = shop("").await;
    let batches = batches(&world).await;
    assert!(batches.len() > 4, "{batches:?}");
    assert!(batches.iter().all(|(rows, _)| *rows <= 60), "{batches:?}");
    assert_eq!(verifications(&world).await, 1);
}

#[tokio::test]
async fn a_parent_with_more_children_than_a_batch_holds_has_them_removed_first() {
    let world =
        shop("INSERT INTO refunds SELECT :w * 10000 + 5000 + n, :w, :w * 10000 + 50 FROM generate_series(1, 90) n")
            .await;
    let batches = batches(&world).await;
    assert!(batches.iter().all(|(rows, _)| *rows <= 60), "{batches:?}");
    assert!(batches.iter().any(|(_, tables)| tables == "refunds"), "{batches:?}");
    assert_eq!(verifications(&world).await, 1);
}

#[tokio::test]
async fn the_tenants_rows_that_refer_to_a_neighbours_parent_are_deleted_in_the_first_round() {
    for rounds in [2, 1] {
        let mut world =
            shop("INSERT INTO payments SELECT 15000 + n, 1, 20000 + n FROM generate_series(1, 90) n WHERE :w = 1")
                .await;
        world.config.limits += &format!("\nrounds = {rounds}");
        world.purges_cleanly().await;
        assert_eq!(verifications(&world).await, 1);
    }
}

#[tokio::test]
async fn a_neighbours_child_of_the_tenants_rows_blocks() {
    for (table, key) in [("payments", "payments_order_id_fkey"), ("refunds", "refunds_payment_id_fkey")] {
        let mut world = shop("").await;
        world.db.change_neighbour(&format!("INSERT INTO {table} VALUES (1, 2, 10050)")).await;
        world.blocks(key).await;
    }
}

#[tokio::test]
async fn a_child_that_moves_to_a_neighbour_while_its_parent_is_deleted_stays_and_blocks() {
    let world = shop("").await;
    let mover = world.db.begin("UPDATE refunds SET workspace_id = 2 WHERE id = 10050").await;
    let purge = world.start_delete();
    world.db.until_blocked().await;
    mover.commit().await;
    purge.finish().await.failed("refunds_payment_id_fkey");
    world.db.assert_neighbour_whole().await;
    assert_eq!(world.db.count("refunds JOIN payments ON payments.id = payment_id WHERE refunds.id = 10050").await, 1);
}

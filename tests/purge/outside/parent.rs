//! Tests of `--with-parent`, which removes a customer along with its last tenant.

use crate::support::World;
use crate::workflow::NO_TIMEOUTS;

/// Tenant 1 has customer 1, with an address, and tenant 2 has customer 2.
async fn with_customers() -> World {
    let mut world = World::new(
        "CREATE TABLE customers (id int PRIMARY KEY); CREATE TABLE addresses (customer_id int REFERENCES customers);
         ALTER TABLE workspaces ADD customer_id int REFERENCES customers ON DELETE CASCADE",
        "INSERT INTO customers VALUES (:w); INSERT INTO addresses VALUES (:w); UPDATE workspaces SET customer_id = :w WHERE id = :w",
        "customers = { keep = 'shared' }\naddresses = { via = 'customers' }\n",
    )
    .await;
    world.config.tenants = "parent = { table = 'customers', column = 'customer_id' }".into();
    world
}

#[tokio::test]
async fn the_parent_goes_only_when_asked_for_and_when_no_other_tenant_has_it() {
    let world = with_customers().await;
    world.db.run("INSERT INTO workspaces (id, customer_id) VALUES (3, 1), (4, 1)").await;
    for command in [&["delete", "3", "--yes", "--with-parent"][..], &["delete", "4", "--yes"]] {
        world.decide(command).await.succeeded();
        world.db.assert_neighbour_whole().await;
        assert_eq!(world.db.count("addresses").await, 2);
    }
    world.assert_purged(&world.decide(&["delete", "1", "--yes", "--with-parent"]).await.succeeded()).await;

    let world = with_customers().await;
    world.delete().await.succeeded();
    assert_eq!(world.db.count("customers JOIN addresses ON customer_id = id").await, 2);
}

#[tokio::test]
async fn a_parent_that_is_written_with_its_schema_goes_and_keeps_that_spelling_in_the_plan() {
    let mut world = with_customers().await;
    world.config.tenants = "parent = { table = 'public.customers', column = 'customer_id' }".into();
    world.assert_purged(&world.decide(&["delete", "1", "--yes", "--with-parent"]).await.succeeded()).await;
    let stored = "SELECT DISTINCT body #>> '{sections, tenants, parent, table}' FROM tenant_purge.plans";
    assert_eq!(world.db.texts(stored).await, ["public.customers"]);
}

#[tokio::test]
async fn the_parent_goes_when_its_last_two_tenants_finish_at_once() {
    let mut world = with_customers().await;
    world.config.app = NO_TIMEOUTS.into();
    world.db.run("INSERT INTO workspaces (id, customer_id) VALUES (3, 1)").await;
    let customer = world.db.begin("SELECT FROM customers WHERE id = 1 FOR SHARE").await;
    let purge = world.start(&["delete", "1", "3", "--yes", "--with-parent", "--reason", "a test"]);
    world.db.until("SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock' HAVING count(*) = 2").await;
    customer.commit().await;
    purge.finish().await.succeeded();
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn a_kept_row_that_refers_to_the_parent_blocks() {
    let mut world = with_customers().await;
    world.db.change_neighbour("CREATE TABLE contracts (customer_id int REFERENCES customers ON DELETE CASCADE); INSERT INTO contracts VALUES (1)").await;
    world.config.tables += "contracts = { keep = 'the law' }";
    world.decide(&["delete", "1", "--yes", "--with-parent"]).await.blocked("contracts_customer_id_fkey");
    world.run(&["migrate"]).await.succeeded();
    world.decide(&["request", "1", "--yes", "--with-parent"]).await.succeeded();
    world.blocks("contracts_customer_id_fkey").await;
}

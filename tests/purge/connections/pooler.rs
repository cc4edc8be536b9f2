//! Tests through PgBouncer in transaction mode. It is set to reset the session after each transaction, so code that
//! relies on session state fails every time, and not only under load.

use super::{rerouted, until_at_the_gate};
use crate::support::{QUEUES, Queue, ROLES, World};
use crate::workflow::crm;

fn through_pooler(mut world: World, parameters: &str) -> World {
    let url = rerouted(&world.db.url(world.role), "127.0.0.1", "PGBOUNCER_PORT");
    world.env = vec![("DATABASE_URL", format!("{url}{parameters}"))];
    world
}

const NO_CACHE: &str = "?statement-cache-capacity=0";

#[tokio::test]
async fn a_purge_and_the_commands_around_it_work_through_a_pooler() {
    for (queue, role) in QUEUES.into_iter().zip(ROLES) {
        let world = through_pooler(crm(queue).await.acting_as(role).await, NO_CACHE);
        world.run(&["check"]).await.succeeded();
        world.start_raw(&["init", "--tenant-table", "workspaces", "--json"]).finish().await.succeeded();
        world.run(&["plan", "1"]).await.succeeded();
        world.purges_cleanly().await;
        assert_eq!(world.standing("1").await, "deleted");
        assert_eq!(world.run(&["reapply"]).await.succeeded()["outcome"], "still_deleted");
    }
}

#[tokio::test]
async fn a_lease_is_renewed_through_a_pooler() {
    let world = through_pooler(crm(Queue::InProcess).await, NO_CACHE);
    let gate = world.db.block_wait_triggers().await;
    let purge = world.start_delete();
    until_at_the_gate(&world).await;
    let later =
        "SELECT format('seq = %s AND overdue_at > %L', seq, overdue_at) FROM tenant_purge.lanes WHERE state = 'taken'";
    let renewed = world.db.texts(later).await.join(" OR ");
    world.db.until(&format!("SELECT FROM tenant_purge.lanes WHERE {renewed}")).await;
    gate.commit().await;
    world.assert_purged(&purge.finish().await.succeeded()).await;
}

#[tokio::test]
async fn a_pooler_that_loses_prepared_statements_causes_an_error_that_gives_the_fix() {
    let world = crm(Queue::InProcess).await;
    // The first statement to fail may be in the preflight or before it, so the advice may be on either stream.
    let world = through_pooler(world, "");
    let run = world.delete().await;
    assert!(
        run.code != 0 && format!("{}{}", run.stdout, run.stderr).contains("add `statement-cache-capacity=0`"),
        "{run:?}"
    );
    world.db.assert_untouched().await;
}

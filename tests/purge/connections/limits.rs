//! Tests with a PostgreSQL server that allows few connections, or terminates them.

use crate::support::{Queue, Role};
use crate::workflow::{crm, until_listening};

#[tokio::test]
async fn a_role_that_may_open_only_three_connections_completes_a_purge() {
    let world = crm(Queue::InProcess).await.acting_as(Role::Plain).await;
    let role = &world.db.name;
    let limit =
        format!("GRANT SET ON PARAMETER session_replication_role TO {role}; ALTER ROLE {role} CONNECTION LIMIT 3");
    world.db.run(&limit).await;
    world.purges_cleanly().await;
}

#[tokio::test]
async fn a_worker_whose_connections_are_all_ended_works_and_listens_again() {
    let world = crm(Queue::InProcess).await;
    world.run(&["migrate"]).await.succeeded();
    let _worker = world.serve_all().await;
    let workers_sessions =
        "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'tenant-purge'";
    until_listening(&world).await;
    world.db.run(&format!("SELECT pg_terminate_backend(pid, 10000) {workers_sessions}")).await;
    until_listening(&world).await;
    world.request().await;
    world.assert_purged(&world.reaches("completed").await).await;
}

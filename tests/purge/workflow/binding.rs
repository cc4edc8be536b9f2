//! A database has one tenant table, and each request is about that one.

use super::crm;
use crate::support::{Queue, Run, World};

/// Organization 1 has project 2, and its neighbour has project 1. `init` has written a file for each table.
async fn organizations_and_projects(creation_time: &str) -> World {
    let schema = format!(
        "CREATE TABLE orgs (id bigint PRIMARY KEY, name text{creation_time});
         CREATE TABLE projects (id bigint PRIMARY KEY, org_id bigint NOT NULL REFERENCES orgs{creation_time})"
    );
    let world =
        World::bare(&schema, "INSERT INTO orgs VALUES (:w); INSERT INTO projects VALUES (3 - :w, :w)", "").await;
    for table in ["orgs", "projects"] {
        with(&world, table, &format!("init --tenant-table {table} --keep-unrelated")).await.succeeded();
    }
    with(&world, "orgs", "migrate").await.succeeded();
    world
}

async fn with(world: &World, table: &str, call: &str) -> Run {
    let call = format!("{call} --json --config {table}.toml");
    world.start_raw(&call.split(' ').collect::<Vec<_>>()).finish().await
}

#[tokio::test]
async fn a_second_configuration_with_another_tenant_table_is_refused_by_every_command() {
    let world = organizations_and_projects("").await;
    let mut worker = world.start_raw(&["serve", "--json", "--config", "orgs.toml"]);
    worker.ready().await;
    for call in
        ["request 1 --after 0s --yes --reason test", "delete 1 --yes --reason test", "hold 1 --reason test", "plan 1"]
    {
        with(&world, "projects", call).await.refused("A database has one [tenants] table");
    }
    assert_eq!(world.db.count("tenant_purge.requests").await, 0);
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_second_configuration_cannot_change_what_the_sql_functions_mean() {
    let world = organizations_and_projects(", created_at timestamptz DEFAULT clock_timestamp()").await;
    for call in ["migrate", "serve"] {
        with(&world, "projects", call)
            .await
            .refused("are public.orgs.id, and this configuration's are public.projects.id");
    }
    world
        .db
        .run("SELECT tenant_purge.request('1', 'closed', 'user 1'); UPDATE tenant_purge.requests SET due_at = now()")
        .await;
    let _worker = world.start_raw(&["serve", "--config", "orgs.toml"]);
    world.db.until("SELECT FROM tenant_purge.requests WHERE state = 'completed'").await;
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn after_rebinding_to_another_table_neither_an_old_request_nor_an_old_worker_purges_anything() {
    let world = organizations_and_projects("").await;
    with(&world, "orgs", "request 1 --yes --reason test").await.succeeded();
    let mut old_worker = world.start_raw(&["serve", "--json", "--config", "orgs.toml"]);
    old_worker.ready().await;
    let rebound = with(&world, "projects", "migrate --rebind --reason test").await.succeeded();
    assert_eq!(rebound["unconfirmed"][0], "1");
    with(&world, "projects", "request 2 --after 0s --yes --reason test").await.succeeded();
    world.db.run("UPDATE tenant_purge.requests SET due_at = now()").await;

    world.db.until("SELECT FROM tenant_purge.requests WHERE waiting LIKE '%is about public.projects.id%'").await;
    assert_eq!(with(&world, "projects", "status 1").await.succeeded()["unconfirmed"], true);
    assert_eq!(with(&world, "projects", "reapply --apply").await.exited(1)["outcome"], "ambiguous");
    assert_eq!(with(&world, "projects", "cancel 1 --reason test").await.succeeded()["state"], "cancelled");
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_renamed_tenant_table_keeps_its_requests() {
    let world = crm(Queue::InProcess).await;
    world.request().await;
    world.db.run("ALTER TABLE workspaces RENAME TO teams").await;
    std::fs::write(world.path("teams.toml"), world.config_text().replace("'workspaces'", "'teams'")).unwrap();
    with(&world, "teams", "serve").await.refused("migrate --rebind");
    with(&world, "teams", "migrate --rebind --reason renamed").await.succeeded();

    let worker = world.start_raw(&["serve", "--config", "teams.toml"]);
    world.db.until("SELECT FROM tenant_purge.requests WHERE state = 'completed'").await;
    worker.stop().await.succeeded();
    world.db.run("ALTER TABLE teams RENAME TO workspaces").await;
    world.db.assert_only_neighbour().await;
}

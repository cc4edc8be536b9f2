//! A database is bound to one tenant table, and no request is ever applied to another table.

use super::crm;
use crate::support::{Queue, Run, World};

/// Organization 1 has project 2, and its neighbour has project 1. `init` has written `orgs.toml` and `projects.toml`,
/// each with that table as the tenant table. `extra_column` is appended to the columns of both tables.
async fn organizations_and_projects(extra_column: &str) -> World {
    let schema = format!(
        "CREATE TABLE orgs (id bigint PRIMARY KEY, name text{extra_column});
         CREATE TABLE projects (id bigint PRIMARY KEY, org_id bigint NOT NULL REFERENCES orgs{extra_column})"
    );
    let world =
        World::bare(&schema, "INSERT INTO orgs VALUES (:w); INSERT INTO projects VALUES (3 - :w, :w)", "").await;
    for table in ["orgs", "projects"] {
        run_with_config(&world, table, &format!("init --tenant-table {table} --keep-unrelated")).await.succeeded();
    }
    run_with_config(&world, "orgs", "migrate").await.succeeded();
    world
}

async fn run_with_config(world: &World, table: &str, call: &str) -> Run {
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
        run_with_config(&world, "projects", call).await.refused("A database has one [tenants] table");
    }
    assert_eq!(world.db.count("tenant_purge.requests").await, 0);
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_second_configuration_cannot_change_what_the_sql_functions_mean() {
    let world = organizations_and_projects(", created_at timestamptz DEFAULT clock_timestamp()").await;
    for call in ["migrate", "serve"] {
        run_with_config(&world, "projects", call)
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
async fn rebinding_to_another_table_needs_a_clean_record_and_then_an_old_worker_purges_nothing() {
    let world = organizations_and_projects("").await;
    run_with_config(&world, "orgs", "request 1 --yes --reason test").await.succeeded();
    run_with_config(&world, "orgs", "hold 2 --reason test").await.succeeded();
    let rebind = async || run_with_config(&world, "projects", "migrate --rebind --reason test").await;
    rebind().await.refused("the request for 1, the hold on 2");
    run_with_config(&world, "orgs", "cancel 1 --reason test").await.succeeded();
    run_with_config(&world, "orgs", "release 2 --reason test").await.succeeded();

    let mut old_worker = world.start_raw(&["serve", "--json", "--config", "orgs.toml"]);
    old_worker.ready().await;
    rebind().await.succeeded();
    run_with_config(&world, "projects", "request 2 --after 0s --yes --reason test").await.succeeded();
    world.db.until("SELECT FROM tenant_purge.requests WHERE waiting LIKE '%is about public.projects.id%'").await;
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_key_column_that_has_replaced_the_earlier_one_is_not_taken_for_it() {
    let world = World::bare(
        "CREATE TABLE orgs (id bigint PRIMARY KEY, number bigint UNIQUE NOT NULL)",
        "INSERT INTO orgs VALUES (:w, 3 - :w)",
        "",
    )
    .await;
    run_with_config(&world, "orgs", "init --tenant-table orgs").await.succeeded();
    run_with_config(&world, "orgs", "delete 1 --yes --reason test").await.succeeded();
    world.db.assert_only_neighbour().await;
    world.db.run("ALTER TABLE orgs DROP id").await;
    let by_number = std::fs::read_to_string(world.path("orgs.toml")).unwrap().replace("\"id\"", "\"number\"");
    std::fs::write(world.path("number.toml"), by_number).unwrap();

    run_with_config(&world, "number", "migrate --rebind --reason test").await.refused("the deletion of 1");
    run_with_config(&world, "number", "reapply --apply --tenant 1").await.refused("A database has one [tenants] table");
    assert_eq!(world.db.count("orgs").await, 1);
}

#[tokio::test]
async fn a_deletion_that_an_earlier_release_made_in_another_table_is_not_applied_to_this_one() {
    let world = organizations_and_projects(", created_at timestamptz DEFAULT '2020-01-01Z'").await;
    run_with_config(&world, "orgs", "delete 1 --yes --reason test").await.succeeded();
    // Imitate what an upgrade records for a purge of project 1, whose fingerprint equals that of organization 1.
    let relabel = "UPDATE tenant_purge.requests SET tenant_column = 'public.projects.id'; INSERT INTO orgs VALUES (1)";
    world.db.run(relabel).await;

    assert_eq!(run_with_config(&world, "orgs", "standing 1").await.succeeded()["standing"], "active");
    assert_eq!(world.db.texts("SELECT tenant_purge.standing('1')").await, ["active"]);
    assert_eq!(run_with_config(&world, "orgs", "reapply --apply").await.succeeded()["outcome"], "no_entry");
    assert_eq!(world.db.count("orgs").await, 2);
    world.db.assert_neighbour_whole().await;
}

#[tokio::test]
async fn a_renamed_tenant_table_keeps_its_requests() {
    let world = crm(Queue::InProcess).await;
    world.request().await;
    world.db.run("ALTER TABLE workspaces RENAME TO teams").await;
    std::fs::write(world.path("teams.toml"), world.config_text().replace("'workspaces'", "'teams'")).unwrap();
    run_with_config(&world, "teams", "serve").await.refused("migrate --rebind");
    run_with_config(&world, "teams", "migrate --rebind --reason renamed").await.succeeded();

    let worker = world.start_raw(&["serve", "--config", "teams.toml"]);
    world.db.until("SELECT FROM tenant_purge.requests WHERE state = 'completed'").await;
    worker.stop().await.succeeded();
    world.db.run("ALTER TABLE teams RENAME TO workspaces").await;
    world.db.assert_only_neighbour().await;
}

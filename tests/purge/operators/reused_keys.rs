//! A deleted tenant's key has a row again, because only the application's tables were restored or a new tenant has the
//! key.

use crate::support::{Database, Role, World, eventually};

const RESTORED: &str = "SELECT tenant FROM tenant_purge.restored ORDER BY 1";

/// Restores the application's tables, and leaves the control schema as it is.
async fn restore_public(world: &World, backup: &tempfile::NamedTempFile) {
    let mut restore = tokio::process::Command::new("pg_restore");
    restore.args(["--clean", "--schema=public", "--single-transaction", "--dbname", &world.db.url(Role::Superuser)]);
    assert!(restore.arg(backup.path()).status().await.unwrap().success());
}

#[tokio::test]
async fn every_tenant_that_a_restore_of_the_applications_schema_brings_back_is_reported() {
    for fingerprint in ["['created_at']", "[]"] {
        let mut world = World::new(
            "CREATE TABLE invoices (workspace_id bigint REFERENCES workspaces, email text)",
            "INSERT INTO invoices VALUES (:w, 'payer@example.com')",
            "invoices = { column = 'workspace_id', retain = 'tax law', for = '10y', set_null = ['email'] }",
        )
        .await;
        world.config.tenants = "set = { name = 'erased' }".into();
        world.config.limits = "recounts = []".into();
        std::fs::write(world.path("purge.toml"), world.config_text().replace("['created_at']", fingerprint)).unwrap();
        world.db.run("INSERT INTO workspaces SELECT generate_series(3, 5), 'Another'").await;
        let backup = world.db.back_up().await;
        world
            .start_raw(&["delete", "1", "3", "4", "5", "--yes", "--reason", "a test", "--json"])
            .finish()
            .await
            .succeeded();
        let mut worker = world.start_raw(&["serve", "--json"]);
        worker.ready().await;

        restore_public(&world, &backup).await;
        world.db.until(&format!("{RESTORED} OFFSET 3")).await;
        assert_eq!(world.db.texts(RESTORED).await, ["1", "3", "4", "5"]);
        let reapply = ["reapply", "--apply", "--json", "--tenant=1", "--tenant=3", "--tenant=4", "--tenant=5"];
        world.start_raw(&reapply).finish().await.succeeded();
        assert_eq!(world.db.texts("SELECT name FROM workspaces ORDER BY id").await, ["erased", "Workspace 2"]);
        assert!(world.db.texts(RESTORED).await.is_empty());
        world.db.assert_neighbour_whole().await;
    }
}

/// Purges tenant 1 from a deployment whose second database has a fence. Returns that database too.
async fn purged_behind_a_fence(key_type: &str) -> (World, Database) {
    let mut world = World::bare(
        &format!(
            "CREATE TABLE workspaces (id {key_type} PRIMARY KEY, name text, created_at timestamptz DEFAULT now())"
        ),
        "INSERT INTO workspaces VALUES (':w')",
        "",
    )
    .await;
    let stats =
        Database::new(&format!("CREATE TABLE hits (workspace_id {key_type})"), "INSERT INTO hits VALUES (':w')").await;
    world.add_database("stats", &stats, "tables = { hits = { column = 'workspace_id' } }");
    world.run(&["migrate"]).await.succeeded();
    stats.run(world.run(&["sql", "fence", "--participant", "stats"]).await.succeeded()["sql"].as_str().unwrap()).await;
    world.purges_cleanly().await;
    stats.assert_only_neighbour().await;
    (world, stats)
}

const WRITE: &str = "INSERT INTO hits VALUES ('1')";

#[tokio::test]
async fn a_fence_in_another_database_lets_a_new_tenant_in_under_a_freed_name_at_once() {
    let (world, stats) = purged_behind_a_fence("text").await;
    world.db.run("INSERT INTO workspaces VALUES ('1')").await;
    stats.run(WRITE).await;
}

#[tokio::test]
async fn a_fence_in_another_database_refuses_a_deleted_number_until_a_new_tenant_has_it() {
    let (world, stats) = purged_behind_a_fence("bigint").await;
    let _watcher = world.serve("watcher").await;
    assert!(stats.try_run(WRITE).await.unwrap_err().contains("is being deleted, or is gone"));
    world.db.run("INSERT INTO workspaces VALUES ('1')").await;
    eventually("the fence to open", async || stats.try_run(WRITE).await.ok()).await;
    assert!(world.db.texts(RESTORED).await.is_empty());
}

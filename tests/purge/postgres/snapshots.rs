//! Snapshots of the delete plan and of the SQL that a purge runs. They are in `tests/snapshots/postgres/`.
//!
//! After changing either on purpose, run `INSTA_UPDATE=always ./dev test postgres::snapshots` and review the difference.

use super::by_column;
use crate::support::{ROLES, Role, World};

fn assert_snapshot(name: &str, role: Role, text: &str) {
    insta::with_settings!({
        snapshot_path => "../../snapshots/postgres",
        prepend_module_to_snapshot => false,
        omit_expression => true,
    }, {
        insta::assert_snapshot!(format!("{name}_as_{role:?}").to_lowercase(), text);
    });
}

/// Purges tenant 1, and returns each distinct statement on the application's tables, in the order of its first use.
async fn statements(mut world: World) -> String {
    world.env.push(("RUST_LOG", "tenant_purge::participants::postgres::sql=trace".into()));
    let run = world.delete().await;
    world.assert_purged(&run.succeeded()).await;
    let mut distinct: Vec<String> = Vec::new();
    for (_, logged) in run.stderr.lines().filter_map(|line| line.split_once("statement=")) {
        // The log quotes a statement as JSON would.
        let statement: String = serde_json::from_str(logged).unwrap();
        let statement = statement.split_whitespace().collect::<Vec<_>>().join(" ").replace('"', "");
        if !distinct.contains(&statement) {
            distinct.push(statement);
        }
    }
    distinct.join("\n\n")
}

/// The schema of `docs/batches.md`.
async fn blog(role: Role) -> World {
    let world = World::new(
        "CREATE TABLE posts (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces);
         CREATE TABLE comments (id bigint PRIMARY KEY, post_id bigint NOT NULL REFERENCES posts);
         CREATE TABLE bookmarks (workspace_id bigint NOT NULL REFERENCES workspaces, post_id bigint REFERENCES posts);
         CREATE INDEX ON posts (workspace_id); CREATE INDEX ON comments (post_id);
         CREATE INDEX ON bookmarks (workspace_id); CREATE INDEX ON bookmarks (post_id)",
        "INSERT INTO posts SELECT :w * 100 + n, :w FROM generate_series(1, 3) n;
         INSERT INTO comments SELECT :w * 100 + n, :w * 100 + n % 3 + 1 FROM generate_series(1, 6) n;
         INSERT INTO bookmarks VALUES (:w, :w * 100 + 1)",
        &(by_column("posts bookmarks") + "comments = { via = 'posts' }"),
    )
    .await;
    world.db.run("ANALYZE").await;
    world.acting_as(role).await
}

/// Has a table for each common reason to lock rows first.
async fn helpdesk(role: Role) -> World {
    let owned = "id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces";
    let world = World::new(
        &format!(
            "CREATE TABLE users (id bigint PRIMARY KEY);
             CREATE TABLE agents ({owned}, user_id bigint NOT NULL REFERENCES users);
             CREATE TABLE tickets ({owned});
             CREATE TABLE attachments (ticket_id bigint NOT NULL);
             CREATE TABLE invoices ({owned});
             CREATE TABLE payments (invoice_id bigint NOT NULL REFERENCES invoices ON DELETE CASCADE);
             CREATE TABLE macros ({owned});
             CREATE FUNCTION do_nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
             CREATE TRIGGER notify AFTER DELETE ON macros FOR EACH ROW EXECUTE FUNCTION do_nothing()"
        ),
        "INSERT INTO users VALUES (:w); INSERT INTO agents VALUES (:w, :w, :w); INSERT INTO tickets VALUES (:w, :w);
         INSERT INTO attachments VALUES (:w); INSERT INTO invoices VALUES (:w, :w); INSERT INTO payments VALUES (:w);
         INSERT INTO macros VALUES (:w, :w)",
        &(by_column("agents tickets invoices macros")
            + "users = { referenced_by = 'agents' }
               attachments = { via = 'tickets', on = { ticket_id = 'id' } }
               payments = { via = 'invoices' }"),
    )
    .await;
    world.db.run("ANALYZE").await;
    world.acting_as(role).await
}

#[tokio::test]
async fn the_plan_for_the_benchmark_schema() {
    let schema = include_str!("../../workloads/saas.sql");
    let schema = schema.replace(":contacts", "300").replace(":small", "5").replace("VACUUM ANALYZE", "ANALYZE");
    for role in ROLES {
        let world = World::bare(&schema, "", "").await.acting_as(role).await;
        let init = ["init", "--tenant-table", "workspaces", "--keep-unrelated"];
        assert_eq!(world.start_raw(&init).finish().await.code, 0);
        assert_snapshot("saas_plan", role, &world.start_raw(&["plan", "1"]).finish().await.stdout);
    }
}

#[tokio::test]
async fn the_plan_and_the_statements_for_small_schemas() {
    for role in ROLES {
        for (name, world) in [("blog", blog(role).await), ("helpdesk", helpdesk(role).await)] {
            let plan = world.run_as_text(&["plan", "1"]).await.stdout;
            assert_snapshot(name, role, &format!("{plan}\n{}", statements(world).await));
        }
    }
}

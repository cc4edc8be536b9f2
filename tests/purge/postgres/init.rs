use crate::support::{Run, World};

async fn run(world: &World, args: &str) -> Run {
    world.start_raw(&args.split(' ').chain(["--json"]).collect::<Vec<_>>()).finish().await
}

fn rules(world: &World) -> String {
    std::fs::read_to_string(world.path("purge.toml"))
        .unwrap()
        .split_once("[participants.tables]")
        .unwrap()
        .1
        .trim()
        .to_owned()
}

#[tokio::test]
async fn init_decides_what_is_certain_and_marks_the_rest_for_review() {
    let world = World::new(
        "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, photo oid);
         CREATE TABLE addresses (id int PRIMARY KEY); ALTER TABLE contacts ADD address_id int UNIQUE REFERENCES addresses;
         CREATE TABLE notes (id int PRIMARY KEY, contact_id int NOT NULL REFERENCES contacts);
         CREATE TABLE mentions (note_id int NOT NULL REFERENCES notes, contact_id int NOT NULL REFERENCES contacts);
         CREATE TABLE audit (contact_id int REFERENCES contacts); CREATE TABLE events (\"workspaceId\" text); CREATE TABLE legacy (acct int);
         CREATE TABLE users (last_workspace_id bigint REFERENCES workspaces); CREATE TABLE slack (workspace_id uuid);
         CREATE TABLE admins (current_workspace_id bigint NOT NULL REFERENCES workspaces); CREATE TABLE bots (workspace_ids bigint[]);
         CREATE TABLE calls (workspace_id bigint REFERENCES workspaces, contact_id int NOT NULL REFERENCES contacts);
         CREATE TABLE plans (name text, note_id int); CREATE TABLE versions (item_type text, item_id int, object jsonb);
         CREATE MATERIALIZED VIEW report AS SELECT count(*) FROM notes",
        "",
        "",
    )
    .await;
    run(&world, "init --tenant-table workspace").await.refused("did you mean `workspaces`?");
    run(&world, "init --tenant-table workspaces --tenant-column acc").await.refused("no table has a column `acc`");
    let report = run(&world, "init --tenant-table workspaces --tenant-column acct --keep-unrelated").await.succeeded();
    assert_eq!(report["kept"], serde_json::json!(["versions", "plans"]));
    assert_eq!(rules(&world), include_str!("init.expected.toml").trim());
    run(&world, "init --tenant-table workspaces").await.refused("exists already");
    run(&world, "delete 1 --yes --reason x").await.blocked("marked for review");
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn update_adds_new_tables_and_keeps_edits_comments_and_line_ends() {
    let world = World::new(
        "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint); CREATE TABLE plans ()",
        "INSERT INTO contacts VALUES (:w, :w)",
        "",
    )
    .await;
    assert_eq!(run(&world, "init --tenant-table workspaces").await.succeeded()["review"][0]["table"], "plans");
    let written = std::fs::read_to_string(world.path("purge.toml")).unwrap();
    let edited = written.replace("plans = { review", "# Ask finance first.\nplans   = { keep").replace('\n', "\r\n");
    std::fs::write(world.path("purge.toml"), format!("\u{feff}{edited}")).unwrap();

    world.db.run("CREATE TABLE notes (contact_id int NOT NULL REFERENCES contacts)").await;
    assert_eq!(run(&world, "init --update").await.succeeded()["purged"], serde_json::json!(["notes"]));
    let updated = std::fs::read_to_string(world.path("purge.toml")).unwrap();
    assert_eq!(
        updated,
        edited + "notes = { via = \"contacts\", on = { contact_id = \"id\" } }   # a NOT NULL foreign key\r\n"
    );
    world.assert_purged(&run(&world, "delete 1 --yes --reason x").await.succeeded()).await;
}

#[tokio::test]
async fn the_benchmark_database_ends_as_hand_written_sql_leaves_it() {
    let schema = include_str!("../../workloads/saas.sql")
        .replace(":contacts", "3000")
        .replace(":small", "5")
        .replace("VACUUM ANALYZE;", "");
    let mut world = World::bare(&schema, "", "").await;
    let by_hand = world.db.copy().await;
    by_hand
        .run(&format!(
            "{}; CALL baseline.one_transaction(1); DROP SCHEMA baseline CASCADE",
            include_str!("../../workloads/baselines.sql")
        ))
        .await;
    world.db.neighbour = by_hand.dump().await;
    run(&world, "init --tenant-table workspaces --keep-unrelated").await.succeeded();
    world.assert_purged(&run(&world, "delete 1 --yes --reason x").await.succeeded()).await;
}

#[tokio::test]
async fn a_tenant_key_that_is_not_called_id_gives_the_tenant_column_its_name() {
    let schema = "CREATE TABLE app_instances (instance_id int PRIMARY KEY); CREATE TABLE hosts (instance_id int)";
    let world = World::bare(schema, "INSERT INTO app_instances VALUES (:w); INSERT INTO hosts VALUES (:w)", "").await;
    run(&world, "init --tenant-table app_instances --keep-unrelated").await.succeeded();
    world.assert_purged(&run(&world, "delete 1 --yes --reason x").await.succeeded()).await;
}

#[tokio::test]
async fn rows_that_are_meant_to_outlive_their_tenant_or_parent_are_left_for_review() {
    let world = World::new(
        "CREATE TABLE posts (workspace_id bigint REFERENCES workspaces ON DELETE SET NULL);
         CREATE TABLE leads (workspace_id bigint NOT NULL DEFAULT 2 REFERENCES workspaces ON DELETE SET DEFAULT);
         CREATE TABLE folders (id int PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces);
         CREATE TABLE files (folder_id int NOT NULL DEFAULT 0 REFERENCES folders ON DELETE SET DEFAULT)",
        "",
        "",
    )
    .await;
    let report = run(&world, "init --tenant-table workspaces --keep-unrelated").await.succeeded();
    let for_review: Vec<_> = report["review"].as_array().unwrap().iter().map(|entry| &entry["table"]).collect();
    assert_eq!(for_review, ["files", "leads", "posts"]);
    assert!(rules(&world).contains("posts = { review = \"workspace_id is ON DELETE SET NULL"), "{}", rules(&world));
}

#[tokio::test]
async fn a_column_whose_name_only_resembles_a_tenant_columns_is_not_taken_for_one() {
    let world = World::bare(
        "CREATE TABLE accounts (id int PRIMARY KEY); CREATE TABLE channel (account_id int NOT NULL, account_sid text);
         CREATE TABLE twilio (\"accountSid\" text); CREATE TABLE legacy (accounts_id int NOT NULL)",
        "",
        "",
    )
    .await;
    run(&world, "init --tenant-table accounts --keep-unrelated").await.succeeded();
    let rules = rules(&world);
    for rule in ["channel = { column = \"account_id\" }", "legacy = { column = \"accounts_id\" }", "twilio = { review"]
    {
        assert!(rules.contains(rule), "{rules}");
    }
}

#[tokio::test]
async fn a_columns_suggested_parent_is_the_table_it_is_named_after_and_not_one_with_it_as_primary_key() {
    let world = World::new(
        "CREATE TABLE projects (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces);
         CREATE TABLE approvals (project_id bigint REFERENCES projects, tool text, PRIMARY KEY (project_id, tool));
         CREATE TABLE settings (project_id bigint PRIMARY KEY REFERENCES projects);
         CREATE TABLE exports (project_id bigint)",
        "",
        "",
    )
    .await;
    assert_eq!(world.start_raw(&["init", "--tenant-table", "workspaces"]).finish().await.code, 0);
    let written = std::fs::read_to_string(world.path("purge.toml")).unwrap();
    assert!(written.contains("project_id may point at projects\n"), "{written}");
}

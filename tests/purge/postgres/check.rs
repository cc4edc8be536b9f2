use super::by_column;
use crate::support::{Role, World};

#[tokio::test]
async fn check_reports_each_kind_of_finding_and_its_fixes_work() {
    let world = World::new(
        "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint); CREATE TABLE notes (contact_id int); CREATE TABLE secrets (workspace_id bigint);
         CREATE TABLE forgotten (); ALTER TABLE secrets ENABLE ROW LEVEL SECURITY;
         CREATE TRIGGER audit AFTER DELETE ON contacts FOR EACH ROW EXECUTE FUNCTION harness.wait();
         INSERT INTO contacts VALUES (8, 8), (9, 8); INSERT INTO notes VALUES (77)",
        "INSERT INTO contacts VALUES (:w, :w)",
        &(by_column("contacts secrets dropped") + "notes = { via = 'contacts', on = { contact_id = 'id' } }\n"),
    ).await;
    let mut world = world.acting_as(Role::Plain).await;
    world.db.run(&format!("REVOKE DELETE ON notes FROM {}", world.db.name)).await;
    let run = world.run(&["check"]).await;
    run.exited(1);
    let mut kinds: Vec<String> =
        run.lines().iter().map(|finding| finding["kind"].as_str().unwrap().to_owned()).collect();
    kinds.sort();
    kinds.dedup();
    assert_eq!(kinds, ["index", "no_rule", "no_table", "rights", "row_security", "triggers"]);

    for fix in run.lines().iter().filter_map(|finding| finding["fix"].as_str()) {
        world.db.run(fix).await;
    }
    world.config.tables =
        world.config.tables.replace("'dropped' = { column = 'workspace_id' }", "forgotten = { keep = 'empty' }");
    let run = world.run(&["check"]).await;
    run.succeeded();
    let messages: Vec<String> =
        run.lines().iter().map(|finding| finding["message"].as_str().unwrap().to_owned()).collect();
    assert_eq!(
        messages[..2],
        [
            "notes has 1 row whose contact_id matches no row of contacts. Either earlier deletions left them behind, or the rule is wrong",
            "contacts has 2 rows whose workspace_id matches no row of workspaces. Either earlier deletions left them behind, or the rule is wrong"
        ]
    );
    assert_eq!(messages.len(), 3, "{messages:?}");
    world.run(&["check", "--strict"]).await.exited(1);
    world.purges_cleanly().await;
}

#[tokio::test]
async fn sql_in_a_rule_that_the_server_rejects_is_found_before_anything_is_requested() {
    let world = World::new(
        "CREATE TABLE logs (data jsonb)",
        "INSERT INTO logs VALUES ('{}')",
        "logs = { match = \"date->>'w' = $1::text\" }",
    )
    .await;
    let finding = world.run(&["check"]).await.exited(1);
    assert!(finding["message"].as_str().unwrap().contains("logs: column \"date\" does not exist"), "{finding}");
    world.assert_preflight_blocks("column \"date\" does not exist").await;
}

#[tokio::test]
async fn plan_gives_the_order_and_draws_who_owns_what() {
    let world = World::new(
        r#"CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint); CREATE TABLE "no""tes]" (contact_id int REFERENCES contacts)"#,
        "INSERT INTO contacts VALUES (:w, :w)",
        &(by_column("contacts") + r#"'no"tes]' = { via = 'contacts' }"#),
    )
    .await;
    assert_eq!(
        world.run(&["plan", "1"]).await.succeeded()["participants"][0]["order"],
        serde_json::json!(["no\"tes]", "contacts", "workspaces"])
    );
    let graph = world.run(&["plan", "1", "--graph"]).await.succeeded()["graph"].as_str().unwrap().to_owned();
    for line in [r#"p0_0["no#34;tes#93;: 0"]"#, r#"p0_1 -->|"contact_id"| p0_0"#, r#"tenant -->|"workspace_id"| p0_1"#]
    {
        assert!(graph.contains(line), "{graph}");
    }
    world.db.assert_untouched().await;
}

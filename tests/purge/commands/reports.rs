//! How `status`, `check`, `plan` and `standing` present what they know.

use crate::support::api::Api;
use crate::support::{Database, Queue, Run, World};
use crate::workflow::crm;

fn lines(run: &Run) -> Vec<&str> {
    run.stdout.lines().collect()
}

#[tokio::test]
async fn status_gives_a_failure_before_any_counts() {
    let billing = Database::new(
        "CREATE TABLE invoices (id bigint PRIMARY KEY, workspace_id bigint);
         CREATE TABLE payouts (invoice_id bigint REFERENCES invoices);",
        "INSERT INTO invoices VALUES (:w, :w); INSERT INTO payouts VALUES (:w)",
    )
    .await;
    let mut world = crm(Queue::InProcess).await;
    let rules = "tables = { invoices = { column = 'workspace_id' }, payouts = { keep = 'the books' } }";
    world.add_database("billing", &billing, rules);
    world.db.run("INSERT INTO workspaces (id, name) VALUES (3, 'Earlier'), (4, 'Later')").await;
    world.decide(&["delete", "3", "--yes"]).await.succeeded();
    world.blocks("payouts").await;
    world.decide(&["request", "4", "--yes"]).await.succeeded();

    for command in [&["status", "1"][..], &["status"]] {
        let run = world.run_as_text(command).await;
        let lines = lines(&run);
        assert!(lines[0].starts_with("tenant 1: failed at remove:billing"), "{run:?}");
        assert!(lines[1].starts_with("  why: ") && lines[1].contains("payouts"), "{run:?}");
        assert!(lines[2].ends_with("tenant-purge retry 1 --reason REASON"), "{run:?}");
        assert_eq!(lines[3..7], ["  removed:", "  10  app/contacts", "  30  app/notes", "   1  app/visits"]);
    }
}

/// Three indexes are missing, two of them on `notes`.
async fn without_indexes() -> World {
    World::new(
        "CREATE TABLE contacts (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces);
         CREATE TABLE notes (workspace_id bigint REFERENCES workspaces, contact_id bigint REFERENCES contacts);",
        "INSERT INTO contacts VALUES (:w, :w); INSERT INTO notes VALUES (:w, :w)",
        "contacts = { column = 'workspace_id' }\nnotes = { column = 'workspace_id' }\n",
    )
    .await
}

#[tokio::test]
async fn check_merges_its_advice_on_indexes_as_text_but_not_as_json() {
    let world = without_indexes().await;
    let findings = world.run(&["check"]).await.lines();
    assert_eq!(findings.iter().map(|finding| &finding["kind"]).collect::<Vec<_>>(), ["index"; 3]);
    let statements: Vec<&str> = findings.iter().map(|finding| finding["fix"].as_str().unwrap()).collect();

    let run = world.run_as_text(&["check"]).await;
    let (warning, rest) = run.stdout.split_once('\n').unwrap();
    assert!(warning.starts_with("warning: app: ") && warning.ends_with(": contacts, notes"), "{run:?}");
    assert_eq!(rest.lines().map(str::trim).collect::<Vec<_>>(), statements);
    assert_eq!(run.stderr, "Errors: 0. Warnings: 1.\n");

    for statement in statements {
        world.db.run(statement).await;
    }
    let run = world.run_as_text(&["check", "--strict"]).await;
    assert!(run.code == 0 && run.stdout.is_empty(), "{run:?}");
}

#[tokio::test]
async fn a_strict_check_can_ignore_missing_indexes_but_nothing_else() {
    let mut world = without_indexes().await;
    let lenient = ["check", "--strict", "--ignore-index-advice"];
    world.run(&["check", "--strict"]).await.exited(1);
    assert_eq!(world.run(&lenient).await.succeeded()["kind"], "index");
    assert_eq!(world.run_as_text(&["check", "--strict"]).await.code, 1);
    assert_eq!(world.run_as_text(&lenient).await.code, 0);
    let without_strict = world.run(&["check", "--ignore-index-advice"]).await;
    assert!(without_strict.code == 2 && without_strict.stderr.contains("--strict"), "{without_strict:?}");

    // A table without a rule is an error. Keeping it, although it has a tenant column, is a warning.
    world.db.run("CREATE TABLE exports (workspace_id bigint)").await;
    world.run(&lenient).await.exited(1);
    world.config.tables += "exports = { keep = 'shared' }";
    world.run(&["check"]).await.succeeded();
    world.run(&lenient).await.exited(1);
    assert_eq!(world.run_as_text(&lenient).await.code, 1);
}

#[tokio::test]
async fn plan_says_what_it_leaves_out_of_a_count() {
    let world = World::new(
        "CREATE TABLE users (id bigint PRIMARY KEY);
         CREATE TABLE memberships (workspace_id bigint REFERENCES workspaces, user_id bigint REFERENCES users);
         INSERT INTO users VALUES (101), (102), (103);",
        "INSERT INTO memberships SELECT :w, id FROM users",
        "memberships = { column = 'workspace_id' }\nusers = { referenced_by = 'memberships' }\n",
    )
    .await;
    let assert_remark_below = async |count_and_table: &str, remark: &str| {
        let run = world.run_as_text(&["plan", "1"]).await;
        let lines = lines(&run);
        let position = lines.iter().position(|line| line.trim().starts_with(count_and_table));
        let position = position.unwrap_or_else(|| panic!("expected `{count_and_table}`: {run:?}"));
        let indent = " ".repeat(lines[position].find("users").unwrap() + 2);
        assert_eq!(lines[position + 1], format!("{indent}{remark}"), "{run:?}");
    };
    assert_remark_below("0  users", "(not counting 3 that stay, because others use them too)").await;

    world.db.run("DELETE FROM memberships WHERE workspace_id = 2 AND user_id > 101").await;
    assert_remark_below("2  users", "(not counting 1 that stays, because others use it too)").await;
}

#[tokio::test]
async fn the_command_and_the_api_give_the_same_standing() {
    let world = crm(Queue::InProcess).await;
    world.purges_cleanly().await;
    let mut server = world.serve("api").await;
    let api = Api::new(&server.ready().await, &world.token("gateway", "standing").await);
    for (tenant, standing) in [("1", "deleted"), ("2", "active")] {
        let from_command = world.run(&["standing", tenant]).await.succeeded();
        assert_eq!(from_command["standing"], standing);
        assert_eq!(api.get(&format!("/v1/tenants/{tenant}/standing")).await, (200, from_command));
    }
}

//! A failure that a trigger causes names the trigger, and how to turn it off.

use super::by_column;
use crate::support::World;

async fn fails(trigger: &str, body: &str, words: &str) {
    let mut world = World::new(
        &format!(
            "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint); CREATE TABLE log (workspace_id bigint);
             CREATE TABLE audit (workspace_id bigint REFERENCES workspaces);
             CREATE FUNCTION act() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN OLD; END $$;
             CREATE {trigger} FOR EACH ROW EXECUTE FUNCTION act()"
        ),
        "INSERT INTO contacts VALUES (:w, :w); INSERT INTO log VALUES (:w)",
        &(by_column("contacts log") + "audit = { keep = 'evidence' }"),
    )
    .await;
    world.config.limits = "rounds = 2".into();
    let summary = world.blocks(words).await["failure"]["summary"].to_string();
    assert!(summary.contains("`skip_delete_triggers`") && !summary.contains("secret"), "{summary}");
}

#[tokio::test]
async fn a_trigger_that_raises_an_error_is_named_with_a_remedy() {
    fails("TRIGGER refuse BEFORE DELETE ON contacts", "RAISE 'a secret'", "refuse on contacts").await;
    fails("TRIGGER refuse AFTER DELETE ON workspaces", "PERFORM 1 / 0", "refuse on workspaces").await;
    let deferred = "CONSTRAINT TRIGGER refuse AFTER DELETE ON contacts INITIALLY DEFERRED";
    fails(deferred, "RAISE 'a secret'", "refuse on contacts").await;
}

#[tokio::test]
async fn a_trigger_that_writes_a_row_about_the_tenant_is_named_with_a_remedy() {
    fails("TRIGGER note AFTER DELETE ON workspaces", "INSERT INTO audit VALUES (OLD.id)", "note on workspaces").await;
    fails("TRIGGER note AFTER DELETE ON contacts", "INSERT INTO audit VALUES (OLD.id)", "note on contacts").await;
    fails("TRIGGER note AFTER DELETE ON log", "INSERT INTO log VALUES (OLD.workspace_id)", "note on log").await;
}

#[tokio::test]
async fn a_trigger_that_refuses_set_null_is_named() {
    let world = World::new(
        "CREATE TABLE users (last_workspace_id bigint REFERENCES workspaces);
         CREATE FUNCTION act() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no'; END $$;
         CREATE TRIGGER frozen BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION act()",
        "INSERT INTO users VALUES (:w)",
        "users = { keep = 'shared', set_null = 'last_workspace_id' }",
    )
    .await;
    world.blocks("a trigger on users (frozen)").await;
}

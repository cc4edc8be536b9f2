//! A tenant column of type `text` is compared as the tenant table compares its key.

use super::by_column;
use crate::support::{Database, World};

const UUID: &str = "0a0b0c0d-0000-0000-0000-00000000000";
const TYPES: &str = "CREATE EXTENSION citext; CREATE DOMAIN slug AS citext;
    CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);";

async fn with_key(key_type: &str, key: &str, other_spelling: &str) -> World {
    World::bare(
        &format!(
            "{TYPES} CREATE TABLE workspaces (id {key_type} PRIMARY KEY, name text, created_at date);
             CREATE TABLE filings (workspace_id text)"
        ),
        &format!("INSERT INTO workspaces VALUES ('{key}'); INSERT INTO filings VALUES ('{key}'), ('{other_spelling}')"),
        &by_column("filings"),
    )
    .await
}

#[tokio::test]
async fn every_spelling_of_the_key_goes_and_none_is_taken_for_a_leftover() {
    let (lower, upper) = (format!("{UUID}:w"), format!("{}:w", UUID.to_uppercase()));
    for (key_type, key, other_spelling) in [
        ("citext", "north:w", "NORTH:w"),
        ("slug", "North:w", "nORTH:w"),
        ("text COLLATE caseless", "north:w", "NORTH:w"),
        ("char(8)", "north:w", "north:w  "),
        ("uuid", &lower, &upper),
    ] {
        let world = with_key(key_type, key, other_spelling).await;
        for finding in world.run(&["check"]).await.lines() {
            assert_eq!(finding["kind"], "index", "{key_type}: {finding}");
            world.db.run(finding["fix"].as_str().unwrap()).await;
        }
        world.run(&["check", "--strict"]).await.succeeded();
        world.assert_purged(&world.decide(&["delete", &key.replace(":w", "1"), "--yes"]).await.succeeded()).await;
    }
}

#[tokio::test]
async fn a_database_without_citext_and_its_fence_ignore_case_too() {
    let mut world = with_key("citext", "north:w", "NORTH:w").await;
    let other = Database::new("CREATE TABLE hits (workspace_id text)", "INSERT INTO hits VALUES ('NORTH:w')").await;
    world.add_database("other", &other, "tables.hits.column = 'workspace_id'");
    world.run(&["migrate"]).await.succeeded();
    let fence = world.run(&["sql", "fence", "--participant", "app"]).await.succeeded();
    world.db.run(fence["sql"].as_str().unwrap()).await;
    world.decide(&["delete", "north1", "--yes"]).await.succeeded();
    other.assert_only_neighbour().await;
    assert!(world.db.try_run("INSERT INTO filings VALUES ('North1')").await.unwrap_err().contains("is gone"));
    world.db.assert_only_neighbour().await;
}

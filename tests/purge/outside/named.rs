//! Tests of the objects that rows name through an `objects` rule.

use serde_json::json;

use crate::support::bucket::{Bucket, control_characters};
use crate::support::{Database, QUEUES, World};

pub const UPLOADS: &str = "CREATE TABLE uploads (workspace_id bigint, key text); CREATE INDEX ON uploads (key);";
pub const RULE: &str = "uploads = { column = 'workspace_id', objects = [{ store = 'files', key = 'key' }] }\n";

#[tokio::test]
async fn every_version_of_exactly_the_named_keys_goes_unless_a_surviving_row_names_it() {
    let spared =
        ["shared", "template", "archived", "w/1/lent", "w/2/borrowed", "own-2", "own-10", "own-1x", "thumbs/own-2"];
    let bucket = Bucket::with(&spared).await;
    let expected = bucket.contents().await;
    let odd = format!("odd +%{}end", control_characters());
    bucket.put_all(["own-1", "own-1", &odd, "w/1/both", "thumbs/own-1", "logo-1"].map(String::from)).await;
    bucket.client.delete_object().bucket(&bucket.name).key("own-1").send().await.unwrap();
    bucket.start_upload("half").await;

    let mut world = World::new(
        &format!(
            "{UPLOADS} ALTER TABLE workspaces ADD logo text; CREATE TABLE templates (key text); INSERT INTO templates VALUES ('template');
             INSERT INTO uploads VALUES (2, 'w/1/lent')"
        ),
        &"INSERT INTO uploads VALUES (:w, 'own-:w'), (:w, 'shared'), (:w, NULL), (:w, ''); UPDATE workspaces SET logo = 'logo-:w' WHERE id = :w;
         INSERT INTO uploads SELECT 1, unnest(ARRAY['template', 'archived', 'w/2/borrowed', 'w/1/both', 'ODD', 'half', 'never written', repeat('x', 5000)]) WHERE :w = 1".replace("ODD", &odd),
        "uploads = { column = 'workspace_id', objects = [{ store = 'files', key = 'key' }, { store = 'files', key = \"'thumbs/' || key\", where = \"key LIKE 'own%'\" }] }
         templates = { keep = 'shared', objects = { store = 'files', key = 'key' } }
         workspaces = { objects = [{ store = 'files', key = 'logo' }] }",
    )
    .await;
    let archive =
        Database::new("CREATE TABLE copies (w int, key text)", "INSERT INTO copies SELECT 2, 'archived' WHERE :w = 2")
            .await;
    world.config.others = bucket.section();
    world.add_database(
        "archive",
        &archive,
        "tables.copies = { column = 'w', objects = [{ store = 'files', key = 'key' }] }",
    );
    let status = world.delete().await.succeeded();
    world.assert_purged(&status).await;
    assert_eq!(bucket.contents().await, expected);
    assert_eq!(status["removed"]["files"], json!({ "versions": 6, "delete_markers": 1, "uploads": 1 }));
}

#[tokio::test]
async fn all_of_many_named_objects_are_deleted_although_a_worker_is_killed() {
    for queue in QUEUES {
        let rows = "INSERT INTO uploads SELECT :w, 'k' || CASE WHEN n > 1 OR :w = 2 THEN md5(:w || '/' || n) ELSE '' END FROM generate_series(1, CASE :w WHEN 1 THEN 1100 ELSE 300 END) n";
        let mut world = World::new(UPLOADS, rows, RULE).await.on(queue);
        let bucket = Bucket::with(&[]).await;
        bucket.put_all(world.db.texts("SELECT key FROM uploads WHERE workspace_id = 2").await).await;
        let expected = bucket.contents().await;
        bucket.put_all(world.db.texts("SELECT key FROM uploads WHERE workspace_id = 1").await).await;
        world.config.others = bucket.section().replace("prefixes", "# prefixes");
        world.config.limits = "lease = '1s'".into();
        let purge = world.start_delete();
        world.db.until("SELECT FROM tenant_purge.lanes WHERE step = 'remove:files' AND state = 'taken'").await;
        purge.signal("KILL");
        purge.finish().await;
        world.purges_cleanly().await;
        assert_eq!(bucket.contents().await, expected);
    }
}

#[tokio::test]
async fn a_named_object_that_is_written_again_is_found_by_verification() {
    let mut world = World::new(UPLOADS, "INSERT INTO uploads VALUES (:w, 'own-:w')", RULE).await;
    let bucket = Bucket::with(&["own-2"]).await;
    let expected = bucket.contents().await;
    world.config.others = bucket.section();
    world.cross_boundary().await;
    for (role, step) in [("verifier", "remove:app"), ("participant", "verify")] {
        let worker = world.serve(role).await;
        world.db.until(&format!("SELECT FROM tenant_purge.lanes WHERE step = '{step}'")).await;
        worker.stop().await;
    }
    bucket.put("own-1").await;
    assert_eq!(world.delete().await.succeeded()["removed"]["files"], json!({ "versions": 1 }));
    assert_eq!(bucket.contents().await, expected);
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn an_objects_rule_that_is_added_after_its_rows_were_deleted_blocks() {
    let schema = format!("{UPLOADS} ALTER TABLE workspaces ADD parent_id bigint REFERENCES workspaces");
    let mut world =
        World::new(&schema, "INSERT INTO uploads VALUES (:w, 'own-:w')", "uploads = { column = 'workspace_id' }").await;
    world.config.others = Bucket::with(&["own-1"]).await.section();
    world.db.change_neighbour("UPDATE workspaces SET parent_id = 1 WHERE id = 2").await;
    world.blocks("workspaces_parent_id_fkey").await;
    world.config.tables = RULE.replace("'files'", "'file'");
    world.retry().await.refused("did you mean `files`?");
    world.config.tables = RULE.into();
    world.retry().await.failed("their keys in files are lost");
}

#[tokio::test]
async fn an_object_that_the_tenants_row_names_only_after_a_last_moment_write_is_deleted() {
    let mut world = World::new(
        "ALTER TABLE workspaces ADD logo text",
        "",
        "workspaces.objects = { store = 'files', key = 'logo' }",
    )
    .await;
    let bucket = Bucket::with(&["other"]).await;
    let expected = bucket.contents().await;
    bucket.put("late").await;
    world.config.others = bucket.section();
    let late = "UPDATE workspaces SET logo = 'late' WHERE id = 1";
    world.assert_purged(&crate::workflow::purge_with_a_last_write(&world, late).await).await;
    assert_eq!(bucket.contents().await, expected);
}

#[tokio::test]
async fn a_store_is_uncounted_once_the_keys_of_its_named_objects_are_forgotten() {
    for (recounts, uncounted) in [("['1h']", json!([])), ("[]", json!(["files"]))] {
        let bucket = Bucket::with(&["own-2"]).await;
        let expected = bucket.contents().await;
        bucket.put("own-1").await;
        let mut world = World::new(UPLOADS, "INSERT INTO uploads VALUES (:w, 'own-:w')", RULE).await;
        world.config.others = bucket.section();
        world.config.limits = format!("recounts = {recounts}");
        world.purges_cleanly().await;
        let report = world.run(&["reapply"]).await.succeeded();
        assert_eq!(report["uncounted"].as_array().map_or(json!([]), |names| json!(names)), uncounted, "{report}");
        assert_eq!(bucket.contents().await, expected);
    }
}

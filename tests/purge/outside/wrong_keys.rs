//! Tests of `objects` rules whose values are not the exact keys of their objects.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::named::{RULE, UPLOADS};
use crate::support::World;
use crate::support::bucket::Bucket;
use crate::support::stub::Stub;

/// A trigger that fails a purge at its last step, when everything else is gone.
const REFUSE_AT_THE_END: &str = "
    CREATE FUNCTION harness.refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'not yet'; END $$;
    CREATE TRIGGER refuse BEFORE DELETE ON workspaces FOR EACH ROW EXECUTE FUNCTION harness.refuse();";

/// Gives each tenant uploads whose object key is the SQL expression `value`, in which `:w` stands for the tenant.
async fn with_values(value: &str, bucket: &Bucket) -> World {
    let mut world = World::new(UPLOADS, &format!("INSERT INTO uploads SELECT :w, {value}"), RULE).await;
    world.config.others = bucket.section();
    world
}

/// Asserts that the preflight blocks the purge with these words and that no object goes. Returns the blocker.
async fn expect_blocker(world: &World, bucket: &Bucket, words: &str) -> Value {
    let before = bucket.contents().await;
    let blocker = world.assert_preflight_blocks(words).await;
    assert_eq!(bucket.contents().await, before);
    blocker
}

#[tokio::test]
async fn a_rule_whose_values_name_no_object_blocks_and_says_why() {
    let bucket = Bucket::with(&["up/1/my secret", "up/2/my secret"]).await;
    for (value, cause) in [
        ("'/up/:w/my secret'", "leading slash"),
        ("'up/:w/my%20secret'", "percent-encoded"),
        ("ARRAY['up/:w/my secret']", "arrays or JSON"),
        ("jsonb_build_array('up/:w/my secret')", "arrays or JSON"),
        ("'up/:w/'", "end in `/`"),
        ("'https://example.com/up/:w/secret'", "URLs"),
        ("repeat('secret', 200)", "longer than"),
        ("'up/../:w/secret'", "no value"),
    ] {
        let world = with_values(value, &bucket).await;
        let blocker = expect_blocker(&world, &bucket, cause).await;
        let summary = blocker["summary"].as_str().unwrap();
        assert!(
            summary.contains("`key` of uploads names an object in files") && !summary.contains("secret"),
            "{summary}"
        );
        assert_eq!(blocker["waiver"], "files/uploads");
        assert_eq!(
            blocker["keys"],
            json!(world.db.texts("SELECT left(key, 200) FROM uploads WHERE workspace_id = 1").await)
        );
        let query = blocker["query"].as_str().unwrap().trim_end_matches(';');
        assert_eq!(world.db.count(&format!("({query}) AS listed")).await, 1);
    }
}

#[tokio::test]
async fn one_object_among_many_lost_ones_shows_that_the_rule_is_right() {
    let values = "'up/:w/' || n FROM generate_series(1000, 3500) n";
    for (neighbours, own, own_upload) in
        [(&["up/2/3500"][..], None, None), (&["a"], Some("up/1/3500"), None), (&["a"], None, Some("up/1/3500"))]
    {
        let bucket = Bucket::with(neighbours).await;
        let expected = bucket.contents().await;
        bucket.put_all(own.map(String::from)).await;
        if let Some(key) = own_upload {
            bucket.start_upload(key).await;
        }
        with_values(values, &bucket).await.purges_cleanly().await;
        assert_eq!(bucket.contents().await, expected);
    }
}

#[tokio::test]
async fn a_rule_whose_files_are_all_gone_can_be_waived() {
    let bucket = Bucket::with(&["w/2/a"]).await;
    let world = with_values("'lost-:w'", &bucket).await;
    let expected = bucket.contents().await;
    expect_blocker(&world, &bucket, "no value").await;
    let status = world.decide(&["delete", "1", "--yes", "--waive", "files/uploads"]).await.succeeded();
    world.assert_purged(&status).await;
    assert_eq!(bucket.contents().await, expected);
}

#[tokio::test]
async fn a_retry_is_not_blocked_because_its_own_purge_has_deleted_the_named_objects() {
    let bucket = Bucket::with(&["w/2/a"]).await;
    let expected = bucket.contents().await;
    bucket.put("logo").await;
    // The tenant's row goes last, and names its logo until then.
    let mut world = World::new(
        &format!("ALTER TABLE workspaces ADD logo text NOT NULL DEFAULT ''; {REFUSE_AT_THE_END}"),
        "UPDATE workspaces SET logo = 'logo' WHERE id = 1",
        "workspaces.objects = { store = 'files', key = 'logo' }",
    )
    .await;
    world.config.others = bucket.section();
    world.blocks("refuse").await;
    assert_eq!(bucket.contents().await, expected);
    world.db.run("DROP TRIGGER refuse ON workspaces").await;
    world.assert_purged(&world.retry().await.succeeded()).await;
}

#[tokio::test]
async fn a_retry_blocks_on_misspelled_keys_whose_rows_are_gone() {
    let bucket = Bucket::with(&["own-1", "up/1", "own-2"]).await;
    let world = with_values("'own-:w'", &bucket).await;
    world.cross_boundary().await;
    world.db.run(&format!("INSERT INTO uploads VALUES (1, 'https://example.com/up/1'); {REFUSE_AT_THE_END}")).await;
    world.delete().await.exited(1);
    world.db.run("DROP TRIGGER refuse ON workspaces").await;
    world.retry().await.failed("rows that are already removed");
    let version = bucket.client.head_object().bucket(&bucket.name).key("up/1").send().await.unwrap().version_id;
    bucket.client.delete_object().bucket(&bucket.name).key("up/1").set_version_id(version).send().await.unwrap();
    world.retry().await.succeeded();
    world.db.assert_only_neighbour().await;
    assert_eq!(bucket.contents().await.len(), 1);
}

#[tokio::test]
async fn after_a_restore_only_other_tenants_values_can_show_a_rule_to_be_wrong() {
    for (neighbours_key, state) in [("NULL", "completed"), ("'own-2'", "completed"), ("'lost'", "failed")] {
        let bucket = Bucket::with(&["own-2"]).await;
        let expected = bucket.contents().await;
        bucket.put("own-1").await;
        let world = with_values(&format!("CASE :w WHEN 1 THEN 'own-1' ELSE {neighbours_key} END"), &bucket).await;
        world.run(&["migrate"]).await.succeeded();
        let backup = world.db.back_up().await;
        world.purges_cleanly().await;
        world.db.restore(&backup).await;
        let reapplied = world.decide(&["reapply", "--apply"]).await;
        assert_eq!(world.status().await["state"], state, "{reapplied:?}");
        world.db.assert_neighbour_whole().await;
        assert_eq!(bucket.contents().await, expected);
    }
}

#[tokio::test]
async fn an_empty_column_names_no_object_even_if_the_key_expression_prefixes_it() {
    let bucket = Bucket::with(&["media/other"]).await;
    let mut world = with_values("''", &bucket).await;
    let expected = bucket.contents().await;
    world.config.tables = RULE.replace("key = 'key'", "key = \"'media/' || key\"");
    world.purges_cleanly().await;
    assert_eq!(bucket.contents().await, expected);
}

#[tokio::test]
async fn a_value_that_the_store_refuses_as_a_name_fails_no_purge() {
    let bucket = Bucket::with(&["own-2"]).await;
    let expected = bucket.contents().await;
    // The hidden files begin with `up/.`, which MinIO refuses as a prefix.
    bucket.put_all(('a'..='t').map(|letter| format!("up/.{letter}")).chain(["own-1".into()])).await;
    let values = "unnest(ARRAY['own-:w', 'https://example.com/:w/' || n, '../:w', 'a//:w', '/:w', 'up/.' || chr(CASE :w WHEN 1 THEN 96 + n ELSE 122 END)])
                  FROM generate_series(1, 20) n";
    with_values(values, &bucket).await.purges_cleanly().await;
    assert_eq!(bucket.contents().await, expected);
}

#[tokio::test]
async fn a_misspelled_key_among_right_ones_blocks_until_it_is_corrected() {
    let bucket = Bucket::with(&["own-2", "up/2/a b"]).await;
    let expected = bucket.contents().await;
    let url = format!("http://127.0.0.1/{}/up/:w/a%20b?signature=1", bucket.name);
    let below_bucket = format!("storage/{}/up/:w/a b", bucket.name);
    for value in [
        "/up/:w/a b",
        "up/:w/a%20b",
        &url,
        "[\"up/:w/a b\"]",
        "up/:w/",
        "up/:w/a b#page=2",
        "up/./:w/a b",
        &below_bucket,
    ] {
        bucket.put_all(["own-1", "up/1/a b"].map(String::from)).await;
        let world = with_values(&format!("unnest(ARRAY['own-:w', '{value}'])"), &bucket).await;
        let blocker = expect_blocker(&world, &bucket, "are not the exact keys").await;
        assert_eq!(
            (&blocker["keys"], &blocker["waiver"]),
            (&json!([value.replace(":w", "1")]), &json!("files/uploads"))
        );
        world.db.run("UPDATE uploads SET key = 'up/1/a b' WHERE workspace_id = 1 AND key <> 'own-1'").await;
        world.purges_cleanly().await;
        assert_eq!(bucket.contents().await, expected);
    }
}

#[tokio::test]
async fn a_misspelled_key_is_no_blocker_where_its_object_goes_or_stays_anyway() {
    let bucket = Bucket::with(&["own-2", "w/2/a", "odd key"]).await;
    let expected = bucket.contents().await;
    bucket.put_all(["own-1", "w/1/a", "odd%20key"].map(String::from)).await;
    let values =
        "unnest(ARRAY['own-:w', '/own-1', '/own-2', '/w/1/a', '/w/2/a', 'w/:w/', CASE :w WHEN 1 THEN 'odd%20key' END])";
    with_values(values, &bucket).await.purges_cleanly().await;
    assert_eq!(bucket.contents().await, expected);
}

#[tokio::test]
async fn a_retained_row_that_misspells_its_object_blocks() {
    let bucket = Bucket::with(&["own-1", "w/1/invoice", "w/2/invoice"]).await;
    let mut world = with_values("unnest(ARRAY['own-:w', '/w/:w/invoice'])", &bucket).await;
    world.config.tables = RULE.replace("objects", "retain = 'tax law', for = '10y', objects");
    expect_blocker(&world, &bucket, "retained rows need them").await;
}

#[tokio::test]
async fn a_prefix_that_misses_its_objects_by_a_leading_slash_blocks() {
    let bucket = Bucket::with(&["w/1/a", "w/2/a"]).await;
    let mut world = with_values("NULL", &bucket).await;
    world.config.others = bucket.section().replace("'w/", "'/w/");
    expect_blocker(&world, &bucket, "leading slash").await;
}

#[tokio::test]
async fn check_reports_a_rule_that_names_no_object_and_a_key_that_is_an_array_or_json() {
    let bucket = Bucket::with(&["up/2"]).await;
    let mut world = with_values("'up/:w'", &bucket).await;
    world.db.run("CREATE DOMAIN document AS jsonb; ALTER TABLE uploads ADD images text[], ADD file document").await;
    for (key, words) in [
        ("key", None),
        ("images[1]", None),
        ("'/' || key", Some("leading slash")),
        ("images", Some("has the type text[]")),
        ("file", Some("has the type jsonb")),
        ("file->'key'", Some("has the type jsonb")),
    ] {
        world.config.tables = RULE.replace("key = 'key'", &format!("key = \"{key}\""));
        let run = world.run(&["check"]).await;
        let finding = run.lines().into_iter().find(|finding| finding["kind"] == "objects");
        assert_eq!(run.code, i32::from(words.is_some()), "{key}: {run:?}");
        assert!(words.is_none_or(|words| finding.unwrap()["message"].as_str().unwrap().contains(words)), "{run:?}");
    }
}

/// Starts a stub store that has every object key under `up/`, and refuses to list those under `closed/`. The counter
/// says how many listings under `up/` it has answered.
async fn with_stub_store(value: &str) -> (World, Arc<AtomicUsize>) {
    let mut world = with_values(value, &Bucket::new().await).await;
    let lookups = Arc::<AtomicUsize>::default();
    let counter = lookups.clone();
    let stub = Stub::new(move |call, _| {
        let prefix = call.target.split(['?', '&']).find_map(|pair| pair.strip_prefix("prefix=")).unwrap_or_default();
        let version = format!("<Version><Key>{}</Key></Version>", prefix.replace("%2F", "/"));
        Some(if call.target.contains("uploads") {
            "<ListMultipartUploadsResult></ListMultipartUploadsResult>".into_response()
        } else if prefix.starts_with("closed") {
            (StatusCode::FORBIDDEN, "<Error><Code>AccessDenied</Code></Error>").into_response()
        } else if prefix.starts_with("up") {
            counter.fetch_add(1, Ordering::Relaxed);
            format!("<ListVersionsResult>{version}</ListVersionsResult>").into_response()
        } else {
            "<ListVersionsResult></ListVersionsResult>".into_response()
        })
    });
    world.env = vec![("AWS_ENDPOINT_URL", stub.await.url)];
    (world, lookups)
}

#[tokio::test]
async fn a_correct_rule_is_confirmed_by_one_request() {
    let (world, lookups) = with_stub_store("'up/:w/' || n FROM generate_series(1, 3000) n").await;
    world.run(&["plan", "1"]).await.succeeded();
    assert_eq!(lookups.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn a_key_that_the_credentials_may_not_list_is_not_taken_for_missing() {
    let (world, _) = with_stub_store("'closed//:w'").await;
    let run = world.run(&["plan", "1"]).await;
    let said = format!("{}{}", run.stdout, run.stderr);
    assert!(run.code != 0 && said.contains("AccessDenied") && !said.contains("files/uploads"), "{run:?}");
}

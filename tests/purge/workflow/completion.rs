//! `completed` is true at the moment that it is recorded, and the recounts find what comes later.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use axum::Json;
use axum::response::IntoResponse;
use serde_json::json;

use super::crm;
use crate::postgres::retention::years_pass;
use crate::support::bucket::Bucket;
use crate::support::stub::Stub;
use crate::support::{Queue, World};

async fn keys(bucket: &Bucket) -> BTreeSet<String> {
    let listed = bucket.client.list_objects_v2().bucket(&bucket.name).send().await.unwrap();
    listed.contents().iter().map(|object| object.key().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn an_upload_while_finalization_waits_for_a_lock_is_found_by_a_new_verification() {
    let mut world = crm(Queue::InProcess).await;
    let bucket = Bucket::with(&["w/1/a", "w/2/a"]).await;
    world.config.others = bucket.section();
    world.config.app.clear();
    world.config.limits = "attempts = 100".into();
    let application = world.db.begin("SELECT FROM workspaces WHERE id = 1 FOR KEY SHARE").await;
    let purge = world.start_delete();
    world.db.until("SELECT FROM tenant_purge.lanes WHERE step = 'finalize'").await;
    bucket.put("w/1/late").await;
    world.db.until("SELECT FROM tenant_purge.events WHERE kind = 'retrying'").await;
    application.commit().await;

    world.assert_purged(&purge.finish().await.succeeded()).await;
    assert_eq!(keys(&bucket).await, ["w/2/a".to_owned()].into());
}

#[tokio::test]
async fn an_upload_during_a_hold_after_the_verification_is_found_too() {
    let mut world = crm(Queue::InProcess).await;
    let bucket = Bucket::with(&["w/1/a", "w/2/a"]).await;
    world.config.others = bucket.section();
    world.config.app.clear();
    world.config.limits = "attempts = 100".into();
    let application = world.db.begin("SELECT FROM workspaces WHERE id = 1 FOR KEY SHARE").await;
    let purge = world.start_delete();
    world.db.until("SELECT FROM tenant_purge.lanes WHERE step = 'finalize'").await;
    world.decide(&["hold", "1"]).await.succeeded();
    application.commit().await;
    bucket.put("w/1/late").await;
    world.decide(&["release", "1"]).await.succeeded();

    world.assert_purged(&purge.finish().await.succeeded()).await;
    assert_eq!(keys(&bucket).await, ["w/2/a".to_owned()].into());
}

#[tokio::test]
async fn an_object_named_by_two_tenant_rows_is_deleted_when_both_tenants_are_purged_at_once() {
    let mut world = World::bare(
        "CREATE TABLE workspaces (id bigint PRIMARY KEY, name text, created_at timestamptz, logo text NOT NULL)",
        "INSERT INTO workspaces (id, logo) VALUES (:w, 'logos/:w.png')",
        "workspaces = { objects = [{ store = 'files', key = 'logo' }] }",
    )
    .await;
    let bucket = Bucket::with(&["logos/1.png", "logos/2.png"]).await;
    world.config.others = bucket.section();
    world.config.limits = "attempts = 100".into();
    world.db.run("INSERT INTO workspaces (id, logo) VALUES (3, 'logos/1.png')").await;
    world.run(&["migrate"]).await.succeeded();
    // Neither can complete until both have been verified.
    world.db.run(BLOCK_FINALIZATION).await;
    let gate = world.db.block_wait_triggers().await;
    let purge = world.start(&["delete", "1", "3", "--yes", "--reason", "a test"]);
    let waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'";
    world.db.until(&format!("{waiting} OFFSET 1")).await;
    gate.commit().await;

    let run = purge.finish().await;
    run.succeeded();
    world.db.assert_only_neighbour().await;
    assert_eq!(keys(&bucket).await, ["logos/2.png".to_owned()].into());
    let spared: Vec<_> = run.lines().iter().map(|status| status["spared"].clone()).collect();
    assert!(spared.contains(&json!({ "files": { "objects": 1 } })) && spared.contains(&json!({})), "{spared:?}");
}

/// Makes the finalization block before its first lock, for as long as `Database::block_wait_triggers` is in effect.
const BLOCK_FINALIZATION: &str = "
    CREATE FUNCTION harness.stand() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS $$ BEGIN
        PERFORM pg_advisory_xact_lock_shared(1) FROM tenant_purge.lanes JOIN tenant_purge.requests USING (job_id)
        WHERE step = 'verify' AND tenant = NEW.tenant;
        RETURN NEW;
    END $$;
    CREATE TRIGGER stand BEFORE INSERT ON tenant_purge.tenants FOR EACH ROW EXECUTE FUNCTION harness.stand();
    ALTER TABLE tenant_purge.tenants ENABLE ALWAYS TRIGGER stand";

/// A service that knows tenants only by the ids of their contacts, and holds a card for each id in the set.
async fn with_a_service(world: &mut World, cards: &[&str]) -> Arc<Mutex<BTreeSet<String>>> {
    let cards = Arc::new(Mutex::new(cards.iter().map(ToString::to_string).collect::<BTreeSet<_>>()));
    let held = cards.clone();
    let service = Stub::new(move |call, _| {
        let sent = call.json();
        let mut held = held.lock().unwrap();
        let is_named = |id: &String| sent["ids"].as_array().is_some_and(|ids| ids.contains(&json!(id)));
        let count = json!({ "cards": held.iter().filter(|id| is_named(id)).count() });
        if call.target == "/remove" {
            held.retain(|id| !is_named(id));
        }
        let answer =
            json!({ "protocol": 1, "resources": ["cards"], "status": "done", "removed": count, "counts": count });
        Some(Json(answer).into_response())
    })
    .await;
    world.config.others = format!(
        "[[participants]]\nname = 'billing'\nkind = 'http'\nurl = '{}'\nsecret = 'a test'\n\
         ids = 'SELECT id FROM contacts WHERE workspace_id = $1'",
        service.url
    );
    cards
}

#[tokio::test]
async fn a_recount_sends_the_saved_ids_and_after_the_last_one_the_service_is_uncounted() {
    let mut world = crm(Queue::InProcess).await;
    let cards = with_a_service(&mut world, &["101", "201"]).await;
    world.purges_cleanly().await;
    cards.lock().unwrap().insert("102".into());
    let report = world.run(&["reapply"]).await.exited(1);
    assert_eq!([&report["outcome"], &report["detail"]], ["back", "1 in billing/cards"]);

    let _worker = world.serve_all().await;
    world.db.run("UPDATE tenant_purge.requests SET recount_at = now()").await;
    world.db.until("SELECT FROM tenant_purge.requests WHERE state = 'completed' OFFSET 1").await;
    assert_eq!(*cards.lock().unwrap(), ["201".to_owned()].into());
    assert!(world.db.count("tenant_purge.saved_keys").await > 0);

    let a_week_later = "UPDATE tenant_purge.requests SET finished_at = now() - interval '8 days', recount_at = now()
                        WHERE recount_at IS NOT NULL";
    world.db.run(a_week_later).await;
    world.db.until("SELECT WHERE NOT EXISTS (SELECT FROM tenant_purge.saved_keys)").await;
    let report = world.run(&["reapply"]).await.succeeded();
    assert_eq!([&report["outcome"], &report["uncounted"]], [&json!("still_deleted"), &json!(["billing"])]);
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn a_recount_finds_a_late_child_and_a_late_object_by_their_saved_keys_and_leaves_a_spared_user() {
    let mut world = World::new(
        "CREATE TABLE users (id int PRIMARY KEY); INSERT INTO users VALUES (5);
         CREATE TABLE posts (id bigint PRIMARY KEY, workspace_id bigint, user_id int REFERENCES users, path text);
         CREATE TABLE comments (post_id bigint)",
        "INSERT INTO posts VALUES (:w, :w, 5, 'up/:w.pdf'); INSERT INTO comments VALUES (:w)",
        "posts = { column = 'workspace_id', objects = [{ store = 'files', key = 'path' }] }
         comments = { via = 'posts', on = { post_id = 'id' } }
         users = { referenced_by = 'posts' }",
    )
    .await;
    let bucket = Bucket::with(&["up/1.pdf", "up/2.pdf"]).await;
    world.config.others = bucket.section();
    world.purges_cleanly().await;
    assert_eq!(world.run(&["receipt", "1"]).await.succeeded()["spared"], json!({ "app": { "users": 1 } }));
    world.db.change_neighbour("UPDATE posts SET user_id = NULL").await;
    world.db.run("INSERT INTO comments VALUES (1); UPDATE tenant_purge.requests SET recount_at = now()").await;
    bucket.put("up/1.pdf").await;

    let _worker = world.serve_all().await;
    world.db.until("SELECT FROM tenant_purge.requests WHERE state = 'completed' OFFSET 1").await;
    world.db.assert_only_neighbour().await;
    assert_eq!(keys(&bucket).await, ["up/2.pdf".to_owned()].into());
}

#[tokio::test]
async fn delete_forgets_expired_keys_where_no_watcher_runs() {
    let mut world = crm(Queue::InProcess).await;
    with_a_service(&mut world, &["101", "201"]).await;
    world.purges_cleanly().await;
    world.db.run("UPDATE tenant_purge.requests SET keys_until = now(); INSERT INTO workspaces VALUES (3)").await;
    world.decide(&["delete", "3", "--yes"]).await.succeeded();
    assert_eq!(world.db.count("tenant_purge.saved_keys WHERE key <> '{}'").await, 0);
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn ids_that_find_nothing_block_unless_a_neighbours_ids_find_something_or_the_rule_is_waived() {
    let mut world = crm(Queue::InProcess).await;
    with_a_service(&mut world, &["201"]).await;
    world.run(&["plan", "1"]).await.succeeded();

    with_a_service(&mut world, &["card-101", "card-201"]).await;
    assert_eq!(
        world.assert_preflight_blocks("nothing is found under the values of `ids`").await["waiver"],
        "billing/ids"
    );
    let waived = world.decide(&["delete", "1", "--yes", "--waive", "billing/ids", "--waive", "billing/other"]).await;
    world.assert_purged(&waived.succeeded()).await;
    let waived = world.run(&["receipt", "1"]).await.succeeded()["waived"].clone();
    assert!(waived.as_array().unwrap().len() == 1 && waived[0]["rule"] == "ids", "{waived}");
}

#[tokio::test]
async fn a_finalization_that_is_blocked_runs_once_and_fails_the_job_at_that_step() {
    let world = crm(Queue::InProcess).await;
    let refuse_and_count = "
        CREATE SEQUENCE harness.finalizations;
        CREATE FUNCTION harness.refuse() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM nextval('harness.finalizations'); RAISE 'workspaces are never deleted'; END $$;
        CREATE TRIGGER refuse BEFORE DELETE ON workspaces FOR EACH ROW EXECUTE FUNCTION harness.refuse()";
    world.db.run(refuse_and_count).await;

    assert_eq!(world.delete().await.exited(1)["failure"]["step"], "finalize");
    assert_eq!(world.db.texts("SELECT last_value::text FROM harness.finalizations").await, ["1"]);
    let kinds = world.event_kinds().await;
    assert!(kinds.windows(3).any(|three| three == ["verified", "blocked", "failed"]), "{kinds:?}");
}

#[tokio::test]
async fn a_delete_that_is_refused_or_not_confirmed_requests_no_purge_of_expired_records() {
    let world = World::new(
        "CREATE TABLE invoices (workspace_id bigint NOT NULL REFERENCES workspaces)",
        "INSERT INTO invoices VALUES (:w)",
        "invoices = { column = 'workspace_id', retain = 'tax law', for = '1y' }",
    )
    .await;
    world.delete().await.succeeded();
    years_pass(&world, 2).await;

    let unconfirmed = world.start(&["delete", "1", "--reason", "a test"]).type_in("no\n").await;
    assert_ne!(unconfirmed.code, 0, "{unconfirmed:?}");
    world.decide(&["hold", "1"]).await.succeeded();
    assert_eq!(world.delete().await.code, 1);
    assert_eq!(world.db.count("tenant_purge.requests").await, 1);

    world.decide(&["release", "1"]).await.succeeded();
    assert_eq!(world.delete().await.succeeded()["removed"]["app"]["invoices"], 1);
    world.db.assert_only_neighbour().await;
}

//! What would stop a purge is found while it can still be cancelled, however it was requested.

use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::json;

use super::{crm, with_a_blocker};
use crate::support::api::{Api, metric};
use crate::support::bucket::Bucket;
use crate::support::process::assert_failed;
use crate::support::stub::Stub;
use crate::support::{QUEUES, Queue, World};

const WAITING_REQUEST: &str = "SELECT FROM tenant_purge.requests WHERE tenant = '1' AND waiting IS NOT NULL";

#[tokio::test]
async fn delete_makes_no_request_for_any_of_its_tenants_if_one_has_a_blocker() {
    let world = with_a_blocker(Queue::InProcess).await;
    let blocker = world.assert_preflight_blocks("awards_contact_id_fkey").await;
    assert_eq!(blocker["participant"], "app");
    assert_eq!(
        world.db.count(&format!("({}) found", blocker["query"].as_str().unwrap().trim_end_matches(';'))).await,
        1
    );

    world.decide(&["delete", "2", "1", "--yes"]).await.blocked("awards_contact_id_fkey");
    assert_eq!(world.standing("2").await, "active");
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_due_request_with_a_blocker_waits_says_so_and_starts_once_that_is_gone() {
    for queue in QUEUES {
        let mut world = with_a_blocker(queue).await;
        let receiver = Stub::new(|_, _| Some(StatusCode::NO_CONTENT.into_response())).await;
        world.config.others = format!("[notices]\nurl = '{}/notices'\nsecret = 'a test'", receiver.url);
        world.db.change_neighbour("ALTER TABLE awards ADD id int PRIMARY KEY DEFAULT 987654").await;
        world.run(&["migrate"]).await.succeeded();
        let requested = world.decide(&["request", "1", "--after", "0s", "--yes"]).await.succeeded();
        assert_eq!(requested["blockers"][0]["keys"], json!(["id = 987654"]), "{requested}");

        let mut worker = world.serve_all().await;
        let serving = worker.ready().await;
        world.db.until("SELECT FROM tenant_purge.requests WHERE failed_preflights >= 2").await;
        let status = world.reaches("scheduled").await;
        assert!(status["waiting"].as_str().unwrap().contains("awards_contact_id_fkey"), "{status}");
        assert_eq!(status["blockers"], requested["blockers"]);
        assert_eq!(world.standing("1").await, "scheduled");
        assert_eq!(metric(&serving, "tenant_purge_waiting_requests").await, 1);
        let notices = receiver.calls("/notices");
        assert_eq!(notices.iter().filter(|call| call.json()["type"] == "purge.waiting").count(), 1);
        assert!(notices.iter().all(|call| !call.body.contains("987654")), "a row's key was sent");
        let stored =
            "(SELECT blockers::text FROM tenant_purge.requests UNION SELECT message FROM tenant_purge.events) s(text)";
        assert_eq!(world.db.count(&format!("{stored} WHERE text LIKE '%987654%'")).await, 0);
        world.db.assert_untouched().await;

        world.db.change_neighbour("UPDATE awards SET contact_id = 201").await;
        world.assert_purged(&world.reaches("completed").await).await;
        assert_eq!(metric(&serving, "tenant_purge_waiting_requests").await, 0);
    }
}

#[tokio::test]
async fn a_table_with_no_rule_keeps_a_request_from_sql_or_the_api_cancellable() {
    let world = crm(Queue::InProcess).await;
    world.run(&["migrate"]).await.succeeded();
    world.db.run("CREATE TABLE invoices (workspace_id bigint)").await;
    world.assert_preflight_blocks("invoices has no rule").await;
    let token = world.token("staff", "request,operate").await;
    let mut worker = world.serve_all().await;
    let api = Api::new(&worker.ready().await, &token);

    let (code, status) = api.post("/v1/tenants/1/purge", json!({ "after": "0s" })).await;
    assert!(code == 200 && status["blockers"][0]["summary"].as_str().unwrap().contains("has no rule"), "{status}");
    world.db.until(WAITING_REQUEST).await;
    assert_eq!(api.post("/v1/tenants/1/cancel", json!({})).await.1["state"], "cancelled");

    world
        .db
        .run("SELECT tenant_purge.request('1', 'closed', 'user 1'); UPDATE tenant_purge.requests SET due_at = now()")
        .await;
    world.db.until(WAITING_REQUEST).await;
    assert_eq!(world.db.texts("SELECT tenant_purge.cancel('1', 'reopened', 'user 1')::text").await, ["true"]);
    assert_eq!(world.standing("1").await, "active");
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_store_that_does_not_answer_is_listed_beside_the_other_blockers() {
    let mut world = with_a_blocker(Queue::InProcess).await;
    let service = Stub::new(|_, _| Some(StatusCode::SERVICE_UNAVAILABLE.into_response())).await;
    world.config.others =
        format!("[[participants]]\nname = 'billing'\nkind = 'http'\nurl = '{}'\nsecret = 'a test'", service.url);
    assert_eq!(world.assert_preflight_blocks("503").await["participant"], "billing");
    world.assert_preflight_blocks("awards_contact_id_fkey").await;
}

#[tokio::test]
async fn delete_purges_a_child_tenant_before_its_parent_in_whichever_order_they_are_named() {
    for keys in [["1", "3", "4"], ["4", "3", "1"]] {
        let world = crm(Queue::InProcess).await;
        world
            .db
            .run(
                "ALTER TABLE workspaces ADD parent_id bigint REFERENCES workspaces;
                 INSERT INTO workspaces (id, parent_id) VALUES (3, 1), (4, 3)",
            )
            .await;
        world.decide(&["delete", "1", "4", "--yes"]).await.blocked("workspaces_parent_id_fkey");
        assert_eq!(world.standing("4").await, "active");

        let run = world.decide(&[&["delete", "--yes"], &keys[..]].concat()).await;
        run.succeeded();
        assert_eq!(run.lines().iter().map(|status| status["tenant"].clone()).collect::<Vec<_>>(), ["4", "3", "1"]);
        world.db.run("ALTER TABLE workspaces DROP parent_id").await;
        world.db.assert_only_neighbour().await;
    }
}

#[tokio::test]
async fn reapply_locks_the_tenant_and_then_meets_its_blocker_before_any_removal() {
    let mut world = crm(Queue::InProcess).await;
    world.db.run("CREATE TABLE awards (contact_id bigint REFERENCES contacts)").await;
    world.config.tables += "awards = { keep = 'shared' }";
    let backup = world.db.back_up().await;
    world.purges_cleanly().await;
    world.db.restore(&backup).await;
    world.db.change_neighbour("INSERT INTO awards VALUES (101)").await;

    world.run(&["reapply", "--apply"]).await.exited(1);
    assert_failed(&world.status().await, "awards_contact_id_fkey");
    assert_eq!(world.standing("1").await, "deleting");
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_retry_that_abandons_saved_keys_takes_a_waiver_which_the_receipt_lists() {
    let mut world = World::new(
        "CREATE TABLE folders (id bigint PRIMARY KEY, workspace_id bigint REFERENCES workspaces);
         CREATE TABLE uploads (folder_id bigint REFERENCES folders, path text);
         CREATE TABLE pins (folder_id bigint REFERENCES folders)",
        "INSERT INTO folders VALUES (:w, :w); INSERT INTO uploads VALUES (:w, 'up/:w.pdf')",
        "",
    )
    .await;
    let bucket = Bucket::with(&["up/1.pdf", "up/2.pdf"]).await;
    let rules = |objects| {
        format!(
            "folders = {{ column = 'workspace_id' }}\npins = {{ keep = 'shared' }}\nuploads = {{ via = 'folders'{objects} }}"
        )
    };
    world.config.others = bucket.section();
    world.config.tables = rules(", objects = [{ store = 'files', key = 'path' }]");
    world.db.change_neighbour("INSERT INTO pins VALUES (1)").await;
    assert_eq!(world.blocks("pins").await["removed"]["app"]["uploads"], 1);
    world.db.change_neighbour("DELETE FROM pins").await;

    for changed in [", objects = [{ store = 'files', key = 'upper(path)' }]", ""] {
        world.config.tables = rules(changed);
        world.retry().await.refused("--waive files/uploads");
    }
    let retried = world.run(&["retry", "1", "--waive", "files/uploads", "--reason", "gone: by hand"]).await;
    world.assert_purged(&retried.succeeded()).await;
    let waiver = &world.run(&["receipt", "1"]).await.succeeded()["waived"][0];
    assert_eq!([&waiver["participant"], &waiver["rule"], &waiver["reason"]], ["files", "uploads", "gone: by hand"]);
}

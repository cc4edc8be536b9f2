//! Tests of notices, and of the flush of the application's caches.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::Value;

use super::{SECRET, assert_signed};
use crate::support::stub::Stub;
use crate::support::{QUEUES, Queue, Role};
use crate::workflow::crm;

#[tokio::test]
async fn notices_and_the_flush_are_retried_under_one_id_and_do_not_delay_the_purge() {
    for queue in QUEUES {
        let is_up = Arc::new(AtomicBool::new(false));
        let is_up_for_stub = is_up.clone();
        let status =
            move || if is_up_for_stub.load(Ordering::SeqCst) { StatusCode::NO_CONTENT } else { StatusCode::NOT_FOUND };
        let mut world = crm(queue).await;
        let stub = Stub::new(move |_, _| Some(status().into_response())).await;
        world.config.others = format!(
            "[notices]\nurl = '{0}/notices'\nsecret = '{SECRET}'\n[flush]\nurl = '{0}/flush'\nsecret = '{SECRET}'",
            stub.url
        );
        world.db.change_neighbour("ALTER TABLE workspaces ADD CHECK (true); CREATE TABLE awards (id bigint REFERENCES contacts); INSERT INTO awards VALUES (101)").await;
        world.config.tables += "awards = { keep = 'shared' }";
        world.blocks("awards").await;
        world.db.change_neighbour("UPDATE awards SET id = 201").await;
        let status = world.retry().await.succeeded();
        world.assert_purged(&status).await;
        assert_eq!(status["owed"].as_array().unwrap().len(), 5, "three notices, and a flush for each job: {status}");

        is_up.store(true, Ordering::SeqCst);
        assert_eq!(world.delete().await.succeeded()["owed"], Value::Array(Vec::new()));
        let calls = stub.calls("/notices");
        calls.iter().chain(&stub.calls("/flush")).for_each(assert_signed);
        for kind in ["purge.scheduled", "purge.failed", "purge.completed"] {
            let tries: Vec<_> = calls.iter().filter(|call| call.json()["type"] == kind).collect();
            assert!(
                tries.len() > 1
                    && tries.iter().all(|call| call.headers["webhook-id"] == tries[0].headers["webhook-id"]),
                "{kind}"
            );
        }
        assert!(calls.iter().any(|call| call.json()["data"]["removed"] == status["removed"]));
    }
}

#[tokio::test]
async fn a_flush_by_notify_arrives_before_the_first_removal() {
    let mut world = crm(Queue::InProcess).await;
    world.config.others = "[flush]\nnotify = 'access changed'".into();
    let mut listener = sqlx::postgres::PgListener::connect(&world.db.url(Role::Superuser)).await.unwrap();
    listener.listen("access changed").await.unwrap();
    world.request().await;
    let _worker = world.serve("watcher,verifier").await;
    let payload: Value = listener.recv().await.unwrap().payload().parse().unwrap();
    assert_eq!([&payload["type"], &payload["data"]["tenant"]], ["cache.flush", "1"]);
    world.db.assert_untouched().await;
    world.purges_cleanly().await;
}

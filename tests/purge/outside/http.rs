//! Tests of the `http` participant, with services that follow its protocol and services that break it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::{SECRET, assert_signed};
use crate::support::stub::Stub;
use crate::support::{Queue, World};
use crate::workflow::crm;

fn reply(value: Value) -> Option<Response> {
    Some(Json(value).into_response())
}

type Answer = fn(usize) -> Option<Response>;

/// Starts a stub service that has one card for every tenant except tenant 1. `answer` replaces its reply to
/// `operation`. It is given the number of earlier calls, and returns `None` to leave the call unanswered.
async fn service(
    operation: &'static str,
    answer: impl Fn(usize) -> Option<Response> + Send + Sync + 'static,
) -> (World, Stub) {
    let stub = Stub::new(move |call, earlier| match call.target.trim_start_matches("/purge/") {
        called if called == operation => answer(earlier),
        "manifest" => reply(json!({ "protocol": 1, "resources": ["cards"] })),
        "remove" => reply(json!({ "status": "done" })),
        _ => reply(json!({ "counts": { "cards": u8::from(call.json()["tenant"] != "1") } })),
    })
    .await;
    (with_service(&stub).await, stub)
}

async fn with_service(stub: &Stub) -> World {
    let mut world = crm(Queue::InProcess).await;
    world.config.limits = "attempts = 3\nidle_batches = 4".into();
    world.config.others = format!(
        "[[participants]]\nname = 'billing'\nkind = 'http'\nurl = '{}/purge/'\nsecret = '{SECRET}'\ntimeout = '2s'\n\
         ids = 'SELECT id FROM contacts WHERE workspace_id = $1 AND id % 100 < 3;'\n",
        stub.url.replace("://", "://user:hunter2@")
    );
    world
}

#[tokio::test]
async fn a_service_gets_signed_calls_with_the_saved_ids_and_its_own_cursor() {
    let (world, stub) = service("remove", |earlier| match earlier {
        0 => reply(json!({ "status": "more", "removed": { "cards": 2 }, "cursor": "page 2" })),
        _ => reply(json!({ "status": "done", "removed": { "cards": 1 } })),
    })
    .await;
    let status = world.delete().await.succeeded();
    world.assert_purged(&status).await;
    assert_eq!(status["removed"]["billing"], json!({ "cards": 3 }));
    let calls = stub.calls("/purge/remove");
    calls.iter().for_each(assert_signed);
    let sent = calls[1].json();
    assert_eq!(
        [&sent["tenant"], &sent["ids"], &sent["cursor"], &sent["request"]],
        [&json!("1"), &json!(["101", "102"]), &json!("page 2"), &status["request"]]
    );
    assert_eq!(
        world.db.count("tenant_purge.plans WHERE body::text LIKE '%hunter2%' OR body::text LIKE '%whsec%'").await,
        0
    );
}

#[tokio::test]
async fn a_bad_service_ends_in_a_clear_failure_and_never_in_completed() {
    let cases: [(&str, Answer, &str); 13] = [
        ("remove", |_| Some(StatusCode::BAD_GATEWAY.into_response()), "502 Bad Gateway; gave up after 3 attempts"),
        ("remove", |_| None, "no answer within 2s"),
        ("remove", |_| Some(StatusCode::UNAUTHORIZED.into_response()), "401"),
        (
            "remove",
            |_| Some(axum::response::Redirect::temporary("/elsewhere").into_response()),
            "redirects are not followed",
        ),
        ("remove", |_| Some("<html>".into_response()), "not what the protocol asks for"),
        ("remove", |_| Some(" ".repeat(100_000).into_response()), "more than 64 KiB"),
        ("remove", |_| reply(json!({ "status": "more" })), "made no progress"),
        (
            "remove",
            |n| reply(json!({ "status": "more", "removed": { "cards": 1 }, "cursor": n.to_string() })),
            "made no progress",
        ),
        (
            "remove",
            |_| reply(json!({ "status": "blocked", "reason": "an invoice\u{0} is open" })),
            "an invoice is open",
        ),
        ("inventory", |_| Some(StatusCode::NO_CONTENT.into_response()), "not what the protocol asks for"),
        ("inventory", |_| reply(json!({ "counts": {} })), "lacks a count"),
        ("inventory", |_| reply(json!({ "counts": { "cards": -1 } })), "not what the protocol asks for"),
        ("inventory", |_| reply(json!({ "counts": { "cards": 4 } })), "4 in billing/cards"),
    ];
    for (operation, answer, words) in cases {
        let (world, stub) = service(operation, answer).await;
        world.blocks(words).await;
        assert!(stub.calls("/elsewhere").is_empty());
        assert_eq!(world.db.count("workspaces").await, 2);
    }
}

#[tokio::test]
async fn a_manifest_that_changes_during_the_purge_fails_it_and_names_the_change() {
    let has_removed = AtomicBool::new(false);
    let stub = Stub::new(move |call, _| match call.target.trim_start_matches("/purge/") {
        "manifest" if has_removed.load(SeqCst) => reply(json!({ "protocol": 1, "resources": ["cards", "notes"] })),
        "manifest" => reply(json!({ "protocol": 1, "resources": ["cards"] })),
        "remove" => {
            has_removed.store(true, SeqCst);
            reply(json!({ "status": "done" }))
        }
        _ => reply(json!({ "counts": { "cards": u8::from(call.json()["tenant"] != "1") } })),
    })
    .await;
    let world = with_service(&stub).await;
    world.delete().await.failed("notes is new");
    world.db.assert_neighbour_whole().await;
    assert_eq!(world.db.count("workspaces").await, 2);
}

#[tokio::test]
async fn a_service_that_is_down_or_speaks_another_protocol_is_refused_before_anything_goes() {
    let (world, _stub) = service("manifest", |_| Some(StatusCode::SERVICE_UNAVAILABLE.into_response())).await;
    world.assert_preflight_blocks("answered 503").await;
    let (world, _stub) = service("manifest", |_| reply(json!({ "protocol": 2, "resources": ["cards"] }))).await;
    world.assert_preflight_blocks("speaks protocol 2").await;
}

#[tokio::test]
async fn retry_after_is_honoured_and_not_applicable_is_recorded() {
    let refused_at = std::sync::OnceLock::new();
    let (world, _stub) = service("remove", move |_| match refused_at.get_or_init(Instant::now).elapsed().as_millis() {
        0..1000 => Some((StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response()),
        _ => reply(json!({ "status": "not_applicable" })),
    })
    .await;
    world.purges_cleanly().await;
    assert_eq!(world.event_kinds().await.iter().filter(|kind| *kind == "retrying").count(), 1);
    assert!(world.run(&["events", "1"]).await.stdout.contains("remove:billing does not apply"));
}

#[tokio::test]
async fn an_id_whose_row_comes_after_the_purge_has_begun_is_sent_too() {
    let (world, stub) = service("nothing", |_| None).await;
    world.run(&["migrate"]).await.succeeded();
    world.db.run(&crate::workflow::on_event("prepared", "true", "INSERT INTO contacts VALUES (300, 1)")).await;
    world.delete().await.succeeded();
    assert_eq!(stub.calls("/purge/remove")[0].json()["ids"], json!(["101", "102", "300"]));
    world.db.assert_only_neighbour().await;
}

//! Input at each limit of `docs/limits.md` is accepted, and input past it is refused.

use axum::response::IntoResponse;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::api::{Api, HTTP};
use crate::support::stub::Stub;
use crate::support::{Queue, World};
use crate::workflow::crm;

/// Pads `text` to `bytes` bytes with spaces, which JSON and TOML ignore.
fn padded(text: impl ToString, bytes: usize) -> String {
    let text = text.to_string();
    format!("{text}{}", " ".repeat(bytes - text.len()))
}

#[tokio::test]
async fn a_configuration_file_may_have_4_mib() {
    let world = crm(Queue::InProcess).await;
    let delete = async || world.start_raw(&["delete", "1", "--reason", "a test", "--yes", "--json"]).finish().await;
    let files = [("purge.toml", world.config_text()), ("queues.toml", include_str!("../../../queues.toml").into())];
    for (name, text) in files {
        std::fs::write(world.path(name), padded(&text, (4 << 20) + 1)).unwrap();
        delete().await.refused(&format!("{name}: it is larger than 4 MiB"));
        std::fs::write(world.path(name), padded(&text, 4 << 20)).unwrap();
    }
    world.db.assert_untouched().await;
    world.assert_purged(&delete().await.succeeded()).await;
}

#[tokio::test]
async fn a_setting_past_its_limit_is_refused() {
    let mut world = crm(Queue::InProcess).await;
    for (limits, words) in [
        ("batch_rows = 1000001", "at most 1000000"),
        ("lanes = 65", "at most 64"),
        ("lease = '999ms'", "at least 1s"),
        ("lost_after = '999ms'", "at least 1s"),
        ("grace_period = '73001d'", "at most 200 years"),
    ] {
        world.config.limits = limits.into();
        world.refuses(words).await;
    }
    world.config.limits =
        "batch_rows = 1000000\nlanes = 64\nlease = '1s'\nlost_after = '1s'\ngrace_period = '73000d'".into();
    world.config.deployment = "d".repeat(64);
    world.refuses("1 to 63 letters").await;
    world.config.deployment.pop();
    world.config.others = format!("[flush]\nnotify = '{}'", "c".repeat(64));
    world.refuses("up to 63 bytes").await;
    world.config.others = format!("[flush]\nnotify = '{}'", "c".repeat(63));
    world.purges_cleanly().await;
}

#[tokio::test]
async fn a_rule_may_take_64_hops() {
    let table = |n: u32| format!("CREATE TABLE t{n} (id bigint PRIMARY KEY REFERENCES t{});", n - 1);
    let rule = |n: u32| format!("t{n} = {{ via = 't{}' }}\n", n - 1);
    let mut world = World::new(
        &format!("CREATE TABLE t0 (id bigint PRIMARY KEY); {}", (1..=65).map(table).collect::<String>()),
        "INSERT INTO t0 VALUES (:w); INSERT INTO t1 VALUES (:w)",
        &format!("t0 = {{ column = 'id' }}\n{}", (1..=65).map(rule).collect::<String>()),
    )
    .await;
    world.assert_preflight_blocks("64 hops").await;
    world.config.tables = world.config.tables.replace(&rule(65), "t65 = { keep = 'too far' }");
    world.run(&["check"]).await.succeeded();
}

#[tokio::test]
async fn a_key_may_have_500_bytes_and_a_reason_2000() {
    let world = World::bare(
        "CREATE TABLE workspaces (id text PRIMARY KEY, name text, created_at timestamptz DEFAULT now())",
        "INSERT INTO workspaces (id) VALUES (repeat('é', 250) || CASE :w WHEN 2 THEN 'x' ELSE '' END)",
        "",
    )
    .await;
    let (key, reason) = ("é".repeat(250), "é".repeat(1000));
    let delete = async |key: &str, reason: &str| world.run(&["delete", key, "--yes", "--reason", reason]).await;
    delete(&format!("{key}x"), &reason).await.refused("at most 500 bytes");
    delete(&key, &format!("{reason}x")).await.refused("longer than 2000 bytes");
    world.db.assert_untouched().await;
    let status = delete(&key, &reason).await.succeeded();
    world.assert_purged(&status).await;
    assert!(world.ledger().iter().all(|entry| entry["tenant"] == key && entry["reason"] == reason));
}

#[tokio::test]
async fn the_api_and_the_console_refuse_what_is_too_long() {
    let world = crm(Queue::InProcess).await;
    world.run(&["migrate"]).await.succeeded();
    let token = world.token("staff", "read,request,operate").await;
    let mut server = world.serve("api").await;
    let api = Api::new(&server.ready().await, &token);
    let post = async |path: &str, kind: &str, body: String| {
        let request = HTTP.post(format!("{}{path}", api.url)).bearer_auth(&token).header("content-type", kind);
        request.body(body).send().await.unwrap().status().as_u16()
    };
    let reason = json!({ "reason": "a test" });
    let form = format!("token={token}");
    for (bytes, statuses) in [((64 << 10) + 1, [413, 413]), (64 << 10, [200, 303])] {
        let held = post("/v1/tenants/2/hold", "application/json", padded(&reason, bytes)).await;
        let signed_in = post("/sign-in", "application/x-www-form-urlencoded", padded(&form, bytes)).await;
        assert_eq!([held, signed_in], statuses);
    }

    let long_key = format!("/v1/tenants/{}1/purge", "0".repeat(500));
    for (path, body, words) in [
        ("/v1/tenants/1/purge", json!({ "reason": "r".repeat(2001) }), "longer than 2000 bytes"),
        ("/v1/tenants/1/purge", json!({ "reason": "r", "after": "73001d" }), "at most 200 years"),
        (&long_key, reason, "at most 500 bytes"),
        ("/v1/tokens", json!({ "reason": "r", "name": "n".repeat(64), "scopes": ["read"] }), "1 to 63 letters"),
    ] {
        let (status, answer) = api.call(Method::POST, path, &body).await;
        assert!((400..500).contains(&status) && answer["error"].as_str().unwrap().contains(words), "{answer}");
    }
    assert_eq!(world.db.count("tenant_purge.requests").await, 0);

    let events =
        "INSERT INTO tenant_purge.events (tenant, kind, message) SELECT '2', 'note', '' FROM generate_series(1, 201)";
    world.db.run(events).await;
    let page = api.get("/v1/tenants/2/events?limit=201").await.1;
    assert!(page["items"].as_array().unwrap().len() == 200 && page["next"].is_string());
    world.db.assert_untouched().await;
}

/// Adds a service that always counts zero resources, and answers `/remove` with `removal`.
async fn with_service(removal: String, ids: &str) -> (World, Stub) {
    let stub = Stub::new(move |call, _| {
        let answer = match call.target.as_str() {
            "/manifest" => json!({ "protocol": 1, "resources": ["cards"] }).to_string(),
            "/remove" => removal.clone(),
            _ => json!({ "counts": { "cards": 0 } }).to_string(),
        };
        Some(answer.into_response())
    })
    .await;
    let mut world = crm(Queue::InProcess).await;
    world.config.limits = "attempts = 2".into();
    world.config.others =
        format!("[[participants]]\nname = 'billing'\nkind = 'http'\nurl = '{}'\nsecret = 's'\n{ids}", stub.url);
    (world, stub)
}

fn done(cards: u64) -> Value {
    json!({ "status": "done", "removed": { "cards": cards } })
}

#[tokio::test]
async fn a_services_reply_may_have_64_kib_and_a_count_of_2_to_the_40th() {
    let (world, _stub) = with_service(padded(done(1 << 40), 64 << 10), "").await;
    let status = world.delete().await.succeeded();
    world.assert_purged(&status).await;
    assert_eq!(status["removed"]["billing"]["cards"], 1u64 << 40);

    let too_much =
        [(padded(done(1), (64 << 10) + 1), "more than 64 KiB"), (done((1 << 40) + 1).to_string(), "impossible count")];
    for (removal, words) in too_much {
        let (world, _stub) = with_service(removal, "").await;
        assert!(world.blocks(words).await["removed"]["billing"].is_null());
    }
}

#[tokio::test]
async fn a_services_reason_is_cut_at_500_characters() {
    let (world, _stub) = with_service(json!({ "status": "blocked", "reason": "é".repeat(501) }).to_string(), "").await;
    let status = world.blocks("the service is blocked").await;
    assert_eq!(status["failure"]["summary"].as_str().unwrap().matches('é').count(), 500);
}

#[tokio::test]
async fn ids_may_be_10000_values_of_1024_bytes() {
    let ids = |count: u32, bytes: u32| {
        format!(
            "ids = \"SELECT lpad(n::text, CASE n WHEN $1 THEN {bytes} ELSE 5 END, '0') FROM generate_series(1, {count}) n\""
        )
    };
    for too_much in [ids(10_001, 1024), ids(10_000, 1025)] {
        let (world, stub) = with_service(done(0).to_string(), &too_much).await;
        world.blocks("at most 10000 values, of at most 1024 bytes").await;
        world.db.assert_untouched().await;
        assert!(stub.calls("/remove").is_empty());
    }
    let (world, stub) = with_service(done(0).to_string(), &ids(10_000, 1024)).await;
    world.start_unchecked().await;
    world.purges_cleanly().await;
    assert_eq!(stub.calls("/remove")[0].json()["ids"].as_array().unwrap().len(), 10_000);
}

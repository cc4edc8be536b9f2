//! The HTTP API: its tokens and scopes, and each decision through it.

use serde_json::{Value, json};

use crate::support::Queue;
use crate::support::api::{Api, HTTP, metric};
use crate::workflow::{crm, on_event, with_a_blocker};

#[tokio::test]
async fn every_route_demands_a_live_token_with_its_scope() {
    let world = crm(Queue::InProcess).await;
    world.run(&["migrate"]).await.succeeded();
    let mut callers = vec![
        ("none", None),
        ("unknown", Some("tp_guess".to_owned())),
        ("revoked", Some(world.token("old", "read,standing,request,operate").await)),
    ];
    world.decide(&["token", "revoke", "old"]).await.succeeded();
    for scope in ["read", "standing", "request", "operate"] {
        callers.push((scope, Some(world.token(scope, scope).await)));
    }
    let mut server = world.serve("api").await;
    let read_token = callers[3].1.as_ref().unwrap();
    let mut api = Api::new(&server.ready().await, read_token);
    let mut paths = api.get("/v1/openapi.json").await.1["paths"].as_object().unwrap().clone();
    paths.insert("/v1/openapi.json".into(), json!({ "get": { "security": [{ "token": ["read"] }] } }));
    assert!(paths.len() > 20);
    for (path, methods) in &paths {
        let path = path.replace("{tenant}", "1").replace("{id}", "1").replace("{name}", "nobody");
        for (method, operation) in methods.as_object().unwrap() {
            for (caller, token) in &callers {
                api.token = token.clone();
                // The body has no `reason`, so even an authorized call changes nothing.
                let (status, _) = api.call(method.to_uppercase().parse().unwrap(), &path, &json!({})).await;
                let expected: &[u16] = match *caller {
                    "none" | "unknown" | "revoked" => &[401],
                    scope if operation["security"][0]["token"][0] == scope => &[200, 404, 422],
                    _ => &[403],
                };
                assert!(expected.contains(&status), "{method} {path} as {caller}: {status}");
            }
        }
    }
    api.token = None;
    for (path, status) in [
        ("/healthz", 200),
        ("/readyz", 200),
        ("/metrics", 404),
        ("/", 303),
        ("/tenant?key=1", 303),
        ("/dead-letters", 303),
        ("/ledger", 303),
        ("/receipt?key=1", 303),
        ("/receipt.json?key=1", 303),
    ] {
        assert_eq!(api.get(path).await.0, status, "{path}");
    }
    assert_eq!(world.db.count(&format!("tenant_purge.tokens t WHERE t::text LIKE '%{read_token}%'")).await, 0);
    assert_eq!(world.db.count("tenant_purge.requests").await, 0);
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn an_applications_request_is_idempotent_and_an_operator_retries_it_to_completion() {
    let mut world = with_a_blocker(Queue::RabbitMq).await;
    world.run(&["migrate"]).await.succeeded();
    let tokens = (world.token("app", "request").await, world.token("staff", "read,request,operate").await);
    let mut worker = world.serve_all().await;
    let serving = worker.ready().await;
    let (app, staff) = (Api::new(&serving, &tokens.0), Api::new(&serving, &tokens.1));
    let purge = "/v1/tenants/1/purge";

    let (first, again) = tokio::join!(app.post(purge, json!({})), app.post(purge, json!({})));
    assert_eq!(
        (first.0, &first.1["request"], &first.1["requested_by"]),
        (200, &again.1["request"], &json!("token app"))
    );
    assert_eq!(app.post(purge, json!({ "after": "1d" })).await.0, 403);
    assert_eq!(app.post("/v1/tenants/99/purge", json!({})).await.0, 404);
    assert_eq!(app.post(purge, json!({ "afer": "1d" })).await.0, 422);
    assert_eq!(app.post(purge, json!({ "after": "x".repeat(100_000) })).await.0, 413);
    assert_eq!(app.post("/v1/tenants/1/cancel", json!({})).await.1["state"], "cancelled");
    world.db.assert_untouched().await;

    // Remove the blocker so that the preflight passes, and put it back at the boundary.
    world.db.change_neighbour("UPDATE awards SET contact_id = 201").await;
    world.db.run(&on_event("boundary", "true", "UPDATE awards SET contact_id = 101")).await;
    staff.post(purge, json!({ "after": "0s" })).await;
    world.reaches("failed").await;
    assert_eq!(app.post("/v1/tenants/1/cancel", json!({})).await.0, 409);
    assert_eq!(metric(&serving, "tenant_purge_failed_requests").await, 1);
    assert_eq!(staff.get("/v1/dead-letters").await.1["items"][0]["tenant"], "1");
    world.db.run("UPDATE awards SET contact_id = 201").await;
    assert_eq!(staff.post("/v1/retry", json!({})).await.1, json!([{ "tenant": "1", "error": null }]));
    let status = world.reaches("completed").await;
    world.assert_purged(&status).await;
    assert_eq!(app.post(purge, json!({})).await.1, status);
    assert_eq!(staff.post("/v1/reapply", json!({})).await.1["items"][0]["outcome"], "still_deleted");

    let mut states: Vec<Value> = Vec::new();
    let mut path = Some("/v1/purges?limit=1".to_owned());
    while let Some(next) = path {
        let page = staff.get(&next).await.1;
        states.extend(page["items"].as_array().unwrap().iter().map(|status| status["state"].clone()));
        path = page["next"].as_str().map(|cursor| format!("/v1/purges?limit=1&cursor={cursor}"));
    }
    assert_eq!(states, ["completed", "cancelled"]);
    assert_eq!(staff.post("/v1/tokens", json!({ "name": "more", "scopes": ["standing"] })).await.0, 403);
}

#[tokio::test]
async fn the_console_refuses_forms_from_elsewhere_and_sessions_of_revoked_tokens() {
    let world = crm(Queue::InProcess).await;
    world.run(&["migrate"]).await.succeeded();
    let token = world.token("viewer", "read").await;
    let mut server = world.serve("api").await;
    let url = server.ready().await["api"].as_str().unwrap().to_owned();
    let post = |path: &str, body: String| {
        HTTP.post(format!("{url}{path}")).header("content-type", "application/x-www-form-urlencoded").body(body)
    };
    let sign_in = || post("/sign-in", format!("token={token}"));
    assert_eq!(sign_in().header("sec-fetch-site", "cross-site").send().await.unwrap().status(), 403);
    let cookie = sign_in().send().await.unwrap().headers()["set-cookie"].to_str().unwrap().to_owned();
    assert!(cookie.contains("HttpOnly") && cookie.contains("SameSite=Strict") && !cookie.contains(&token));
    let cookie = cookie.split(';').next().unwrap();
    let home = || HTTP.get(&url).header("cookie", cookie).send();
    let page = home().await.unwrap();
    assert!(page.headers()["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
    let csrf = page.text().await.unwrap().split_once("name=\"csrf\" value=\"").unwrap().1[..64].to_owned();

    for (csrf, words) in [("", "did not come from"), (csrf.as_str(), "scope `operate`")] {
        let answer = post("/act", format!("csrf={csrf}&action=hold&target=1&reason=x"))
            .header("cookie", cookie)
            .send()
            .await
            .unwrap();
        assert!(answer.status() == 403 && answer.text().await.unwrap().contains(words));
    }
    assert!(world.ledger().is_empty());
    world.decide(&["token", "revoke", "viewer"]).await.succeeded();
    assert_eq!(home().await.unwrap().status(), 303);
}

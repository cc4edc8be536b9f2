//! Several holds or pauses can be in force at once, and a decision that is based on an outdated view of them is
//! refused.

use serde_json::{Value, json};

use crate::support::api::{Api, HTTP};
use crate::support::{Queue, World};
use crate::workflow::crm;

fn ids(all: &Value) -> Vec<&str> {
    all.as_array().unwrap().iter().map(|one| one["id"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn each_hold_and_each_pause_must_be_lifted_by_itself() {
    for (impose, lift, listed) in
        [(&["hold", "1"][..], &["release", "1"][..], "holds"), (&["pause"], &["resume"], "pauses")]
    {
        let world = crm(Queue::InProcess).await;
        world.request().await;
        let mut imposed = Value::Null;
        for reason in ["a dispute", "a court order", "a court order"] {
            imposed = world.run(&[impose, &["--reason", reason]].concat()).await.succeeded();
        }
        let [dispute, order] = ids(&imposed[listed])[..] else { panic!("{imposed}") };
        let _worker = world.serve_all().await;
        world.decide(lift).await.refused("give the id of the one to lift");

        let left = world.decide(&[lift, &["--id", dispute]].concat()).await.succeeded();
        assert_eq!(ids(&left[listed]), [order]);
        world.decide(&[lift, &["--id", dispute]].concat()).await.refused("with that id");
        world
            .db
            .until("SELECT FROM tenant_purge.requests WHERE waiting LIKE '%court%' AND waiting NOT LIKE '%dispute%'")
            .await;
        world.db.assert_untouched().await;

        world.decide(lift).await.succeeded();
        world.assert_purged(&world.reaches("completed").await).await;
    }
}

/// The console, as a browser without scripts uses it.
struct Console {
    url: String,
    cookie: String,
}

impl Console {
    async fn sign_in(serving: &Value, token: &str) -> Self {
        let mut console = Self { url: serving["api"].as_str().unwrap().to_owned(), cookie: String::new() };
        let signed_in = console.post("/sign-in", format!("token={token}")).await;
        console.cookie = signed_in.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().to_owned();
        console
    }

    async fn post(&self, path: &str, body: String) -> reqwest::Response {
        let request = HTTP.post(format!("{}{path}", self.url)).header("cookie", &self.cookie);
        request.header("content-type", "application/x-www-form-urlencoded").body(body).send().await.unwrap()
    }

    /// Loads a page, and returns the body that the form for `action` would submit once a person has filled it in.
    async fn open_form(&self, path: &str, action: &str) -> String {
        let page = HTTP.get(format!("{}{path}", self.url)).header("cookie", &self.cookie).send().await.unwrap();
        let page = page.text().await.unwrap();
        let form = page.split(&format!("data-action=\"{action}\"")).nth(1).unwrap().split("</form>").next().unwrap();
        let quoted = |text: &str| text.split('"').nth(1).unwrap().to_owned();
        let hidden = form
            .split("type=\"hidden\"")
            .skip(1)
            .map(|field| format!("{}={}", quoted(field), quoted(field.split_once("value=").unwrap().1)));
        let chosen = form.split("<option").nth(1).map(|option| format!("id={}", quoted(option)));
        hidden.chain(chosen).chain(["reason=settled&label=Workspace+1".to_owned()]).collect::<Vec<_>>().join("&")
    }
}

async fn serve_console(world: &World) -> (crate::support::Process, Console, Api) {
    let token = world.token("staff", "read,operate").await;
    let mut worker = world.serve_all().await;
    let serving = worker.ready().await;
    (worker, Console::sign_in(&serving, &token).await, Api::new(&serving, &token))
}

#[tokio::test]
async fn a_form_that_was_opened_before_a_newer_hold_or_pause_lifts_nothing() {
    for (impose, lift, page) in
        [(&["hold", "1"][..], &["release", "1"][..], "/tenant?key=1"), (&["pause"], &["resume"], "/")]
    {
        let world = crm(Queue::InProcess).await;
        world.run(&["migrate"]).await.succeeded();
        world.decide(impose).await.succeeded();
        let (_worker, console, _) = serve_console(&world).await;
        let stale = console.open_form(page, lift[0]).await;
        world.decide(lift).await.succeeded();
        world.run(&[impose, &["--reason", "a court order"]].concat()).await.succeeded();
        world.request().await;

        assert_eq!(console.post("/act", stale).await.status(), 409);
        assert!(world.status().await["waiting"].as_str().unwrap().contains("a court order"));
        world.db.assert_untouched().await;

        assert_eq!(console.post("/act", console.open_form(page, lift[0]).await).await.status(), 303);
        world.assert_purged(&world.reaches("completed").await).await;
    }
}

#[tokio::test]
async fn the_api_lifts_only_the_hold_or_pause_that_it_names() {
    let world = crm(Queue::InProcess).await;
    world.run(&["migrate"]).await.succeeded();
    let (_worker, _, api) = serve_console(&world).await;
    let first = api.post("/v1/tenants/1/hold", json!({})).await.1["holds"][0]["id"].clone();
    assert_eq!(api.post("/v1/tenants/1/release", json!({ "id": first })).await.1["held"], false);
    api.post("/v1/tenants/1/hold", json!({})).await;
    assert_eq!(api.post("/v1/tenants/1/release", json!({ "id": first })).await.0, 409);

    api.post("/v1/pause", json!({})).await;
    assert_eq!(api.post("/v1/resume", json!({ "id": first })).await.0, 409);
    let pause = api.get("/v1/pauses").await.1[0]["id"].clone();
    assert_eq!(api.post("/v1/resume", json!({ "id": pause })).await.0, 204);
    assert_eq!(api.get("/v1/pauses").await.1, json!([]));
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_hold_is_shown_without_a_request_and_is_not_merged_with_a_released_one_that_a_restore_brought_back() {
    let world = crm(Queue::InProcess).await;
    world.run(&["migrate"]).await.succeeded();
    let first = world.decide(&["hold", "1"]).await.succeeded();
    assert_eq!(world.status().await["holds"], first["holds"]);
    let backup = world.db.back_up().await;
    world.decide(&["release", "1"]).await.succeeded();
    world.db.restore(&backup).await;

    let second = world.decide(&["hold", "1"]).await.succeeded();
    assert!(ids(&second["holds"]).len() == 1 && second["holds"] != first["holds"], "{second}");
    assert_eq!(world.delete().await.code, 1);
    world.db.assert_untouched().await;
}

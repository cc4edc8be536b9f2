//! The console, in a real browser.

use crate::support::Queue;
use crate::support::browser::{Browser, ENTER, TAB};
use crate::workflow::{on_event, with_a_blocker};

const NAME: &str = "<script>alert(1)</script>";

#[tokio::test]
async fn an_operator_signs_in_watches_a_purge_and_retries_its_dead_letter_by_keyboard() {
    let mut world = with_a_blocker(Queue::RabbitMq).await;
    world.config.deployment = format!("acme-{}", &world.db.name[5..11]);
    world
        .db
        .run(&format!(
            "UPDATE workspaces SET name = '{NAME}' WHERE id = 1; INSERT INTO workspaces VALUES (7, 'Initech')"
        ))
        .await;
    world.run(&["delete", "7", "--yes", "--reason", "The trial ended"]).await.succeeded();
    world.run(&["request", "2", "--yes", "--reason", "Closed their account"]).await.succeeded();
    let token = world.token("on-call", "read,request,operate").await;
    let gate = world.db.block_wait_triggers().await;
    let mut worker = world.serve_all().await;
    let url = worker.ready().await["api"].as_str().unwrap().to_owned();
    let browser = Browser::start().await;

    browser.visit(&url).await;
    browser.press("[name=token]", &format!("wrong{ENTER}")).await;
    browser.shows("[role=alert]", "unknown").await;
    browser.look("sign-in").await;
    browser.press("[name=token]", &format!("{token}{ENTER}")).await;
    browser.shows("td", "scheduled").await;

    // From here on the pages change without being reloaded.
    world.run(&["request", "1", "--after", "0s", "--yes", "--reason", "The contract ended"]).await.succeeded();
    browser.shows("td", "the preflight has failed").await;
    browser.press("a[href='/tenant?key=1']", ENTER).await;
    browser.shows("#blockers", "Such as: ctid").await;
    browser.look("blockers").await;
    browser.visit(&url).await;
    // Remove the blocker so that the preflight passes, and put it back at the boundary.
    world.db.run(&on_event("boundary", "true", "UPDATE awards SET contact_id = 101")).await;
    world.db.change_neighbour("UPDATE awards SET contact_id = 201").await;
    browser.shows("td", "remove:app").await;
    browser.shows("td", NAME).await;
    browser.look("purges").await;
    browser.press("a[href='/tenant?key=1']", ENTER).await;
    browser.shows("#state", "executing").await;
    browser.shows("h1", NAME).await;
    gate.commit().await;
    browser.shows("#state", "failed").await;
    browser.shows("summary", "Retry").await;
    browser.look("purge").await;

    browser.press("nav a[href='/dead-letters']", ENTER).await;
    browser.shows("h2", "Tenant 1 was blocked at remove:app").await;
    browser.shows(".alert", "awards_contact_id_fkey").await;
    let retry = async |label: &str| {
        browser.press("[data-action=retry] summary", ENTER).await;
        browser.look("dead-letters").await;
        browser
            .press("[data-action=retry] summary", &format!("{TAB}Repointed the award{TAB}{TAB}{label}{ENTER}"))
            .await;
    };
    retry("Workspace 2").await;
    browser.shows("[role=alert]", "not the tenant's label").await;
    browser.look("refusal").await;
    assert_eq!(world.status().await["state"], "failed");

    world.db.run("UPDATE awards SET contact_id = 201").await;
    browser.visit(&format!("{url}/dead-letters")).await;
    retry(NAME).await;
    browser.shows("#state", "completed").await;
    browser.shows(".timeline", "Repointed the award, by token on-call").await;
    browser.look("completed").await;
    browser.press("a[href='/receipt?key=1']", ENTER).await;
    browser.shows("strong", "unsigned").await;
    browser.look("receipt").await;
    browser.visit(&url).await;
    browser.press("nav a[href='/ledger']", ENTER).await;
    browser.shows("td", "intent").await;
    browser.look("ledger").await;
    world.assert_purged(&world.reaches("completed").await).await;
    let errors = browser.errors().await;
    assert!(!errors.contains("Content Security Policy") && !errors.contains("Uncaught"), "{errors}");

    browser.press("header button", ENTER).await;
    browser.shows("button", "Sign in").await;
}

//! Holds and pauses stop a purge where it is, until they are lifted.

use std::time::Duration;

use serde_json::json;

use crate::support::api::Api;
use crate::support::{QUEUES, Queue, World};
use crate::workflow::{crm, with_a_blocker};

/// Waits until workers have taken the tenant's lane twice more, and done nothing with it.
async fn until_lane_is_postponed(world: &World) {
    let seq = &world.db.texts("SELECT max(seq)::text FROM tenant_purge.lanes").await[0];
    world.db.until(&format!("SELECT FROM tenant_purge.lanes WHERE seq > {seq} + 1 AND attempts = 0")).await;
}

#[tokio::test]
async fn a_hold_and_a_pause_stop_removal_between_batches_and_spend_no_attempt() {
    let suspensions = [(&["hold", "1"][..], &["release", "1"][..], "held by"), (&["pause"], &["resume"], "paused by")];
    for (queue, (stop, go, words)) in QUEUES.into_iter().zip(suspensions) {
        let mut world = crm(queue).await;
        world.config.limits += "attempts = 1";
        world.request().await;
        let gate = world.db.block_wait_triggers().await;
        let _worker = world.serve_all().await;
        world.db.until_blocked().await;
        world.decide(stop).await.succeeded();
        gate.commit().await;
        until_lane_is_postponed(&world).await;
        let status = world.status().await;
        assert!(
            status["waiting"].as_str().unwrap().contains(words) && status["next"].as_str().unwrap().contains(go[0]),
            "{status}"
        );
        assert!(world.db.count("contacts WHERE workspace_id = 1").await > 0);
        world.decide(go).await.succeeded();
        world.assert_purged(&world.reaches("completed").await).await;
    }
}

#[tokio::test]
async fn a_hold_needs_no_request_and_outlasts_a_cancel() {
    let world = crm(Queue::InProcess).await;
    world.run(&["migrate"]).await.succeeded();
    world.decide(&["hold", "1"]).await.succeeded();
    world.request().await;
    world.decide(&["cancel", "1"]).await.succeeded();
    let run = world.delete().await;
    assert!(run.code == 1 && run.stderr.contains("is held by"), "{run:?}");
    world.db.assert_untouched().await;
    world.decide(&["release", "1"]).await.succeeded();
    world.purges_cleanly().await;
    let entries = world.ledger();
    assert_eq!(
        entries.iter().map(|entry| &entry["kind"]).collect::<Vec<_>>(),
        ["held", "requested", "cancelled", "released", "intent", "completed"]
    );
    assert!(
        entries
            .iter()
            .all(|entry| entry["reason"] == "a test" && entry["by"].as_str().unwrap().contains("database role"))
    );
}

#[tokio::test]
async fn a_restore_to_before_a_cancel_or_a_hold_does_not_get_the_tenant_purged() {
    for (decision, has_started) in [("cancel", false), ("hold", false), ("hold", true)] {
        let world = crm(Queue::InProcess).await;
        if has_started {
            world.cross_boundary().await
        } else {
            world.request().await
        }
        let backup = world.db.back_up().await;
        world.decide(&[decision, "1"]).await.succeeded();
        world.db.restore(&backup).await;
        let _worker = world.serve_all().await;
        if has_started {
            until_lane_is_postponed(&world).await;
        } else {
            let stopped = "SELECT FROM tenant_purge.requests WHERE state = 'cancelled' OR waiting LIKE 'held by%'";
            world.db.until(stopped).await;
        }
        world.db.assert_untouched().await;
    }
}

#[tokio::test]
async fn a_decision_takes_effect_while_the_ledger_is_unreachable_but_the_boundary_waits_for_the_ledger() {
    let world = crm(Queue::InProcess).await;
    world.run(&["migrate"]).await.succeeded();
    let _worker = world.serve_all().await;
    std::fs::rename(world.path("ledger"), world.path("elsewhere")).unwrap();
    world.decide(&["request", "1", "--after", "0s", "--yes"]).await.succeeded();
    world.db.until("SELECT FROM tenant_purge.requests WHERE state = 'scheduled' AND waiting LIKE '%ledger%'").await;
    let run = world.decide(&["cancel", "1"]).await;
    assert!(
        run.succeeded()["owed"][0]["what"] == "ledger_entry" && run.stderr.contains("a restore could still undo it")
    );
    std::fs::rename(world.path("elsewhere"), world.path("ledger")).unwrap();
    world.reaches("cancelled").await;
    assert_eq!(world.ledger_kinds(), ["requested", "cancelled"]);
    world.db.assert_untouched().await;
}

#[tokio::test]
async fn a_cancel_or_a_hold_that_races_the_boundary_has_exactly_one_winner() {
    let mut world = crm(Queue::InProcess).await;
    world.db.run("INSERT INTO workspaces SELECT generate_series(101, 300)").await;
    world.config.limits += "purges_per_hour = 1000";
    world.config.tenants = "on_deleting = \"UPDATE workspaces SET name = 'closed' WHERE id = $1\"".into();
    world.run(&["migrate"]).await.succeeded();
    let token = world.token("racer", "request,operate").await;
    let (mut first, _second) = (world.serve("watcher,api").await, world.serve("watcher").await);
    let api = Api::new(&first.ready().await, &token);
    let race = async |tenant: u64| {
        assert_eq!(api.post(&format!("/v1/tenants/{tenant}/purge"), json!({ "after": "0s" })).await.0, 200);
        tokio::time::sleep(Duration::from_millis(fastrand::Rng::with_seed(tenant).u64(..500))).await;
        let decision = if tenant.is_multiple_of(2) { "cancel" } else { "hold" };
        let (status, answer) = api.post(&format!("/v1/tenants/{tenant}/{decision}"), json!({})).await;
        assert!([200, 409].contains(&status), "{answer}");
        (status == 409 || answer["state"] == "executing").then(|| tenant.to_string())
    };
    let mut too_late = Vec::new();
    for tenants in (101..=300).collect::<Vec<u64>>().chunks(8) {
        let outcomes = futures_util::future::join_all(tenants.iter().map(|tenant| race(*tenant))).await;
        too_late.extend(outcomes.into_iter().flatten());
    }
    world
        .db
        .until(
            "SELECT WHERE NOT EXISTS (SELECT FROM tenant_purge.requests WHERE state = 'scheduled' AND waiting IS NULL)",
        )
        .await;
    println!("the boundary won {} of 200 races", too_late.len());
    assert_eq!(
        world
            .db
            .texts(
                "SELECT tenant FROM tenant_purge.requests r JOIN tenant_purge.jobs j ON request_id = r.id ORDER BY 1"
            )
            .await,
        too_late
    );
    assert_eq!(world.db.texts("SELECT id::text FROM workspaces WHERE name = 'closed' ORDER BY id").await, too_late);
    assert_eq!(
        world.db.count("tenant_purge.requests WHERE state = 'cancelled' OR waiting LIKE 'held by%'").await,
        200 - too_late.len()
    );
    world.db.assert_neighbour_whole().await;
}

#[tokio::test]
async fn a_dead_letter_says_what_to_do_and_looking_changes_nothing() {
    let world = with_a_blocker(Queue::RabbitMq).await;
    world.blocks("awards").await;
    let letter = world.run(&["dlq", "list"]).await.succeeded();
    assert_eq!(letter["next"], "tenant-purge retry 1 --reason REASON");
    for _ in 0..25 {
        assert_eq!(world.run(&["dlq", "show", "1"]).await.succeeded(), letter);
    }
    world.decide(&["dlq", "discard", "1"]).await.succeeded();
    world.run(&["dlq", "show", "1"]).await.refused("there is no dead letter 1");
    assert_eq!(world.status().await["state"], "failed");
    assert!(world.event_kinds().await.contains(&"discarded".into()));
}

//! A fault is either retried or fails the request, and an operator can retry a failed request.

use serde_json::json;

use super::{crm, on_event};
use crate::support::bucket::Bucket;
use crate::support::process::assert_failed;
use crate::support::proxy::Proxy;
use crate::support::{QUEUES, Queue, World, server};

#[tokio::test]
async fn a_changed_plan_removes_nothing() {
    let changes = [
        ("CREATE TABLE invoices (workspace_id bigint)", "invoices has no rule"),
        (
            "ALTER TABLE visits ADD FOREIGN KEY (workspace_id) REFERENCES workspaces",
            "from visits(workspace_id) to workspaces is new",
        ),
    ];
    for queue in QUEUES {
        for (change, words) in changes {
            let world = crm(queue).await;
            world.cross_boundary().await;
            world.db.run(change).await;
            let _worker = world.serve_all().await;
            assert_failed(&world.reaches("failed").await, words);
            world.db.assert_untouched().await;
            assert_eq!(world.ledger_kinds(), ["requested"]);
        }
    }
}

#[tokio::test]
async fn a_table_that_appears_during_the_purge_fails_its_verification() {
    let world = crm(Queue::InProcess).await;
    world.run(&["migrate"]).await.succeeded();
    world.db.run(&on_event("removed", "true", "CREATE TABLE public.invoices (workspace_id bigint)")).await;
    assert_eq!(world.blocks("invoices has no rule").await["failure"]["step"], "verify");
    assert_eq!(world.db.count("workspaces").await, 2);
}

#[tokio::test]
async fn a_writer_that_keeps_adding_rows_fails_the_third_verification_with_the_counts() {
    for queue in QUEUES {
        let world = crm(queue).await;
        world.run(&["migrate"]).await.succeeded();
        world.db.run(&on_event("removed", "true", "INSERT INTO visits VALUES (1), (1)")).await;
        let status = world.blocks("after 3 verifications: 2 in app/visits").await;
        assert_eq!(status["failure"]["left"], json!({ "app": { "visits": 2 } }));
        assert_eq!(world.event_kinds().await.iter().filter(|kind| *kind == "verified").count(), 3);

        world.db.run("DROP FUNCTION harness.act CASCADE").await;
        assert_eq!(world.retry().await.succeeded()["removed"]["app"]["visits"], 7);
        world.db.assert_only_neighbour().await;
    }
}

/// The `crm` application with a blocker: a row of the kept table `awards` refers to one of the tenant's contacts.
pub async fn with_a_blocker(queue: Queue) -> World {
    let mut world = crm(queue).await;
    world.db.change_neighbour("CREATE TABLE awards (contact_id bigint REFERENCES contacts ON DELETE CASCADE); INSERT INTO awards VALUES (101)").await;
    world.config.tables += "awards = { keep = 'shared' }";
    world
}

#[tokio::test]
async fn a_blocked_participant_goes_through_the_dead_letter_queue_to_failed() {
    for queue in QUEUES {
        let mut world = with_a_blocker(queue).await;
        world.config.limits += "lost_after = '1h'";
        world.start_unchecked().await;
        let _worker = world.serve("watcher,participant,verifier").await;
        world.db.until("SELECT FROM tenant_purge.jobs WHERE state = 'blocked'").await;
        assert_eq!(world.status().await["state"], "executing");
        assert!(world.run(&["dlq", "list"]).await.lines().is_empty());

        let _failure_worker = world.serve("failure").await;
        assert_failed(&world.reaches("failed").await, "awards_contact_id_fkey");
        let letter = world.run(&["dlq", "list"]).await.succeeded();
        assert_eq!([&letter["tenant"], &letter["kind"], &letter["step"]], ["1", "blocked", "remove:app"]);
        assert_eq!(world.run(&["standing", "1"]).await.succeeded()["standing"], "deleting");
        world.db.assert_neighbour_whole().await;
    }
}

#[tokio::test]
async fn the_reconciler_makes_up_for_a_lost_dead_letter() {
    let mut world = with_a_blocker(Queue::RabbitMq).await;
    world.config.limits += "lost_after = '1s'";
    world.start_unchecked().await;
    let _worker = world.serve("watcher,participant,verifier").await;
    assert_failed(&world.reaches("failed").await, "awards_contact_id_fkey");
    assert_eq!(world.run(&["dlq", "list"]).await.lines().len(), 1);
    world.db.assert_neighbour_whole().await;
}

#[tokio::test]
async fn a_retry_keeps_its_totals() {
    for queue in QUEUES {
        let mut world = with_a_blocker(queue).await;
        world.run(&["migrate"]).await.succeeded();
        world.decide(&["retry", "1"]).await.refused("no purge of tenant 1");
        assert_eq!(world.blocks("awards_contact_id_fkey").await["removed"]["app"]["notes"], 30);
        assert_eq!(world.delete().await.exited(1)["next"], "tenant-purge retry 1 --reason REASON");

        world.db.change_neighbour("UPDATE awards SET contact_id = 201").await;
        world.assert_purged(&world.retry().await.succeeded()).await;
        assert_eq!(world.run(&["dlq", "list"]).await.succeeded()["open"], false);
        world.decide(&["retry", "1"]).await.refused("is completed");
    }
}

#[tokio::test]
async fn a_participant_that_a_retry_drops_must_be_waived() {
    let mut world = with_a_blocker(Queue::InProcess).await;
    let bucket = Bucket::new().await;
    world.config.others = bucket.section();
    world.blocks("awards").await;
    world.db.change_neighbour("UPDATE awards SET contact_id = 201").await;
    world.config.others.clear();
    world.retry().await.refused("--waive files");
    world.assert_purged(&world.decide(&["retry", "--all-failed", "--waive", "files"]).await.succeeded()).await;
    assert!(world.event_kinds().await.contains(&"waived".into()));
}

#[tokio::test]
async fn a_transient_fault_is_retried_until_the_attempts_run_out() {
    for queue in QUEUES {
        let mut world = crm(queue).await;
        let bucket = Bucket::new().await;
        let proxy = Proxy::to(&server("AWS_ENDPOINT_URL")).await;
        bucket.put("w/1/logo").await;
        world.config.others = bucket.section();
        world.config.limits += "attempts = 3";
        world.env = vec![("AWS_ENDPOINT_URL", proxy.url.clone()), ("AWS_MAX_ATTEMPTS", "1".into())];
        let gate = world.db.block_wait_triggers().await;
        let purge = world.start_delete();
        world.db.until_blocked().await;
        proxy.cut();
        gate.commit().await;
        assert_eq!(purge.finish().await.failed("gave up after 3 attempts")["failure"]["step"], "remove:files");

        proxy.reconnect();
        world.assert_purged(&world.retry().await.succeeded()).await;
        assert!(bucket.contents().await.is_empty());
        let kinds = world.event_kinds().await;
        let count = |kind: &str| kinds.iter().filter(|found| *found == kind).count();
        assert_eq!(
            (count("retrying"), count("removed")),
            (2, 2),
            "the finished participant is not done again: {kinds:?}"
        );
    }
}

#[tokio::test]
async fn a_summary_holds_no_row_values() {
    let world = crm(Queue::InProcess).await;
    world
        .db
        .run(
            "CREATE FUNCTION protect() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN RAISE EXCEPTION 'keep %', OLD.body USING ERRCODE = '42501'; END $$;
             CREATE TRIGGER protect BEFORE DELETE ON notes FOR EACH ROW EXECUTE FUNCTION protect()",
        )
        .await;
    world.blocks("notes: the function protect refused").await;
    for command in [&["status", "1"][..], &["events", "1"], &["dlq", "list"]] {
        assert!(!world.run(command).await.stdout.contains("keep note"));
    }
}

#[tokio::test]
async fn a_completed_purge_keeps_its_ledger_entry_pending_until_that_is_written() {
    let world = crm(Queue::InProcess).await;
    let gate = world.db.block_wait_triggers().await;
    let purge = world.start_delete();
    world.db.until_blocked().await;
    std::fs::rename(world.path("ledger"), world.path("elsewhere")).unwrap();
    gate.commit().await;
    let status = purge.finish().await.succeeded();
    world.assert_purged(&status).await;
    assert_eq!(status["owed"][0]["what"], "ledger_entry");
    assert!(!world.path("ledger").exists(), "a missing ledger must not be started afresh");

    std::fs::rename(world.path("elsewhere"), world.path("ledger")).unwrap();
    let _worker = world.serve("watcher").await;
    assert_eq!(world.reaches("completed").await["owed"], json!([]));
    assert_eq!(world.ledger()[1]["kind"], "completed");
}

#[tokio::test]
async fn a_database_that_a_retry_renames_is_counted_once() {
    let mut world = with_a_blocker(Queue::InProcess).await;
    world.blocks("awards").await;
    world.db.change_neighbour("UPDATE awards SET contact_id = 201").await;
    std::fs::write(world.path("purge.toml"), world.config_text().replace("name = 'app'", "name = 'main'")).unwrap();
    let status =
        world.start_raw(&["retry", "1", "--waive", "app", "--reason", "renamed", "--json"]).finish().await.succeeded();
    assert_eq!(status["removed"], json!({ "main": world.db.tenant_counts() }));
    world.db.assert_only_neighbour().await;
}

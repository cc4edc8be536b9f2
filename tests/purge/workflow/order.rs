//! The order of the steps and of the participants, and what makes a job start another round.

use serde_json::json;
use sqlx::postgres::PgListener;

use super::{NO_TIMEOUTS, crm, purge_with_a_last_write, until_listening};
use crate::support::bucket::Bucket;
use crate::support::{Database, QUEUES, Queue, World};

#[tokio::test]
async fn participants_are_purged_in_reverse_order_after_the_intent_and_the_tenants_row_last() {
    for queue in QUEUES {
        let mut world = crm(queue).await;
        let bucket = Bucket::new().await;
        let billing = Database::new(
            "CREATE TABLE invoices (tenant text);
             CREATE TRIGGER gate AFTER DELETE ON invoices FOR EACH ROW EXECUTE FUNCTION harness.wait()",
            "INSERT INTO invoices VALUES (':w'), (':w')",
        )
        .await;
        bucket.put("w/2/logo").await;
        let neighbours_objects = bucket.contents().await;
        bucket.put("w/1/logo").await;
        world.config.others = bucket.section();
        world.add_database("billing", &billing, &format!("{NO_TIMEOUTS}tables.invoices.column = 'tenant'"));
        world.config.limits = "batch_rows = 1000".into();
        let (first_gate, second_gate) = (world.db.block_wait_triggers().await, billing.block_wait_triggers().await);
        let purge = world.start_delete();

        world.db.until_blocked().await;
        assert_eq!(world.ledger().iter().map(|entry| &entry["kind"]).collect::<Vec<_>>(), ["intent"]);
        billing.assert_untouched().await;
        assert_eq!(world.run(&["standing", "1"]).await.succeeded(), json!({ "tenant": "1", "standing": "deleting" }));
        first_gate.commit().await;

        billing.until_blocked().await;
        assert_eq!(world.db.count("contacts WHERE workspace_id = 1").await, 0);
        assert_eq!(world.db.count("workspaces WHERE id = 1").await, 1);
        assert_eq!(bucket.contents().await.len(), 2);
        second_gate.commit().await;

        let status = purge.finish().await.succeeded();
        world.assert_purged(&status).await;
        billing.assert_only_neighbour().await;
        assert_eq!(bucket.contents().await, neighbours_objects);
        assert_eq!(status["removed"]["billing"], json!({ "invoices": 2 }));
        assert_eq!(world.ledger()[1]["removed"], status["removed"]);
        assert_eq!(world.run(&["standing", "1"]).await.succeeded()["standing"], "deleted");
        assert_eq!(world.run(&["standing", "2"]).await.succeeded()["standing"], "active");
        assert_eq!(world.delete().await.succeeded(), status, "a second run only reports");
    }
}

#[tokio::test]
async fn each_role_can_run_in_a_process_of_its_own() {
    for queue in QUEUES {
        let world = crm(queue).await;
        world.request().await;
        let mut workers = Vec::new();
        for role in ["watcher", "watcher", "participant:app", "participant", "verifier", "failure"] {
            workers.push(world.serve(role).await);
        }
        world.assert_purged(&world.reaches("completed").await).await;
        assert_eq!(world.db.count("tenant_purge.jobs").await, 1);
        for worker in workers {
            worker.stop().await.succeeded();
        }
    }
}

#[tokio::test]
async fn a_large_table_is_deleted_in_bounded_batches_on_several_lanes() {
    for (queue, neighbours_rows) in [(Queue::InProcess, 2000), (Queue::RabbitMq, 40_000)] {
        let mut world = World::new(
            "CREATE TABLE events (workspace_id bigint); CREATE INDEX ON events (workspace_id);
             CREATE TABLE harness.batches (tx xid8, lanes bigint);
             CREATE FUNCTION harness.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 INSERT INTO harness.batches SELECT pg_current_xact_id(), count(*) FROM tenant_purge.lanes; RETURN OLD;
             END $$;
             CREATE TRIGGER note AFTER DELETE ON events FOR EACH ROW EXECUTE FUNCTION harness.note();",
            &format!("INSERT INTO events SELECT :w FROM generate_series(1, CASE :w WHEN 1 THEN 2000 ELSE {neighbours_rows} END)"),
            "events = { column = 'workspace_id' }\n'harness.batches' = { keep = 'for the test' }",
        )
        .await
        .on(queue);
        world.config.limits = "batch_rows = 150\nlanes = 3".into();
        world.purges_cleanly().await;
        assert_eq!(world.db.count("(SELECT FROM harness.batches GROUP BY tx HAVING count(*) > 150) large").await, 0);
        assert!(world.db.count("harness.batches WHERE lanes > 1").await > 0, "it never split");
        assert_eq!(world.db.count("tenant_purge.worklists").await, 0);
    }
}

#[tokio::test]
async fn a_row_that_is_written_after_verification_starts_another_round() {
    for late in ["contacts VALUES (199, 1)", "visits VALUES (1)"] {
        let world = crm(Queue::InProcess).await;
        purge_with_a_last_write(&world, &format!("INSERT INTO {late}")).await;
        world.db.assert_only_neighbour().await;
        let kinds = world.event_kinds().await;
        assert!(kinds.windows(2).any(|pair| pair == ["verified", "late_row"]), "{kinds:?}");
    }
}

#[tokio::test]
async fn objects_stay_while_a_late_row_may_name_them() {
    let mut world = crm(Queue::InProcess).await;
    let bucket = Bucket::new().await;
    bucket.put("w/1/logo").await;
    world.config.others = bucket.section();
    world.config.limits = "rounds = 1".into();
    world
        .db
        .run(
            "CREATE FUNCTION harness.again() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO visits VALUES (1); RETURN OLD; END $$;
             CREATE TRIGGER again AFTER DELETE ON visits FOR EACH ROW EXECUTE FUNCTION harness.again()",
        )
        .await;
    world.blocks("1 in app/visits, 1 in files/versions").await;
    assert_eq!(bucket.contents().await.len(), 1);
}

#[tokio::test]
async fn a_finalization_that_fails_is_tried_again() {
    let world = crm(Queue::InProcess).await;
    world
        .db
        .run(
            "CREATE SEQUENCE harness.tries;
             CREATE FUNCTION harness.refuse() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN IF nextval('harness.tries') < 3 THEN RAISE lock_not_available; END IF; RETURN OLD; END $$;
             CREATE TRIGGER refuse BEFORE DELETE ON workspaces FOR EACH ROW EXECUTE FUNCTION harness.refuse()",
        )
        .await;
    world.purges_cleanly().await;
    assert_eq!(world.event_kinds().await[3..], ["removed", "verified", "retrying", "completed", "ledger"]);
}

#[tokio::test]
async fn a_request_that_is_due_wakes_the_workers_of_other_processes() {
    let world = crm(Queue::InProcess).await;
    world.run(&["migrate"]).await.succeeded();
    let _worker = world.serve_all().await;
    let channel = until_listening(&world).await;
    let mut listener = PgListener::connect(&world.db.url(world.role)).await.unwrap();
    listener.listen(&channel).await.unwrap();
    world.request().await;
    world.assert_purged(&world.reaches("completed").await).await;
    sqlx::query("SELECT").execute(&mut listener).await.unwrap();
    assert!(listener.next_buffered().is_some());
}

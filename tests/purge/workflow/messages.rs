//! A late, repeated, forged or unreadable message changes nothing.

use lapin::{Connection, ConnectionProperties};
use serde_json::{Value, json};

use super::crm;
use crate::support::api::metric;
use crate::support::{QUEUES, Queue, World, eventually, server};

/// Puts an arbitrary message on a queue: directly for RabbitMQ, and through the outbox for the in-process queue.
async fn inject(world: &World, queue: &str, body: &str) {
    if world.queue == Queue::InProcess {
        let sql = format!(
            "INSERT INTO tenant_purge.outbox VALUES (-nextval('tenant_purge.message_numbers'), gen_random_uuid(), '{queue}', '{body}', now())"
        );
        return world.db.run(&sql).await;
    }
    let connection = Connection::connect(&server("AMQP_URL"), ConnectionProperties::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    let name = format!("{}.{}", world.config.deployment, queue.replace(':', "."));
    channel
        .basic_publish("".into(), name.into(), Default::default(), body.as_bytes(), Default::default())
        .await
        .unwrap()
        .await
        .unwrap();
}

async fn current_message(world: &World) -> Value {
    let sql = "SELECT json_build_object('version', 1, 'job', job_id, 'step', step, 'lane', lane, 'seq', seq)::text FROM tenant_purge.lanes";
    world.db.texts(sql).await[0].parse().unwrap()
}

async fn until_ignored(serving: &Value, count: u64) {
    let ignored =
        async || (metric(serving, "tenant_purge_messages_total{outcome=\"ignored\"}").await >= count).then_some(());
    eventually("the messages to be ignored", ignored).await;
}

#[tokio::test]
async fn repeated_late_and_forged_messages_change_nothing() {
    for queue in QUEUES {
        let mut world = crm(queue).await;
        world.config.limits += "attempts = 2\nlease = '1m'";
        world.request().await;
        let gate = world.db.block_wait_triggers().await;
        let mut worker = world.serve_all().await;
        let serving = worker.ready().await;
        world.db.until_blocked().await;

        let current = current_message(&world).await;
        let lanes = "SELECT (seq, attempts, state)::text FROM tenant_purge.lanes";
        let before = world.db.texts(lanes).await;
        let seq = current["seq"].as_i64().unwrap();
        let changes = [
            json!({}),
            json!({}),
            json!({}),
            json!({ "seq": seq - 1 }),
            json!({ "seq": seq + 1 }),
            json!({ "lane": 1 }),
            json!({ "step": "finalize" }),
            json!({ "job": uuid::Uuid::nil() }),
        ];
        for change in &changes {
            let mut message = current.clone();
            message.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
            inject(&world, "participant:app", &message.to_string()).await;
        }
        // A dead letter for a job that has not failed must not fail it.
        inject(&world, "dead-letter", &current.to_string()).await;
        until_ignored(&serving, changes.len() as u64).await;
        world.db.until("SELECT FROM tenant_purge.dead_letters WHERE kind = 'stray'").await;
        assert_eq!(world.db.texts(lanes).await, before);
        gate.commit().await;

        let status = world.reaches("completed").await;
        inject(&world, "participant:app", &current.to_string()).await;
        until_ignored(&serving, changes.len() as u64 + 1).await;
        assert_eq!(world.status().await, status);
        world.assert_purged(&status).await;
        assert_eq!(
            world.event_kinds().await,
            ["requested", "ledger", "boundary", "prepared", "removed", "verified", "completed", "ledger"]
        );
        assert_eq!(metric(&serving, "tenant_purge_removed_total{participant=\"app\"}").await, 42);
    }
}

#[tokio::test]
async fn an_unreadable_message_is_dead_lettered_and_its_bytes_are_not_kept() {
    for queue in QUEUES {
        let world = crm(queue).await;
        world.run(&["migrate"]).await.succeeded();
        let _worker = world.serve_all().await;
        for body in ["not JSON, but hunter2", r#"{"version":99}"#, &"x".repeat(5000)] {
            inject(&world, "verifier", body).await;
        }
        world.db.until("SELECT FROM tenant_purge.dead_letters HAVING count(*) = 3").await;
        let letters = world.run(&["dlq", "list"]).await;
        assert!(letters.lines().iter().all(|letter| letter["kind"] == "unreadable"));
        assert!(letters.stdout.contains("format 99") && letters.stdout.contains("longer than 4096"));
        world.db.assert_untouched().await;

        world.request().await;
        world.assert_purged(&world.reaches("completed").await).await;
    }
}

#[tokio::test]
async fn a_message_from_a_replaced_job_fails_nothing() {
    for queue in QUEUES {
        let world = crm(queue).await;
        world.cross_boundary().await;
        let old = current_message(&world).await.to_string();
        world.db.run("CREATE TABLE surprise ()").await;
        world.blocks("surprise").await;
        world.db.run("DROP TABLE surprise").await;

        let gate = world.db.block_wait_triggers().await;
        let mut worker = world.serve_all().await;
        let retry = world.start(&["retry", "1", "--reason", "a test"]);
        world.db.until_blocked().await;
        inject(&world, "dead-letter", &old).await;
        inject(&world, "verifier", &old).await;
        until_ignored(&worker.ready().await, 1).await;
        assert_eq!(world.status().await["state"], "executing");
        gate.commit().await;
        retry.finish().await.succeeded();
        world.assert_purged(&world.reaches("completed").await).await;
        assert_eq!(world.run(&["dlq", "list"]).await.lines().len(), 1);
    }
}

#[tokio::test]
async fn the_log_names_the_request_job_step_and_lane_of_each_message() {
    let world = crm(Queue::InProcess).await;
    world.request().await;
    let worker = world.serve_all().await;
    worker.logs("the ledger holds the completed entry").await;
    let log = worker.stop().await.stderr;

    let request = world.db.texts("SELECT id::text FROM tenant_purge.requests").await.remove(0);
    let job = world.db.texts("SELECT id::text FROM tenant_purge.jobs").await.remove(0);
    for span in [
        format!("boundary{{request={request}}}: boundary"),
        format!("job{{request={request} job={job} step=prepare lane=0}}: prepared"),
        format!("job{{request={request} job={job} step=remove:app lane=0}}: removed"),
        format!("delivery{{request={request} kind=ledger_entry}}: ledger"),
    ] {
        assert!(log.contains(&span), "{span} is not in:\n{log}");
    }
}

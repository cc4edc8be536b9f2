//! A purge finishes although workers die and messages are lost.

use super::crm;
use crate::support::proxy::Proxy;
use crate::support::{QUEUES, Queue, server};

#[tokio::test]
async fn a_worker_killed_in_mid_batch_is_taken_over_and_the_totals_are_exact() {
    for queue in QUEUES {
        let mut world = crm(queue).await;
        world.config.limits += "lease = '1s'";
        world.request().await;
        let gate = world.db.block_wait_triggers().await;
        let first = world.serve_all().await;
        world.db.until_blocked().await;
        let _second = world.serve_all().await;
        first.signal("KILL");
        first.finish().await;
        gate.commit().await;
        world.assert_purged(&world.reaches("completed").await).await;
        assert!(world.event_kinds().await.contains(&"revived".into()));
    }
}

#[tokio::test]
async fn a_batch_that_committed_just_before_its_worker_died_is_counted_once() {
    for queue in QUEUES {
        let mut world = crm(queue).await;
        world.config.limits += "lease = '1s'";
        let gate = world.db.block_wait_triggers().await;
        let purge = world.start_delete();
        world.db.until_blocked().await;
        // While the job's row is locked, the batch can commit, but the worker cannot record its result.
        let job = world.db.begin("SELECT FROM tenant_purge.jobs FOR UPDATE").await;
        gate.commit().await;
        world.db.until("SELECT FROM tenant_purge.tallies WHERE resource = 'contacts'").await;
        purge.signal("KILL");
        purge.finish().await;
        job.commit().await;
        assert!(world.status().await["removed"]["app"]["contacts"].is_null());
        world.purges_cleanly().await;
    }
}

#[tokio::test]
async fn sigterm_lets_the_batch_commit_and_delete_resumes() {
    for queue in QUEUES {
        let world = crm(queue).await;
        world.request().await;
        let gate = world.db.block_wait_triggers().await;
        let worker = world.serve_all().await;
        world.db.until_blocked().await;
        worker.signal("TERM");
        worker.logs("stopping").await;
        gate.commit().await;
        worker.finish().await.succeeded();
        let recorded = world.status().await["removed"]["app"]["contacts"].as_u64().unwrap() as usize;
        assert!(recorded > 0 && recorded == 10 - world.db.count("contacts WHERE workspace_id = 1").await);
        world.purges_cleanly().await;
    }
}

#[tokio::test]
async fn a_worker_reconnects_to_rabbitmq_and_to_postgresql() {
    let mut world = crm(Queue::RabbitMq).await;
    let (broker, database) = (Proxy::to(&server("AMQP_URL")).await, Proxy::to(&world.db.url(world.role)).await);
    world.env = vec![("AMQP_URL", broker.url.clone()), ("DATABASE_URL", database.url.clone())];
    world.config.limits += "lease = '1s'";
    world.request().await;
    let gate = world.db.block_wait_triggers().await;
    let worker = world.serve_all().await;
    world.db.until_blocked().await;
    broker.cut();
    database.cut();
    gate.commit().await;
    worker.logs("cannot use RabbitMQ").await;
    broker.reconnect();
    database.reconnect();
    world.assert_purged(&world.reaches("completed").await).await;
    worker.stop().await.succeeded();
}

#[tokio::test]
async fn a_lost_message_is_revived_under_a_new_number() {
    let mut world = crm(Queue::RabbitMq).await;
    world.config.limits += "lost_after = '1s'";
    world.queue = Queue::InProcess;
    world.cross_boundary().await;
    world.db.run("DELETE FROM tenant_purge.outbox").await;
    world.queue = Queue::RabbitMq;
    let _worker = world.serve_all().await;
    world.assert_purged(&world.reaches("completed").await).await;
    assert!(world.event_kinds().await.contains(&"revived".into()));
}

#[tokio::test]
async fn a_step_that_kills_every_worker_runs_out_of_attempts() {
    let mut world = crm(Queue::InProcess).await;
    world.config.limits += "lease = '1s'\nattempts = 1";
    let gate = world.db.block_wait_triggers().await;
    let purge = world.start_delete();
    world.db.until_blocked().await;
    purge.signal("KILL");
    purge.finish().await;
    gate.commit().await;
    world.blocks("died or froze").await;
}

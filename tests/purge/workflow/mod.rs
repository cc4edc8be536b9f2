//! The steps of a purge, with RabbitMQ and with the in-process queue.

mod authority;
mod binding;
mod completion;
mod copies;
mod cursors;
mod failure;
mod formats;
mod messages;
mod order;
mod preflight;
mod recovery;

use serde_json::Value;

pub use self::failure::with_a_blocker;
use crate::support::{Queue, World};

/// A small application in which each tenant has 10 contacts, 30 notes and a visit. While `Database::block_wait_triggers` is in
/// effect, a batch that deletes a contact blocks.
pub async fn crm(queue: Queue) -> World {
    let mut world = World::new(
        "CREATE TABLE contacts (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces);
         CREATE TABLE notes (contact_id bigint NOT NULL REFERENCES contacts, body text);
         CREATE TABLE visits (workspace_id bigint);
         CREATE TRIGGER gate AFTER DELETE ON contacts FOR EACH ROW EXECUTE FUNCTION harness.wait();",
        "INSERT INTO contacts SELECT :w * 100 + n, :w FROM generate_series(1, 10) n;
         INSERT INTO notes SELECT :w * 100 + n % 10 + 1, 'note ' || n FROM generate_series(1, 30) n;
         INSERT INTO visits VALUES (:w)",
        "contacts = { column = 'workspace_id' }\nnotes = { via = 'contacts' }\nvisits = { column = 'workspace_id' }\n",
    )
    .await;
    world.config.limits = "batch_rows = 6\n".into();
    world.config.app = NO_TIMEOUTS.into();
    world.on(queue)
}

/// Turns off a participant's timeouts, so that a batch can stay blocked for as long as a test needs.
pub const NO_TIMEOUTS: &str = "settings = { statement_timeout = '0', lock_timeout = '0' }\n";

/// Returns SQL for a trigger that runs `action`, if `condition` holds, in the transaction that records an event of this
/// kind. A test uses it to write at an exact point of a purge.
pub fn on_event(kind: &str, condition: &str, action: &str) -> String {
    format!(
        "CREATE FUNCTION harness.act() RETURNS trigger LANGUAGE plpgsql AS
         $$ BEGIN IF {condition} THEN {action}; END IF; RETURN NEW; END $$;
         CREATE TRIGGER act AFTER INSERT ON tenant_purge.events FOR EACH ROW WHEN (NEW.kind = '{kind}')
         EXECUTE FUNCTION harness.act()"
    )
}

/// Purges, and commits `sql` when verification has found nothing and finalization is about to take its first lock.
pub async fn purge_with_a_last_write(world: &World, sql: &str) -> Value {
    world.run(&["migrate"]).await.succeeded();
    world
        .db
        .run(
            "CREATE FUNCTION harness.hold_up() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN PERFORM pg_advisory_xact_lock_shared(2) FROM tenant_purge.lanes WHERE step = 'verify'; RETURN NULL; END $$;
             CREATE TRIGGER hold_up BEFORE INSERT ON tenant_purge.tenants EXECUTE FUNCTION harness.hold_up();
             ALTER TABLE tenant_purge.tenants ENABLE ALWAYS TRIGGER hold_up",
        )
        .await;
    let mut writer = world.db.begin("SELECT pg_advisory_xact_lock(2)").await;
    let purge = world.start_delete();
    world.db.until("SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'").await;
    writer.run(sql).await;
    writer.commit().await;
    purge.finish().await.succeeded()
}

/// Waits until a worker listens for work, and returns its channel.
pub async fn until_listening(world: &World) -> String {
    let channel = "SELECT split_part(query, '\"', 2) FROM pg_stat_activity
                   WHERE datname = current_database() AND application_name = 'tenant-purge' AND query LIKE 'LISTEN %'";
    world.db.until(channel).await;
    world.db.texts(channel).await.remove(0)
}

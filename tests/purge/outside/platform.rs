//! The whole of `examples/platform`.

use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::SECRET;
use super::tagged::{cognito, ses};
use crate::support::bucket::Bucket;
use crate::support::{Queue, Role, World, server};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/platform");

fn command(program: &str, world: &World) -> Command {
    let binaries = Path::new(env!("CARGO_BIN_EXE_tenant-purge")).parent().unwrap();
    let mut command = Command::new(program);
    command.current_dir(EXAMPLE).envs(world.env.clone()).env("DATABASE_URL", world.db.url(Role::Superuser));
    command.env("PATH", format!("{}:{}", binaries.display(), server("PATH"))).kill_on_drop(true);
    command
}

async fn shell(world: &World, script: &str) {
    let status = command("bash", world)
        .args(["-euo", "pipefail", "-c", &format!("source platform.sh; {script}")])
        .status()
        .await;
    assert!(status.unwrap().success(), "{script}");
}

#[tokio::test]
async fn a_workspace_goes_from_every_store_and_its_neighbours_stay() {
    let (mut world, mut crm) = (World::bare("", "", "").await.on(Queue::RabbitMq), World::bare("", "", "").await.db);
    let name = world.db.name.replace('_', "-");
    std::fs::create_dir(world.path("subscriptions")).unwrap();
    world.env = vec![
        ("PLATFORM", name.clone()),
        ("CRM_DATABASE_URL", crm.url(Role::Superuser)),
        ("SUBSCRIPTIONS", world.path("subscriptions").display().to_string()),
        ("SERVICE_SECRET", SECRET.into()),
        ("SERVICE_URL", "http://127.0.0.1".into()),
    ];
    let mut service = command("python3", &world)
        .arg("service.py")
        .arg(world.path("subscriptions"))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut received = BufReader::new(service.stdout.take().unwrap()).lines();
    world.env.push(("SERVICE_URL", received.next_line().await.unwrap().unwrap()));
    let client = Bucket::new(false).await.client;
    let [files, bodies] = ["files", "ai"].map(|kind| Bucket { name: format!("{name}-{kind}"), client: client.clone() });

    shell(&world, "create_stores; add_workspace 2 1 'Acme Support'; add_workspace 10 2 Tenth").await;
    (world.db.neighbour, crm.neighbour) = (world.db.dump().await, crm.dump().await);
    let neighbours_objects = (files.contents().await, bodies.contents().await);
    shell(&world, "add_workspace 1 1 'Acme Sales'; tenant-purge migrate >/dev/null; tenant-purge sql guards | sql \"$CRM_DATABASE_URL\"").await;
    let all_objects = (files.contents().await, bodies.contents().await);
    let pools = world.db.texts("SELECT pool_id FROM portals ORDER BY workspace_id").await;
    let senders = world.db.texts("SELECT identity FROM senders ORDER BY workspace_id").await;

    // Each gate holds up a removal: the first of all, and then the last of the rows that name objects.
    let gate = |table: &str| {
        format!("CREATE TRIGGER gate BEFORE DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION harness.wait();")
    };
    crm.run(&gate("contacts")).await;
    let last_row = "WHEN (OLD.id IN (100, 105))";
    world.db.run(&(gate("ai_requests") + &gate("uploads")).replace("EXECUTE", &format!("{last_row} EXECUTE"))).await;
    let (first_gate, second_gate) = (crm.close_gate().await, world.db.close_gate().await);
    let config = format!("{EXAMPLE}/purge.toml");
    let run = |args: &[&str]| world.start_raw(&[args, &["--json", "--config", &config]].concat());
    let purge = run(&["delete", "1", "--with-parent", "--yes", "--reason", "a test"]);
    crm.until_blocked().await;
    let events = world.db.texts("SELECT kind FROM tenant_purge.events ORDER BY id").await;
    assert!(events.contains(&"flush".into()) && !events.contains(&"removed".into()), "{events:?}");
    first_gate.commit().await;
    world.db.until_blocked().await;
    assert_eq!((files.contents().await, bodies.contents().await), all_objects, "a row still names a body");
    second_gate.commit().await;

    let removed = &purge.finish().await.succeeded()["removed"];
    world.db.assert_only_neighbour().await;
    crm.assert_only_neighbour().await;
    assert_eq!(crm.count("change_events").await, 0);
    assert_eq!((files.contents().await, bodies.contents().await), neighbours_objects);
    assert_eq!(std::fs::read_dir(world.path("subscriptions")).unwrap().count(), 4);
    for (position, (pool, sender)) in pools.iter().zip(&senders).enumerate() {
        assert_eq!(cognito().await.describe_user_pool().user_pool_id(pool).send().await.is_ok(), position > 0);
        assert_eq!(ses().await.get_email_identity().email_identity(sender).send().await.is_ok(), position > 0);
    }
    assert_eq!(
        [&removed["portal"], &removed["ai-bodies"]],
        [&json!({ "domains": 1, "user_pools": 1 }), &json!({ "versions": 10 })]
    );
    let mut types = Vec::new();
    while types.len() < 3 {
        types.push(
            received.next_line().await.unwrap().unwrap().parse::<Value>().unwrap()["type"].as_str().unwrap().to_owned(),
        );
    }
    types.sort();
    assert_eq!(types, ["cache.flush", "purge.completed", "purge.scheduled"]);
}

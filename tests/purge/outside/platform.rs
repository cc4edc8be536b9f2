//! Runs `examples/platform` from end to end, with every kind of participant.

use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::SECRET;
use super::tagged::{cognito, ses};
use crate::operators::application::application_role;
use crate::postgres::retention::years_pass;
use crate::support::bucket::Bucket;
use crate::support::keys::Keys;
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
    let mut world = World::bare("", "", "").await.on(Queue::RabbitMq);
    let mut crm = World::bare("", "", "").await.db;
    let name = world.db.name.replace('_', "-");
    std::fs::create_dir(world.path("subscriptions")).unwrap();
    world.env = vec![
        ("PLATFORM", name.clone()),
        ("CRM_DATABASE_URL", crm.url(Role::Superuser)),
        ("SUBSCRIPTIONS", world.path("subscriptions").display().to_string()),
        ("SERVICE_SECRET", SECRET.into()),
        ("SERVICE_URL", "http://127.0.0.1".into()),
        ("SIGNING_KEY", Keys::new().private),
    ];
    let mut service = command("python3", &world)
        .arg("service.py")
        .arg(world.path("subscriptions"))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut received = BufReader::new(service.stdout.take().unwrap()).lines();
    world.env.push(("SERVICE_URL", received.next_line().await.unwrap().unwrap()));
    let client = Bucket::new().await.client;
    let [files, bodies] = ["files", "ai"].map(|kind| Bucket { name: format!("{name}-{kind}"), client: client.clone() });

    shell(&world, "create_stores; add_workspace 2 1 'Acme Support'; add_workspace 10 2 Tenth").await;
    world.db.neighbour = world.db.dump().await;
    crm.neighbour = crm.dump().await;
    let neighbours_objects = (files.contents().await, bodies.contents().await);
    shell(&world, "add_workspace 1 1 'Acme Sales'; tenant-purge migrate >/dev/null; tenant-purge sql guards | sql \"$CRM_DATABASE_URL\"").await;
    let all_objects = (files.contents().await, bodies.contents().await);
    let pools = world.db.texts("SELECT pool_id FROM portals ORDER BY workspace_id").await;
    let senders = world.db.texts("SELECT identity FROM senders ORDER BY workspace_id").await;

    // Two triggers pause the purge: at its very first removal, and at the last of the rows that name objects.
    let gate = |table: &str| {
        format!("CREATE TRIGGER gate BEFORE DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION harness.wait();")
    };
    crm.run(&gate("contacts")).await;
    let last_row = "WHEN (OLD.id IN (100, 105))";
    world.db.run(&(gate("ai_requests") + &gate("uploads")).replace("EXECUTE", &format!("{last_row} EXECUTE"))).await;
    let first_gate = crm.block_wait_triggers().await;
    let second_gate = world.db.block_wait_triggers().await;
    let config = std::fs::read_to_string(format!("{EXAMPLE}/purge.toml")).unwrap();
    std::fs::write(world.path("purge.toml"), config.replace("\"30d\"", "\"0s\"")).unwrap();
    let run = |args: &[&str]| world.start_raw(&[args, &["--json"]].concat());
    let mut worker = run(&["serve"]);
    worker.ready().await;

    let role = application_role(&world).await;
    let request =
        format!("SET LOCAL ROLE {role}; SELECT tenant_purge.request('1', 'a test', 'user 101', with_parent => true)");
    let mut rolled_back = world.db.begin(&request).await;
    rolled_back.run("ROLLBACK").await;
    let traces = "(SELECT FROM tenant_purge.requests UNION ALL SELECT FROM tenant_purge.owed UNION ALL SELECT FROM subscriptions WHERE NOT billed) traces";
    assert_eq!(world.db.count(traces).await, 0);
    world.db.begin(&request).await.commit().await;
    crm.until_blocked().await;
    let events = world.db.texts("SELECT kind FROM tenant_purge.events ORDER BY id").await;
    assert!(events.contains(&"flush".into()) && !events.contains(&"removed".into()), "{events:?}");
    first_gate.commit().await;
    world.db.until_blocked().await;
    assert_eq!((files.contents().await, bodies.contents().await), all_objects, "a row still names a body");
    second_gate.commit().await;

    let removed = &run(&["status", "1", "--watch"]).finish().await.succeeded()["removed"];
    world.db.assert_neighbour_whole().await;
    crm.assert_only_neighbour().await;
    assert_eq!(crm.count("change_events").await, 0);
    let is_issued = |object: &String| {
        (1..=4).any(|number| object.replace("%2F", "/").starts_with(&format!("workspaces/1/invoice-{number} ")))
    };
    let (invoices, others): (Vec<String>, _) = files.contents().await.into_iter().partition(is_issued);
    assert_eq!((invoices.len(), &(others, bodies.contents().await)), (8, &neighbours_objects));
    let kept =
        "invoices JOIN invoice_lines ON invoice_id = id WHERE workspace_id = 1 AND payer = 'erased' AND cents = 900";
    assert_eq!(world.db.count(kept).await, 8);
    for database in [&world.db, &crm] {
        // Saved keys stay until the last recount.
        let arguments = ["--exclude-table-data=tenant_purge.saved_keys", &database.url(Role::Superuser)];
        let dump = Command::new("pg_dump").args(arguments).output().await.unwrap().stdout;
        let dump = String::from_utf8(dump).unwrap();
        assert!(dump.contains("contact") || dump.contains("Acme Support"), "the dump is empty");
        for marker in ["Acme Sales", &senders[0], &pools[0], "sub_1_", "body-1-", "blobs/1-"] {
            assert!(!dump.contains(marker), "{marker} is still there");
        }
    }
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
        let webhook: Value = received.next_line().await.unwrap().unwrap().parse().unwrap();
        types.push(webhook["type"].as_str().unwrap().to_owned());
    }
    types.sort();
    assert_eq!(types, ["cache.flush", "purge.completed", "purge.scheduled"]);

    years_pass(&world, 11).await;
    world.db.until("SELECT FROM tenant_purge.requests WHERE state = 'completed' AND retention IS NULL").await;
    world.db.assert_only_neighbour().await;
    crm.assert_only_neighbour().await;
    assert_eq!((files.contents().await, bodies.contents().await), neighbours_objects);
}

//! Wrong arguments, configurations and environments. Each is refused in one line, and nothing is removed.

use crate::support::proxy::Proxy;
use crate::support::{Queue, Role, server};
use crate::workflow::crm;

#[tokio::test]
async fn one_wrong_tenant_in_a_list_stops_the_whole_command() {
    let world = crm(Queue::InProcess).await;
    for (typed, words) in [
        ("99", "unknown tenant: workspaces has no row whose id is `99`"),
        ("acme", "workspaces.id has the type bigint"),
        ("1; DROP TABLE notes", "cannot be a tenant's key"),
        ("2\n\u{1b}[2J", "`2\\n\\u{1b}[2J`"),
        (&"9".repeat(600), "at most 500 bytes"),
    ] {
        world.decide(&["delete", "1", typed, "--yes"]).await.refused(words);
    }
    world.run(&["delete", "1", "--yes", "--reason", " "]).await.refused("the reason is empty");
    world.db.assert_untouched().await;
    assert_eq!(world.db.count("pg_namespace WHERE nspname = 'tenant_purge'").await, 0);
}

#[tokio::test]
async fn a_wrong_configuration_is_refused_by_name() {
    let mut world = crm(Queue::InProcess).await;
    let valid_rules = world.config.tables.clone();
    for (from, to, words) in [
        ("visits = { column = 'workspace_id' }", "", "visits has no rule"),
        ("visits = { column = 'workspace_id'", "visits = { column = 'workspaceid'", "did you mean `workspace_id`?"),
        ("visits =", "visit =", "there is no table visit; did you mean `visits`?"),
        ("via = 'contacts'", "via = 'contact'", "did you mean `contacts`?"),
        ("via = 'contacts'", "via = 'visits'", "no foreign key leads from notes to visits"),
        ("via = 'contacts'", "column = 'contact_id'", "use via = \"contacts\""),
        ("via = 'contacts'", "review = 'unclear'", "notes (unclear) is marked for review"),
        (
            "contacts = { column = 'workspace_id'",
            "contacts = { via = 'notes', on = { id = 'contact_id' }",
            "lead in a circle",
        ),
    ] {
        world.config.tables = valid_rules.replace(from, to);
        world.assert_preflight_blocks(words).await;
    }
    world.config.tables = valid_rules.replace("visits = { column", "visits = { colum");
    world.refuses("unknown setting `colum`; did you mean `column`?").await;
}

#[tokio::test]
async fn a_server_that_cannot_be_reached_is_named_without_its_password() {
    let mut world = crm(Queue::RabbitMq).await;
    let database = Proxy::to(&world.db.url(Role::Superuser)).await;
    let broker = Proxy::to(&server("AMQP_URL")).await;
    database.cut();
    broker.cut();
    for (variable, value, words) in [
        ("DATABASE_URL", database.url.as_str(), "cannot connect to PostgreSQL at 127.0.0.1:"),
        ("DATABASE_URL", &world.db.url(Role::Plain), "password authentication failed"),
        ("DATABASE_URL", "mysql://app:hunter2@127.0.0.1/app", "DATABASE_URL is not a URL like"),
        ("DATABASE_URL", "", "DATABASE_URL is not set"),
        ("AMQP_URL", &broker.url, "cannot use RabbitMQ at 127.0.0.1:"),
        ("AMQP_URL", &server("AMQP_URL").replacen("@", "hunter2@", 1), "cannot use RabbitMQ at 127.0.0.1:"),
        ("AMQP_URL", "app:hunter2", "AMQP_URL is not a URL like"),
    ] {
        world.env = vec![(variable, value.to_owned())];
        world.refuses(words).await;
    }
}

#[tokio::test]
async fn without_yes_the_label_must_be_typed() {
    let world = crm(Queue::InProcess).await;
    let ask = || world.start(&["delete", "1", "--reason", "a test"]);
    for wrong in ["", "yes\n", "Workspace 2\n"] {
        let run = ask().type_in(wrong).await;
        assert!(
            run.code == 2 && run.stderr.contains("\"Workspace 1\"") && run.stderr.contains("nothing was requested"),
            "{run:?}"
        );
    }
    world.db.assert_untouched().await;
    world.assert_purged(&ask().type_in("Workspace 1\r\n").await.succeeded()).await;
}

#[tokio::test]
async fn commands_that_only_read_write_nothing_and_the_others_ask_for_migrate() {
    let world = crm(Queue::InProcess).await;
    for command in [&["check"][..], &["plan", "1"], &["status"], &["status", "1"], &["events", "1"], &["standing", "1"]]
    {
        world.run(command).await.succeeded();
    }
    world.run(&["serve"]).await.refused("run `tenant-purge migrate`");
    assert_eq!(world.db.count("pg_namespace WHERE nspname = 'tenant_purge'").await, 0);
    assert!(!world.path("ledger").exists());

    assert_eq!(world.run(&["migrate"]).await.succeeded()["changed"], true);
    assert_eq!(world.run(&["migrate"]).await.succeeded()["changed"], false);
    world.db.run("UPDATE tenant_purge.control_migrations SET version = version + 1000").await;
    world.refuses("from a newer release").await;
}

#[tokio::test]
async fn queues_are_declared_from_a_file_beside_the_configuration() {
    let world = crm(Queue::RabbitMq).await;
    let queues = include_str!("../../../queues.toml");
    std::fs::write(world.path("queues.toml"), queues.replace("concurrency = 1", "concurency = 1")).unwrap();
    world.refuses("did you mean `concurrency`?").await;
    std::fs::write(world.path("queues.toml"), queues.replace("name = \"verifier\"", "name = \"checks\"")).unwrap();
    world.purges_cleanly().await;

    let connection = lapin::Connection::connect(&server("AMQP_URL"), Default::default()).await.unwrap();
    let name = format!("{}.checks", world.config.deployment);
    let durable = lapin::options::QueueDeclareOptions { durable: true, ..Default::default() };
    // This shows that the purge declared a quorum queue with the new name: only then does declaring a classic one fail.
    let as_classic =
        connection.create_channel().await.unwrap().queue_declare(name.into(), durable, Default::default()).await;
    assert!(as_classic.unwrap_err().to_string().contains("inequivalent arg"));
}

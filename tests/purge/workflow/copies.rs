//! A copy of the production database removes nothing, even if it has the same address or still uses production's
//! stores.

use std::collections::BTreeMap;

use axum::Json;
use axum::response::IntoResponse;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::crm;
use crate::support::bucket::Bucket;
use crate::support::stub::Stub;
use crate::support::{Database, Queue, Role, server};

/// Starts a proxy that imitates a hosted pooler, and returns its port. All clients use the same host, port and database
/// name, and a suffix of the user name or of `options` selects the server. Here the suffix names a database on the one
/// test server, so all targets have the same system identifier, as physical clones do.
async fn routing_pooler() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(route(client));
        }
    });
    port
}

async fn route(mut client: TcpStream) -> std::io::Result<()> {
    let mut packet = vec![0; client.read_u32().await? as usize - 4];
    client.read_exact(&mut packet).await?;
    let words: Vec<&str> = std::str::from_utf8(&packet[4..]).unwrap().split('\0').collect();
    let asked: BTreeMap<&str, &str> = words.chunks_exact(2).map(|pair| (pair[0], pair[1])).collect();
    let by_options = || asked["options"].split(' ').find_map(|option| option.strip_prefix("endpoint=")).unwrap();
    let database = asked["user"].split_once('.').map_or_else(by_options, |(_, route)| route);
    let startup = [&packet[..4], format!("user\0postgres\0database\0{database}\0\0").as_bytes()].concat();
    let url: url::Url = server("DATABASE_URL").parse().unwrap();
    let mut upstream = TcpStream::connect(("127.0.0.1", url.port().unwrap())).await?;
    upstream.set_nodelay(true).and(client.set_nodelay(true))?;
    upstream.write_all(&[&(startup.len() as u32 + 4).to_be_bytes()[..], &startup].concat()).await?;
    tokio::io::copy_bidirectional(&mut client, &mut upstream).await.map(drop)
}

fn by_user(port: u16, db: &Database) -> String {
    format!("postgres://postgres.{}:{}@127.0.0.1:{port}/postgres", db.name, server("SERVER_PASSWORD"))
}

fn by_options(port: u16, db: &Database) -> String {
    format!(
        "postgres://postgres:{}@127.0.0.1:{port}/postgres?options=endpoint%3D{}",
        server("SERVER_PASSWORD"),
        db.name
    )
}

#[tokio::test]
async fn a_clone_behind_the_same_host_port_and_name_is_a_copy() {
    let port = routing_pooler().await;
    for url in [by_user, by_options] {
        let mut world = crm(Queue::InProcess).await;
        let bucket = Bucket::with(&["w/1/a", "w/2/a"]).await;
        world.config.others = bucket.section();
        world.env = vec![("DATABASE_URL", url(port, &world.db))];
        world.run(&["migrate"]).await.succeeded();
        let clone = world.db.copy().await;
        let objects = bucket.contents().await;

        world.env = vec![("DATABASE_URL", url(port, &clone))];
        world.delete().await.refused("looks like a copy");
        assert!(bucket.contents().await == objects && world.ledger().is_empty());
        clone.assert_untouched().await;

        world.env = vec![("DATABASE_URL", url(port, &world.db))];
        world.purges_cleanly().await;
    }
}

#[tokio::test]
async fn two_databases_behind_one_pooler_can_both_take_part() {
    let port = routing_pooler().await;
    let mut world = crm(Queue::InProcess).await;
    let other = Database::new("CREATE TABLE hits (workspace_id bigint)", "INSERT INTO hits VALUES (:w)").await;
    world.env = vec![("DATABASE_URL", by_user(port, &world.db))];
    world.config.others = format!(
        "[[participants]]\nname = 'stats'\nkind = 'postgres'\nurl = '{}'\ntables = {{ hits = {{ column = 'workspace_id' }} }}",
        by_user(port, &other)
    );
    world.purges_cleanly().await;
    other.assert_only_neighbour().await;
}

#[tokio::test]
async fn a_copy_is_refused_by_name_while_it_points_at_a_store_of_its_original() {
    let mut world = crm(Queue::InProcess).await;
    let (bucket, own_bucket) = (Bucket::with(&["w/1/a", "w/2/a"]).await, Bucket::with(&["w/1/a"]).await);
    let answer = json!({ "protocol": 1, "resources": ["cards"], "status": "done", "counts": { "cards": 0 } });
    let service = Stub::new(move |_, _| Some(Json(answer.clone()).into_response())).await;
    let stores = |bucket: &Bucket, billing: &str, notices: &str| {
        let url = &service.url;
        format!(
            "[notices]\nurl = '{url}/{notices}'\nsecret = 'a test'\n{}\n\
             [[participants]]\nname = 'billing'\nkind = 'http'\nurl = '{url}/{billing}'\nsecret = 'a test'",
            bucket.section()
        )
    };
    world.config.others = stores(&bucket, "production", "production");
    world.run(&["migrate"]).await.succeeded();
    let copy = world.db.copy().await;
    let objects = bucket.contents().await;
    world.env = vec![("DATABASE_URL", copy.url(Role::Superuser))];
    world.config.deployment = format!("staging-{}", copy.name);
    world.config.ledger = "staging".into();

    for (others, name) in [
        (stores(&bucket, "staging", "staging"), "the participant `files`"),
        (stores(&own_bucket, "production", "staging"), "the participant `billing`"),
        (stores(&own_bucket, "staging", "production"), "the receiver at"),
    ] {
        world.config.others = others;
        world.decide(&["adopt", "--as", "copy"]).await.refused(name);
    }
    world.config.others = stores(&own_bucket, "staging", "staging");
    world.decide(&["adopt", "--as", "copy"]).await.succeeded();

    world.config.others = stores(&bucket, "staging", "staging");
    world.delete().await.refused("the participant `files`");
    world.config.others = stores(&own_bucket, "staging", "staging");
    world.delete().await.succeeded();
    copy.assert_only_neighbour().await;
    world.db.assert_untouched().await;
    assert!(bucket.contents().await == objects && own_bucket.contents().await.is_empty());
}

#[tokio::test]
async fn a_copy_from_before_the_first_migrate_is_detected_through_the_ledger() {
    let mut world = crm(Queue::InProcess).await;
    let copy = world.db.copy().await;
    world.run(&["migrate"]).await.succeeded();
    world.env = vec![("DATABASE_URL", copy.url(Role::Superuser))];
    world.delete().await.refused("looks like a copy");
    copy.assert_untouched().await;

    world.decide(&["adopt", "--as", "original"]).await.succeeded();
    world.delete().await.succeeded();
    copy.assert_only_neighbour().await;
}

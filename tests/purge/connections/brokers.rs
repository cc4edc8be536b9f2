//! Tests of several addresses in `AMQP_URL`, and of the check of RabbitMQ's version.
//!
//! `./dev cluster` and `./dev outdated` test the same with a real cluster and a real old release.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use url::Url;

use super::until_at_the_gate;
use crate::support::proxy::Proxy;
use crate::support::{Queue, server};
use crate::workflow::crm;

/// Starts two proxies to the test broker. Returns them, and the `AMQP_URL` variable that lists both.
async fn two_routes() -> (Proxy, Proxy, (&'static str, String)) {
    let first = Proxy::to(&server("AMQP_URL")).await;
    let second = Proxy::to(&server("AMQP_URL")).await;
    let list = format!("{},{}", first.url, second.url);
    (first, second, ("AMQP_URL", list))
}

#[tokio::test]
async fn one_address_that_answers_is_enough_and_with_none_all_are_named() {
    let mut world = crm(Queue::RabbitMq).await;
    let (first, second, list) = two_routes().await;
    world.env = vec![list];
    first.cut();
    second.cut();
    for route in [&first, &second] {
        let port = Url::parse(&route.url).unwrap().port().unwrap();
        world.refuses(&format!("cannot use RabbitMQ at 127.0.0.1:{port}")).await;
    }
    second.reconnect();
    world.purges_cleanly().await;
}

#[tokio::test]
async fn a_purge_moves_to_the_next_address_when_its_own_is_lost() {
    let mut world = crm(Queue::RabbitMq).await;
    let (first, second, list) = two_routes().await;
    world.env = vec![list];
    second.cut();
    let gate = world.db.block_wait_triggers().await;
    let purge = world.start_delete();
    until_at_the_gate(&world).await;
    first.cut();
    second.reconnect();
    gate.commit().await;
    world.assert_purged(&purge.finish().await.succeeded()).await;
}

#[tokio::test]
async fn a_broker_that_states_an_old_version_is_refused() {
    let mut url = Url::parse(&server("AMQP_URL")).unwrap();
    let mut broker = TcpStream::connect(("127.0.0.1", url.port().unwrap())).await.unwrap();
    broker.write_all(b"AMQP\x00\x00\x09\x01").await.unwrap();
    let mut greeting = vec![0; 7];
    broker.read_exact(&mut greeting).await.unwrap();
    greeting.resize(8 + u32::from_be_bytes(*greeting.last_chunk().unwrap()) as usize, 0);
    broker.read_exact(&mut greeting[7..]).await.unwrap();
    // Replace the version in the real greeting. Its digits start 13 bytes into the field: after the name's length (1),
    // the name (7), the type (1) and the value's length (4).
    let digits = greeting.windows(9).position(|field| field == b"\x07versionS").unwrap() + 13;
    greeting[digits..digits + 5].copy_from_slice(b"3.9.1");

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    tokio::spawn(async move {
        let (mut client, _) = listener.accept().await.unwrap();
        client.read_u64().await.unwrap();
        client.write_all(&greeting).await.unwrap();
    });
    let mut world = crm(Queue::RabbitMq).await;
    world.env = vec![("AMQP_URL", url.into())];
    world.refuses("older than 3.10, the oldest supported").await;
}

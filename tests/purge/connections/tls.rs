//! Tests of TLS with a private certificate authority. The servers' certificate is valid for `localhost`, and not for
//! 127.0.0.1.

use url::Url;

use super::{AT_THE_GATE, rerouted, until_at_the_gate};
use crate::support::{Queue, Role, World, server};
use crate::workflow::crm;

/// The host name to connect to, and the certificate authority to trust.
type Route = (&'static str, &'static str);

const RIGHT: Route = ("localhost", "ca");
/// Routes that must be refused, each with the error that it gives.
const WRONG: [(Route, &str); 2] = [
    (("localhost", "other-ca"), "invalid peer certificate: UnknownIssuer"),
    (("127.0.0.1", "ca"), "invalid peer certificate: certificate not valid for name \"127.0.0.1\""),
];

fn certificate(authority: &str) -> String {
    format!("{}/{authority}.crt", server("CERTIFICATES"))
}

fn postgres(world: &World, (host, authority): Route) -> Vec<(&'static str, String)> {
    let mut url = Url::parse(&world.db.url(Role::Superuser)).unwrap();
    url.set_host(Some(host)).unwrap();
    vec![("DATABASE_URL", format!("{url}?sslmode=verify-full&sslrootcert={}", certificate(authority)))]
}

fn rabbitmq((host, authority): Route) -> Vec<(&'static str, String)> {
    let url = rerouted(&server("AMQP_URL"), host, "AMQP_TLS_PORT").as_str().replacen("amqp:", "amqps:", 1);
    vec![("AMQP_URL", url), ("SSL_CERT_FILE", certificate(authority))]
}

fn s3((host, authority): Route) -> Vec<(&'static str, String)> {
    let url = format!("https://{host}:{}", server("S3_TLS_PORT"));
    vec![("AWS_ENDPOINT_URL", url), ("SSL_CERT_FILE", certificate(authority))]
}

/// Calls S3 with curl. The SDK takes a certificate authority only from the environment, which all tests share.
async fn call_s3(method: &str, path: &str) -> String {
    let user = format!("{}:{}", server("AWS_ACCESS_KEY_ID"), server("AWS_SECRET_ACCESS_KEY"));
    let mut curl = tokio::process::Command::new("curl");
    curl.args(["--silent", "--show-error", "--fail", "--noproxy", "*", "--cacert", &certificate("ca")]);
    curl.args(["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", &user, "--request", method]);
    curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--header", "content-length: 0"]);
    let output = curl.arg(format!("https://localhost:{}/{path}", server("S3_TLS_PORT"))).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

async fn keys(bucket: &str) -> Vec<String> {
    let listing = call_s3("GET", bucket).await;
    listing.split("<Key>").skip(1).map(|rest| rest.split_once('<').unwrap().0.to_owned()).collect()
}

/// Sets up a bucket with one file for each tenant, and returns the world and the bucket's name.
async fn with_files() -> (World, String) {
    let mut world = crm(Queue::RabbitMq).await;
    let bucket = world.db.name.replace('_', "-");
    for path in ["", "/w/1/file", "/w/2/file"] {
        call_s3("PUT", &format!("{bucket}{path}")).await;
    }
    world.config.others =
        format!("[[participants]]\nname = 'files'\nkind = 's3'\nbucket = '{bucket}'\nprefixes = ['w/{{tenant}}/']\n");
    (world, bucket)
}

#[tokio::test]
async fn a_purge_completes_with_every_server_using_a_private_certificate_authority() {
    let (mut world, bucket) = with_files().await;
    world.env = [postgres(&world, RIGHT), rabbitmq(RIGHT), s3(RIGHT)].concat();
    let gate = world.db.block_wait_triggers().await;
    let purge = world.start_delete();
    until_at_the_gate(&world).await;
    assert_eq!(world.db.texts(&format!("SELECT DISTINCT ssl::text {AT_THE_GATE}")).await, ["true"]);
    gate.commit().await;
    world.assert_purged(&purge.finish().await.succeeded()).await;
    assert_eq!(keys(&bucket).await, ["w/2/file"]);
}

#[tokio::test]
async fn a_database_with_another_authority_or_name_is_refused() {
    let mut world = crm(Queue::InProcess).await;
    for (route, words) in WRONG {
        world.env = postgres(&world, route);
        world.refuses(words).await;
    }
}

#[tokio::test]
async fn a_broker_with_another_authority_or_name_is_refused() {
    let mut world = crm(Queue::RabbitMq).await;
    for (route, words) in WRONG {
        world.env = rabbitmq(route);
        world.refuses(words).await;
    }
}

#[tokio::test]
async fn a_store_with_another_authority_or_name_is_refused() {
    let (mut world, bucket) = with_files().await;
    for (route, words) in WRONG {
        world.env = s3(route);
        world.assert_preflight_blocks(words).await;
    }
    assert_eq!(keys(&bucket).await, ["w/1/file", "w/2/file"]);
}

#[tokio::test]
async fn sslmode_require_checks_the_certificate_once_it_has_a_root_certificate() {
    let mut world = crm(Queue::InProcess).await;
    let url = world.db.url(Role::Superuser);
    let requiring = |authority| format!("{url}?sslmode=require&sslrootcert={}", certificate(authority));
    world.env = vec![("DATABASE_URL", requiring("other-ca"))];
    world.refuses("invalid peer certificate: UnknownIssuer").await;
    world.env = vec![("DATABASE_URL", format!("{url}?sslmode=require")), ("PGSSLROOTCERT", certificate("other-ca"))];
    world.refuses("invalid peer certificate: UnknownIssuer").await;
    // As in libpq, the host's name is not checked.
    world.env = vec![("DATABASE_URL", requiring("ca"))];
    world.purges_cleanly().await;
}

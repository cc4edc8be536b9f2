//! Tests of how the S3 endpoint is configured, and of stores whose answers differ from Amazon's.

use percent_encoding::percent_decode_str;

use super::prefixes::with_files;
use crate::support::bucket::Bucket;
use crate::support::process::Process;
use crate::support::stub::Stub;
use crate::support::{Role, World, proxy, server};

/// Purges with this AWS profile, and with no endpoint in the environment.
async fn delete_with_profile(world: &World, profile: &str) {
    std::fs::write(world.path("aws"), profile).unwrap();
    std::fs::write(world.path("purge.toml"), world.config_text()).unwrap();
    let env = [
        ("DATABASE_URL", world.db.url(Role::Superuser)),
        ("AMQP_URL", String::new()),
        ("AWS_CONFIG_FILE", "aws".into()),
    ];
    let args = ["delete", "1", "--reason", "a test", "--yes", "--json"];
    let unset = ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"];
    let purge = Process::start_without(&world.path(""), &args, env.into_iter(), &unset);
    world.assert_purged(&purge.finish().await.succeeded()).await;
}

#[tokio::test]
async fn an_endpoint_in_the_profile_works_like_one_in_the_environment() {
    let store = server("AWS_ENDPOINT_URL");
    let elsewhere = Stub::new(|_, _| Some(Default::default())).await.url;
    for profile in [
        format!("[default]\nendpoint_url = {store}\n"),
        format!(
            "[default]\nendpoint_url = {elsewhere}\nservices = own\n[services own]\ns3 =\n  endpoint_url = {store}\n"
        ),
    ] {
        let bucket = Bucket::with(&["w/2/a"]).await;
        bucket.start_upload("w/2/half").await;
        let neighbours = bucket.contents().await;
        bucket.put("w/1/a").await;
        bucket.start_upload("w/1/half").await;
        let world = with_files(&bucket).await;
        delete_with_profile(&world, &profile).await;
        assert_eq!(bucket.contents().await, neighbours);
        let endpoint = format!("\"endpoint\": \"{}\"", store.trim_start_matches("http://"));
        assert!(world.db.texts("SELECT body::text FROM tenant_purge.plans").await[0].contains(&endpoint));
    }
}

/// Rewrites a listing so that it claims URL encoding, but carries object keys that are not encoded.
fn with_raw_keys(target: &str, body: String) -> String {
    const CLAIM: &str = "<EncodingType>url</EncodingType>";
    if !target.contains("encoding-type=url") {
        return body;
    }
    if body.contains(CLAIM) {
        percent_decode_str(&body.replace('+', " ")).decode_utf8().unwrap().into_owned()
    } else {
        body.replace("</List", &format!("{CLAIM}</List"))
    }
}

#[tokio::test]
async fn keys_that_a_store_only_claims_to_encode_are_read_as_they_are() {
    // Decoded, these would lie under tenant 1's prefix.
    let bucket = Bucket::with(&["w/%31/a", "w/2/a+b"]).await;
    bucket.start_upload("w/%31/half").await;
    let neighbours = bucket.contents().await;
    bucket.put_all(["w/1/a+b", "w/1/100%25"].map(String::from)).await;
    bucket.start_upload("w/1/a b+c").await;
    let mut world = with_files(&bucket).await;
    world.env = vec![("AWS_ENDPOINT_URL", proxy::rewriting(server("AWS_ENDPOINT_URL"), with_raw_keys).await)];
    let status = world.delete().await.succeeded();
    world.assert_purged(&status).await;
    assert_eq!(bucket.contents().await, neighbours);
    assert_eq!(status["removed"]["files"], serde_json::json!({ "versions": 2, "uploads": 1 }));
}

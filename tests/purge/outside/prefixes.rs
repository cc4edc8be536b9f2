//! Tests of the objects under a tenant's prefix, and of a ledger in a bucket.

use aws_sdk_s3::types::{ObjectLockLegalHold, ObjectLockLegalHoldStatus};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::json;

use crate::support::bucket::{Bucket, control_characters};
use crate::support::stub::Stub;
use crate::support::{Queue, World};
use crate::workflow::crm;

pub async fn with_files(bucket: &Bucket) -> World {
    let mut world = crm(Queue::InProcess).await;
    world.config.others = bucket.section();
    world
}

#[tokio::test]
async fn every_version_marker_and_upload_under_the_prefix_goes_and_nothing_beside_it() {
    let bucket = Bucket::new().await;
    bucket.put("w/1/from before versioning").await;
    bucket.keep_versions().await;
    bucket.put_all(["w/10/a", "w/1x/a", "w/2/a", "w/2/a", "1/a", "x/w/1/a"].map(String::from)).await;
    bucket.start_upload("w/10/half").await;
    let mut neighbours = bucket.contents().await;
    neighbours.retain(|entry| !entry.contains("versioning"));

    let odd = format!("w/1/odd{}end", control_characters());
    let awkward = ["w/1/folder/", "w/1/a+b c%20d", "w/1/<&>\"", &odd, "w/1/a+b", "w/1/żółć"];
    bucket.put_all(awkward.map(String::from).into_iter().chain((0..1100).map(|n| format!("w/1/{}", n % 600)))).await;
    bucket.client.delete_object().bucket(&bucket.name).key("w/1/7").send().await.unwrap();
    bucket.start_upload("w/1/half").await;
    let elsewhere = Bucket::new().await;
    elsewhere.start_upload("w/1/half").await;

    let world = with_files(&bucket).await;
    let expected = json!({ "versions": 1107, "delete_markers": 1, "uploads": 1 });
    assert_eq!(world.run(&["plan", "1"]).await.succeeded()["participants"][1]["counts"], expected);
    let status = world.decide(&["delete", "001", "--yes"]).await.succeeded();
    world.assert_purged(&status).await;
    assert_eq!(status["removed"]["files"], expected);
    assert_eq!(bucket.contents().await, neighbours);
}

#[tokio::test]
async fn a_legal_hold_blocks_after_all_else_is_gone_and_a_retry_counts_each_version_once() {
    let bucket = Bucket::with_object_lock().await;
    bucket.put("w/2/a").await;
    let neighbours = bucket.contents().await;
    bucket.put_all(["w/1/a", "w/1/z"].map(String::from)).await;
    let version = bucket.put("w/1/secret-name").await;
    let hold = async |status| {
        let call = bucket
            .client
            .put_object_legal_hold()
            .bucket(&bucket.name)
            .key("w/1/secret-name")
            .set_version_id(version.clone());
        call.legal_hold(ObjectLockLegalHold::builder().status(status).build()).send().await.unwrap();
    };
    hold(ObjectLockLegalHoldStatus::On).await;

    let world = with_files(&bucket).await;
    let status = world.blocks("refuses to delete some versions").await;
    assert!(!status.to_string().contains("secret-name"));
    assert_eq!(bucket.contents().await.len(), 2);

    hold(ObjectLockLegalHoldStatus::Off).await;
    assert_eq!(world.retry().await.succeeded()["removed"]["files"], json!({ "versions": 3 }));
    assert_eq!(bucket.contents().await, neighbours);
}

#[tokio::test]
async fn a_prefix_that_an_object_may_hide_is_never_counted_as_empty() {
    let bucket = Bucket::new().await;
    bucket.keep_versions().await;
    bucket.put("w/1/hidden").await;
    bucket.put("w/1").await;
    let world = with_files(&bucket).await;
    world.assert_preflight_blocks("cannot be counted").await;
    world.blocks("cannot be counted").await;
}

#[tokio::test]
async fn a_missing_bucket_blocks_before_anything_is_removed() {
    let mut bucket = Bucket::new().await;
    bucket.name += "-typo";
    with_files(&bucket).await.assert_preflight_blocks("NoSuchBucket").await;
}

#[tokio::test]
async fn a_prefix_that_is_meant_as_a_pattern_is_refused() {
    let bucket = Bucket::with(&["raw/2026/1/a", "raw/2026/2/a"]).await;
    let mut world = with_files(&bucket).await;
    let before = bucket.contents().await;
    for (prefix, words) in [("raw/{date}/", "has a placeholder other than {tenant}"), ("raw/*/", "has a `*`")] {
        world.config.others = bucket.section().replace("'w/", &format!("'{prefix}"));
        world.refuses(words).await;
    }
    assert_eq!(bucket.contents().await, before);
}

#[tokio::test]
async fn the_ledger_can_live_in_a_bucket() {
    let mut world = crm(Queue::RabbitMq).await;
    let bucket = Bucket::new().await;
    world.config.ledger = format!("s3://{}/purges", bucket.name);
    world.purges_cleanly().await;
    let names = bucket.contents().await.join("\n");
    assert!(["deployment.json", ".intent.json", ".completed.json"].iter().all(|name| names.contains(name)), "{names}");

    let mut other = crm(Queue::InProcess).await;
    other.config.ledger = world.config.ledger.clone() + "/";
    other.refuses("belongs to the deployment").await;
}

#[tokio::test]
async fn slow_down_is_a_transient_fault_and_a_store_that_only_claims_to_delete_is_caught() {
    let version = "<Version><Key>w/1/a</Key><VersionId>v</VersionId></Version>";
    let slow_down_for_one_key =
        "<DeleteResult><Error><Key>w/1/a</Key><VersionId>v</VersionId><Code>SlowDown</Code></Error></DeleteResult>";
    let stub = Stub::new(move |call, earlier| {
        let listed =
            if call.target.contains("versions") && call.target.contains("prefix=w%2F1%2F") { version } else { "" };
        Some(match (call.target.contains("?delete"), earlier) {
            (true, 0) => (StatusCode::SERVICE_UNAVAILABLE, "<Error><Code>SlowDown</Code></Error>").into_response(),
            (true, 1) => slow_down_for_one_key.into_response(),
            (true, _) => "<DeleteResult></DeleteResult>".into_response(),
            _ if call.target.contains("uploads") => {
                "<ListMultipartUploadsResult></ListMultipartUploadsResult>".into_response()
            }
            _ => format!("<ListVersionsResult>{listed}</ListVersionsResult>").into_response(),
        })
    })
    .await;
    let mut world = with_files(&Bucket::new().await).await;
    world.env = vec![("AWS_ENDPOINT_URL", stub.url.clone()), ("AWS_MAX_ATTEMPTS", "1".into())];
    world.blocks("made no progress").await;
    assert_eq!(world.event_kinds().await.iter().filter(|kind| *kind == "retrying").count(), 2);
}

#[tokio::test]
async fn check_refuses_a_prefix_that_could_overlap_the_ledger() {
    let bucket = Bucket::new().await;
    let mut world = with_files(&bucket).await;
    world.config.ledger = format!("s3://{}/w/1/ledger", bucket.name);
    assert_eq!(world.run(&["check"]).await.lines()[0]["kind"], "overlap");
    world.blocks("overlaps the ledger").await;
    world.db.assert_untouched().await;
}

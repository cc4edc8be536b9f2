//! Tests of the `cognito` and `ses` participants, against the AWS emulator moto.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use aws_sdk_cognitoidentityprovider::types::DeletionProtectionType;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::json;

use crate::support::stub::Stub;
use crate::support::{World, server};

async fn aws(endpoint: &str) -> aws_config::SdkConfig {
    let credentials = aws_sdk_s3::config::Credentials::new("test", "test", None, None, "test");
    let region = aws_config::Region::new("us-east-1");
    aws_config::from_env().endpoint_url(server(endpoint)).region(region).credentials_provider(credentials).load().await
}

pub async fn cognito() -> aws_sdk_cognitoidentityprovider::Client {
    aws_sdk_cognitoidentityprovider::Client::new(&aws("AWS_ENDPOINT_URL_COGNITO_IDENTITY_PROVIDER").await)
}

pub async fn ses() -> aws_sdk_sesv2::Client {
    aws_sdk_sesv2::Client::new(&aws("AWS_ENDPOINT_URL_SESV2").await)
}

/// Sets up a participant of this kind, and rows of tenant 1 that name `ids`.
async fn with_ids(kind: &str, ids: &[&str]) -> World {
    let rows = format!(
        "INSERT INTO owned SELECT :w, CASE :w WHEN 1 THEN id END FROM unnest(ARRAY['{}']) id",
        ids.join("', '")
    );
    let mut world =
        World::new("CREATE TABLE owned (workspace_id bigint, id text)", &rows, "owned = { column = 'workspace_id' }")
            .await;
    world.config.others = format!(
        "[[participants]]\nname = 'aws'\nkind = '{kind}'\ntag = 'workspace'\nids = 'SELECT id FROM owned WHERE workspace_id = $1'"
    );
    world
}

#[tokio::test]
async fn a_pool_without_the_tenants_tag_is_left_alone_and_fails_the_request() {
    let client = cognito().await;
    let create = async |tag: Option<&str>, protection| {
        let tags = tag.map(|value| [("workspace".to_owned(), value.to_owned())].into());
        let call =
            client.create_user_pool().pool_name("portal").set_user_pool_tags(tags).deletion_protection(protection);
        call.send().await.unwrap().user_pool.unwrap().id.unwrap()
    };
    let exists = async |id: &str| client.describe_user_pool().user_pool_id(id).send().await.is_ok();
    for (tag, protection, words) in [
        (None, DeletionProtectionType::Inactive, "lacks the tag workspace = 1"),
        (Some("10"), DeletionProtectionType::Inactive, "has another tenant's tag"),
        (Some("1"), DeletionProtectionType::Active, "has deletion protection"),
    ] {
        let own = create(Some("1"), DeletionProtectionType::Inactive).await;
        let doubtful = create(tag, protection).await;
        let world = with_ids("cognito", &[&own, &doubtful, "us-east-1_gone"]).await;
        assert!(world.run(&["plan", "1"]).await.exited(1).to_string().contains(&doubtful));
        assert!(!world.blocks(words).await.to_string().contains(&doubtful), "an id is a row's value");
        assert!(exists(&doubtful).await && !exists(&own).await);

        client.delete_user_pool().user_pool_id(&doubtful).send().await.unwrap();
        let status = world.retry().await.succeeded();
        world.assert_purged(&status).await;
        assert_eq!(status["removed"]["aws"], json!({ "user_pools": 1 }));
    }
}

#[tokio::test]
async fn a_sender_identity_goes_only_with_the_tenants_tag() {
    let client = ses().await;
    let [own, shared] = ["1", "2"].map(|tenant| format!("{tenant}.{}.example.com", uuid::Uuid::new_v4().simple()));
    for identity in [&own, &shared] {
        let tag = aws_sdk_sesv2::types::Tag::builder().key("workspace").value(&identity[..1]).build().unwrap();
        client.create_email_identity().email_identity(identity).tags(tag).send().await.unwrap();
    }
    let world = with_ids("ses", &[&own, &shared]).await;
    let status = world.blocks("has another tenant's tag").await;
    assert_eq!(status["removed"]["aws"], json!({ "identities": 1 }));
    assert!(client.get_email_identity().email_identity(&own).send().await.is_err());
    assert!(client.get_email_identity().email_identity(&shared).send().await.is_ok());
}

/// This test uses a stub, because moto never throttles, and deletes a pool even while it has a domain.
#[tokio::test]
async fn throttling_and_a_domain_that_is_still_being_deleted_are_transient_faults() {
    let deletes = AtomicUsize::new(0);
    let stub = Stub::new(move |call, earlier| {
        let refuse = |kind: &str, message: &str| {
            (StatusCode::BAD_REQUEST, json!({ "__type": kind, "message": message }).to_string())
        };
        let is_delete = call.headers["x-amz-target"].to_str().unwrap().ends_with("DeleteUserPool");
        let earlier_deletes = deletes.fetch_add(usize::from(is_delete), SeqCst);
        let answer = match earlier_deletes {
            // The very first call is the preflight's.
            0 if earlier == 0 || is_delete => refuse("TooManyRequestsException", "slow down"),
            1 if is_delete => {
                refuse("InvalidParameterException", "User pool cannot be deleted. It has a domain configured")
            }
            0..=2 => (StatusCode::OK, json!({ "UserPool": { "UserPoolTags": { "workspace": "1" } } }).to_string()),
            _ => refuse("ResourceNotFoundException", "gone"),
        };
        Some(answer.into_response())
    })
    .await;
    let mut world = with_ids("cognito", &["us-east-1_abc"]).await;
    world.env =
        vec![("AWS_ENDPOINT_URL_COGNITO_IDENTITY_PROVIDER", stub.url.clone()), ("AWS_MAX_ATTEMPTS", "1".into())];
    world.purges_cleanly().await;
    assert_eq!(world.event_kinds().await.iter().filter(|kind| *kind == "retrying").count(), 2);
}

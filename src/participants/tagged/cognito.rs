//! Finds and deletes Cognito user pools and their domains.

use async_trait::async_trait;
use aws_sdk_cognitoidentityprovider::Client;
use aws_sdk_cognitoidentityprovider::config::{Builder, Region};
use aws_sdk_cognitoidentityprovider::error::ProvideErrorMetadata;
use aws_sdk_cognitoidentityprovider::types::DeletionProtectionType;

use super::{Found, Service};
use crate::aws;
use crate::domain::counts::Counts;
use crate::domain::fault::{Fault, Result};

const DOMAINS: &str = "domains";
const POOLS: &str = "user_pools";
const NOT_FOUND: Option<&str> = Some("ResourceNotFoundException");

pub struct Cognito;

/// Returns a client for the pool's region, which is the first part of its id.
async fn client(id: &str) -> Result<Client> {
    let is_region =
        |region: &&str| region.contains('-') && region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let region = id.split_once('_').map(|(region, _)| region).filter(is_region);
    let region = region.ok_or_else(|| {
        Fault::blocked("`ids` names something that is not a user pool id, such as eu-west-1_AbC123").because(id)
    })?;
    Ok(Client::from_conf(Builder::from(aws::config().await).region(Region::new(region.to_owned())).build()))
}

#[async_trait]
impl Service for Cognito {
    fn kind(&self) -> &'static str {
        "cognito"
    }

    fn noun(&self) -> &'static str {
        "user pool"
    }

    fn resources(&self) -> (Option<&'static str>, &'static str) {
        (Some(DOMAINS), POOLS)
    }

    async fn region(&self) -> Result<Option<String>> {
        Ok(None)
    }

    async fn find(&self, id: &str) -> Result<Option<Found>> {
        let pool = match client(id).await?.describe_user_pool().user_pool_id(id).send().await {
            Ok(answer) => answer.user_pool.ok_or_else(|| Fault::transient("Cognito's answer lacks the user pool"))?,
            Err(error) if error.code() == NOT_FOUND => return Ok(None),
            Err(error) => return Err(aws::fault("describe a user pool", error)),
        };
        // We never turn protection off ourselves: that call resets the pool's other settings, perhaps even its tags.
        let is_protected = pool.deletion_protection == Some(DeletionProtectionType::Active);
        let mut parts: Vec<String> = [pool.domain, pool.custom_domain].into_iter().flatten().collect();
        parts.dedup();
        Ok(Some(Found {
            tags: pool.user_pool_tags.unwrap_or_default(),
            parts,
            protection: is_protected.then_some("has deletion protection. Turn that off"),
        }))
    }

    async fn delete(&self, id: &str, found: &Found, removed: &mut Counts) -> Result<()> {
        let client = client(id).await?;
        for domain in &found.parts {
            match client.delete_user_pool_domain().user_pool_id(id).domain(domain).send().await {
                Ok(_) => removed.add(DOMAINS, 1),
                Err(error) if error.code() == NOT_FOUND => {}
                Err(error) => return Err(aws::fault("delete a user pool's domain", error)),
            }
        }
        match client.delete_user_pool().user_pool_id(id).send().await {
            Ok(_) => removed.add(POOLS, 1),
            Err(error) if error.code() == NOT_FOUND => {}
            // Deleting a domain takes a while, and until then Cognito refuses to delete the pool.
            Err(error)
                if error.code() == Some("InvalidParameterException")
                    && error.message().is_some_and(|text| text.contains("domain")) =>
            {
                return Err(Fault::transient("the user pool's domain is still being deleted"));
            }
            Err(error) => return Err(aws::fault("delete a user pool", error)),
        }
        Ok(())
    }
}

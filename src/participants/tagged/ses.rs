//! Finds and deletes SES sender identities.

use async_trait::async_trait;
use aws_sdk_sesv2::Client;
use aws_sdk_sesv2::config::{Builder, Region};
use aws_sdk_sesv2::error::ProvideErrorMetadata;

use super::{Found, Service};
use crate::aws;
use crate::domain::counts::Counts;
use crate::domain::fault::{Fault, Result};

const IDENTITIES: &str = "identities";
const NOT_FOUND: Option<&str> = Some("NotFoundException");

pub struct Ses {
    /// The configured region. Without one, the SDK's default is used.
    pub region: Option<String>,
}

impl Ses {
    async fn client(&self) -> Result<Client> {
        let region = self.region().await?.map(Region::new);
        Ok(Client::from_conf(Builder::from(aws::config().await).region(region).build()))
    }
}

#[async_trait]
impl Service for Ses {
    fn kind(&self) -> &'static str {
        "ses"
    }

    fn noun(&self) -> &'static str {
        "sender identity"
    }

    fn resources(&self) -> (Option<&'static str>, &'static str) {
        (None, IDENTITIES)
    }

    async fn region(&self) -> Result<Option<String>> {
        let default = aws::config().await.region().map(ToString::to_string);
        self.region.clone().or(default).map(Some).ok_or_else(|| Fault::blocked("set `region`, or AWS_REGION"))
    }

    async fn find(&self, id: &str) -> Result<Option<Found>> {
        match self.client().await?.get_email_identity().email_identity(id).send().await {
            Ok(identity) => {
                let tags = identity.tags.unwrap_or_default().into_iter().map(|tag| (tag.key, tag.value)).collect();
                Ok(Some(Found { tags, parts: Vec::new(), protection: None }))
            }
            Err(error) if error.code() == NOT_FOUND => Ok(None),
            Err(error) => Err(aws::fault("look up a sender identity", error)),
        }
    }

    async fn delete(&self, id: &str, _: &Found, removed: &mut Counts) -> Result<()> {
        match self.client().await?.delete_email_identity().email_identity(id).send().await {
            Ok(_) => removed.add(IDENTITIES, 1),
            Err(error) if error.code() == NOT_FOUND => {}
            Err(error) => return Err(aws::fault("delete a sender identity", error)),
        }
        Ok(())
    }
}

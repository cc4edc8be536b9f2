//! The settings of `kind = "http"`.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Deserialize;

use super::Http;
use crate::config::{Expanded, RawSection, duration, require_tenant_parameter};
use crate::domain::fault::Result;
use crate::participants::ids::Ids;
use crate::participants::{Assembly, Participant, Section};
use crate::webhook::Endpoint;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HttpSection {
    url: Expanded,
    secret: Expanded,
    ids: Option<String>,
    #[serde(default = "default_timeout", deserialize_with = "duration")]
    timeout: Duration,
}

fn default_timeout() -> Duration {
    Duration::from_secs(30)
}

#[async_trait]
impl Section for HttpSection {
    fn read(raw: &RawSection) -> Result<Self> {
        let section: Self = raw.deserialize()?;
        require_tenant_parameter(raw.source, "ids", section.ids.as_deref())?;
        Ok(section)
    }

    async fn build(&self, name: &str, assembly: &Assembly<'_>) -> Result<Arc<dyn Participant>> {
        let context = &assembly.context;
        Ok(Arc::new(Http {
            endpoint: Endpoint::new(&self.url, &self.secret, self.timeout)?,
            ids: Ids::new(name, self.ids.clone(), context.control, context.tenants),
            deployment: context.deployment.to_owned(),
        }))
    }
}

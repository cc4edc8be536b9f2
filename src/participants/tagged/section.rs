//! The settings of `kind = "cognito"` and `kind = "ses"`.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use serde::Deserialize;

use super::cognito::Cognito;
use super::ses::Ses;
use super::{Service, Tagged};
use crate::config::{Expanded, RawSection, require_tenant_parameter};
use crate::domain::fault::Result;
use crate::participants::ids::Ids;
use crate::participants::{Assembly, Context, Participant, Section};

pub struct CognitoSection(Settings);

#[async_trait]
impl Section for CognitoSection {
    fn read(raw: &RawSection) -> Result<Self> {
        let settings = Settings::read(raw)?;
        if settings.region.is_some() {
            return Err(raw.error("`cognito` takes no `region`: a user pool's id begins with its region"));
        }
        Ok(Self(settings))
    }

    async fn build(&self, name: &str, assembly: &Assembly<'_>) -> Result<Arc<dyn Participant>> {
        Ok(self.0.build(name, Box::new(Cognito), &assembly.context))
    }
}

pub struct SesSection(Settings);

#[async_trait]
impl Section for SesSection {
    fn read(raw: &RawSection) -> Result<Self> {
        Settings::read(raw).map(Self)
    }

    async fn build(&self, name: &str, assembly: &Assembly<'_>) -> Result<Arc<dyn Participant>> {
        let region = self.0.region.as_ref().map(|region| region.expose().to_owned());
        Ok(self.0.build(name, Box::new(Ses { region }), &assembly.context))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    ids: String,
    tag: Tags,
    region: Option<Expanded>,
}

impl Settings {
    fn read(raw: &RawSection) -> Result<Self> {
        let settings: Self = raw.deserialize()?;
        require_tenant_parameter(raw.source, "ids", Some(&settings.ids))?;
        Ok(settings)
    }

    fn build(&self, name: &str, service: Box<dyn Service>, context: &Context) -> Arc<dyn Participant> {
        let ids = Ids::new(name, Some(self.ids.clone()), context.control, context.tenants);
        Arc::new(Tagged { service, ids, tags: self.tag.0.clone() })
    }
}

/// The setting `tag`. It is a table of names and values, or one name, whose value is then the tenant key.
#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
struct Tags(BTreeMap<String, String>);

impl TryFrom<toml::Value> for Tags {
    type Error = &'static str;

    fn try_from(written: toml::Value) -> Result<Self, Self::Error> {
        let tags: Option<BTreeMap<String, String>> = match written {
            toml::Value::String(name) if !name.contains('{') => Some([(name, "{tenant}".to_owned())].into()),
            table => table.try_into().ok(),
        };
        let tags = tags.filter(|tags| tags.values().any(|value| value.contains("{tenant}")));
        tags.map(Self)
            .ok_or("`tag` is a tag's name, or a table such as { workspace = \"{tenant}\" } with {tenant} in a value")
    }
}

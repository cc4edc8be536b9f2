//! Makes each participant from its section of the configuration.

use std::sync::Arc;

use crate::config::{self, Config, Kind};
use crate::database::Database;
use crate::domain::fault::{Fault, Result};
use crate::ledger::Ledger;
use crate::participants::Participant;
use crate::participants::http::Http;
use crate::participants::ids::Ids;
use crate::participants::postgres::{Postgres, Surroundings};
use crate::participants::s3::{Layout, Rows, S3};
use crate::participants::tagged::cognito::Cognito;
use crate::participants::tagged::ses::Ses;
use crate::participants::tagged::{Service, Tagged};
use crate::webhook::Endpoint;

/// A PostgreSQL participant, before it is connected to the others.
pub struct Located<'a> {
    /// In the configuration.
    pub position: usize,
    pub config: &'a config::Postgres,
    pub database: Database,
    /// It is the control database.
    pub is_home: bool,
}

pub async fn locate<'a>(config: &'a Config, control: &Database) -> Result<Vec<Located<'a>>> {
    let mut all: Vec<Located> = Vec::new();
    for (position, participant) in config.participants.iter().enumerate() {
        if let Kind::Postgres(config) = &participant.kind {
            let database = control.beside(config.url.expose(), &format!("the url of {}", participant.name))?;
            if all.iter().any(|other| other.database.address == database.address) {
                return Err(Fault::blocked(format!(
                    "two participants name {}; one covers a whole database",
                    database.address
                )));
            }
            all.push(Located { position, config, is_home: database.address == control.address, database });
        }
    }
    // Another database is reached only if it must be, so that its outage stops nothing else.
    for position in (0..all.len()).rev() {
        if all.iter().all(|located| !located.is_home) {
            all[position].database.probe().await?;
            all[position].is_home = all[position].database.is_same_as(control).await?;
        }
    }
    Ok(all)
}

pub async fn participant(
    section: &config::Participant,
    config: &Config,
    databases: &[(String, Arc<Postgres>)],
    ledger: &Ledger,
    around: &Surroundings<'_>,
) -> Result<Arc<dyn Participant>> {
    let name = &section.name;
    let ids = |query: Option<&String>| Ids::new(name, query.cloned(), around.control, around.tenants);
    let tagged = |service: Box<dyn Service>, own: &config::Tagged| {
        Arc::new(Tagged { service, ids: ids(Some(&own.ids)), tags: own.tag.0.clone() })
    };
    Ok(match &section.kind {
        Kind::Postgres(_) => databases.iter().find(|(own, _)| own == name).expect("each was located").1.clone(),
        Kind::Cognito(own) => tagged(Box::new(Cognito), own),
        Kind::Ses(own) => {
            tagged(Box::new(Ses { region: own.region.as_ref().map(|region| region.expose().to_owned()) }), own)
        }
        Kind::Http(own) => {
            let endpoint = Endpoint::new(&own.url, &own.secret, own.timeout)?;
            Arc::new(Http { endpoint, ids: ids(own.ids.as_ref()), deployment: around.deployment.to_owned() })
        }
        Kind::S3(own) => {
            let bucket = own.bucket.expose();
            let sections = config
                .participants
                .iter()
                .filter_map(|other| if let Kind::S3(other) = &other.kind { Some(other) } else { None });
            let all_templates = sections
                .filter(|other| other.bucket.expose() == bucket)
                .flat_map(|other| other.prefixes.clone())
                .collect();
            let ledger = ledger.in_bucket.as_ref().filter(|(name, _)| name == bucket).map(|(_, prefix)| prefix.clone());
            if ledger.as_deref() == Some("") {
                return Err(Fault::blocked(
                    "its bucket overlaps the ledger, which takes up all of it; give the ledger a prefix or a bucket of its own",
                ));
            }
            let naming = databases
                .iter()
                .map(|(_, postgres)| postgres.clone())
                .filter(|postgres| postgres.names_objects_in(name));
            let rows = Rows {
                store: name.clone(),
                databases: naming.collect(),
                control: around.control.clone(),
                tenants: around.tenants.clone(),
            };
            Arc::new(
                S3::new(
                    bucket,
                    Layout { templates: own.prefixes.clone(), all_templates, delimiter: own.delimiter, ledger },
                    rows,
                )
                .await,
            )
        }
    })
}

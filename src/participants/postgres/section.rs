//! Registers `kind = "postgres"`. Its settings are in `config/postgres.rs`.

use std::sync::Arc;

use async_trait::async_trait;

use crate::config::{self, RawSection};
use crate::domain::fault::{Fault, Result};
use crate::domain::text::nearest;
use crate::participants::{Assembly, Participant, Section, Sections};

#[async_trait]
impl Section for config::Postgres {
    fn read(raw: &RawSection) -> Result<Self> {
        Self::from_section(raw)
    }

    fn check(&self, _: &RawSection, all: &Sections) -> Result<()> {
        let stores = || all.iter().filter(|(_, section)| section.is_object_store()).map(|(name, _)| name);
        for rule in self.tables.values() {
            let mut named = rule.objects.iter().map(|objects| &objects.store);
            if let Some(store) = named.find(|store| stores().all(|name| name != *store)) {
                let hint = nearest(store, stores());
                return Err(Fault::blocked(format!("{}: there is no s3 participant `{store}`{hint}", rule.place)));
            }
        }
        Ok(())
    }

    async fn build(&self, name: &str, assembly: &Assembly<'_>) -> Result<Arc<dyn Participant>> {
        let (_, postgres) = assembly.databases.iter().find(|(own, _)| *own == name).expect("databases are built first");
        Ok(postgres.clone())
    }
}

//! Reads the catalog into a model, and keeps that for as long as it will do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Postgres;
use super::catalog::Catalog;
use super::model::Model;
use crate::domain::fault::Result;
use crate::domain::plan::Manifest;

/// Reading the catalog costs more than purging a small tenant, so purges share a reading for this
/// long, unless a table or a constraint has changed.
const SHARED_FOR: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Reading {
    at: Instant,
    model: Arc<Model>,
}

impl Postgres {
    /// With its problems, if it has any.
    pub(super) async fn read_model(&self) -> Result<Model> {
        let tenants = self.is_home.then_some(&self.tenants.config);
        Ok(Model::new(Catalog::read(&self.database).await?, &self.config.tables, tenants))
    }

    pub(super) async fn fresh_model(&self) -> Result<Arc<Model>> {
        let (asked, kept) = (Instant::now(), self.reading.lock().await.clone());
        if let Some(Reading { model, .. }) = kept.filter(|reading| reading.at.elapsed() < SHARED_FOR)
            && model.catalog.is_current(&self.database).await?
        {
            return Ok(model);
        }
        let mut kept = self.reading.lock().await;
        if let Some(Reading { model, .. }) = kept.as_ref().filter(|reading| reading.at > asked) {
            return Ok(model.clone());
        }
        *kept = None;
        let (at, model) = (Instant::now(), Arc::new(self.read_model().await?));
        model.require_sound()?;
        Ok(kept.insert(Reading { at, model }).model.clone())
    }

    pub(super) async fn model(&self) -> Result<Arc<Model>> {
        let kept = self.reading.lock().await.clone();
        match kept {
            Some(reading) => Ok(reading.model),
            None => self.fresh_model().await,
        }
    }

    /// A model that agrees with the plan. A `recent` one is no older than a plan check's may be.
    pub(super) async fn planned_model(&self, planned: &Manifest, recent: bool) -> Result<Arc<Model>> {
        let kept = self.reading.lock().await.clone().filter(|reading| !recent || reading.at.elapsed() < SHARED_FOR);
        if let Some(reading) = kept.filter(|reading| reading.model.manifest == *planned) {
            return Ok(reading.model);
        }
        let model = self.fresh_model().await?;
        planned.require_same(&model.manifest)?;
        Ok(model)
    }

    pub(super) async fn forget_model(&self) {
        *self.reading.lock().await = None;
    }
}

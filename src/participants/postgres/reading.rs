//! Reads the catalog into a model, and keeps that until the catalog changes.
//!
//! Workers run for months while tables and partitions come and go, so every use of the model first asks the server
//! for the catalog's version, which is one query.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Postgres;
use super::catalog::{Catalog, KeyEquality};
use super::model::Model;
use crate::domain::fault::Result;
use crate::domain::plan::Manifest;

/// The version does not cover roles, functions and statistics. Reading all of the catalog costs more than purging a
/// small tenant, so purges that start within this time share one reading of those.
const SHARED_FOR: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Reading {
    at: Instant,
    model: Arc<Model>,
}

impl Postgres {
    /// With its problems, if it has any.
    pub(super) async fn read_model(&self) -> Result<Model> {
        let tenants = self.is_control.then_some(&self.tenants.config);
        let key_equality = KeyEquality::read(&self.control, &self.tenants.config).await?;
        Ok(Model::new(Catalog::read(&self.database).await?, &self.config.tables, tenants, key_equality))
    }

    /// A model of the tables, columns, keys and partitions as they are now.
    pub(super) async fn model(&self) -> Result<Arc<Model>> {
        self.model_no_older_than(Duration::MAX).await
    }

    /// Like `model`, with recent rights and statistics too.
    pub(super) async fn fresh_model(&self) -> Result<Arc<Model>> {
        self.model_no_older_than(SHARED_FOR).await
    }

    async fn model_no_older_than(&self, age: Duration) -> Result<Arc<Model>> {
        let (asked, kept) = (Instant::now(), self.reading.lock().await.clone());
        if let Some(Reading { model, .. }) = kept.filter(|reading| reading.at.elapsed() < age) {
            let mut tx = self.database.begin().await?;
            if model.catalog.is_current(&mut tx).await? {
                tx.commit().await?;
                return Ok(model);
            }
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

    /// A model that agrees with the plan. A `fresh` one is as from `fresh_model`.
    pub(super) async fn planned_model(&self, planned: &Manifest, fresh: bool) -> Result<Arc<Model>> {
        let model = if fresh { self.fresh_model().await? } else { self.model().await? };
        planned.require_same(&model.manifest)?;
        Ok(model)
    }

    pub(super) async fn forget_model(&self) {
        *self.reading.lock().await = None;
    }
}

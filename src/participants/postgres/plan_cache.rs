//! Keeps the delete plan until the catalog changes.
//!
//! Workers run for months while tables and partitions come and go. So every use of the plan first asks the server for
//! the catalog's version, which is one query, and each batch checks its tables again once it has locked them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use super::Postgres;
use super::ownership::Model;
use super::plan::DeletePlan;
use super::problems::Problems;
use crate::database::catalog::{Catalog, KeyEquality, read_tenant_table};
use crate::domain::fault::Result;

/// How old a cached plan may be. That matters for rights, functions and statistics, which the catalog's version omits.
#[derive(Clone, Copy, PartialEq)]
pub enum Age {
    Any,
    /// Reading the catalog costs more than purging a small tenant, so purges that start within a second share one plan.
    Recent,
}

#[derive(Default)]
pub struct DeletePlanCache(Mutex<Option<(Instant, Arc<DeletePlan>)>>);

impl DeletePlanCache {
    /// A plan for the tables, columns, keys and partitions as they are now. Fails if the rules do not fit them.
    pub async fn get(&self, postgres: &Postgres, age: Age) -> Result<Arc<DeletePlan>> {
        let asked_at = Instant::now();
        let cached = self.0.lock().await.clone();
        if let Some((made_at, plan)) = cached
            && (age == Age::Any || made_at.elapsed() < Duration::from_secs(1))
        {
            let mut tx = postgres.database.begin().await?;
            if plan.model.catalog.is_current(&mut tx).await? {
                tx.commit().await?;
                return Ok(plan);
            }
        }
        let mut cached = self.0.lock().await;
        // Another task may have made a new plan while this one waited for the lock.
        if let Some((_, plan)) = cached.as_ref().filter(|(made_at, _)| *made_at > asked_at) {
            return Ok(plan.clone());
        }
        *cached = None;
        let made_at = Instant::now();
        let (plan, problems) = make_plan(postgres).await?;
        problems.require_none()?;
        Ok(cached.insert((made_at, Arc::new(plan))).1.clone())
    }

    pub async fn clear(&self) {
        *self.0.lock().await = None;
    }
}

/// Reads the catalog and makes a plan. If there are problems, the plan is incomplete and must not be carried out.
pub async fn make_plan(postgres: &Postgres) -> Result<(DeletePlan, Problems)> {
    let tenants = &postgres.tenants.config;
    let rules = &postgres.config.tables;
    let catalog = Catalog::read(&postgres.database).await?;
    let local_table = catalog.relations.values().find(|table| postgres.is_control && table.name == tenants.table);
    let tenant_table = match local_table {
        Some(table) => table,
        None => &read_tenant_table(&postgres.control, &tenants.table).await?,
    };
    let key_equality = tenant_table.column(&tenants.key).map_or(KeyEquality::Exact, KeyEquality::of);
    let mut problems = Problems::default();
    let model =
        Model::resolve(catalog, rules, Some(tenants).filter(|_| postgres.is_control), key_equality, &mut problems);
    Ok((DeletePlan::new(model, rules, &mut problems), problems))
}

//! What a request leaves in a database's `tenant_purge` schema, and when that is removed.

use async_trait::async_trait;
use serde_json::Value;
use uuid::Uuid;

use super::Postgres;
use super::ownership::Claim;
use super::plan_cache::Age;
use super::sql::saved_keys::{LARGE_OBJECTS, list_for_claim};
use crate::database::{Database, StartRole};
use crate::domain::fault::Result;
use crate::domain::plan::Plan;
use crate::domain::tenant::{KeyType, Subject};
use crate::participants::{Bookkeeping, Participant};
use crate::store::requests::Request;
use crate::store::saved_keys::{self, Successor};
use crate::store::schema::{self, Part};
use crate::store::{authority, identity, tallies};

#[async_trait]
impl Bookkeeping for Postgres {
    fn database(&self) -> &Database {
        &self.database
    }

    async fn require_ready(&self) -> Result<()> {
        schema::require(&self.database, Part::Local).await?;
        identity::require(&mut *self.database.begin().await?, &self.deployment, &self.database.address).await
    }

    /// Leaves out the keys of shared rows and large objects, because any that were spared now belong to another tenant.
    async fn inherit_saved_keys(&self, earlier: Uuid, subject: &Subject) -> Result<()> {
        let Some(request) = subject.request.filter(|request| *request != earlier) else { return Ok(()) };
        let model = &self.plan(Age::Any).await?.model;
        let claims = model.tables.iter().flat_map(|table| &table.claims);
        let shared = claims.filter(|claim| matches!(claim, Claim::WasReferencedBy(_)));
        let lists = shared.map(|claim| list_for_claim(model, claim));
        let except = lists.chain([LARGE_OBJECTS.to_owned()]).collect();
        move_or_drop_saved_keys(self, earlier, Some(&Successor { request, except })).await
    }

    async fn abandoned_rules(&self, subject: &Subject, old: &Plan, new: &Plan) -> Result<Vec<String>> {
        let kept = objects_rules(new);
        let mut abandoned = Vec::new();
        for (table, objects) in objects_rules(old).into_iter().filter(|rule| !kept.contains(rule)) {
            let store = objects["store"].as_str().unwrap_or_default();
            if new.participant(store).is_some() && !self.saved_objects(subject, store, None, 1).await?.is_empty() {
                abandoned.push(format!("{store}/{table}"));
            }
        }
        Ok(abandoned)
    }

    fn has_the_count_of(&self, other: &Value) -> bool {
        let own = self.rules();
        own["kind"] == other["kind"] && own["address"] == other["address"]
    }

    async fn clean_up(&self, request: &Request) -> Result<()> {
        let mut tx = self.begin_batch(StartRole::Default).await?;
        authority::close(&mut tx, request.id, &request.tenant).await?;
        tallies::forget(&mut tx, request.id).await?;
        // A new tenant may take a text key at any moment, and this database would not learn of it in time to open its
        // fences. So they are opened now.
        if !self.is_control && self.tenants.key_type() == KeyType::Text && !request.keeps_row() {
            authority::free_key(&mut tx, &request.tenant, &[]).await?;
        }
        tx.commit().await?;
        match request.keys_until {
            Some(_) => Ok(()),
            None => move_or_drop_saved_keys(self, request.id, None).await,
        }
    }

    async fn open_fences(&self, tenant: &str, ended: &[Uuid]) -> Result<()> {
        let mut tx = self.database.begin().await?;
        identity::require(&mut tx, &self.deployment, &self.database.address).await?;
        authority::free_key(&mut tx, tenant, ended).await?;
        Ok(tx.commit().await?)
    }
}

/// Moves a request's saved keys to the `successor`, or drops them if there is none, in short transactions.
async fn move_or_drop_saved_keys(postgres: &Postgres, request: Uuid, successor: Option<&Successor>) -> Result<()> {
    let mut after = Some(saved_keys::Position::default());
    while let Some(place) = after {
        let mut tx = postgres.begin_batch(StartRole::Default).await?;
        after = saved_keys::move_or_delete_batch(&mut tx, request, &place, successor).await?;
        tx.commit().await?;
    }
    Ok(())
}

/// Returns each entry of each rule's `objects` in the plan, with the rule's table.
fn objects_rules(plan: &Plan) -> Vec<(&String, &Value)> {
    let tables = plan.participants.iter().filter_map(|planned| planned.rules["tables"].as_object()).flatten();
    let mut all = Vec::new();
    for (table, rule) in tables {
        all.extend(rule["objects"].as_array().into_iter().flatten().map(|objects| (table, objects)));
    }
    all
}

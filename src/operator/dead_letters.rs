//! Putting a dead letter aside. That changes no request.

use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::request::Decision;
use crate::purge::Deployment;
use crate::store::dead_letters::{self, DeadLetter};
use crate::store::events;

pub async fn get(deployment: &Deployment, id: i64) -> Result<DeadLetter> {
    let found = dead_letters::list(&mut *deployment.control.begin().await?, id.saturating_add(1), 1).await?;
    found
        .into_iter()
        .find(|letter| letter.id == id)
        .ok_or_else(|| Fault::blocked(format!("there is no dead letter {id}")).not_found())
}

pub async fn discard(deployment: &Deployment, id: i64, decision: &Decision) -> Result<DeadLetter> {
    let (letter, mut tx) = (get(deployment, id).await?, deployment.begin().await?);
    dead_letters::discard(&mut tx, id).await?;
    let about = decision.about(&format!("dead letter {id}"));
    events::add_decision(&mut tx, letter.tenant.as_deref(), None, EventKind::Discarded, &about).await?;
    tx.commit().await?;
    Ok(letter)
}

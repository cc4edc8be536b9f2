//! Shows and discards dead letters. Discarding one changes no request.

use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::request::Decision;
use crate::purge::ControlDatabase;
use crate::store::dead_letters::{self, DeadLetter};
use crate::store::events;

pub async fn get(control: &ControlDatabase, id: i64) -> Result<DeadLetter> {
    // The list is sorted by descending id, so the first item below `id + 1` is this dead letter, if it exists.
    let page = dead_letters::list(&mut *control.begin_unchecked().await?, id.saturating_add(1), 1).await?;
    page.into_iter()
        .find(|letter| letter.id == id)
        .ok_or_else(|| Fault::blocked(format!("there is no dead letter {id}")).not_found())
}

pub async fn discard(control: &ControlDatabase, id: i64, decision: &Decision) -> Result<DeadLetter> {
    let letter = get(control, id).await?;
    let mut tx = control.begin_checked().await?;
    dead_letters::discard(&mut tx, id).await?;
    let decision = decision.about(&format!("dead letter {id}"));
    events::add_decision(&mut tx, letter.tenant.as_deref(), None, EventKind::Discarded, &decision).await?;
    tx.commit().await?;
    Ok(letter)
}

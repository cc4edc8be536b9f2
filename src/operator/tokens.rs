//! Staff tokens for the API and the console.

use uuid::Uuid;

use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::request::Decision;
use crate::domain::text::{digest, is_name, list};
use crate::purge::ControlDatabase;
use crate::store::events;
use crate::store::tokens::{self, Scope};

/// Makes a secret of 244 random bits. That is too many to guess, so a plain hash is enough to store it.
pub fn secret() -> String {
    format!("tp_{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple())
}

/// Makes a token and returns its secret. Only a hash is stored, so the secret cannot be shown again.
pub async fn create(control: &ControlDatabase, name: &str, scopes: &[Scope], decision: &Decision) -> Result<String> {
    if !is_name(name) || scopes.is_empty() {
        return Err(Fault::blocked("a token needs a scope, and a name of 1 to 63 letters, digits, `-`, `_` or `.`"));
    }
    let secret = secret();
    let mut tx = control.begin_checked().await?;
    if !tokens::insert(&mut tx, &digest(&secret), name, scopes, &decision.by).await? {
        return Err(Fault::blocked(format!("there is a token named {name} already")));
    }
    let about = decision.about(&format!("{name} ({})", list(scopes)));
    events::add_decision(&mut tx, None, None, EventKind::TokenCreated, &about).await?;
    tx.commit().await?;
    Ok(secret)
}

pub async fn revoke(control: &ControlDatabase, name: &str, decision: &Decision) -> Result<()> {
    let mut tx = control.begin_checked().await?;
    if !is_name(name) || !tokens::revoke(&mut tx, Some(name)).await? {
        return Err(Fault::blocked(format!("there is no token named {name}")).not_found());
    }
    let about = decision.about(name);
    events::add_decision(&mut tx, None, None, EventKind::TokenRevoked, &about).await?;
    Ok(tx.commit().await?)
}

//! Builds a deployment's participants from their sections.
//!
//! The PostgreSQL participants are built first, because one of them has the tenant table, which all others need.

use std::any::Any;
use std::sync::Arc;

use super::postgres::Postgres;
use super::{Bookkeeping, Participant, Preview, Sections, TenantDatabase};
use crate::config::{self, Config, Limits};
use crate::database::Database;
use crate::domain::blocker::Blocker;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::tenant::Subject;
use crate::ledger::Ledger;
use crate::store::tenant_table::TenantTable;

/// What all participants of a deployment share.
pub struct Context<'a> {
    /// The database with the tenant table and the control schema.
    pub control: &'a Database,
    pub tenants: &'a Arc<TenantTable>,
    /// The deployment's name.
    pub deployment: &'a str,
    pub limits: &'a Limits,
}

/// What a participant's constructor may use.
pub struct Assembly<'a> {
    pub context: Context<'a>,
    pub ledger: &'a Ledger,
    pub sections: &'a Sections,
    /// The PostgreSQL participants in removal order, for a store whose objects their rows name.
    pub databases: Vec<(&'a str, Arc<Postgres>)>,
}

/// A deployment's participants with their names, in removal order.
pub struct Participants {
    all: Vec<(String, Arc<dyn Participant>)>,
    /// The participant that has the tenant table. It is in `all` too.
    pub tenant_database: TenantDatabase,
}

impl Participants {
    /// Returns the participants and the tenant table. This contacts the control database, and no other store unless
    /// that is needed to tell which participant covers the control database.
    pub async fn build(
        config: &Config,
        sections: &Sections,
        control: &Database,
        ledger: &Ledger,
    ) -> Result<(Self, Arc<TenantTable>)> {
        let located = locate(sections, control).await?;
        let Some(with_tenants) = located.iter().find(|located| located.is_control) else {
            let address = &control.address;
            return Err(Fault::blocked(format!("no participant covers {address}, the database of DATABASE_URL")));
        };
        let tenants = Arc::new(TenantTable::load(control, &config.tenants, with_tenants.config).await?);
        let context = Context { control, tenants: &tenants, deployment: &config.deployment.0, limits: &config.limits };
        let participants = Self::assemble(sections, located, context, ledger).await?;
        Ok((participants, tenants))
    }

    /// Builds the participants. One of the `located` databases must be the control database.
    pub async fn assemble(
        sections: &Sections,
        located: Vec<LocatedDatabase<'_>>,
        context: Context<'_>,
        ledger: &Ledger,
    ) -> Result<Self> {
        let mut databases = Vec::new();
        for LocatedDatabase { name, config, database, is_control, .. } in located.into_iter().rev() {
            databases.push((name, Arc::new(Postgres::new(config.clone(), database, is_control, &context))));
        }
        let (name, postgres) =
            databases.iter().find(|(_, postgres)| postgres.is_control).expect("one database is the control database");
        let tenant_database = TenantDatabase::new(name, postgres.clone());
        let assembly = Assembly { context, ledger, sections, databases };
        let mut all = Vec::new();
        for (name, section) in sections.iter().rev() {
            all.push((name.to_owned(), section.build(name, &assembly).await.within(name)?));
        }
        Ok(Self { all, tenant_database })
    }

    pub fn iter(&self) -> std::slice::Iter<'_, (String, Arc<dyn Participant>)> {
        self.all.iter()
    }

    /// Returns the bookkeeping of each participant that has any.
    pub fn bookkeeping(&self) -> impl Iterator<Item = (&String, &dyn Bookkeeping)> {
        self.iter().filter_map(|(name, participant)| Some((name, participant.bookkeeping()?)))
    }

    /// Returns the bookkeeping that is outside the control database.
    pub fn other_bookkeeping(&self) -> impl Iterator<Item = (&String, &dyn Bookkeeping)> {
        self.bookkeeping().filter(|(name, _)| **name != self.tenant_database.name)
    }

    pub fn get(&self, name: &str) -> Result<&dyn Participant> {
        match self.iter().find(|(own, _)| own == name) {
            Some((_, participant)) => Ok(&**participant),
            None => Err(Fault::blocked(format!("there is no participant {name}"))),
        }
    }

    /// Returns the participants of one kind, for a command that is about that kind alone, such as `sql guards`.
    pub fn of_kind<P: Participant>(&self) -> impl Iterator<Item = (&String, &P)> {
        self.iter().filter_map(|(name, participant)| Some((name, (&**participant as &dyn Any).downcast_ref()?)))
    }

    /// Whether any participant has a rule that retains records.
    pub fn may_retain(&self) -> bool {
        self.iter().any(|(_, participant)| participant.may_retain())
    }

    /// Says what a purge would do in each participant, and writes nothing. If a participant's preview fails and
    /// `blockers` has a blocker for that participant, it gets an empty preview, because the blocker already reports the
    /// problem.
    pub async fn previews(&self, subject: &Subject, blockers: &[Blocker]) -> Result<Vec<(&String, Preview)>> {
        let mut previews = Vec::new();
        for (name, participant) in self {
            let preview = match participant.preview(subject).await {
                Err(_) if blockers.iter().any(|blocker| blocker.participant == *name) => Preview::default(),
                other => other.within(name)?,
            };
            previews.push((name, preview));
        }
        Ok(previews)
    }
}

impl<'a> IntoIterator for &'a Participants {
    type Item = &'a (String, Arc<dyn Participant>);
    type IntoIter = std::slice::Iter<'a, (String, Arc<dyn Participant>)>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

/// A PostgreSQL participant's section, with the database that its URL leads to.
pub struct LocatedDatabase<'a> {
    pub name: &'a str,
    /// The section's place in the file, from 0.
    pub position: usize,
    pub config: &'a config::Postgres,
    pub database: Database,
    /// Whether this is the control database, perhaps under another address.
    pub is_control: bool,
}

/// Finds the database of each PostgreSQL participant, in the order of the file.
pub async fn locate<'a>(sections: &'a Sections, control: &Database) -> Result<Vec<LocatedDatabase<'a>>> {
    let mut all: Vec<LocatedDatabase> = Vec::new();
    for (name, config) in sections.of_kind::<config::Postgres>() {
        let database = control.sharing_pool(config.url.expose(), &format!("the url of {name}"))?;
        let address = &database.address;
        if all.iter().any(|other| other.database.address == *address) {
            return Err(Fault::blocked(format!("two participants name {address}; one covers a whole database")));
        }
        let position = sections.position(name).expect("the name came from `sections`");
        all.push(LocatedDatabase { name, position, config, is_control: *address == control.address, database });
    }
    if all.iter().any(|located| located.is_control) {
        return Ok(all);
    }
    // No address matches that of the control database, so we ask the servers whether they are the same database. We
    // stop at the first match, so that an outage of a database that we need not ask stops no command.
    for located in all.iter_mut().rev() {
        located.database.probe().await?;
        located.is_control = located.database.is_same_as(control).await?;
        if located.is_control {
            break;
        }
    }
    Ok(all)
}

//! The preflight: finds the rows that would stop a batch or the finalization, by reading alone.
//!
//! Each check is one count that is zero for nearly every tenant, and checks that the schema makes pointless are left
//! out. Only a check that finds rows costs a second query, which fetches their keys.

use sqlx::Row;

use super::counting::count_of;
use super::model::{Claim, Model, Reference, TableId};
use super::removal::Work;
use super::sql::Sql;
use super::{COUNT_TIMEOUT, Postgres, wording};
use crate::domain::blocker::Blocker;
use crate::domain::fault::{Kind, Result, Within};
use crate::domain::tenant::{Subject, TenantKey};

/// One way in which rows can block a purge.
enum Check<'a> {
    /// Rows that the rules give to this tenant and to another.
    TwoOwners(TableId),
    /// Rows that stay, and that refer to rows that go.
    ForeignReferrers(&'a Reference),
    /// Rows that name a large object which our role may not unlink.
    ForeignLargeObjects(TableId),
    /// Rows of a published table with no replica identity. Comes with what `check` says of that table.
    NoReplicaIdentity(TableId, String),
}

impl Check<'_> {
    /// The table that holds the blocking rows.
    fn table(&self) -> TableId {
        match self {
            Self::TwoOwners(table) | Self::ForeignLargeObjects(table) | Self::NoReplicaIdentity(table, _) => *table,
            Self::ForeignReferrers(reference) => reference.child,
        }
    }

    /// The claims that find the tenant's rows which this check starts from.
    fn claims<'m>(&self, model: &'m Model) -> &'m [Claim] {
        match self {
            Self::ForeignReferrers(reference) => &model.tables[reference.parent].claims,
            _ => &model.tables[self.table()].claims,
        }
    }

    /// A query that is zero unless rows block. It counts for each claim apart, since an OR of claims can use no index.
    fn count(&self, sql: Sql) -> String {
        let counts =
            self.claims(sql.model).chunks(1).map(|claim| format!("({})", count_of(&self.rows(sql, claim, &[]))));
        format!("SELECT {}", counts.collect::<Vec<_>>().join(" + "))
    }

    /// `FROM … WHERE …` for the blocking rows that these claims lead to. A row with two owners blocks the purge of
    /// either, so it does not help that one of them is `leaving`.
    fn rows(&self, sql: Sql, claims: &[Claim], leaving: &[Subject]) -> String {
        match self {
            Self::TwoOwners(table) => sql.contested_rows(*table, claims),
            Self::ForeignReferrers(reference) => sql.foreign_referrers(reference, claims, leaving),
            Self::ForeignLargeObjects(table) => sql.rows_with_foreign_large_objects(*table, claims),
            Self::NoReplicaIdentity(table, _) => sql.rows_to_remove(*table, claims),
        }
    }

    fn summary(&self, model: &Model, count: u64) -> String {
        let rows = wording::rows(count);
        match self {
            Self::TwoOwners(table) => wording::contested(model, *table, &rows),
            Self::ForeignReferrers(reference) => wording::strangers(model, reference, &rows),
            Self::ForeignLargeObjects(table) => wording::foreign_large_objects(model, *table, &rows),
            Self::NoReplicaIdentity(_, finding) => finding.clone(),
        }
    }
}

impl Postgres {
    /// Rows that the purge of a `leaving` tenant removes do not count.
    pub(super) async fn find_blockers(
        &self,
        model: &Model,
        subject: &Subject,
        leaving: &[TenantKey],
    ) -> Result<Vec<Blocker>> {
        let mut blockers = Vec::new();
        blockers.extend(as_blocker(self.require_clear_key(model, subject).await)?);
        blockers.extend(as_blocker(self.require_few_pinned_rows(model, subject).await)?);

        let mut checks = row_checks(model);
        let unpublishable = self.without_replica_identity(model).await?.into_iter();
        checks.extend(unpublishable.map(|(table, finding)| Check::NoReplicaIdentity(table, finding.to_string())));
        let sql = Sql::new(model, subject);
        let count = |check: &Check| (model.tables[check.table()].name.as_str(), check.count(sql));
        let counts = self.numbers(model, subject, &checks.iter().map(count).collect::<Vec<_>>()).await?;

        let leaving: Vec<Subject> = leaving.iter().cloned().map(Subject::of).collect();
        for (check, _) in checks.iter().zip(counts).filter(|(_, count)| *count > 0) {
            let table = &model.tables[check.table()].name;
            blockers.extend(self.describe_rows(model, subject, check, &leaving).await.within(table)?);
        }
        Ok(blockers)
    }

    /// Nothing if all of the check's rows are the `leaving` tenants', or have gone since they were counted.
    async fn describe_rows(
        &self,
        model: &Model,
        subject: &Subject,
        check: &Check<'_>,
        leaving: &[Subject],
    ) -> Result<Option<Blocker>> {
        let (sql, mut tx) = (Sql::new(model, subject), self.database.begin().await?);
        let mut work = Work::begin(&mut tx, model, subject, &self.config.settings, COUNT_TIMEOUT).await?;
        let rows = check.rows(sql, check.claims(model), leaving);
        let query = sql.query(sql.first_keys(check.table(), &rows, Blocker::KEYS_SHOWN));
        let found = query.fetch_all(work.connection.ready().await?).await?;
        let Some(first) = found.first() else { return Ok(None) };
        Ok(Some(Blocker {
            query: Some(sql.for_people(&rows)),
            keys: found.iter().map(|row| row.try_get(1)).collect::<Result<_, _>>()?,
            ..Blocker::new(check.summary(model, first.try_get::<i64, _>(0)? as u64))
        }))
    }

    /// The rows that must go in one transaction with the tenant's own are limited in number.
    async fn require_few_pinned_rows(&self, model: &Model, subject: &Subject) -> Result<()> {
        if model.pins_any() {
            let mut tx = self.database.begin().await?;
            let mut work = Work::begin(&mut tx, model, subject, &self.config.settings, COUNT_TIMEOUT).await?;
            work.pinned_counts().await?;
        }
        Ok(())
    }
}

fn row_checks(model: &Model) -> Vec<Check<'_>> {
    let mut checks = Vec::new();
    for id in model.order.iter().copied() {
        let table = &model.tables[id];
        checks.extend(table.contestable.then_some(Check::TwoOwners(id)));
        let inbound = table.inbound.iter().map(|id| &model.references[*id]);
        checks.extend(inbound.filter(|reference| model.may_block(reference)).map(Check::ForeignReferrers));
        let has_large_objects = model.relation(id).columns.iter().any(|column| column.holds_large_objects());
        checks.extend(has_large_objects.then_some(Check::ForeignLargeObjects(id)));
    }
    checks
}

/// A fault that needs a person is a blocker. A transient one stays an error, since it says nothing of the tenant.
fn as_blocker(outcome: Result<()>) -> Result<Option<Blocker>> {
    match outcome {
        Err(fault) if fault.kind == Kind::Blocked => Ok(Some(Blocker::new(fault.summary))),
        other => other.map(|()| None),
    }
}

//! The preflight: finds the rows that would stop a batch or the finalization, by reading alone.
//!
//! Each check is one count that is zero for nearly every tenant, and checks that the schema makes pointless are left
//! out. Only a check that finds rows costs a second query, which fetches their keys.

use sqlx::Row;

use super::catalog::CheckConstraint;
use super::counting::count_of;
use super::model::{Claim, Model, Reference, TableId};
use super::numbers::Count;
use super::removal::Work;
use super::sql::Sql;
use super::{COUNT_TIMEOUT, Postgres, wording};
use crate::domain::blocker::Blocker;
use crate::domain::fault::{FaultKind, Result, Within};
use crate::domain::tenant::{Subject, TenantKey};

/// One way in which rows can block a purge.
enum Check<'a> {
    /// Rows that the rules give to this tenant and to another.
    TwoOwners(TableId),
    /// Rows that stay, and that refer to rows that go.
    ForeignReferrers(&'a Reference),
    /// Rows that stay, and in which a CHECK constraint forbids the NULL that `set_null` would write.
    RefusedNull(&'a Reference, &'a CheckConstraint),
    /// Retained rows in which a CHECK constraint forbids the values that they would be stripped to.
    RefusedStrip(TableId, &'a CheckConstraint),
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
            Self::RefusedStrip(table, _) => *table,
            Self::ForeignReferrers(reference) | Self::RefusedNull(reference, _) => reference.child,
        }
    }

    /// The table whose rows the blocking ones refer to, if this check is about a reference.
    fn parent(&self) -> Option<TableId> {
        match self {
            Self::ForeignReferrers(reference) | Self::RefusedNull(reference, _) => Some(reference.parent),
            _ => None,
        }
    }

    /// Those that find the tenant's rows which this check starts from.
    fn claims<'m>(&self, model: &'m Model) -> &'m [Claim] {
        &model.tables[self.parent().unwrap_or(self.table())].claims
    }

    /// All zero unless rows block. Each claim is counted apart, since an OR of claims can use no index.
    fn counts<'m>(&self, sql: Sql<'m>) -> Vec<Count<'m>> {
        let claims = self.claims(sql.model).chunks(1);
        let parts =
            claims.flat_map(|claim| Count::parts(sql, self.table(), |sql| count_of(&self.rows(sql, claim, &[]))));
        match self.parent() {
            Some(parent) => parts.map(|part| part.also_reading(sql, parent)).collect(),
            None => parts.collect(),
        }
    }

    /// `FROM … WHERE …` for the blocking rows that these claims lead to. A row with two owners blocks the purge of
    /// either, so it does not help that one of them is `leaving`.
    fn rows(&self, sql: Sql, claims: &[Claim], leaving: &[Subject]) -> String {
        match self {
            Self::TwoOwners(table) => sql.contested_rows(*table, claims),
            Self::ForeignReferrers(reference) => sql.foreign_referrers(reference, claims, leaving),
            Self::RefusedNull(reference, check) => sql.referrers_that_refuse_null(reference, check, claims, leaving),
            Self::RefusedStrip(table, check) => sql.rows_that_refuse_stripping(*table, check, claims),
            Self::ForeignLargeObjects(table) => sql.rows_with_foreign_large_objects(*table, claims),
            Self::NoReplicaIdentity(table, _) => sql.rows_to_remove(*table, claims),
        }
    }

    fn summary(&self, model: &Model, count: u64) -> String {
        let rows = wording::rows(count);
        match self {
            Self::TwoOwners(table) => wording::contested(model, *table, &rows),
            Self::ForeignReferrers(reference) => wording::strangers(model, reference, &rows),
            Self::RefusedNull(_, check) | Self::RefusedStrip(_, check) => {
                wording::refused_by_check(model, self.table(), &check.name, &rows)
            }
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
        let counts: Vec<_> = checks.iter().map(|check| check.counts(sql)).collect();
        let counts = match self.sums_by_index(model, subject, &counts).await {
            Some(sums) => sums,
            None => self.sums(model, subject, &counts).await?,
        };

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
        for reference in table.inbound.iter().map(|id| &model.references[*id]) {
            checks.extend(model.may_block(reference).then_some(Check::ForeignReferrers(reference)));
            let on_cleared = constraints_on(model, reference.child, |column| reference.set_null.contains(column));
            checks.extend(on_cleared.map(|check| Check::RefusedNull(reference, check)));
        }
        let on_stripped = constraints_on(model, id, |column| table.strip.contains_key(column));
        checks.extend(on_stripped.map(|check| Check::RefusedStrip(id, check)));
        let has_large_objects = model.relation(id).columns.iter().any(|column| column.holds_large_objects());
        checks.extend(has_large_objects.then_some(Check::ForeignLargeObjects(id)));
    }
    checks
}

/// The CHECK constraints that read a changed column. A BEFORE UPDATE trigger may change others too, so a read cannot
/// tell what becomes of a row of a table that has one.
fn constraints_on(
    model: &Model,
    table: TableId,
    is_changed: impl Fn(&String) -> bool,
) -> impl Iterator<Item = &CheckConstraint> {
    let relation = model.relation(table);
    let is_predictable = !relation.triggers.iter().any(|trigger| trigger.before_update);
    let is_generated = |name: &String| relation.column(name).is_some_and(|column| column.generated);
    let applies = move |check: &&CheckConstraint| {
        is_predictable && check.columns.iter().any(&is_changed) && !check.columns.iter().any(is_generated)
    };
    relation.checks.iter().filter(applies)
}

/// A fault that needs a person is a blocker. A transient one stays an error, since it says nothing of the tenant.
fn as_blocker(outcome: Result<()>) -> Result<Option<Blocker>> {
    match outcome {
        Err(fault) if fault.kind == FaultKind::Blocked => Ok(Some(Blocker::new(fault.summary))),
        other => other.map(|()| None),
    }
}

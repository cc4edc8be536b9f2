//! The preflight: finds the rows that would stop a batch or the finalization.
//!
//! Each check is one count that is zero for nearly every tenant, and checks that the schema makes pointless are left
//! out. Only a check that finds rows costs a second query, which fetches their keys.

use sqlx::Row;

use super::reader::Count;
use super::{Reader, check};
use crate::database::catalog::CheckConstraint;
use crate::domain::blocker::Blocker;
use crate::domain::fault::{Fault, FaultKind, Result, Within};
use crate::domain::tenant::{Subject, TenantKey};
use crate::participants::postgres::messages;
use crate::participants::postgres::ownership::retention::{self, Dangling};
use crate::participants::postgres::ownership::{Claim, Model, Reference, TableId};
use crate::participants::postgres::plan::DeletePlan;
use crate::participants::postgres::sql::{self, Scope, Selection, blockers, compare, saved_keys};
use crate::store::tallies;

/// One way in which rows can block a purge.
enum Check<'a> {
    /// Rows that the rules give to this tenant and to another.
    MultiOwnerRows(TableId),
    /// Rows that stay, and that refer to rows that go.
    ForeignReferrers(&'a Reference),
    /// Rows that stay, and in which a CHECK constraint forbids the NULL that `set_null` would write.
    RefusedNull(&'a Reference, &'a CheckConstraint),
    /// Retained rows in which a CHECK constraint forbids the values that they would be stripped to.
    RefusedStrip(TableId, &'a CheckConstraint),
    /// Rows that name a large object which our role may not unlink.
    ForeignLargeObjects(TableId),
    /// Rows of a published table with no replica identity. The text is what `check` says of that table.
    NoReplicaIdentity(TableId, String),
}

impl Check<'_> {
    /// The table with the blocking rows, and the table with the tenant's rows that the check starts from.
    fn tables(&self) -> (TableId, TableId) {
        match *self {
            Self::MultiOwnerRows(table) | Self::ForeignLargeObjects(table) => (table, table),
            Self::NoReplicaIdentity(table, _) | Self::RefusedStrip(table, _) => (table, table),
            Self::ForeignReferrers(reference) | Self::RefusedNull(reference, _) => (reference.child, reference.parent),
        }
    }

    /// The counts of blocking rows. Each claim is counted separately, since an OR of claims can use no index.
    fn counts<'a>(&self, scope: Scope<'a>) -> Vec<Count<'a>> {
        let (table, start) = self.tables();
        let claims = scope.model.tables[start].claims.chunks(1);
        let mut counts: Vec<Count> =
            claims.flat_map(|claim| Count::parts(scope, table, |scope| self.rows(scope, claim, &[]).count())).collect();
        if matches!(self, Self::ForeignReferrers(_) | Self::RefusedNull(..)) {
            counts.iter_mut().for_each(|count| count.relations.extend(scope.relations_read(start)));
        }
        counts
    }

    /// Selects the blocking rows. Only referring rows are excused by `leaving`: a multi-owner row blocks both owners.
    fn rows(&self, scope: Scope, claims: &[Claim], leaving: &[Subject]) -> Selection {
        match *self {
            Self::MultiOwnerRows(table) => blockers::multi_owner_rows(scope, table, claims),
            Self::ForeignReferrers(reference) => blockers::foreign_referrers(scope, reference, claims, leaving),
            Self::RefusedNull(reference, check) => blockers::foreign_referrers(scope, reference, claims, leaving)
                .and(blockers::refuses_null(scope, reference, check)),
            Self::RefusedStrip(table, check) => blockers::rows_that_refuse_stripping(scope, table, check, claims),
            Self::ForeignLargeObjects(table) => blockers::rows_with_foreign_large_objects(scope, table, claims),
            Self::NoReplicaIdentity(table, _) => blockers::rows_to_delete(scope, table, claims),
        }
    }

    fn summary(&self, model: &Model, count: u64) -> String {
        let rows = messages::rows(count);
        match self {
            Self::MultiOwnerRows(table) => messages::multi_owner_rows(model, *table, &rows),
            Self::ForeignReferrers(reference) => messages::foreign_referrers(model, reference, &rows),
            Self::RefusedNull(_, check) | Self::RefusedStrip(_, check) => format!(
                "{} has {rows} in which the constraint {} forbids the values of `set_null` or `set`; change those rows, the \
                 rule or the constraint",
                model.name(self.tables().0),
                check.name
            ),
            Self::ForeignLargeObjects(table) => format!(
                "{} has {rows} naming large objects that this role does not own, and so cannot unlink; make {} a member of \
                 their owner's role, or their owner",
                model.name(*table),
                model.catalog.server.role
            ),
            Self::NoReplicaIdentity(_, finding) => finding.clone(),
        }
    }
}

/// Finds the tenant's blockers. A referring row does not count if the purge of a `leaving` tenant deletes it.
pub async fn find(reader: &Reader<'_>, leaving: &[TenantKey]) -> Result<Vec<Blocker>> {
    let scope = reader.scope();
    let mut blockers = Vec::new();
    // Counting the pinned rows fails if there are too many.
    for result in [require_unambiguous_key(reader).await, reader.count_pinned().await.map(drop)] {
        match result {
            Err(fault) if fault.kind == FaultKind::Blocked => blockers.push(Blocker::new(fault.summary)),
            other => other?,
        }
    }
    let mut checks = checks_for(scope.plan);
    for (table, finding) in check::without_replica_identity(reader).await? {
        checks.push(Check::NoReplicaIdentity(table, finding.to_string()));
    }
    let counts: Vec<_> = checks.iter().map(|check| check.counts(scope)).collect();
    let counts = reader.sums_preferring_indexes(&counts).await?;

    let leaving: Vec<Subject> = leaving.iter().cloned().map(Subject::of).collect();
    for (check, _) in checks.iter().zip(counts).filter(|(_, count)| *count > 0) {
        let (table, start) = check.tables();
        let rows = check.rows(scope, &scope.model.tables[start].claims, &leaving);
        let query = scope.query(blockers::first_keys(scope, table, &rows, Blocker::KEYS_SHOWN));
        let found = reader.rows(scope.model.name(table), query).await?;
        // The rows may all be the `leaving` tenants', or have gone since they were counted.
        let Some(first) = found.first() else { continue };
        blockers.push(Blocker {
            query: Some(scope.runnable_query(&rows)),
            keys: found.iter().map(|row| row.try_get(1)).collect::<Result<_, _>>()?,
            ..Blocker::new(check.summary(scope.model, first.try_get::<i64, _>(0)? as u64))
        });
    }
    Ok(blockers)
}

fn checks_for(plan: &DeletePlan) -> Vec<Check<'_>> {
    let model = &plan.model;
    let mut checks = Vec::new();
    for table in plan.purged_tables() {
        if table.may_have_two_owners {
            checks.push(Check::MultiOwnerRows(table.id));
        }
        for reference in model.inbound(table.id) {
            if may_have_foreign_referrers(model, reference) {
                checks.push(Check::ForeignReferrers(reference));
            }
            let on_cleared = constraints_on(model, reference.child, |column| reference.set_null.contains(column));
            checks.extend(on_cleared.map(|check| Check::RefusedNull(reference, check)));
        }
        let on_stripped = constraints_on(model, table.id, |column| table.strip.contains_key(column));
        checks.extend(on_stripped.map(|check| Check::RefusedStrip(table.id, check)));
        if model.relation(table.id).names_large_objects() {
            checks.push(Check::ForeignLargeObjects(table.id));
        }
    }
    checks
}

/// Whether a row that stays can have this reference to a row that goes, and our role can look for such a row.
fn may_have_foreign_referrers(model: &Model, reference: &Reference) -> bool {
    let by_reference = |claim: &Claim| matches!(claim, Claim::ReferencedBy(_) | Claim::WasReferencedBy(_));
    let would_spare_parent =
        model.keeps_shared_row(reference) && model.tables[reference.parent].claims.iter().all(by_reference);
    let is_possible = !(reference.stays_within_tenant || would_spare_parent)
        || retention::dangling(model, reference) == Dangling::Possibly;
    is_possible && reference.set_null.is_empty() && model.can_read_referrers(reference)
}

/// The CHECK constraints that read a changed column. A BEFORE UPDATE trigger may change other columns too, so a query
/// cannot tell what would become of a row of a table that has one.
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

/// Fails if a tenant column, whose type may differ from the tenant key's, cannot tell this tenant from another.
pub async fn require_unambiguous_key(reader: &Reader<'_>) -> Result<()> {
    let Reader { postgres, subject, .. } = reader;
    let mut lenient_column = None;
    for table in &reader.plan.model.tables {
        for claim in &table.claims {
            let Claim::Column { column, .. } = claim else { continue };
            compare::can_hold(column, &subject.key).within(&table.name)?;
            if column.is_string() && !column.has_one_spelling() {
                lenient_column.get_or_insert(format!("{}.{}", table.name, column.name));
            }
        }
    }
    if let Some(column) = lenient_column
        && postgres.tenants.has_lookalike(&mut *postgres.control.begin().await?, &subject.key).await?
    {
        return Err(Fault::blocked(format!(
            "another tenant's key differs from this one only by case or spaces, which {column} ignores; say with `match` \
             which rows are the tenant's"
        )));
    }
    Ok(())
}

/// Fails if a retry has added a rule that needs saved keys, and the rows with those keys have already been deleted.
pub async fn require_no_lost_keys(reader: &Reader<'_>) -> Result<()> {
    let scope = reader.scope();
    let model = scope.model;
    let Some(request) = reader.subject.request else { return Ok(()) };
    let saved_lists = tallies::lists(&mut *reader.postgres.database.begin().await?, request).await?;
    let is_lost = |table: &str, list: String| saved_lists.get(table).is_some_and(|lists| !lists.contains(&list));
    for table in &model.tables {
        if let Some(objects) =
            table.rule.objects.iter().find(|rule| is_lost(&table.name, saved_keys::list_for_store(&rule.store)))
        {
            return Err(Fault::blocked(format!(
                "`objects` was added after rows of {} had been removed, so their keys in {} are lost. Remove those objects \
                 by hand, and retry without it",
                table.name, objects.store
            )));
        }
        for claim in table.claims.iter().filter(|claim| claim.uses_saved_keys()) {
            let reference = saved_keys::reference_of(model, claim);
            let source = model.name(if reference.child == table.id { reference.parent } else { reference.child });
            if !is_lost(source, saved_keys::list_for_claim(model, claim)) {
                continue;
            }
            let rows = sql::count::ownerless(scope, table.id, claim);
            let count = reader.count(table.id, rows.count()).await?;
            if count > 0 {
                return Err(Fault::blocked(format!(
                    "{} has {} with no owner, which may have been the tenant's: its rule was added after rows of {source} had \
                     been removed. Remove them or give them an owner, then retry. This finds them: {}",
                    table.name,
                    messages::rows(count),
                    scope.runnable_query(&rows)
                )));
            }
        }
    }
    Ok(())
}

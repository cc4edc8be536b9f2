//! Everything that only counts a tenant's rows: the inventory, `plan`, and the checks before removal.

use std::collections::HashSet;

use super::model::{Claim, LARGE_OBJECTS, Model, TableId, objects_list};
use super::numbers::Count;
use super::removal::Work;
use super::sql::{Aim, Sql, key_in};
use super::{COUNT_TIMEOUT, Postgres, wording};
use crate::config::Objects;
use crate::domain::counts::Counts;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::tenant::Subject;
use crate::participants::{Inventory, Ownership, Preview};
use crate::store::tallies;

pub(super) fn count_of(rows: &str) -> String {
    format!("SELECT count(*) {rows}")
}

impl Postgres {
    /// Parents first: where the tenant has no parent, it can have no row `via` one.
    async fn count_all(&self, model: &Model, subject: &Subject, aim: Aim) -> Result<Counts> {
        let (sql, mut counts, mut open) =
            (Sql::new(model, subject).aiming_at(aim), Counts::default(), model.order.clone());
        let parent =
            |claim: &Claim| if let Claim::Via(id, _) = claim { Some(model.references[*id].parent) } else { None };
        // One that was spared, and that its other rows have let go of since the purge, is not ours to unlink.
        if subject.request.is_some() && !subject.is_recount && model.has_large_objects() {
            let query = (LARGE_OBJECTS, count_of(&sql.loose_large_objects()));
            counts.add(LARGE_OBJECTS, self.numbers(model, subject, &[query]).await?[0]);
        }
        while !open.is_empty() {
            let uncounted: HashSet<TableId> = open.iter().copied().collect();
            let waits =
                |id: &TableId| model.tables[*id].claims.iter().filter_map(parent).any(|id| uncounted.contains(&id));
            let ready: Vec<TableId>;
            (open, ready) = open.into_iter().partition(waits);
            let (mut names, mut queries) = (Vec::new(), Vec::new());
            for id in ready {
                let may_find = |claim: &&Claim| {
                    parent(claim)
                        .map(|id| &model.tables[id])
                        .is_none_or(|parent| counts.get(&parent.name) > 0 || parent.rule.retain.is_some())
                };
                let claims: Vec<&Claim> = model.tables[id].claims.iter().filter(may_find).collect();
                if !claims.is_empty() {
                    names.push(&model.tables[id].name);
                    queries.push(Count::parts(sql, id, |sql| sql.count(id, claims.iter().copied())));
                }
            }
            let numbers = self.sums(model, subject, &queries).await?;
            names.into_iter().zip(numbers).for_each(|(name, number)| counts.add(name, number));
        }
        Ok(counts)
    }

    /// The `referenced_by` rows that the tenant refers to, or did, and that stay because others do too.
    async fn count_spared(&self, model: &Model, subject: &Subject) -> Result<Counts> {
        let (sql, mut names, mut queries) = (Sql::new(model, subject), Vec::new(), Vec::new());
        for id in model.order.iter().copied().filter(|id| model.tables[*id].is_by_reference()) {
            if model.parent != Some(id) || subject.with_parent {
                names.push(&model.tables[id].name);
                queries.push(Count::parts(sql, id, |sql| sql.count_spared(id)));
            }
        }
        let numbers = self.sums(model, subject, &queries).await?;
        Ok(names.into_iter().zip(numbers).collect())
    }

    pub(super) async fn count_left(&self, model: &Model, subject: &Subject) -> Result<Inventory> {
        let all = self.count_all(model, subject, Aim::Both).await?;
        let pinned: Counts = if model.pins_any() {
            let mut tx = self.database.begin().await?;
            Work::begin(&mut tx, model, subject, &self.config.settings, COUNT_TIMEOUT).await?.pinned_counts().await?
        } else {
            model.root.iter().map(|root| (&model.tables[*root].name, 1)).collect()
        };
        // Read after the counts: once those are zero, every batch that removed a row has committed.
        let tally = match subject.request {
            Some(request) => Some(tallies::read(&mut *self.database.begin().await?, request).await?),
            None => None,
        };
        let spared = if subject.is_recount { Counts::default() } else { self.count_spared(model, subject).await? };
        let mut claims = model.tables.iter().flat_map(|table| &table.claims);
        Ok(Inventory {
            left: all.iter().map(|(table, count)| (table, count.saturating_sub(pinned.get(table)))).collect(),
            spared,
            is_incomplete: subject.has_lost_its_keys() && claims.any(|claim| matches!(claim, Claim::Orphan(_))),
            tally,
        })
    }

    pub(super) async fn foresee(&self, model: &Model, subject: &Subject) -> Result<Preview> {
        let mut preview =
            Preview { order: model.manifest.resources.clone(), owners: owners(model), ..Preview::default() };
        let all = self.count_all(model, subject, Aim::Removal).await?;
        preview.retained = self.retained(subject).await?;
        let root = model.root.map(|root| model.tables[root].name.as_str());
        let kept_root = root.filter(|root| preview.retained.iter().any(|kept| kept.resource == *root));
        preview.counts = all.iter().filter(|(table, _)| Some(*table) != kept_root).collect();
        preview.stays = self.count_spared(model, subject).await?;
        Ok(preview)
    }

    /// A tenant column whose type differs from the key's may not tell this tenant from another.
    pub(super) async fn require_clear_key(&self, model: &Model, subject: &Subject) -> Result<()> {
        let mut blurring = None;
        for table in &model.tables {
            for claim in &table.claims {
                let Claim::Column { column, .. } = claim else { continue };
                key_in(column, &subject.key).within(&table.name)?;
                blurring = blurring
                    .or((column.is_string() && !column.has_one_spelling()).then_some((&table.name, &column.name)));
            }
        }
        let Some((table, column)) = blurring else { return Ok(()) };
        match self.tenants.has_lookalike(&mut *self.control.begin().await?, &subject.key).await? {
            true => Err(Fault::blocked(format!(
                "another tenant's key differs from this one only by case or spaces, which {table}.{column} ignores; say \
                 with `match` which rows are the tenant's"
            ))),
            false => Ok(()),
        }
    }

    /// A rule that came after its keys were lost cannot tell the tenant's leftovers from anyone's.
    pub(super) async fn require_owners(&self, model: &Model, subject: &Subject) -> Result<()> {
        let (sql, Some(request)) = (Sql::new(model, subject), subject.request) else { return Ok(()) };
        let lost = tallies::lists(&mut *self.database.begin().await?, request).await?;
        for (id, table) in model.tables.iter().enumerate() {
            let has_lost = |objects: &&Objects| {
                lost.get(&table.name).is_some_and(|lists| !lists.contains(&objects_list(&objects.store)))
            };
            if let Some(objects) = table.rule.objects.iter().find(has_lost) {
                return Err(Fault::blocked(format!(
                    "`objects` came after rows of {} had been removed, so their keys in {} are lost. Remove those objects \
                     by hand, and retry without it",
                    table.name, objects.store
                )));
            }
            for (claim, reference) in table
                .claims
                .iter()
                .filter(|claim| claim.uses_saved_keys())
                .filter_map(|claim| Some((claim, claim.reference()?)))
            {
                let reference = &model.references[reference];
                let source = &model.tables[if reference.child == id { reference.parent } else { reference.child }].name;
                if lost.get(source).is_none_or(|lists| lists.contains(&sql.list(claim))) {
                    continue;
                }
                let rows = sql.ownerless(id, claim);
                if let [count @ (1..)] = self.numbers(model, subject, &[(&table.name, count_of(&rows))]).await?[..] {
                    return Err(Fault::blocked(format!(
                        "the rule of {} came after rows of {source} had been removed, and {} there now have no owner. \
                         Remove them or give them one, then retry. This finds them: {}",
                        table.name,
                        wording::rows(count),
                        sql.for_people(&rows)
                    )));
                }
            }
        }
        Ok(())
    }
}

fn owners(model: &Model) -> Vec<Ownership> {
    let claims = model
        .order
        .iter()
        .map(|id| &model.tables[*id])
        .flat_map(|table| table.claims.iter().map(move |claim| (table, claim)));
    let edges = claims.filter_map(|(table, claim)| {
        let (owner, how) = match claim {
            Claim::Column { column, .. } => (None, column.name.clone()),
            Claim::Match(_) => (None, "match".to_owned()),
            Claim::Via(id, _) => (Some(model.references[*id].parent), model.references[*id].child_columns().join(", ")),
            Claim::Referred(id) => {
                (Some(model.references[*id].child), model.references[*id].child_columns().join(", "))
            }
            Claim::Orphan(_) | Claim::Released(_) => return None,
        };
        let owner = owner.map(|owner| model.tables[owner].name.clone());
        Some(Ownership { resource: table.name.clone(), owner, how, shared: matches!(claim, Claim::Referred(_)) })
    });
    edges.collect()
}

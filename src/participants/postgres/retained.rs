//! What a database retains of a tenant.

use std::time::Duration;

use super::Postgres;
use super::model::{Claim, Model, TableId};
use super::sql::{Aim, Sql};
use crate::config::Replacement;
use crate::domain::fault::Result;
use crate::domain::tenant::Subject;
use crate::domain::text::list;
use crate::participants::{Finding, Kept};

impl Postgres {
    pub fn may_retain(&self) -> bool {
        self.config.tables.values().any(|rule| rule.retain.is_some())
    }

    pub async fn retained(&self, subject: &Subject) -> Result<Vec<Kept>> {
        let model = self.model().await?;
        let (sql, mut kept) = (Sql::new(&model, subject).aiming_at(Aim::Retained), Vec::new());
        for (id, table) in model.tables.iter().enumerate() {
            let Some(retain) = model.retention(id, subject.served) else { continue };
            let objects = table.rule.objects.iter().map(|objects| sql.count_keys(id, objects));
            let queries = [sql.count(id, &table.claims)].into_iter().chain(objects);
            let queries: Vec<(&str, String)> = queries.map(|query| (table.name.as_str(), query)).collect();
            if let [rows @ (1..), ref objects @ ..] = self.numbers(&model, subject, &queries).await?[..] {
                let (resource, why) = (table.name.clone(), retain.why.clone());
                kept.push(Kept { resource, rows, objects: objects.iter().sum(), why, period: retain.period });
            }
        }
        if let Some(root) = model.root
            && self.remnant(&model, subject).await?[0]
        {
            let keeps = |kept: &&Kept| {
                model.ties_to_root(subject.served).any(|tie| model.tables[tie.child].name == kept.resource)
            };
            let period = kept.iter().filter(keeps).map(|kept| kept.period).max().unwrap_or_default();
            let why = "retained rows refer to it".to_owned();
            kept.push(Kept { resource: model.tables[root].name.clone(), rows: 1, objects: 0, why, period });
        }
        Ok(kept)
    }

    /// Whether retained rows keep the tenant's own, and whether that is stripped too.
    async fn remnant(&self, model: &Model, subject: &Subject) -> Result<[bool; 2]> {
        let Some(root) = model.root.filter(|_| model.ties_to_root(subject.served).next().is_some()) else {
            return Ok([false; 2]);
        };
        let queries =
            Sql::new(model, subject).count_remnant(root).map(|query| (model.tables[root].name.as_str(), query));
        let counts = self.numbers(model, subject, &queries).await?;
        Ok([counts[0] > 0, counts[1] > 0])
    }

    /// Whether the tenant's row is there as a purge leaves it for retained rows.
    pub async fn has_stripped_row(&self, subject: &Subject) -> Result<bool> {
        Ok(self.remnant(&*self.model().await?, subject).await?[1])
    }

    /// For `check`: what only the rows can tell.
    pub(super) async fn examine_retention(&self, model: &Model) -> Result<Vec<Finding>> {
        let (subject, mut findings) = (Subject::of(self.tenants.nobody()), Vec::new());
        for to in model.doubtful_ends() {
            let child = &model.tables[to.child].name;
            let query = (child.as_str(), Sql::new(model, &subject).count_loose_ends(to));
            if let [count @ (1..)] = self.numbers(model, &subject, &[query]).await?[..] {
                let rows = format!("{child} would retain {}, pointing", super::wording::rows(count));
                findings.push(Finding::error("retention", model.describe_loose_end(to, &rows)));
            }
        }
        findings.extend((0..model.tables.len()).filter_map(|table| collision(model, table)));
        let label = self.tenants.config.label.as_ref().filter(|label| **label != self.tenants.config.key);
        if let Some((root, label)) = model.root.zip(label)
            && model.ties_to_root(Duration::ZERO).next().is_some()
            && !model.tables[root].strip.contains_key(label)
        {
            let message = format!(
                "retained rows keep the tenant's row, and with it {label}; strip that with `set` or `set_null` under [tenants]"
            );
            findings.push(Finding { error: false, kind: "retention", message, fix: None, unindexed_table: None });
        }
        Ok(findings)
    }
}

/// A unique index over nothing but the tenant column and columns that get one value in every row.
fn collision(model: &Model, id: TableId) -> Option<Finding> {
    let (table, is_root) = (&model.tables[id], model.root == Some(id));
    let fixed = table.strip.iter().filter_map(|(name, value)| match value {
        Some(Replacement::Text(text)) if !(is_root && text.contains("{tenant}")) => Some(name.as_str()),
        _ => None,
    });
    let fixed: Vec<&str> = fixed.collect();
    let by_column = table.claims.iter().filter(|claim| !is_root && matches!(claim, Claim::Column { .. }));
    let tenant: Vec<&str> = by_column.flat_map(|claim| model.lookup_columns(claim)).collect();
    let relation = model.relation(id);
    (relation.is_unique(&[&fixed[..], &tenant[..]].concat()) && !relation.is_unique(&tenant)).then(|| {
        let message = format!(
            "`set` gives every row of {} the same {}, which a unique index allows once; use {{ sql = \"'erased-' || id\" }}",
            table.name,
            list(&fixed)
        );
        Finding::error("retention", message)
    })
}

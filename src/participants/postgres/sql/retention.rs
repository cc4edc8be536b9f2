//! The conditions that say which of a tenant's rows are retained, and the statements about those rows.

use super::ownership::Parents;
use super::{Row, Scope, all, any, commas, configured};
use crate::config::Replacement;
use crate::database::{literal, quote};
use crate::participants::postgres::ownership::{Claim, Reference, TableId, retention};
use crate::participants::postgres::plan::Leaf;

/// Which of the tenant's rows a statement is about. Without a `retain` rule, all of them are `ToDelete`.
#[derive(Clone, Copy, PartialEq)]
pub enum RowFilter {
    ToDelete,
    /// Retained, and not stripped yet.
    ToStrip,
    ToDeleteOrStrip,
    /// Retained, whether stripped or not.
    Retained,
}

fn not(condition: String) -> String {
    if condition == "false" { "true".to_owned() } else { format!("NOT {condition}") }
}

impl Row<'_> {
    /// Whether the row is the tenant's, and passes the filter.
    pub fn is_target(&self, filter: RowFilter, parents: Parents) -> String {
        all([self.is_owned(parents), self.is_in_filter(filter)])
    }

    pub fn is_target_of(&self, claim: &Claim, filter: RowFilter, parents: Parents) -> String {
        all([self.is_claimed(claim, parents), self.is_in_filter(filter)])
    }

    /// The tenant's own row counts as `ToDelete`, since only the finalization decides whether it is retained.
    fn is_in_filter(&self, filter: RowFilter) -> String {
        let retained =
            if self.scope.model.is_tenant_table(self.table) { "false".to_owned() } else { self.is_retained() };
        match filter {
            RowFilter::ToDelete => not(retained),
            RowFilter::ToStrip => all([retained, self.is_unstripped()]),
            RowFilter::ToDeleteOrStrip if retained == "false" => not(retained),
            RowFilter::ToDeleteOrStrip => any([not(retained), self.is_unstripped()]),
            RowFilter::Retained => retained,
        }
    }

    /// Whether these claims find the row and it is not retained. Unlike `ToDelete`, this is exact for the tenant's row.
    pub fn is_deleted_by(&self, claims: &[Claim]) -> String {
        all([any(claims.iter().map(|claim| self.is_claimed(claim, Parents::Unlocked))), not(self.is_retained())])
    }

    /// Whether a row that is known to be the tenant's is retained. The condition is never NULL.
    pub fn is_retained(&self) -> String {
        self.is_retained_for(&[])
    }

    /// `visited` are the tables further up the recursion, whose own retention depends on this row's.
    fn is_retained_for(&self, visited: &[TableId]) -> String {
        let model = self.scope.model;
        // Rows that would only be retained for each other's sake are deleted.
        if visited.contains(&self.table) {
            return "false".to_owned();
        }
        let visited = [visited, &[self.table]].concat();
        let is_retained = |other: &Row| other.is_retained_for(&visited);
        let has_retained_child = |reference: &Reference| match is_retained(&self.nested(reference.child)).as_str() {
            "false" => "false".to_owned(),
            condition => self.has_child(reference, |_| condition.to_owned()),
        };
        if model.is_tenant_table(self.table) {
            return any(retention::keeping_tenant_row(model, self.scope.retained_for()).map(has_retained_child));
        }
        let Some(retain) = retention::in_force(model, self.table, self.scope.retained_for()) else {
            return "false".to_owned();
        };
        let own_where = all(retain.condition.iter().map(configured).chain([self.has_values(&retain.filter)]));
        let mut conditions = vec![if own_where == "true" { own_where } else { format!("({own_where}) IS TRUE") }];

        // A row whose `via` parent is deleted is deleted too. But if another of its parents is retained, the row is
        // retained, and then blocks the purge.
        let links = retention::links_to_partly_retained(model, self.table);
        let links: Vec<&Reference> = links.filter(|via| retention::lasts(model, via.parent, retain.period)).collect();
        let no_parent_goes = all(links.iter().map(|via| not(self.has_parent(via, |parent| not(is_retained(parent))))));
        let a_parent_stays = links.iter().filter(|_| links.len() > 1).map(|via| self.has_parent(via, is_retained));
        conditions.push(any([no_parent_goes].into_iter().chain(a_parent_stays)));

        let lasting: Vec<&Claim> = retention::lasting_claims(model, self.table).collect();
        if lasting.iter().all(|claim| matches!(claim, Claim::ReferencedBy(_))) {
            // A `referenced_by` row stays only for the sake of a retained row that refers to it.
            let references = lasting.iter().filter_map(|claim| claim.reference());
            conditions.push(any(references.map(|id| has_retained_child(&model.references[id]))));
        } else if lasting.len() < self.table().claims.len() {
            // A row is retained only if a claim that survives stripping gives it to a tenant. Otherwise no later purge
            // could find it.
            let ours = lasting.iter().map(|claim| self.is_claimed(claim, Parents::Unlocked));
            let anothers = self.has_other_owner_by(lasting.iter().copied());
            conditions.push(format!("({}) IS TRUE", any(ours.chain([anothers]))));
        }
        match all(conditions) {
            constant if constant == "true" || constant == "false" => constant,
            condition => format!("({condition})"),
        }
    }

    /// Each column that stripping changes, with SQL for its new value. None stands for NULL.
    pub fn replacements(&self) -> Vec<(&String, Option<String>)> {
        let tenant = self.scope.key().map(ToString::to_string).unwrap_or_default();
        let value = |replacement: &Replacement| match replacement {
            Replacement::Text(text) => literal(&text.replace("{tenant}", &tenant)),
            Replacement::Sql(sql) => configured(sql),
        };
        self.table().strip.iter().map(|(name, replacement)| (name, replacement.as_ref().map(value))).collect()
    }

    fn is_unstripped(&self) -> String {
        any(self.replacements().into_iter().map(|(name, value)| {
            let current = self.column(name);
            let without_equality =
                self.scope.model.relation(self.table).column(name).filter(|column| column.has_no_equality());
            match (value, without_equality) {
                (None, _) => format!("num_nonnulls({current}) > 0"),
                (Some(value), Some(column)) => {
                    format!("{current}::text IS DISTINCT FROM {value}::{}::text", column.base_type)
                }
                (Some(value), None) => format!("{current} IS DISTINCT FROM {value}"),
            }
        }))
    }
}

/// Strips the locked rows in `$3`. Returns how many then have their new values, and their new ctids.
pub fn strip(scope: Scope, leaf: &Leaf) -> String {
    let row = scope.row(leaf.table);
    let rows = row.select_given(leaf);
    let set =
        |(name, value): (&String, Option<String>)| format!("{} = {}", quote(name), value.as_deref().unwrap_or("NULL"));
    format!(
        "WITH tenant_purge_stripped AS (UPDATE {} SET {} WHERE {} RETURNING tableoid, ctid, {} AS unstripped)
         SELECT count(*) FILTER (WHERE NOT unstripped), coalesce(array_agg(ctid) FILTER (WHERE tableoid = {}), '{{}}')::text
         FROM tenant_purge_stripped",
        rows.relation,
        commas(row.replacements().into_iter().map(set)),
        rows.condition(),
        row.is_unstripped(),
        leaf.oid
    )
}

/// Counts those of the rows in `$3` that are not the tenant's, or are not retained.
pub fn count_not_retained(scope: Scope, leaf: &Leaf) -> String {
    let row = scope.row(leaf.table);
    row.select_given(leaf)
        .and(format!("({}) IS NOT TRUE", row.is_target(RowFilter::Retained, Parents::Unlocked)))
        .count()
}

/// Two queries. The first returns 1 if retained rows keep the tenant's row, and the second if that is stripped too.
pub fn count_retained_tenant_row(scope: Scope, tenant_table: TableId) -> [String; 2] {
    let row = scope.row(tenant_table);
    let retained = row.select_all().and(row.is_owned(Parents::Unlocked)).and(row.is_retained());
    [retained.count(), retained.and(format!("NOT ({})", row.is_unstripped())).count()]
}

/// Counts the rows of all tenants that would be retained, and have this reference to a row that is deleted sooner.
pub fn count_dangling(scope: Scope, reference: &Reference) -> String {
    let child = scope.row(reference.child);
    let parent_lasts =
        child.table().rule.retain.iter().any(|retain| retention::lasts(scope.model, reference.parent, retain.period));
    let goes = |parent: &Row| if parent_lasts { not(parent.is_retained()) } else { "true".to_owned() };
    child.select_all().and(child.is_retained()).and(child.has_parent(reference, goes)).count()
}

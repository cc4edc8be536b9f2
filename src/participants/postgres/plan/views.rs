//! Finds the materialized views that must be refreshed, and those that need a rule.

use std::collections::BTreeMap;

use super::DeletePlan;
use crate::config::Rule;
use crate::database::catalog::{A_FUNCTION, Oid, RelationKind};
use crate::participants::FindingKind;
use crate::participants::postgres::ownership::{add_missing_rule, rules_for};
use crate::participants::postgres::problems::Problems;

pub struct View {
    pub oid: Oid,
    /// True if it may show the tenant's own row or a pinned one. It is then refreshed by the finalization.
    pub shows_pinned_rows: bool,
}

pub(super) fn to_refresh(plan: &DeletePlan, rules: &BTreeMap<String, Rule>, problems: &mut Problems) -> Vec<View> {
    let model = &plan.model;
    let views = model.catalog.relations.values().filter(|relation| relation.kind == RelationKind::Materialized);
    let mut views: Vec<_> = views.map(|view| (view, model.catalog.reads(view.oid))).collect();
    // A view reads more relations than any view that it reads, so this puts it after those.
    views.sort_by_key(|(view, reads)| (reads.len(), &view.name));
    let mut refreshed = Vec::new();
    for (view, reads) in views {
        let name = &view.name;
        let tables = || reads.iter().filter_map(|oid| model.table_of.get(oid).copied());
        let may_read_anything = reads.contains(&A_FUNCTION);
        let shows_tenant_data = may_read_anything || tables().any(|table| model.is_purged(table));
        let shows_pinned_rows = model.tenant_table.is_some()
            && (may_read_anything || tables().any(|table| plan.order.may_be_pinned(table)));
        match rules_for(rules, name).first().map(|name| &rules[*name]) {
            None if shows_tenant_data && !view.from_extension => add_missing_rule(problems, name),
            Some(rule) if rule.refresh && !view.is_owned_by_our_role => {
                let fix = format!("ALTER MATERIALIZED VIEW {} OWNER TO {};", view.sql, model.catalog.server.role);
                problems.add_with_fix(FindingKind::Rights, format!("only its owner may refresh {name}"), Some(fix));
            }
            Some(rule) if rule.refresh => refreshed.push(View { oid: view.oid, shows_pinned_rows }),
            Some(rule) if !rule.keep && rule.review.is_none() => {
                let message = format!("{}: {name} is a materialized view; say `refresh = true` or `keep`", rule.place);
                problems.add(FindingKind::WrongRule, message);
            }
            _ => {}
        }
    }
    refreshed
}

//! Which rows the `retain` rules keep, and whether those rows can exist once the rest of the tenant is gone.

use std::time::Duration;

use super::references::ColumnChanges;
use super::{Claim, Model, Reference, TableId};
use crate::config::{Link, Retain, Tenants};
use crate::database::tokens::Names;
use crate::participants::FindingKind;
use crate::participants::postgres::problems::Problems;

/// The table's `retain` rule, unless its period is over. `retained_for` is how long the tenant has been retained.
pub fn in_force(model: &Model, table: TableId, retained_for: Duration) -> Option<&Retain> {
    model.tables[table].rule.retain.as_ref().filter(|retain| retain.period > retained_for)
}

/// Whether the table's rows are retained for at least this long.
pub fn lasts(model: &Model, table: TableId, period: Duration) -> bool {
    model.tables[table].rule.retain.as_ref().is_some_and(|retain| retain.period >= period)
}

/// The references through which retained rows keep the tenant's row from being deleted.
pub fn keeping_tenant_row(model: &Model, retained_for: Duration) -> impl Iterator<Item = &Reference> {
    let inbound = model.tenant_table.into_iter().flat_map(|table| model.inbound(table));
    inbound.filter(move |reference| {
        in_force(model, reference.child, retained_for).is_some() && !is_stripped(model, reference)
    })
}

/// Whether stripping a retained row sets this reference to NULL.
pub fn is_stripped(model: &Model, reference: &Reference) -> bool {
    let strip = &model.tables[reference.child].strip;
    reference.child_columns().iter().any(|column| strip.get(*column).is_some_and(Option::is_none))
}

/// The claims that still find a row once it has been stripped and the saved keys are gone.
pub fn lasting_claims(model: &Model, table: TableId) -> impl Iterator<Item = &Claim> {
    let is_lost =
        |claim: &Claim| claim.uses_saved_keys() || model.via(claim).is_some_and(|via| is_stripped(model, via));
    model.tables[table].claims.iter().filter(move |claim| !is_lost(claim))
}

/// The `via` links to tables that retain only some of the tenant's rows. A row is deleted if such a parent is.
pub fn links_to_partly_retained(model: &Model, table: TableId) -> impl Iterator<Item = &Reference> {
    let links = lasting_claims(model, table).filter_map(|claim| model.via(claim));
    links.filter(|via| model.tables[via.parent].rule.retain.is_some() && retains_only_some(model, via.parent))
}

fn has_where(model: &Model, table: TableId) -> bool {
    model.tables[table].rule.retain.iter().any(|retain| retain.condition.is_some() || !retain.filter.is_empty())
}

fn retains_only_some(model: &Model, table: TableId) -> bool {
    has_where(model, table)
        || model.tables[table].is_shareable()
        || model.tables[table].claims.iter().filter_map(|claim| model.via(claim)).any(|via| is_stripped(model, via))
        || links_to_partly_retained(model, table).next().is_some()
}

/// Whether a retained row's reference would dangle, because its parent is deleted sooner.
#[derive(PartialEq)]
pub enum Dangling {
    Never,
    /// The rules allow it, and only the rows can tell.
    Possibly,
    Always,
}

pub fn dangling(model: &Model, reference: &Reference) -> Dangling {
    let Reference { id, child, parent, .. } = *reference;
    let Some(retain) = &model.tables[child].rule.retain else { return Dangling::Never };
    let parent_lasts = lasts(model, parent, retain.period);
    let child_follows_parent = links_to_partly_retained(model, child).map(|via| via.id).eq([id]);
    let parent_follows_child =
        model.tables[parent].claims.iter().any(|claim| matches!(claim, Claim::ReferencedBy(by) if *by == id));
    let parent_decides_alone = has_where(model, parent) && model.tables[parent].is_shareable();
    let stay_together = (child_follows_parent || parent_follows_child) && !parent_decides_alone;
    let is_safe = parent_lasts && (!retains_only_some(model, parent) || stay_together);
    if is_safe || reference.closes_rule_cycle || is_stripped(model, reference) || model.is_tenant_table(parent) {
        Dangling::Never
    } else if parent_lasts || retains_only_some(model, child) {
        Dangling::Possibly
    } else {
        Dangling::Always
    }
}

/// The message for a dangling reference, with its remedies. It starts with `subject`: "its retained rows refer".
pub fn describe_dangling(model: &Model, reference: &Reference, subject: &str) -> String {
    let nullable = reference.pairs.iter().find(|pair| !pair.child.not_null);
    let or_strip = nullable.map(|pair| format!(", or add {} to `set_null` beside `retain`", pair.child.name));
    format!(
        "{subject} through {} to rows of {} that would go sooner; retain those for as long, leave these out with `where`{}",
        reference.name,
        model.name(reference.parent),
        or_strip.unwrap_or_default()
    )
}

pub(super) fn check_rules(model: &mut Model, tenants: Option<&Tenants>, problems: &mut Problems) {
    let changes = ColumnChanges::new(model, tenants);
    if let Some((table, tenants)) = model.tenant_table.zip(tenants) {
        let checked = tenants.strip().and_then(|strip| {
            model.tables[table].strip = strip;
            check_strip(model, &changes, table)
        });
        if let Err(problem) = checked {
            problems.add(FindingKind::WrongRule, format!("[tenants]: {problem}"));
        }
    }
    for table in &model.tables {
        if let Some(retain) = &table.rule.retain
            && let Err(problem) = check_strip(model, &changes, table.id).and(check_where(model, table.id, retain))
        {
            problems.add_wrong_rule(table, &problem);
        }
    }
    for reference in model.references.iter().filter(|reference| dangling(model, reference) == Dangling::Always) {
        let problem = describe_dangling(model, reference, "its retained rows refer");
        problems.add_wrong_rule(&model.tables[reference.child], &problem);
    }
}

fn check_strip(model: &Model, changes: &ColumnChanges, id: TableId) -> Result<(), String> {
    let table = &model.tables[id];
    // A `via` link may be stripped if another claim still finds the row.
    let lasting: Vec<Claim> = lasting_claims(model, id).cloned().collect();
    let lasting_suffice =
        !table.rule.remove_shared && lasting.iter().any(|claim| matches!(claim, Claim::Column { .. } | Claim::Via(..)));
    let needed_claims = if lasting_suffice { &lasting } else { &table.claims };
    for (name, value) in &table.strip {
        let column = model.column(id, name)?;
        let is_in_where = table.rule.retain.iter().any(|retain| {
            retain.filter.contains_key(name)
                || retain.condition.iter().any(|sql| Names::in_sql(sql).may_read_column(name))
        });
        let why = if column.generated {
            "that column is generated"
        } else if column.not_null && value.is_none() {
            "that column is NOT NULL; give it a value with `set`"
        } else if let Err(why) = changes.may_change(model, id, name, needed_claims) {
            why
        } else if is_in_where {
            "that column decides which rows are retained"
        } else if value.is_some() && model.is_in_foreign_key(id, name) {
            "that column is part of a foreign key, and can only be set to NULL"
        } else if table.is_guarded() {
            "the table is protected history"
        } else {
            continue;
        };
        return Err(format!("cannot strip {name}, because {why}"));
    }
    Ok(())
}

fn check_where(model: &Model, id: TableId, retain: &Retain) -> Result<(), String> {
    for name in retain.filter.keys() {
        model.column(id, name)?;
    }
    let mut read = retain.condition.iter().flat_map(|sql| model.tables_read(id, sql));
    if let Some(sooner) = read.find(|read| !lasts(model, *read, retain.period)) {
        let sooner = model.name(sooner);
        return Err(format!("`where` reads {sooner}, whose rows go sooner, so its answer would change"));
    }
    // Beside a link, `where = { … }` usually says which rows the link applies to. Only a foreign key rules that out.
    let table = &model.tables[id];
    let Some(link) = retain.ambiguous_link.and_then(|link| table.rule.links.get(link)) else { return Ok(()) };
    let is_enforced = table.claims.iter().any(|claim| match (claim, link) {
        (Claim::Column { column, enforced, .. }, Link::Column { column: name, .. }) => {
            *enforced && column.name == *name
        }
        (Claim::Via(id, _), Link::Via { parent, on, .. }) => {
            let via = &model.references[*id];
            via.foreign_key.is_some()
                && model.name(via.parent) == parent
                && on.keys().all(|column| via.child_columns().contains(&column.as_str()))
        }
        _ => false,
    });
    if is_enforced {
        return Ok(());
    }
    Err("`where` could say which rows are retained, or which are the tenant's. For the first, write it as SQL: \
         where = \"status = 'paid'\". For the second, give `retain` an entry of its own: [{ … }, { retain = … }]"
        .into())
}

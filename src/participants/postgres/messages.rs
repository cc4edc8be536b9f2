//! What we say when a purge cannot go on. The preflight and a blocked batch use the same words.

use std::collections::BTreeSet;

use super::ownership::{Claim, Model, Reference, TableId, retention};
use super::plan::{DeletePlan, Leaf};
use crate::domain::blocker::Blocker;
use crate::domain::fault::Fault;
use crate::domain::tenant::TenantKey;
use crate::domain::text::{argument, list};

const MAX_NAMED_BLOCKERS: usize = 3;
const TURN_OFF: &str =
    "turn it off for the purge with `settings`, or give its table's rule `skip_delete_triggers` or `delete_with`";

pub fn rows(count: u64) -> String {
    if count == 1 { "1 row".to_owned() } else { format!("{count} rows") }
}

/// `first` is what a batch met, and `all` is what the preflight then found for the whole tenant.
pub fn blocking_rows(plan: &DeletePlan, first: String, all: Vec<Blocker>, key: &TenantKey) -> String {
    let named: Vec<&str> = all.iter().take(MAX_NAMED_BLOCKERS).map(|blocker| blocker.summary.as_str()).collect();
    let named = if named.is_empty() { first } else { named.join(". Also, ") };
    let or_triggers = match plan.running_triggers() {
        triggers if triggers.is_empty() => String::new(),
        triggers => format!(" If a delete trigger wrote them ({}), {TURN_OFF}.", list(triggers)),
    };
    format!(
        "{named}.{or_triggers} `tenant-purge plan {}` lists all blockers, with queries that find the rows",
        argument(&key.to_string())
    )
}

pub fn foreign_referrers(model: &Model, reference: &Reference, rows: &str) -> String {
    let (child, parent) = (model.name(reference.child), model.name(reference.parent));
    if model.tables[reference.child].rule.retain.is_some() && !retention::is_stripped(model, reference) {
        let whose = if reference.stays_within_tenant {
            "to retain"
        } else {
            "to retain, or that its rule does not give to this tenant"
        };
        return retention::describe_dangling(model, reference, &format!("{child} has {rows} {whose}, pointing"));
    }
    let nullable = reference.pairs.iter().rev().find(|pair| !pair.child.not_null);
    let or_rule = nullable.map(|pair| format!(", or add set_null = [\"{}\"]", pair.child.name));
    if model.is_tenant_table(reference.child) {
        return format!(
            "{child} has {rows} of other tenants, pointing at the tenant's {parent} through {}. Purge or repoint those \
             tenants first{}",
            reference.name,
            or_rule.unwrap_or_default()
        );
    }
    let could_share = model.tables[reference.parent].is_shareable()
        && !model.is_purged(reference.child)
        && model.tenant_parent != Some(reference.parent);
    let or_share = could_share
        .then(|| format!(". If they are to keep those rows of {parent}, add \"{child}\" to its `referenced_by`"));
    // A `via` from a table to itself would be refused as circular.
    let widen = if child == parent {
        "correct them or the rule".to_owned()
    } else {
        format!("add {{ via = \"{parent}\" }} to the rule")
    };
    format!(
        "{child} has {rows} that its rule does not give to this tenant, pointing at the tenant's {parent} through {}. If they \
         are the tenant's, {widen}; if not, repoint or remove them{}{}",
        reference.name,
        or_rule.unwrap_or_default(),
        or_share.unwrap_or_default()
    )
}

pub fn multi_owner_rows(model: &Model, table: TableId, rows: &str) -> String {
    let table = &model.tables[table];
    let links = table.owner_links().filter_map(|claim| match claim {
        Claim::Column { column, .. } => Some(column.name.clone()),
        _ => model.via(claim).map(|via| format!("{} to {}", via.name, model.name(via.parent))),
    });
    let or_one_link = if table.rule.links.len() > 1 { ", keep only the link that decides the owner," } else { "," };
    format!(
        "{} has {rows} that its links ({}) give both to this tenant and to another; repoint or remove them{or_one_link} or \
         add remove_shared = true to the rule",
        table.name,
        list(links)
    )
}

pub fn referred_to_by_pinned_row(model: &Model, reference: &Reference) -> Fault {
    let (child, parent) = (model.name(reference.child), model.name(reference.parent));
    Fault::blocked(format!(
        "a row of {child} that goes last refers to {parent} through {}, and a constraint or trigger refuses to let that be set to NULL",
        reference.name
    ))
}

pub fn cycle_too_large(model: &Model, reference: &Reference, limit: usize) -> Fault {
    Fault::blocked(format!(
        "{} ties more than {limit} rows of {} to each other, too many for one transaction; let its columns be NULL",
        reference.name,
        model.name(reference.child)
    ))
}

pub fn rows_survived_delete(model: &Model, leaf: &Leaf) -> Fault {
    let table = &model.tables[leaf.table];
    let (cause, remedy) = match (&table.rule.delete_with, leaf.triggers.is_empty()) {
        (Some(function), _) => (format!("the function {function}"), "apply `tenant-purge sql guards` again"),
        (None, true) => ("row security".to_owned(), "give this role a policy for DELETE, or BYPASSRLS"),
        (None, false) => (
            format!("a trigger or rule ({})", list(&leaf.triggers)),
            "turn it off with `settings`, or use `skip_delete_triggers` or `delete_with`",
        ),
    };
    Fault::blocked(format!("rows of {} are still there after their DELETE, because of {cause}; {remedy}", table.name))
}

pub fn not_stripped(model: &Model, leaf: &Leaf) -> Fault {
    Fault::blocked(format!(
        "rows of {} do not have the values of `set` and `set_null` after their UPDATE. A trigger may be undoing it \
         (`settings` or `skip_delete_triggers` turn that off), or a value is not the same each time",
        model.tables[leaf.table].name
    ))
}

pub fn stripping_ends_retention(model: &Model, leaf: &Leaf) -> Fault {
    Fault::blocked(format!(
        "rows of {} would no longer be retained for this tenant once `set` and `set_null` have changed them, so they were left \
         as they are. The rule's link or `where` depends on a stripped column, perhaps through a generated column, a function \
         or a view",
        model.name(leaf.table)
    ))
}

/// Adds to the server's error which triggers the failed statement ran.
pub fn refused_with_triggers(mut fault: Fault, triggers: &BTreeSet<String>) -> Fault {
    if !triggers.is_empty() {
        fault.summary = format!("{}. If that comes from a trigger ({}), {TURN_OFF}", fault.summary, list(triggers));
    }
    fault
}

/// Adds the table's name and triggers to the server's error for the UPDATE of `set_null` or `set`.
pub fn update_refused(mut fault: Fault, model: &Model, table: TableId) -> Fault {
    let triggers = model.relations(table).flat_map(|relation| &relation.triggers);
    let table = &model.tables[table];
    let names: BTreeSet<&String> = triggers.map(|trigger| &trigger.name).collect();
    if !names.is_empty() {
        fault.summary = format!(
            "{}. If that comes from a trigger on {} ({}), have it let the purge's UPDATE pass, by one of `settings`",
            fault.summary,
            table.name,
            list(names)
        );
    }
    fault.within(&table.name)
}

pub fn triggers_keep_writing(plan: &DeletePlan, place: &str) -> Fault {
    Fault::blocked(format!(
        "triggers keep writing the tenant's rows into {place}. Find the one that does ({}), and {TURN_OFF}",
        list(plan.running_triggers())
    ))
}

//! What we say when rows stand in the way. `plan` and a blocked purge use the same words.

use std::collections::BTreeSet;

use super::model::{Claim, Leaf, Model, Reference, TableId};
use crate::domain::blocker::Blocker;
use crate::domain::fault::Fault;
use crate::domain::tenant::TenantKey;
use crate::domain::text::{argument, list};

const NAMED_BLOCKERS: usize = 3;
const TURN_OFF: &str =
    "turn it off for the purge with `settings`, or give its table's rule `skip_delete_triggers` or `delete_with`";

pub fn rows(count: u64) -> String {
    if count == 1 { "1 row".to_owned() } else { format!("{count} rows") }
}

/// `first` is what a batch met, and `all` what a look at the whole tenant then found.
pub fn in_the_way(model: &Model, first: String, all: Vec<Blocker>, key: &TenantKey) -> String {
    let named: Vec<&str> = all.iter().take(NAMED_BLOCKERS).map(|blocker| blocker.summary.as_str()).collect();
    let named = if named.is_empty() { first } else { named.join(". Also, ") };
    let or_triggers = match model.running_triggers() {
        triggers if triggers.is_empty() => String::new(),
        triggers => format!(" If a delete trigger wrote them ({}), {TURN_OFF}.", list(triggers)),
    };
    format!(
        "{named}.{or_triggers} `tenant-purge plan {}` lists all blockers, with queries that find the rows",
        argument(&key.to_string())
    )
}

fn ends<'a>(model: &'a Model, reference: &Reference) -> (&'a str, &'a str) {
    (&model.tables[reference.child].name, &model.tables[reference.parent].name)
}

pub fn strangers(model: &Model, reference: &Reference, rows: &str) -> String {
    let (child, parent) = ends(model, reference);
    if model.tables[reference.child].rule.retain.is_some() && !model.is_stripped(reference) {
        let whose =
            if reference.confined { "to retain" } else { "to retain, or that its rule does not give to this tenant" };
        return model.describe_loose_end(reference, &format!("{child} has {rows} {whose}, pointing"));
    }
    let nullable = reference.pairs.iter().rev().find(|pair| !pair.child.not_null);
    let or_rule = nullable.map(|pair| format!(", or add set_null = [\"{}\"]", pair.child.name));
    if model.root == Some(reference.child) {
        return format!(
            "{child} has {rows} of other tenants, pointing at the tenant's {parent} through {}. Purge or repoint those \
             tenants first{}",
            reference.name,
            or_rule.unwrap_or_default()
        );
    }
    let could_share = model.tables[reference.parent].is_by_reference()
        && !model.is_purged(reference.child)
        && model.parent != Some(reference.parent);
    let or_share = could_share
        .then(|| format!(". If they are to keep those rows of {parent}, add \"{child}\" to its `referenced_by`"));
    format!(
        "{child} has {rows} that its rule does not give to this tenant, pointing at the tenant's {parent} through {}. If they \
         are the tenant's, add {{ via = \"{parent}\" }} to the rule; if not, repoint or remove them{}{}",
        reference.name,
        or_rule.unwrap_or_default(),
        or_share.unwrap_or_default()
    )
}

pub fn contested(model: &Model, table: TableId, rows: &str) -> String {
    let table = &model.tables[table];
    let links = table.claims.iter().chain(&table.witnesses).filter_map(|claim| match claim {
        Claim::Column { column, .. } => Some(column.name.clone()),
        Claim::Via(id, _) => {
            Some(format!("{} to {}", model.references[*id].name, ends(model, &model.references[*id]).1))
        }
        _ => None,
    });
    format!(
        "{} has {rows} that its links ({}) give both to this tenant and to another; repoint or remove them, keep only \
         the link that decides, or add remove_shared = true to the rule",
        table.name,
        list(links)
    )
}

pub fn refused_by_check(model: &Model, table: TableId, constraint: &str, rows: &str) -> String {
    format!(
        "{} has {rows} in which the constraint {constraint} forbids the values of `set_null` or `set`; change those \
         rows, the rule or the constraint",
        model.tables[table].name
    )
}

pub fn foreign_large_objects(model: &Model, table: TableId, rows: &str) -> String {
    format!(
        "{} has {rows} naming large objects that this role does not own, and so cannot unlink; make {} a member of \
         their owner's role, or their owner",
        model.tables[table].name, model.catalog.server.role
    )
}

pub fn held_by_the_tenant_row(model: &Model, reference: &Reference) -> Fault {
    let (child, parent) = ends(model, reference);
    Fault::blocked(format!(
        "a row of {child} that goes last refers to {parent} through {}, and a constraint or trigger refuses to let that be set to NULL",
        reference.name
    ))
}

pub fn knot_too_large(model: &Model, reference: &Reference, most: usize) -> Fault {
    let (child, _) = ends(model, reference);
    Fault::blocked(format!(
        "{} ties more than {most} rows of {child} to each other, too many for one transaction; let its columns be NULL",
        reference.name
    ))
}

pub fn swallowed(model: &Model, leaf: &Leaf) -> Fault {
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

/// Adds to the server's error which triggers the failed statement ran.
pub fn refused_with_triggers(mut fault: Fault, triggers: &BTreeSet<String>) -> Fault {
    if !triggers.is_empty() {
        fault.summary = format!("{}. If that comes from a trigger ({}), {TURN_OFF}", fault.summary, list(triggers));
    }
    fault
}

/// The same for the UPDATE of `set_null` or `set`, with the table's name.
pub fn update_refused(mut fault: Fault, model: &Model, table: TableId) -> Fault {
    let table = &model.tables[table];
    let triggers = [&table.oid].into_iter().chain(&table.leaves).flat_map(|oid| &model.catalog[*oid].triggers);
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

pub fn triggers_keep_writing(model: &Model, place: &str) -> Fault {
    Fault::blocked(format!(
        "triggers keep writing the tenant's rows into {place}. Find the one that does ({}), and {TURN_OFF}",
        list(model.running_triggers())
    ))
}

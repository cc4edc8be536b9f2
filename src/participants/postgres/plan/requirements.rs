//! Reports what the rules, our role or the server lack for a delete plan to be carried out safely.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{DeletePlan, Leaf, locks};
use crate::database::catalog::{RelationKind, Storage};
use crate::domain::text::list;
use crate::participants::FindingKind;
use crate::participants::postgres::ownership::{Model, Table, TableId, retention};
use crate::participants::postgres::problems::Problems;

/// A function's name with its schema, as the catalog lists guards.
pub fn qualified_function(name: &str) -> String {
    if name.contains('.') { name.to_owned() } else { format!("public.{name}") }
}

pub(super) fn check(plan: &DeletePlan, problems: &mut Problems) {
    let model = &plan.model;
    let server = &model.catalog.server;
    require_pinned_rows_retained(plan, problems);
    for table in plan.purged_tables() {
        for leaf in table.leaves.iter().map(|oid| &plan.leaves[oid]) {
            require_rights(plan, table, leaf, problems);
        }
        require_guard(model, table, problems);
        if model.has_row_security(table.id) && !table.rule.trust_row_security {
            let message = format!(
                "row security may hide rows of {} from this role. If `settings` make all of the tenant's rows visible, add \
                 `trust_row_security = true` to the rule; or else let the role bypass it",
                table.name
            );
            problems.add_with_fix(FindingKind::RowSecurity, message, Some(server.bypass_row_security()));
        }
    }
    if server.skips_triggers_by_default && !server.may_use_replica_role {
        let message = "this role runs as a replica, with foreign keys unchecked, and may not change that";
        problems.add(FindingKind::Rights, message.into());
    }
    for table in &model.tables {
        require_supported_storage(model, table, problems);
    }
    for table in plan.purged_tables() {
        require_room_in_lock_table(plan, table, problems);
    }
}

/// The tenant's row stays for as long as any retained row refers to it, and so must the rows that it pins.
fn require_pinned_rows_retained(plan: &DeletePlan, problems: &mut Problems) {
    let model = &plan.model;
    let keeping = retention::keeping_tenant_row(model, Duration::ZERO).map(|reference| &model.tables[reference.child]);
    let longest = keeping.filter_map(|table| Some(table.rule.retain.as_ref()?.period)).max();
    let Some((tenant_table, longest)) = model.tenant_table.zip(longest) else { return };
    for reference in model.outbound(tenant_table).filter(|reference| plan.order.pins_parent(reference)) {
        if model.tenant_parent != Some(reference.parent) && !retention::lasts(model, reference.parent, longest) {
            let problem = format!(
                "retained rows keep the tenant's row, which refers to this table through {}; retain it for as long",
                reference.name
            );
            problems.add_wrong_rule(&model.tables[reference.parent], &problem);
        }
    }
}

fn require_rights(plan: &DeletePlan, table: &Table, leaf: &Leaf, problems: &mut Problems) {
    let model = &plan.model;
    let server = &model.catalog.server;
    let name = &table.name;
    if model.catalog[leaf.oid].kind == RelationKind::Foreign {
        let foreign = &model.catalog[leaf.oid].name;
        let message = format!("{name} keeps rows in the foreign table {foreign}, which cannot be purged from here");
        return problems.add(FindingKind::WrongRule, message);
    }

    let triggers = model.catalog.lineage(leaf.oid).flat_map(|relation| &relation.triggers);
    let skippable = triggers.filter(|trigger| trigger.on_delete && !trigger.for_replicas).map(|trigger| &trigger.name);
    let unskipped: Vec<&String> = skippable.filter(|trigger| leaf.triggers.contains(trigger)).collect();
    if table.rule.skip_delete_triggers && !table.is_guarded() && !unskipped.is_empty() {
        let obstacle = if server.may_use_replica_role {
            "it also has an ALWAYS or REPLICA trigger, or a referring table is hidden from this role"
        } else {
            "this role may not skip triggers"
        };
        let message = format!("the rule of {name} says to skip {}, but {obstacle}", list(unskipped));
        problems.add_with_fix(FindingKind::Triggers, message, server.grant_replica_role());
    }

    // Locking a row takes the right to update it. A `via` parent is locked while its children are deleted.
    let is_via_parent = model.inbound(table.id).any(|reference| {
        let mut links = model.tables[reference.child].claims.iter().filter_map(|claim| model.via(claim));
        links.any(|via| via.id == reference.id)
    });
    let needs_update = plan.strategy(table.id).locks_first()
        || !table.strip.is_empty()
        || is_via_parent
        || model.is_tenant_table(table.id);
    let named = &model.catalog[leaf.named_as];
    let rights = [
        ("SELECT", model.relation(table.id).may_select),
        ("DELETE", named.may_delete || table.is_guarded()),
        ("UPDATE", named.may_update || table.is_guarded() || !needs_update),
    ];
    let missing: Vec<&str> = rights.iter().filter(|(_, is_met)| !is_met).map(|(right, _)| *right).collect();
    if !missing.is_empty() {
        let fix = format!("GRANT {} ON {} TO {};", missing.join(", "), model.relation(table.id).sql, server.role);
        problems.add_with_fix(FindingKind::Rights, format!("this role lacks {} on {name}", list(missing)), Some(fix));
    }
}

fn require_guard(model: &Model, table: &Table, problems: &mut Problems) {
    let Some(function) = &table.rule.delete_with else { return };
    let message = match model.catalog.guards.get(&qualified_function(function)) {
        Some(true) => return,
        Some(false) => format!("this role may not run {function}; `tenant-purge sql guards` prints the grant"),
        None => format!("the function {function} is missing; `tenant-purge sql guards` prints it"),
    };
    problems.add(FindingKind::Guard, message);
}

/// Refuses a table that a purge reads, if our statements cannot see all of its rows or cannot delete them safely.
fn require_supported_storage(model: &Model, table: &Table, problems: &mut Problems) {
    let Some(storage) = model.relations(table.id).find_map(|relation| relation.unsupported_storage.as_ref()) else {
        return;
    };
    let why_it_is_read = if model.is_purged(table.id) {
        "has tenant data".to_owned()
    } else if let Some(reference) = model.outbound(table.id).next() {
        format!("refers to {}", model.name(reference.parent))
    } else if !table.rule.objects.is_empty()
        || (model.relation(table.id).names_large_objects() && model.has_large_objects())
    {
        "may name a tenant's objects".to_owned()
    } else {
        return;
    };
    let obstacle = match storage {
        Storage::CompressedChunk => {
            "has compressed TimescaleDB chunks, whose rows a purge cannot lock or delete one by \
            one. Remove its compression policy and run decompress_chunk on them"
        }
        Storage::Citus => {
            "is managed by Citus, and a purge cannot lock or check rows in shards. Make it a local table \
            with undistribute_table"
        }
        Storage::AccessMethod(name) => &format!(
            "uses the table access method {name}, and a purge relies on the row addresses and locks of heap. Convert it \
             with ALTER TABLE … SET ACCESS METHOD heap"
        ),
    };
    problems.add(FindingKind::Storage, format!("{} {why_it_is_read}, but {obstacle}", table.name));
}

/// PostgreSQL's own check of a foreign key locks all partitions of the referring table at once.
fn require_room_in_lock_table(plan: &DeletePlan, table: &Table, problems: &mut Problems) {
    let model = &plan.model;
    let server = &model.catalog.server;
    let Some(leaf) = table.leaves.iter().map(|oid| &plan.leaves[oid]).find(|leaf| !leaf.uses_replica_role) else {
        return;
    };
    let children: BTreeSet<TableId> =
        plan.inbound(leaf).filter(|key| key.foreign_key.is_some()).map(|key| key.child).collect();
    let needed = locks::count(model, children.iter().flat_map(|child| &model.tables[*child].leaves));
    if needed > server.lock_slots {
        let message = format!(
            "no row of {} can be deleted: PostgreSQL would lock {needed} partitions and indexes of {} to check their \
             foreign keys, and its lock table has room for {}. Raise max_locks_per_transaction, or let the purge check \
             the keys itself, which takes the right to set session_replication_role and no delete trigger that must run",
            table.name,
            list(children.iter().map(|child| model.name(*child))),
            server.lock_slots
        );
        problems.add_with_fix(FindingKind::Locks, message, server.grant_replica_role());
    }
}

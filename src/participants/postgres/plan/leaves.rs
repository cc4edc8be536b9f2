//! The relations that hold tenant data, and which triggers a delete from each would run.

use std::collections::BTreeMap;

use super::Order;
use crate::database::catalog::{Oid, Relation, Trigger};
use crate::participants::postgres::ownership::{Model, Reference, ReferenceId, Table, TableId};

/// A table that has no partitions, or one partition. A `ctid` identifies a row only within its leaf.
pub struct Leaf {
    pub oid: Oid,
    pub table: TableId,
    /// The relation that statements name. That is the leaf itself, unless only its table has a statement trigger that
    /// must run, or the rights that our role needs.
    pub named_as: Oid,
    /// The references that can point at its rows. A foreign key may refer to a single partition.
    pub inbound: Vec<ReferenceId>,
    /// The application's delete triggers and rules that are not skipped.
    pub triggers: Vec<String>,
    /// True if its deletes run with `session_replication_role = replica`, which skips triggers and foreign keys. That
    /// takes the right to set it, no delete trigger that must run, and sight of every row whose foreign key we check.
    pub uses_replica_role: bool,
}

pub(super) fn all(model: &Model, order: &Order) -> BTreeMap<Oid, Leaf> {
    let tables = order.tables.iter().map(|table| &model.tables[*table]);
    tables.flat_map(|table| table.leaves.iter().map(move |oid| (*oid, Leaf::new(model, table, *oid)))).collect()
}

impl Leaf {
    fn new(model: &Model, table: &Table, oid: Oid) -> Self {
        let (own, whole_table) = (&model.catalog[oid], &model.catalog[table.oid]);
        let must_run = |trigger: &&Trigger| !table.rule.skip_delete_triggers || trigger.for_replicas;
        // A statement trigger fires only for a statement that names its own table.
        let table_triggers = whole_table.triggers.iter().filter(|trigger| trigger.on_delete && trigger.per_statement);
        let rights = |relation: &Relation| [relation.may_select, relation.may_delete, relation.may_update];
        let must_name_table =
            table_triggers.clone().any(|trigger| must_run(&trigger)) || rights(own) < rights(whole_table);
        let named_as = if must_name_table { table.oid } else { oid };
        let own_triggers = own.triggers.iter().filter(|trigger| trigger.on_delete);
        let triggers: Vec<&Trigger> = own_triggers.chain(table_triggers.filter(|_| named_as != oid)).collect();

        let points_here = |reference: &&Reference| {
            !reference.closes_rule_cycle
                && reference.foreign_key.is_none_or(|key| model.catalog.covers(key.parent, oid))
        };
        let inbound: Vec<&Reference> = model.inbound(table.id).filter(points_here).collect();
        let uses_replica_role = model.catalog.server.may_skip_triggers
            && !triggers.iter().any(must_run)
            && !inbound
                .iter()
                .any(|reference| reference.foreign_key.is_some() && model.has_hidden_referrers(reference));
        Self {
            oid,
            table: table.id,
            named_as,
            inbound: inbound.iter().map(|reference| reference.id).collect(),
            triggers: triggers.iter().filter(|_| !uses_replica_role).map(|trigger| trigger.name.clone()).collect(),
            uses_replica_role,
        }
    }

    /// Its `triggers`, each with its table's name. There are none for a guarded table, whose function skips them.
    pub fn running_triggers(&self, model: &Model) -> Vec<String> {
        let table = &model.tables[self.table];
        let running = self.triggers.iter().filter(|_| !table.is_guarded());
        running.map(|trigger| format!("{trigger} on {}", table.name)).collect()
    }
}

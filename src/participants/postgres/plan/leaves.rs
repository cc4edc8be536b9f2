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
    /// The application's delete triggers and rewrite rules that a delete runs. Empty under the replica role.
    pub triggers: Vec<String>,
    /// True if its deletes run with `session_replication_role = replica`, which skips triggers and foreign keys. For
    /// that, our role must be allowed to set it and to read every row with a foreign key to the leaf, and the leaf must
    /// have no delete trigger that has to run.
    pub uses_replica_role: bool,
}

pub(super) fn all(model: &Model, order: &Order) -> BTreeMap<Oid, Leaf> {
    let tables = order.tables.iter().map(|table| &model.tables[*table]);
    tables.flat_map(|table| table.leaves.iter().map(move |oid| (*oid, Leaf::new(model, table, *oid)))).collect()
}

impl Leaf {
    fn new(model: &Model, table: &Table, oid: Oid) -> Self {
        let (own, whole_table) = (&model.catalog[oid], &model.catalog[table.oid]);
        // A trigger must run unless the rule skips it. An ALWAYS or REPLICA trigger cannot be skipped.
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
        let has_hidden_referrers =
            inbound.iter().any(|key| key.foreign_key.is_some() && model.has_hidden_referrers(key));
        let uses_replica_role =
            model.catalog.server.may_use_replica_role && !triggers.iter().any(must_run) && !has_hidden_referrers;
        Self {
            oid,
            table: table.id,
            named_as,
            inbound: inbound.iter().map(|reference| reference.id).collect(),
            triggers: triggers.iter().filter(|_| !uses_replica_role).map(|trigger| trigger.name.clone()).collect(),
            uses_replica_role,
        }
    }

    /// The leaf's `triggers`, each with its table's name. A guarded table has none, as its function skips them.
    pub fn running_triggers(&self, model: &Model) -> Vec<String> {
        let table = &model.tables[self.table];
        let running = self.triggers.iter().filter(|_| !table.is_guarded());
        running.map(|trigger| format!("{trigger} on {}", table.name)).collect()
    }
}

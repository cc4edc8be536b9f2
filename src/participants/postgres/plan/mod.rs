//! In which order and by which method each table is deleted.
//!
//! A [`DeletePlan`] is computed from the ownership model without I/O, and never changes afterwards. It does not depend
//! on the tenant. The steps are:
//!
//! 1. `order` sorts the tables, children before their parents.
//! 2. `leaves` finds out which triggers a delete from each relation would run.
//! 3. `strategy` gives each table one [`Strategy`]. Start reading there.
//! 4. `passes` lists the work, and says which parts of it can run in parallel.
//! 5. `requirements` reports what our role or the server lacks for this plan.

pub mod indexes;
mod leaves;
pub mod locks;
mod order;
mod passes;
pub mod pruning;
mod requirements;
mod strategy;
mod views;

use std::collections::{BTreeMap, BTreeSet};

pub use self::leaves::Leaf;
pub use self::order::Order;
pub use self::passes::Pass;
pub use self::requirements::qualified_function;
pub use self::strategy::Strategy;
use self::views::View;
use super::ownership::{Model, Reference, Table};
use super::problems::Problems;
use crate::config::Rule;
use crate::database::StartRole;
use crate::database::catalog::Oid;
use crate::domain::plan::Manifest;

pub struct DeletePlan {
    pub model: Model,
    pub order: Order,
    /// Indexed by `TableId`.
    pub tables: Vec<TablePlan>,
    /// The relations that hold tenant data.
    pub leaves: BTreeMap<Oid, Leaf>,
    /// The materialized views to refresh, each after the views that it reads.
    pub views: Vec<View>,
    /// Each pass with the number of its wave. The passes of one wave are adjacent, and do not depend on each other.
    pub passes: Vec<(Pass, usize)>,
    /// What a job records of this plan, so that a later change of the schema is noticed.
    pub manifest: Manifest,
}

pub struct TablePlan {
    pub strategy: Strategy,
    /// How many rows of other tables are deleted with each row of this one, by the planner's statistics.
    pub fan_out: f64,
    /// Empty unless the table has too many partitions for one query to lock. It is then read one group at a time.
    pub partition_groups: Vec<Vec<Oid>>,
    /// True if statements that lock its rows' parents must not prune partitions. See [`pruning`].
    pub forbids_pruning: bool,
}

impl DeletePlan {
    pub fn new(model: Model, rules: &BTreeMap<String, Rule>, problems: &mut Problems) -> Self {
        let order = Order::new(&model, problems);
        let leaves = leaves::all(&model, &order);
        let table_plan = |table: &Table| TablePlan {
            strategy: strategy::for_own_pass(&model, table, &leaves),
            fan_out: 0.0,
            partition_groups: locks::partition_groups(&model, table),
            forbids_pruning: model.catalog.server.version >= pruning::FIRST_AFFECTED_VERSION
                && pruning::is_unsafe_for(&model, table),
        };
        let tables = model.tables.iter().map(table_plan).collect();
        let mut plan =
            Self { model, order, tables, leaves, views: Vec::new(), passes: Vec::new(), manifest: Manifest::default() };
        let precedence = plan.delete_children_with_parents();
        requirements::check(&plan, problems);
        plan.views = views::to_refresh(&plan, rules, problems);
        plan.passes = passes::list(&plan, &precedence);
        plan.manifest = plan.make_manifest();
        plan
    }

    fn make_manifest(&self) -> Manifest {
        let model = &self.model;
        let tables = self.order.tables.iter().map(|table| model.name(*table).to_owned());
        let views = self.views.iter().map(|view| model.catalog[view.oid].name.clone());
        // A foreign key is named by its tables and columns, so that a new partition's copy of it is no change.
        let foreign_keys = model.references.iter().filter(|key| key.foreign_key.is_some()).map(|key| {
            let columns = key.child_columns().join(", ");
            format!("the foreign key from {}({columns}) to {}", model.name(key.child), model.name(key.parent))
        });
        Manifest { resources: tables.chain(views).collect(), facts: foreign_keys.collect() }
    }

    /// The tables with tenant data, in the order of deletion.
    pub fn purged_tables(&self) -> impl Iterator<Item = &Table> {
        self.order.tables.iter().map(|table| &self.model.tables[*table])
    }

    /// The references that point at rows of this leaf.
    pub fn inbound<'a>(&'a self, leaf: &'a Leaf) -> impl Iterator<Item = &'a Reference> {
        leaf.inbound.iter().map(|id| &self.model.references[*id])
    }

    /// The references that we check when rows of this leaf are deleted, because PostgreSQL does not.
    pub fn references_to_check<'a>(&'a self, leaf: &'a Leaf) -> Vec<&'a Reference> {
        self.inbound(leaf).filter(|_| leaf.uses_replica_role).collect()
    }

    /// The `session_replication_role` with which a connection for this plan is best opened.
    pub fn start_role(&self) -> StartRole {
        if self.leaves.values().any(|leaf| leaf.uses_replica_role) { StartRole::Replica } else { StartRole::Default }
    }

    /// Whether the tenant's own row, or a row that is pinned to it, may name an object.
    pub fn pinned_rows_name_objects(&self) -> bool {
        self.purged_tables().any(|table| self.order.may_be_pinned(table.id) && !table.rule.objects.is_empty())
    }

    /// The application's delete triggers and rules that run during a purge, each with its table's name.
    pub fn running_triggers(&self) -> BTreeSet<String> {
        self.leaves.values().flat_map(|leaf| leaf.running_triggers(&self.model)).collect()
    }
}

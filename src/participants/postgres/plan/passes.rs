//! Lists the work of a removal as passes, and groups the passes that can run in parallel into waves.

use petgraph::graph::NodeIndex;
use serde::{Deserialize, Serialize};

use super::DeletePlan;
use super::order::Precedence;
use crate::database::catalog::Oid;
use crate::participants::postgres::ownership::sorted_groups;

/// One piece of a removal's work. `claim` is a position in the claims of the leaf's table. Each claim has its own pass,
/// so that it can use its own index.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Pass {
    /// Strips the retained rows that the claim finds. This comes first, so that they no longer refer to rows that go.
    Strip {
        leaf: Oid,
        claim: usize,
    },
    /// Deletes the rows that the claim finds. It is skipped for as long as the table is deleted with its parent.
    Delete {
        leaf: Oid,
        claim: usize,
    },
    /// Applies `set_null` to the references to the tenant's own row.
    DetachFromTenantRow,
    /// Saves the keys of the objects that pinned rows name.
    SavePinnedObjectKeys,
    /// Starts again at the first pass if triggers may have written rows, or updates have moved some.
    Rescan,
    UnlinkLargeObjects,
    Refresh {
        view: Oid,
    },
}

/// Passes are sorted by this, and those with the same value form a wave.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Strip {
        claim: usize,
    },
    /// The `level` of a table is higher than that of any table that must be deleted before it.
    Delete {
        level: usize,
        turn: usize,
        claim: usize,
    },
}

/// Each pass with the number of its wave. The closing passes, which follow those on tables, have `usize::MAX`.
pub(super) fn list(plan: &DeletePlan, precedence: &Precedence) -> Vec<(Pass, usize)> {
    let model = &plan.model;
    let mut levels: Vec<Option<usize>> = vec![None; model.tables.len()];
    let mut staged = Vec::new();
    let sorted = sorted_groups(precedence).into_iter().flatten();
    let tables = sorted.filter(|id| model.is_purged(*id) && !model.is_tenant_table(*id));
    for (position, table) in tables.map(|id| &model.tables[id]).enumerate() {
        // A reference that breaks a cycle sets no order, but its two tables still must not be deleted at the same time.
        let linked = model.inbound(table.id).chain(model.outbound(table.id)).flat_map(|link| [link.child, link.parent]);
        let neighbours = precedence.neighbors_undirected(table.id.into()).map(NodeIndex::index).chain(linked);
        let level_after = |other: usize| Some(levels[other]? + usize::from(!plan.strategy(other).is_with_parent()));
        let level = neighbours.filter_map(level_after).max().unwrap_or(0);
        levels[table.id] = Some(level);
        // A table that goes with its parent seldom needs its pass, which therefore takes up no level. Such passes run
        // one after another at the start of their level.
        let turn = if plan.strategy(table.id).is_with_parent() { position } else { usize::MAX };
        for claim in 0..table.claims.len() {
            for &leaf in &table.leaves {
                if !table.strip.is_empty() {
                    staged.push((Stage::Strip { claim }, Pass::Strip { leaf, claim }));
                }
                staged.push((Stage::Delete { level, turn, claim }, Pass::Delete { leaf, claim }));
            }
        }
    }
    staged.sort_by_key(|(stage, _)| *stage);
    let waves = staged.chunk_by(|a, b| a.0 == b.0).enumerate();
    let on_tables = waves.flat_map(|(wave, passes)| passes.iter().map(move |(_, pass)| (*pass, wave)));

    let mut closing = vec![Pass::DetachFromTenantRow, Pass::SavePinnedObjectKeys, Pass::Rescan];
    if model.has_large_objects() {
        closing.push(Pass::UnlinkLargeObjects);
    }
    let views = plan.views.iter().filter(|view| !view.shows_pinned_rows);
    closing.extend(views.map(|view| Pass::Refresh { view: view.oid }));
    on_tables.chain(closing.into_iter().map(|pass| (pass, usize::MAX))).collect()
}

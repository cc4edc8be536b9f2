//! Avoids a crash of PostgreSQL 18 that involves partition pruning.
//!
//! A statement that tests who owns a `via` row locks the row's parents in a subquery. If such a parent has just been
//! changed and no longer matches, and the statement also prunes partitions at run time, the server process crashes, which
//! ends every session. So these statements run with `enable_partition_pruning = off`.

use crate::database::catalog::RelationKind;
use crate::participants::postgres::ownership::{Model, Table, TableId};

pub const FIRST_AFFECTED_VERSION: i32 = 180_000;

/// Whether a statement on this table may both lock `via` parents and read a partitioned table.
pub fn is_unsafe_for(model: &Model, table: &Table) -> bool {
    let is_partitioned = |id: TableId| model.relation(id).kind == RelationKind::Partitioned;
    let may_read_partitions = |id: &TableId| {
        let table = &model.tables[*id];
        let has_own_sql = table.match_conditions().next().is_some() || table.rule.retain.is_some();
        let mut linked = model.inbound(*id).chain(model.outbound(*id)).flat_map(|link| [link.child, link.parent]);
        linked.any(is_partitioned) || (has_own_sql && (0..model.tables.len()).any(is_partitioned))
    };
    table.claims.iter().any(|claim| model.via(claim).is_some())
        && table.depends_on.iter().chain([&table.id]).any(may_read_partitions)
}

//! Reads the values of the Prometheus gauges from the control database.

use sqlx::PgConnection;

use super::entries;
use crate::domain::fault::Result;

/// `$1` is the list of held tenants, and `$2` is whether all removal is paused. A request that waits for a hold or a
/// pause does so on purpose, and is not counted in `waiting_requests`.
const GAUGES: &str = "
    SELECT name, coalesce(value, 0)::float8 FROM (VALUES
        ('oldest_running_seconds', (
            SELECT extract(epoch FROM now() - min(started_at)) FROM tenant_purge.requests WHERE state = 'executing')),
        ('oldest_queued_seconds', (
            SELECT extract(epoch FROM now() - min(due_at)) FROM tenant_purge.lanes
            WHERE state = 'queued' AND due_at < now())),
        ('oldest_due_seconds', (
            SELECT extract(epoch FROM now() - min(due_at)) FROM tenant_purge.requests
            WHERE state = 'scheduled' AND due_at < now() AND waiting IS NULL AND unconfirmed IS NULL)),
        ('waiting_requests', (
            SELECT count(*) FROM tenant_purge.requests
            WHERE state = 'scheduled'
              AND (unconfirmed IS NOT NULL OR (waiting IS NOT NULL AND tenant <> ALL ($1) AND NOT $2)))),
        ('failed_requests', (SELECT count(*) FROM tenant_purge.requests WHERE state = 'failed')),
        ('owed_ledger_entries', (
            SELECT count(*) FROM tenant_purge.owed
            WHERE debt ->> 'kind' IN ('ledger_entry', 'announcement', 'cancellation'))),
        ('owed_notices', (SELECT count(*) FROM tenant_purge.owed WHERE debt ->> 'kind' IN ('notice', 'flush'))),
        ('restored_tenants', (SELECT count(*) FROM tenant_purge.restored)),
        ('paused', $2::int)
    ) gauges(name, value)";

/// Returns each gauge's name and value.
pub async fn read(connection: &mut PgConnection) -> Result<Vec<(String, f64)>> {
    let held: Vec<String> = entries::holds(connection).await?.into_iter().map(|(tenant, _)| tenant).collect();
    let is_paused = !entries::pauses(connection).await?.is_empty();
    Ok(sqlx::query_as(GAUGES).bind(held).bind(is_paused).fetch_all(connection).await?)
}

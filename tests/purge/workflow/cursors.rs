//! A cursor that another release has stored is never misread, and costs the purge no round.
//! The tests in `formats` also cover this, with purges that earlier releases left split across lanes.

use crate::support::World;

/// Purges a tenant whose pass splits into three lanes. `lanes` is an SQL condition on a lane. The first `changed`
/// cursors that such lanes store are replaced, as if a worker of another release had written them. `foreign` is the SQL
/// expression for the replacement, in which `stored` is the original cursor.
async fn purge_with_foreign_cursors(lanes: &str, changed: usize, foreign: &str) {
    let mut world = World::new(
        "CREATE TABLE events (workspace_id bigint REFERENCES workspaces); CREATE INDEX ON events (workspace_id)",
        // The neighbour has few rows, so that each lane's range of pages has some of the tenant's.
        "INSERT INTO events SELECT :w FROM generate_series(1, CASE :w WHEN 1 THEN 3000 ELSE 20 END)",
        "events = { column = 'workspace_id' }",
    )
    .await;
    world.config.limits = "batch_rows = 150\nlanes = 3".into();
    world.run(&["migrate"]).await.succeeded();
    let replace_cursors = format!(
        "CREATE SEQUENCE harness.cursors;
         CREATE FUNCTION harness.replace_cursor() RETURNS trigger LANGUAGE plpgsql AS $$
         DECLARE stored jsonb := NEW.progress -> 'cursor';
         BEGIN
             IF nextval('harness.cursors') <= {changed} THEN
                 NEW.progress := jsonb_set(NEW.progress, '{{cursor}}', {foreign});
             END IF;
             RETURN NEW;
         END $$;
         CREATE TRIGGER replace_cursor BEFORE INSERT OR UPDATE OF progress ON tenant_purge.lanes FOR EACH ROW
         WHEN (({lanes}) AND NEW.progress -> 'cursor' ? 'version') EXECUTE FUNCTION harness.replace_cursor()"
    );
    world.db.run(&replace_cursors).await;

    world.assert_purged(&world.delete().await.succeeded()).await;
    let has_replaced_all = format!("harness.cursors WHERE is_called AND last_value >= {changed}");
    assert_eq!(world.db.count(&has_replaced_all).await, 1, "the pass never split");
    let verifications = world.db.texts("SELECT message FROM tenant_purge.events WHERE kind = 'verified'").await;
    assert_eq!(verifications, ["round 1: nothing is left"]);
    assert_eq!(world.db.count("tenant_purge.events WHERE kind IN ('retrying', 'late_row')").await, 0);
}

const OF_ANOTHER_VERSION: &str = "jsonb_set(stored, '{version}', '999')";
const WITHOUT_A_VERSION: &str = "stored -> 'fields'";

#[tokio::test]
async fn the_first_lane_makes_up_for_one_lane_of_a_split_that_cannot_read_its_cursor() {
    for foreign in [OF_ANOTHER_VERSION, WITHOUT_A_VERSION] {
        purge_with_foreign_cursors("NEW.lane > 0", 1, foreign).await;
    }
}

#[tokio::test]
async fn the_pass_starts_again_if_no_lane_of_a_split_can_read_its_cursor() {
    purge_with_foreign_cursors("NEW.lane > 0 OR NEW.state = 'parked'", 4, OF_ANOTHER_VERSION).await;
}

#[tokio::test]
async fn the_pass_starts_again_if_only_the_parked_lane_cannot_read_its_cursor() {
    purge_with_foreign_cursors("NEW.state = 'parked'", 1, OF_ANOTHER_VERSION).await;
}

//! Each condition that the set-checked delete relies on has a test here that fails without it.

use futures_util::future::join_all;

use super::by_column;
use crate::support::{ROLES, Role, World};
use crate::workflow::NO_TIMEOUTS;

async fn contacts_and_deals(role: Role, key: &str) -> World {
    let world = World::new(
        &format!(
            "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint);
             CREATE TABLE deals (workspace_id bigint, contact_id int {key}); CREATE TABLE notes (contact_id int REFERENCES contacts)"
        ),
        "INSERT INTO contacts VALUES (:w, :w)",
        &(by_column("contacts deals") + "notes = { via = 'contacts' }"),
    ).await;
    let mut world = world.acting_as(role).await;
    world.config.app = NO_TIMEOUTS.into();
    world
}

/// Runs `sql` in an open transaction, starts the purge, and commits the transaction once the purge waits for it.
async fn race(world: &World, sql: &str) -> crate::support::Run {
    let writer = world.db.begin(sql).await;
    let purge = world.start_delete();
    world.db.until_blocked().await;
    writer.commit().await;
    purge.finish().await
}

const ORPHANS: &str = "deals WHERE contact_id NOT IN (SELECT id FROM contacts)";

#[tokio::test]
async fn a_write_that_commits_while_the_delete_waits_is_seen_at_any_default_isolation() {
    for (role, isolation) in ROLES.into_iter().flat_map(|role| [(role, "read committed"), (role, "repeatable read")]) {
        let world = contacts_and_deals(role, "REFERENCES contacts ON DELETE CASCADE").await;
        world
            .db
            .run(&format!("ALTER DATABASE {} SET default_transaction_isolation = '{isolation}'", world.db.name))
            .await;
        race(&world, "INSERT INTO deals VALUES (2, 1)").await.failed("deals_contact_id_fkey");
        assert_eq!((world.db.count("deals").await, world.db.count(ORPHANS).await), (1, 0));
        world.db.assert_neighbour_whole().await;
    }
}

#[tokio::test]
async fn a_late_row_of_the_tenant_goes_with_its_parent() {
    for role in ROLES {
        let world = contacts_and_deals(role, "REFERENCES contacts").await;
        let status = race(&world, "INSERT INTO deals VALUES (1, 1); INSERT INTO notes VALUES (1)").await.succeeded();
        assert_eq!([&status["removed"]["app"]["deals"], &status["removed"]["app"]["notes"]], [1, 1]);
        world.db.assert_only_neighbour().await;
    }
}

#[tokio::test]
async fn a_foreign_key_that_is_added_while_the_batch_waits_for_its_lock_is_honoured() {
    let mut world = contacts_and_deals(Role::Superuser, "").await;
    world.db.change_neighbour("INSERT INTO deals VALUES (2, 1)").await;
    race(&world, "ALTER TABLE deals ADD FOREIGN KEY (contact_id) REFERENCES contacts")
        .await
        .failed("deals(contact_id) to contacts is new");
    assert_eq!(world.db.count(ORPHANS).await, 0);
    world.db.assert_neighbour_whole().await;
}

#[tokio::test]
async fn row_security_that_comes_on_during_a_batch_hides_no_referrer() {
    let mut world = contacts_and_deals(Role::Plain, "REFERENCES contacts").await;
    world.db.run(&format!("GRANT SET ON PARAMETER session_replication_role TO {}", world.db.name)).await;
    world
        .db
        .change_neighbour("CREATE TABLE awards (contact_id int REFERENCES contacts); INSERT INTO awards VALUES (1)")
        .await;
    world.db.grant_plain_role().await;
    world.config.tables += "\nawards = { keep = 'shared' }";
    world.start_unchecked().await;
    let mut writer = world.db.begin("SELECT FROM contacts WHERE id = 1 FOR KEY SHARE").await;
    let purge = world.start_delete();
    world.db.until_blocked().await;
    writer.run("ALTER TABLE awards ENABLE ROW LEVEL SECURITY").await;
    writer.commit().await;
    purge.finish().await.failed("awards");
    assert_eq!(world.db.count("contacts").await, 2);
    world.db.assert_neighbour_whole().await;
}

#[tokio::test]
async fn a_ctid_is_used_only_in_its_own_partition_and_a_foreign_key_may_refer_to_a_single_partition() {
    let schema = "CREATE TABLE events (id int, workspace_id bigint, part int) PARTITION BY LIST (part);
                  CREATE TABLE events_1 PARTITION OF events (PRIMARY KEY (id)) FOR VALUES IN (1);
                  CREATE TABLE events_2 PARTITION OF events (PRIMARY KEY (id)) FOR VALUES IN (2);
                  CREATE TABLE pins (event_id int REFERENCES events_2)";
    for role in ROLES {
        let tables = by_column("events") + "pins = { keep = 'shared' }";
        let world = World::new(
            schema,
            "INSERT INTO events VALUES (7, :w, :w); INSERT INTO pins SELECT 7 WHERE :w = 2",
            &tables,
        )
        .await;
        world.acting_as(role).await.purges_cleanly().await;

        let mut world =
            World::new(schema, "INSERT INTO events VALUES (:w, :w, 2)", &tables).await.acting_as(role).await;
        world.db.change_neighbour("INSERT INTO pins VALUES (1)").await;
        world.blocks("pins_event_id_fkey").await;
    }
}

#[tokio::test]
async fn a_row_that_is_moving_to_another_tenant_stays_with_its_children() {
    for role in ROLES {
        for has_children in [true, false] {
            let world = contacts_and_deals(role, "").await;
            world.db.run(&format!("INSERT INTO notes SELECT 1 WHERE {has_children}")).await;
            race(&world, "UPDATE contacts SET workspace_id = 2 WHERE id = 1").await.succeeded();
            assert_eq!(
                (world.db.count("contacts").await, world.db.count("notes").await),
                (2, usize::from(has_children))
            );
            world.db.assert_neighbour_whole().await;
        }
    }
}

/// With partition pruning on, this crashes PostgreSQL 18.
#[tokio::test]
async fn a_grandparent_that_moves_to_another_tenant_keeps_the_children_of_a_partitioned_table() {
    for (role, on_delete) in [(Role::Superuser, ""), (Role::Plain, "ON DELETE CASCADE")] {
        let world = World::new(
            &format!(
                "CREATE TABLE posts (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces);
                 CREATE TABLE comments (id bigint PRIMARY KEY, post_id bigint NOT NULL REFERENCES posts) PARTITION BY HASH (id);
                 CREATE TABLE comments_0 PARTITION OF comments FOR VALUES WITH (MODULUS 2, REMAINDER 0);
                 CREATE TABLE comments_1 PARTITION OF comments FOR VALUES WITH (MODULUS 2, REMAINDER 1);
                 CREATE TABLE votes (id bigint PRIMARY KEY, comment_id bigint NOT NULL REFERENCES comments);
                 CREATE TABLE flags (vote_id bigint REFERENCES votes {on_delete})"
            ),
            "INSERT INTO posts SELECT :w * 10000 + n, :w FROM generate_series(1, 1500) n;
             INSERT INTO comments SELECT id, id FROM posts WHERE workspace_id = :w;
             INSERT INTO votes SELECT id, id FROM posts WHERE workspace_id = :w",
            &(by_column("posts") + "comments = { via = 'posts' }\nvotes = { via = 'comments' }\nflags = { via = 'votes' }"),
        )
        .await
        .acting_as(role)
        .await;
        world.db.run("ANALYZE").await;
        // The purge itself would survive a crash by retrying, but this session would not.
        let bystander = world.db.begin("SELECT").await;
        race(&world, "UPDATE posts SET workspace_id = 2 WHERE id = 10010").await.succeeded();
        bystander.commit().await;
        assert_eq!([world.db.count("votes").await, world.db.count("votes WHERE id = 10010").await], [1501, 1]);
        world.db.assert_neighbour_whole().await;
    }
}

#[tokio::test]
async fn referrers_are_found_by_the_keys_own_equality() {
    let cases = [
        ("citext", "'Key'", "citext", "'KEY'"),
        ("numeric", "1.50", "numeric(6, 4)", "1.5"),
        ("char(5)", "'ab'", "char(9)", "'ab  '"),
        ("char(5)", "'ab'", "varchar", "'ab '"),
        ("float8", "0.1::float8 + 0.2", "float8", "0.1::float8 + 0.2"),
        ("timestamptz", "'2026-03-04 01:02:03.456789+05:45'", "timestamptz", "'2026-03-04 01:02:03.456789+05:45'"),
        ("date", "'2026-03-04'", "date", "'2026-03-04'"),
        ("int2", "7", "int8", "7"),
        ("text", "'{\"a\\\", NULL}'", "text COLLATE \"POSIX\"", "'{\"a\\\", NULL}'"),
        ("int[]", "'{1,2}'", "int[]", "'{1,2}'"),
    ];
    for (key_type, key, referrer_type, reference) in cases {
        let mut world = World::new(
            &format!(
                "CREATE EXTENSION citext; CREATE TABLE things (key {key_type} UNIQUE, workspace_id bigint);
                 CREATE TABLE awards (thing {referrer_type} REFERENCES things (key))"
            ),
            &format!("INSERT INTO things VALUES (CASE :w WHEN 1 THEN ({key})::{key_type} END, :w)"),
            &(by_column("things") + "awards = { keep = 'shared' }"),
        )
        .await;
        world.db.change_neighbour(&format!("INSERT INTO awards VALUES ({reference})")).await;
        let awkward = "options=-c%20extra_float_digits%3D-5%20-c%20DateStyle%3DSQL,DMY";
        world.env = vec![("DATABASE_URL", format!("{}?{awkward}", world.db.url(Role::Superuser)))];
        assert_eq!(world.blocks("awards_thing_fkey").await["failure"]["step"], "remove:app", "{key_type}");
    }
}

#[tokio::test]
async fn a_user_whom_another_tenant_is_just_adding_stays_whole() {
    for role in ROLES {
        let world = World::new(
            "CREATE TABLE users (id int PRIMARY KEY); CREATE TABLE profiles (user_id int REFERENCES users ON DELETE CASCADE);
             CREATE TABLE memberships (workspace_id bigint, user_id int REFERENCES users ON DELETE CASCADE)",
            "INSERT INTO users VALUES (:w); INSERT INTO profiles VALUES (:w); INSERT INTO memberships VALUES (:w, :w)",
            &(by_column("memberships") + "users = { referenced_by = 'memberships' }\nprofiles = { via = 'users' }"),
        ).await;
        let mut world = world.acting_as(role).await;
        world.config.app = NO_TIMEOUTS.into();
        race(&world, "INSERT INTO memberships VALUES (2, 1)").await.succeeded();
        for table in ["users", "profiles", "memberships"] {
            assert_eq!(world.db.count(table).await, 2, "{table}");
        }
    }
}

#[tokio::test]
async fn tenants_that_are_purged_together_leave_none_of_their_shared_rows_behind() {
    let mut world = World::new(
        "CREATE TABLE files (id int PRIMARY KEY); CREATE TABLE uses (workspace_id bigint, file_id int REFERENCES files);
         ALTER TABLE workspaces ADD logo_id int REFERENCES files",
        "INSERT INTO files SELECT 0 WHERE :w = 2; INSERT INTO uses SELECT 2, 0 WHERE :w = 2",
        &(by_column("uses") + "files = { referenced_by = ['uses', 'workspaces'] }"),
    )
    .await;
    world.config.limits = "batch_rows = 3".into();
    world
        .db
        .run(
            "INSERT INTO files SELECT generate_series(1, 20); INSERT INTO workspaces (id, logo_id) SELECT n, 1 + n / 2 % 6 FROM generate_series(10, 21) n;
             INSERT INTO uses SELECT w, f FROM generate_series(10, 21) w, generate_series(7, 20) f",
        )
        .await;
    let tenants: Vec<String> = (10..22).chain([1]).map(|key| key.to_string()).collect();
    world
        .decide(&[&["delete", "--yes"][..], &tenants.iter().map(String::as_str).collect::<Vec<_>>()].concat())
        .await
        .succeeded();
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn racing_writers_leave_no_orphan_and_lose_no_write() {
    for role in ROLES {
        let world = World::new(
            "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint);
             CREATE TABLE deals (workspace_id bigint, contact_id int REFERENCES contacts ON DELETE CASCADE); CREATE INDEX ON deals (contact_id)",
            "INSERT INTO contacts SELECT :w * 10000 + n, :w FROM generate_series(0, 2999) n",
            &(by_column("contacts") + "deals = { column = 'workspace_id', set_null = 'contact_id' }"),
        ).await;
        let mut world = world.acting_as(role).await;
        world.config.limits = "batch_rows = 120\nrounds = 20".into();
        let writer = async |seed: u64| {
            let (mut random, mut written) = (fastrand::Rng::with_seed(seed), 0);
            for _ in 0..20_000 {
                // Both tenants' writers refer to the contacts that are being deleted.
                let (tenant, contact) = (random.usize(1..=2), random.usize(10_000..13_000));
                let result = world.db.try_run(&format!("INSERT INTO deals VALUES ({tenant}, {contact})")).await;
                written += usize::from(result.is_ok() && tenant == 2);
                if result.is_err() && world.db.count("contacts WHERE workspace_id = 1").await == 0 {
                    break;
                }
            }
            written
        };
        let (run, written) = tokio::join!(world.delete(), join_all((0..3).map(writer)));
        run.succeeded();
        assert_eq!(world.db.count("deals").await, written.into_iter().sum::<usize>());
        assert_eq!(world.db.count(&format!("{ORPHANS} OR workspace_id = 1")).await, 0);
        world.db.assert_neighbour_whole().await;
    }
}

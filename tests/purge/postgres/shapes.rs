use super::{by_column, purges};
use crate::support::{ROLES, World};

#[tokio::test]
async fn schemas_and_names_that_need_quoting() {
    purges(
        r#"CREATE SCHEMA "Odd Schema"; CREATE SCHEMA crm;
           CREATE TABLE "Odd Schema"."order" ("select" int PRIMARY KEY, "Work""space; --" bigint REFERENCES workspaces);
           CREATE TABLE crm."order" ("it's $1" int REFERENCES "Odd Schema"."order", id int PRIMARY KEY);
           CREATE TABLE "order" ("back\slash" int)"#,
        r#"INSERT INTO "Odd Schema"."order" VALUES (:w, :w); INSERT INTO crm."order" VALUES (:w, :w); INSERT INTO "order" VALUES (:w)"#,
        r#"'Odd Schema.order' = { column = 'Work"space; --' }
           'crm.order' = { via = 'Odd Schema.order' }
           'public.order' = { via = 'crm.order', on = { 'back\slash' = 'id' } }"#,
    )
    .await;
}

#[tokio::test]
async fn partitions_with_keys_of_their_own_and_tables_without_a_key() {
    purges(
        "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint) PARTITION BY HASH (id);
         CREATE TABLE contacts_0 PARTITION OF contacts FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE contacts_1 (workspace_id bigint, id int NOT NULL);
         ALTER TABLE contacts ATTACH PARTITION contacts_1 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
         CREATE TABLE calls (contact_id int, year int) PARTITION BY LIST (year);
         CREATE TABLE calls_1 PARTITION OF calls FOR VALUES IN (1);
         CREATE TABLE calls_rest PARTITION OF calls DEFAULT PARTITION BY RANGE (contact_id);
         CREATE TABLE calls_rest_all PARTITION OF calls_rest DEFAULT;
         ALTER TABLE calls_1 ADD FOREIGN KEY (contact_id) REFERENCES contacts ON DELETE CASCADE",
        "INSERT INTO contacts SELECT :w * 10 + n, :w FROM generate_series(1, 6) n;
         INSERT INTO calls SELECT :w * 10 + n, year FROM generate_series(1, 6) n, unnest(ARRAY[1, 1, 2]) year",
        &(by_column("contacts") + "calls = { via = 'contacts' }"),
    )
    .await;
}

#[tokio::test]
async fn a_new_partition_is_no_change_of_plan_and_needs_no_grant_of_its_own() {
    for role in ROLES {
        let world = World::new(
            "CREATE TABLE events (workspace_id bigint REFERENCES workspaces, year int) PARTITION BY LIST (year);
             CREATE TABLE events_1 PARTITION OF events FOR VALUES IN (1)",
            "INSERT INTO events VALUES (:w, 1)",
            &by_column("events"),
        )
        .await;
        let mut world = world.acting_as(role).await;
        world.cross_boundary().await;
        world
            .db
            .change_neighbour(
                "CREATE TABLE events_2 PARTITION OF events FOR VALUES IN (2); INSERT INTO events VALUES (2, 2)",
            )
            .await;
        world.db.run("INSERT INTO events VALUES (1, 2)").await;
        assert_eq!(world.delete().await.succeeded()["removed"]["app"]["events"], 2);
        world.db.assert_only_neighbour().await;
    }
}

#[tokio::test]
async fn a_table_that_inherits_follows_its_parent_unless_it_has_a_rule() {
    let world = World::new(
        "CREATE TABLE logs (id int, workspace_id bigint);
         CREATE TABLE logs_old (extra text) INHERITS (logs); CREATE TABLE logs_older () INHERITS (logs_old);
         CREATE TABLE logs_legal () INHERITS (logs); CREATE TABLE remarks (log_id int);
         INSERT INTO logs_legal VALUES (99, 1); INSERT INTO remarks VALUES (99)",
        "INSERT INTO logs VALUES (:w, :w); INSERT INTO logs_old VALUES (:w + 10, :w); INSERT INTO logs_older VALUES (:w + 20, :w);
         INSERT INTO remarks VALUES (:w), (:w + 20)",
        &(by_column("logs") + "logs_legal = { keep = 'the law' }\nremarks = { via = 'logs', on = { log_id = 'id' } }"),
    )
    .await;
    assert_eq!(world.delete().await.succeeded()["removed"]["app"]["logs"], 3);
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn deep_trees_are_deleted_whichever_way_their_references_point() {
    let columns = ["parent_id int", "parent_id int CHECK (parent_id IS NOT NULL)", "parent_id int NOT NULL"];
    for (column, role) in columns.into_iter().zip(ROLES.into_iter().cycle()) {
        for parent in ["greatest(n - 1, 1)", "least(n + 1, 1500)", "n * 7 % 1500 + 1"] {
            let world = World::new(
                &format!(
                    "CREATE TABLE nodes (id int PRIMARY KEY, workspace_id bigint, {column} REFERENCES nodes ON DELETE CASCADE); CREATE INDEX ON nodes (parent_id)"
                ),
                &format!(
                    "INSERT INTO nodes SELECT :w * 10000 + n, :w, :w * 10000 + {parent} FROM generate_series(1, 1500) n"
                ),
                &by_column("nodes"),
            ).await;
            let mut world = world.acting_as(role).await;
            world.config.limits = "batch_rows = 200".into();
            world.purges_cleanly().await;
        }
    }
}

#[tokio::test]
async fn nullable_and_not_null_cycles_are_deleted_even_if_they_include_the_tenants_row() {
    for null in ["NULL", "NOT NULL"] {
        purges(
            &format!(
                "CREATE TABLE teams (id int PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, lead_id int {null});
                 CREATE TABLE users (id int PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces ON DELETE CASCADE,
                                     team_id int {null} REFERENCES teams ON DELETE RESTRICT);
                 CREATE TABLE avatars (user_id int NOT NULL REFERENCES users);
                 ALTER TABLE teams ADD FOREIGN KEY (lead_id) REFERENCES users DEFERRABLE INITIALLY DEFERRED;
                 ALTER TABLE workspaces ADD owner_id int {null} DEFAULT 0 REFERENCES users"
            ),
            "INSERT INTO teams SELECT :w * 100 + n, :w, :w * 100 + n FROM generate_series(0, 2) n;
             INSERT INTO users SELECT :w * 100 + n, :w, :w * 100 + n % 3 FROM generate_series(0, 11) n;
             INSERT INTO avatars SELECT id FROM users WHERE workspace_id = :w;
             UPDATE workspaces SET owner_id = :w * 100 + 4 WHERE id = :w",
            &(by_column("teams users") + "avatars = { via = 'users' }"),
        )
        .await;
    }
}

#[tokio::test]
async fn a_not_null_cycle_around_more_rows_than_a_batch_still_goes_in_batches() {
    let mut world = World::new(
        "CREATE TABLE companies (id int PRIMARY KEY, workspace_id bigint, boss_id int NOT NULL);
         CREATE TABLE people (id int PRIMARY KEY, workspace_id bigint, company_id int NOT NULL REFERENCES companies);
         ALTER TABLE companies ADD FOREIGN KEY (boss_id) REFERENCES people;
         CREATE FUNCTION harness.bound() RETURNS trigger LANGUAGE plpgsql AS
         $$ BEGIN ASSERT (SELECT count(*) FROM gone) < 2000; RETURN NULL; END $$;
         CREATE TRIGGER bound AFTER DELETE ON people REFERENCING OLD TABLE gone EXECUTE FUNCTION harness.bound()",
        "INSERT INTO companies VALUES (:w, :w, :w * 10000); INSERT INTO people SELECT :w * 10000 + n, :w, :w FROM generate_series(0, 5000) n",
        &by_column("companies people"),
    )
    .await;
    world.config.limits = "batch_rows = 500".into();
    world.purges_cleanly().await;
}

#[tokio::test]
async fn the_databases_own_defaults_do_not_matter() {
    let world = World::new(
        "CREATE TABLE readings (at timestamptz, value float8, workspace_id bigint, PRIMARY KEY (at, value))",
        "INSERT INTO readings VALUES (now(), :w, :w)",
        &by_column("readings"),
    )
    .await;
    world.cross_boundary().await;
    let settings = [
        "default_transaction_isolation = serializable",
        "TimeZone = 'Asia/Kathmandu'",
        "search_path = ''",
        "standard_conforming_strings = off",
    ];
    for setting in settings {
        world.db.run(&format!("ALTER DATABASE {} SET {setting}", world.db.name)).await;
    }
    world.delete().await.succeeded();
    assert_eq!(world.db.texts("SELECT workspace_id::text FROM public.readings").await, ["2"]);
}

use serde_json::json;

use super::{by_column, purges};
use crate::support::{Database, ROLES, World};
use crate::workflow::{on_event, purge_with_a_last_write};

#[tokio::test]
async fn via_follows_many_hops_and_composite_keys() {
    purges(
        "CREATE TABLE a (region text, id int, workspace_id bigint, PRIMARY KEY (region, id));
         CREATE TABLE b (id int PRIMARY KEY, region text, a_id int, FOREIGN KEY (region, a_id) REFERENCES a);
         CREATE TABLE c (id int PRIMARY KEY, b_id int REFERENCES b ON DELETE SET NULL);
         CREATE TABLE d (c_id bigint);",
        "INSERT INTO a SELECT 'r:w', n, :w FROM generate_series(1, 4) n;
         INSERT INTO b SELECT :w * 10 + n, 'r:w', n FROM generate_series(1, 4) n;
         INSERT INTO c SELECT :w * 10 + n, :w * 10 + n FROM generate_series(1, 4) n;
         INSERT INTO d SELECT :w * 10 + n FROM generate_series(1, 4) n",
        &(by_column("a") + "b = { via = 'a' }\nc = { via = 'b' }\nd = { via = 'c', on = { c_id = 'id' } }"),
    )
    .await;
}

#[tokio::test]
async fn polymorphic_links_match_and_any_of_lists_find_just_the_tenants_rows() {
    purges(
        "CREATE TABLE contacts (id bigint PRIMARY KEY, workspace_id bigint);
         CREATE TABLE files (id uuid PRIMARY KEY, workspace_id bigint);
         CREATE TABLE versions (item_type text, item_id varchar(40), object jsonb);
         INSERT INTO versions VALUES ('User', '11', NULL), ('Contact', 'not a number', NULL), ('Contact', '99999999999999999999', NULL)",
        "INSERT INTO contacts VALUES (:w * 10 + 1, :w); INSERT INTO files VALUES (md5(':w')::uuid, :w);
         INSERT INTO versions VALUES ('Contact', ':w1', NULL), ('Contact', ':w1', '{\"workspace_id\": :w}'),
             ('File', md5(':w')::uuid, NULL), ('File', upper(md5(':w')::uuid::text), NULL), ('Gone', '5', '{\"workspace_id\": :w}')",
        &(by_column("contacts files")
            + r#"versions = [{ via = "contacts", on = { item_id = "id" }, where = { item_type = "Contact" } },
                             { via = "files", on = { item_id = "id" }, where = { item_type = "File" } },
                             { match = "versions.object->>'workspace_id' = $1::text -- a comment" }]"#),
    )
    .await;
}

/// The manual's recipe for Active Storage. A post's file has a preview, and that has a variant.
#[tokio::test]
async fn attachments_of_the_tenants_own_attachments_go_too_unless_their_file_is_shared() {
    purges(
        "CREATE TABLE posts (id bigint PRIMARY KEY, workspace_id bigint);
         CREATE TABLE blobs (id bigint PRIMARY KEY);
         CREATE TABLE attachments (record_type text, record_id bigint, blob_id bigint NOT NULL REFERENCES blobs);
         CREATE TABLE variants (id bigint PRIMARY KEY, blob_id bigint NOT NULL REFERENCES blobs);
         INSERT INTO blobs VALUES (1), (2); INSERT INTO variants VALUES (1, 1); INSERT INTO attachments VALUES ('Variant', 1, 2)",
        "INSERT INTO posts VALUES (:w1, :w);
         INSERT INTO blobs VALUES (:w1), (:w2), (:w3), (:w4);
         INSERT INTO variants VALUES (:w1, :w2);
         INSERT INTO attachments VALUES ('Post', :w1, :w1), ('Blob', :w1, :w2), ('Variant', :w1, :w3), ('Workspace', :w, :w4), ('Post', :w1, 1)",
        r#"posts = { column = "workspace_id" }
           blobs = { referenced_by = "attachments" }
           variants = { via = "blobs" }
           attachments = [{ via = "posts", on = { record_id = "id" }, where = { record_type = "Post" } },
                          { via = "blobs", on = { record_id = "id" }, where = { record_type = "Blob" } },
                          { via = "variants", on = { record_id = "id" }, where = { record_type = "Variant" } },
                          { column = "record_id", where = { record_type = "Workspace" } }]"#,
    )
    .await;
}

const BODIES: &str = "
    CREATE TABLE bodies (id int PRIMARY KEY);
    CREATE TABLE documents (workspace_id bigint, body_id int REFERENCES bodies);
    CREATE TABLE drafts (workspace_id bigint, body_id int);
    INSERT INTO bodies VALUES (1), (2), (3)";

#[tokio::test]
async fn a_referenced_row_goes_with_its_last_referrer() {
    let rows = "INSERT INTO bodies VALUES (:w * 10), (:w * 10 + 1);
                INSERT INTO documents VALUES (:w, 1), (:w, :w * 10), (:w, :w * 10), (:w, NULL)";
    let tables = by_column("documents drafts") + "bodies = { referenced_by = 'documents' }";
    let world = World::new(BODIES, &rows.replace(", (:w * 10 + 1)", ""), &tables).await;
    let plan = world.run(&["plan", "1"]).await.succeeded();
    assert_eq!([&plan["participants"][0]["counts"]["bodies"], &plan["participants"][0]["stays"]["bodies"]], [1, 1]);

    let list = "bodies = [{ referenced_by = ['documents'] }, { referenced_by = 'drafts', on = { body_id = 'id' } }]";
    purges(
        BODIES,
        &format!("{rows}; INSERT INTO drafts VALUES (:w, :w * 10 + 1), (:w, 2)"),
        &(by_column("documents drafts") + list),
    )
    .await;
}

#[tokio::test]
async fn users_of_this_tenant_alone_go_with_their_children() {
    purges(
        "CREATE TABLE users (id int PRIMARY KEY, invited_by int REFERENCES users);
         CREATE TABLE memberships (workspace_id bigint REFERENCES workspaces, user_id int NOT NULL REFERENCES users ON DELETE CASCADE);
         CREATE TABLE sessions (id int PRIMARY KEY, user_id int NOT NULL REFERENCES users);
         CREATE TABLE tokens (session_id int);
         INSERT INTO users VALUES (1), (2); INSERT INTO sessions VALUES (1, 1), (2, 2); INSERT INTO tokens VALUES (1), (2)",
        "INSERT INTO users VALUES (:w * 10, 1), (:w * 10 + 1, :w * 10);
         INSERT INTO memberships VALUES (:w, 1), (:w, :w * 10), (:w, :w * 10 + 1);
         INSERT INTO sessions VALUES (:w * 10, :w * 10); INSERT INTO tokens VALUES (:w * 10)",
        &(by_column("memberships")
            + "users = { referenced_by = 'memberships' }\nsessions = { via = 'users' }\n\
               tokens = { via = 'sessions', on = { session_id = 'id' } }"),
    )
    .await;
}

#[tokio::test]
async fn what_the_tenants_own_row_points_at_goes_with_it_unless_it_is_shared() {
    purges(
        "CREATE TABLE addresses (id int PRIMARY KEY); CREATE TABLE geocodes (address_id int REFERENCES addresses);
         INSERT INTO addresses VALUES (1); INSERT INTO geocodes VALUES (1);
         ALTER TABLE workspaces ADD address_id int REFERENCES addresses, ADD billing_id int NOT NULL DEFAULT 1 REFERENCES addresses",
        "INSERT INTO addresses VALUES (:w * 10); INSERT INTO geocodes VALUES (:w * 10);
         UPDATE workspaces SET address_id = :w * 10 WHERE id = :w",
        "addresses = { referenced_by = 'workspaces' }\ngeocodes = { via = 'addresses' }",
    )
    .await;
}

#[tokio::test]
async fn set_null_clears_only_references_to_this_tenant() {
    for role in ROLES {
        let mut world = World::new(
            "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint);
             CREATE TABLE users (n int, last_workspace_id bigint REFERENCES workspaces, first_workspace_id int, contact_id int REFERENCES contacts ON DELETE CASCADE)",
            "INSERT INTO contacts VALUES (:w, :w); INSERT INTO users SELECT n, :w, :w, :w FROM generate_series(1, 5) n",
            &(by_column("contacts") + "users = { keep = 'shared', set_null = ['last_workspace_id', 'first_workspace_id', 'contact_id'] }"),
        )
        .await
        .acting_as(role)
        .await;
        world.config.limits = "batch_rows = 2".into();
        assert_eq!(world.delete().await.succeeded()["removed"], json!({ "app": { "contacts": 1, "workspaces": 1 } }));
        world.db.assert_neighbour_whole().await;
        assert_eq!(
            world.db.count("users WHERE num_nonnulls(last_workspace_id, first_workspace_id, contact_id) = 0").await,
            5
        );
    }
}

#[tokio::test]
async fn patterns_cover_many_tables_and_optional_ones_may_be_missing() {
    let schema = "CREATE TABLE log_2025 (workspace_id int); CREATE TABLE log_2026 (workspace_id int); CREATE TABLE log_kinds (workspace_id int);
                  INSERT INTO log_kinds VALUES (1)";
    let tables = "'log_*' = { column = 'workspace_id' }\nlog_kinds = { keep = 'shared' }\n'old_*' = { column = 'x', optional = true }\n";
    let mut world =
        World::new(schema, "INSERT INTO log_2025 VALUES (:w); INSERT INTO log_2026 VALUES (:w)", tables).await;
    world.config.tables = format!("{tables}'*_2026' = {{ keep = 'recent' }}");
    world.assert_preflight_blocks("the patterns *_2026, log_* all match").await;
    world.config.tables = tables.into();
    world.purges_cleanly().await;
}

async fn keyed(key_type: &str, ours: &str, neighbours: &str, columns: &str, rows: &str) -> World {
    let key = format!("(CASE :w WHEN 1 THEN '{ours}' ELSE '{neighbours}' END)");
    World::bare(
        &format!("CREATE EXTENSION citext; CREATE TABLE workspaces (id {key_type} PRIMARY KEY, name text, created_at date); {columns}"),
        &format!("INSERT INTO workspaces VALUES (KEY::{key_type}); {rows}").replace("KEY", &key),
        "'t*' = { column = 'w' }",
    )
    .await
}

#[tokio::test]
async fn keys_may_be_uuids_or_text_and_a_column_may_have_another_type() {
    let uuid = "0a000000-0000-0000-0000-00000000000f";
    let cases = [
        (
            "uuid",
            uuid,
            &uuid.replace('f', "e")[..],
            &uuid.to_uppercase()[..],
            "CREATE TABLE t1 (w uuid); CREATE TABLE t2 (w text)",
            "INSERT INTO t1 VALUES (KEY::uuid); INSERT INTO t2 VALUES (KEY), (upper(KEY))",
        ),
        (
            "bigint",
            "5000000000",
            "7",
            "05000000000",
            "CREATE TABLE t1 (w smallint); CREATE TABLE t2 (w numeric); CREATE TABLE t3 (w varchar)",
            "INSERT INTO t1 SELECT 7 WHERE :w = 2; INSERT INTO t2 VALUES (KEY::numeric); INSERT INTO t3 VALUES (KEY)",
        ),
        (
            "text",
            "acme''s; --$1",
            "acme",
            "acme's; --$1",
            "CREATE TABLE t1 (w varchar(4)); CREATE TABLE t2 (w text); CREATE TABLE t3 (w int)",
            "INSERT INTO t1 SELECT 'acme' WHERE :w = 2; INSERT INTO t2 VALUES (KEY)",
        ),
        (
            "citext",
            "Acme",
            "Other",
            "ACME",
            "CREATE TABLE t1 (w citext REFERENCES workspaces)",
            "INSERT INTO t1 VALUES (lower(KEY))",
        ),
    ]
    .map(|(a, b, c, d, e, f)| (a, b, c.to_owned(), d.to_owned(), e, f));
    for (key_type, ours, neighbours, typed, columns, rows) in cases {
        let world = keyed(key_type, ours, &neighbours, columns, rows).await;
        let status = world.decide(&["delete", &typed, "--yes"]).await.succeeded();
        assert_eq!(status["tenant"], ours.replace("''", "'"));
        world.assert_purged(&status).await;
    }
}

#[tokio::test]
async fn a_column_that_cannot_tell_two_tenants_apart_blocks() {
    for (ours, neighbours, column, words) in
        [("007", "7", "int", "the key `007` becomes `7`"), ("acme", "ACME", "citext", "only by case")]
    {
        let world = keyed(
            "text",
            ours,
            neighbours,
            &format!("CREATE TABLE t (w {column})"),
            &format!("INSERT INTO t VALUES (KEY::{column})"),
        )
        .await;
        world.decide(&["delete", ours, "--yes"]).await.blocked(words);
        world.db.assert_untouched().await;
    }
}

#[tokio::test]
async fn tenant_data_in_several_databases_has_exact_totals() {
    let mut world = World::new("CREATE TABLE a (workspace_id int)", "INSERT INTO a VALUES (:w)", &by_column("a")).await;
    let crm = Database::new(
        "CREATE TABLE deals (id int PRIMARY KEY, tenant text); CREATE TABLE notes (deal_id int)",
        "INSERT INTO deals SELECT :w * 100 + n, :w FROM generate_series(1, 9) n; INSERT INTO notes SELECT id FROM deals WHERE tenant = ':w'",
    )
    .await;
    world.add_database(
        "crm",
        &crm,
        "tables = { deals = { column = 'tenant' }, notes = { via = 'deals', on = { deal_id = 'id' } } }",
    );
    world.config.limits = "batch_rows = 2\nrecounts = []".into();
    let status = world.delete().await.succeeded();
    world.assert_purged(&status).await;
    crm.assert_only_neighbour().await;
    assert_eq!(status["removed"]["crm"], crm.tenant_counts());
    assert_eq!(crm.count("tenant_purge.saved_keys").await, 0);
}

async fn with_notes_without_foreign_key(notes_rule: &str) -> World {
    World::new(
        "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint); CREATE TABLE notes (contact_id int)",
        "INSERT INTO contacts VALUES (:w * 10, :w); INSERT INTO notes VALUES (:w * 10)",
        &(by_column("contacts") + notes_rule),
    )
    .await
}

const NOTES: &str = "notes = { via = 'contacts', on = { contact_id = 'id' } }";

#[tokio::test]
async fn a_child_with_no_foreign_key_that_is_written_after_its_parent_went_is_removed() {
    let (early, late) = (with_notes_without_foreign_key(NOTES).await, with_notes_without_foreign_key(NOTES).await);
    let write = "INSERT INTO notes VALUES (10)";
    early.run(&["migrate"]).await.succeeded();
    let once = "(SELECT count(*) FROM tenant_purge.events WHERE kind = 'removed') = 1";
    early.db.run(&on_event("removed", once, write)).await;
    let statuses = [early.delete().await.succeeded(), purge_with_a_last_write(&late, write).await];
    for (world, status) in [early, late].iter().zip(statuses) {
        assert_eq!(status["removed"]["app"]["notes"], 2);
        world.db.assert_only_neighbour().await;
    }
}

#[tokio::test]
async fn a_rule_that_is_added_after_its_parents_were_deleted_blocks_on_rows_without_an_owner() {
    let mut world = with_notes_without_foreign_key("notes = { keep = 'a mistake' }").await;
    world.run(&["migrate"]).await.succeeded();
    world.db.run(&on_event("removed", "true", "CREATE TABLE public.surprise ()")).await;
    world.blocks("surprise").await;
    world.db.run("DROP FUNCTION harness.act CASCADE; DROP TABLE surprise").await;

    world.config.tables = by_column("contacts") + NOTES;
    let summary = world.retry().await.failed("with no owner")["failure"]["summary"].as_str().unwrap().to_owned();
    let query = summary.split_once("This finds them: SELECT *").unwrap().1;
    world.db.run(&format!("DELETE {query}")).await;
    world.retry().await.succeeded();
    world.db.assert_only_neighbour().await;
}

#[tokio::test]
async fn a_table_whose_match_reads_another_table_is_deleted_before_that_one() {
    for name in ["a_notes", "z_notes"] {
        let world = World::new(
            &format!("CREATE TABLE contacts (id int, workspace_id bigint); CREATE TABLE {name} (about int[])"),
            &format!("INSERT INTO contacts VALUES (:w, :w); INSERT INTO {name} VALUES ('{{:w}}')"),
            &format!(
                "{}{name}.match = 'about[1] IN (SELECT id FROM contacts WHERE workspace_id = $1)'",
                by_column("contacts")
            ),
        )
        .await;
        world.purges_cleanly().await;
    }
}

#[tokio::test]
async fn a_column_that_a_match_reads_is_not_cleared() {
    purges(
        "CREATE TABLE themes (id int PRIMARY KEY); ALTER TABLE workspaces ADD theme_id int REFERENCES themes",
        "INSERT INTO themes VALUES (:w); UPDATE workspaces SET theme_id = :w WHERE id = :w",
        "themes.match = 'id IN (SELECT theme_id FROM workspaces WHERE id = $1)'",
    )
    .await;
}

use super::by_column;
use crate::support::{ROLES, Role, World};

/// The plan must name one blocker, with a query that finds just one row.
async fn assert_plan_names_blocker(world: &World, words: &str) {
    let plan = world.run(&["plan", "1"]).await.exited(1);
    let [blocker] = plan["participants"][0]["blockers"].as_array().unwrap().as_slice() else { panic!("{plan}") };
    assert!(blocker["summary"].as_str().unwrap().contains(words), "{blocker}");
    assert_eq!(
        world.db.count(&format!("({}) found", blocker["query"].as_str().unwrap().trim_end_matches(';'))).await,
        1
    );
    assert_eq!(world.assert_preflight_blocks(words).await["keys"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn a_neighbours_row_that_points_at_the_tenants_blocks_and_stays() {
    let actions = [
        "ON DELETE CASCADE",
        "ON DELETE SET NULL",
        "ON DELETE SET DEFAULT",
        "ON DELETE RESTRICT",
        "DEFERRABLE INITIALLY DEFERRED",
    ];
    for role in ROLES {
        for (action, table) in actions
            .into_iter()
            .map(|action| (action, "deals"))
            .chain([(actions[0], "contacts"), (actions[1], "contacts")])
        {
            let world = World::new(
                &format!(
                    "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint); CREATE TABLE deals (id int, workspace_id bigint);
                     ALTER TABLE {table} ADD contact_id int CONSTRAINT the_link REFERENCES contacts {action}; CREATE INDEX ON {table} (contact_id)"
                ),
                "INSERT INTO contacts SELECT :w * 1000 + n, :w FROM generate_series(1, 200) n; INSERT INTO deals VALUES (:w * 1000 + 1, :w)",
                &by_column("contacts deals"),
            ).await;
            let mut world = world.acting_as(role).await;
            world.db.change_neighbour(&format!("UPDATE {table} SET contact_id = 1100 WHERE id = 2001")).await;
            assert_plan_names_blocker(&world, "the_link").await;
            world.blocks("the_link").await;
        }
    }
}

#[tokio::test]
async fn a_neighbour_that_points_at_the_tenants_own_row_blocks_the_finalization() {
    for role in ROLES {
        let world =
            World::new("ALTER TABLE workspaces ADD parent_id bigint REFERENCES workspaces ON DELETE CASCADE", "", "")
                .await;
        let mut world = world.acting_as(role).await;
        world.db.change_neighbour("UPDATE workspaces SET parent_id = 1 WHERE id = 2").await;
        assert_eq!(world.blocks("workspaces_parent_id_fkey").await["failure"]["step"], "finalize");

        world.config.tables = "workspaces = { set_null = 'parent_id' }".into();
        world.retry().await.succeeded();
        assert_eq!(world.db.texts("SELECT (id, parent_id)::text FROM workspaces").await, ["(2,)"]);
    }
}

#[tokio::test]
async fn a_multi_owner_row_blocks_and_keeps_its_children_until_the_rule_has_remove_shared() {
    for role in ROLES {
        let tables = |option: &str| {
            by_column("customers stock")
                + &format!(
                    "rentals = [{{ via = 'customers' }}, {{ via = 'stock'{option} }}]\npayments = {{ via = 'rentals' }}"
                )
        };
        let world = World::new(
            "CREATE TABLE customers (id int PRIMARY KEY, workspace_id bigint); CREATE TABLE stock (id int PRIMARY KEY, workspace_id bigint);
             CREATE TABLE rentals (id int PRIMARY KEY, customer_id int NOT NULL REFERENCES customers, stock_id int NOT NULL REFERENCES stock);
             CREATE TABLE payments (rental_id int NOT NULL REFERENCES rentals)",
            "INSERT INTO customers VALUES (:w, :w); INSERT INTO stock VALUES (:w, :w); INSERT INTO rentals VALUES (:w, :w, :w); INSERT INTO payments VALUES (:w)",
            &tables(""),
        ).await;
        let mut world = world.acting_as(role).await;
        world.db.run("INSERT INTO rentals VALUES (3, 1, 2); INSERT INTO payments VALUES (3)").await;
        world.blocks("rentals has 1 row that its links").await;
        assert_eq!(world.db.count("payments WHERE rental_id = 3").await, 1);

        world.config.tables = tables(", remove_shared = true");
        world.retry().await.succeeded();
        world.db.assert_only_neighbour().await;
    }
}

#[tokio::test]
async fn one_shared_row_is_found_among_many_with_nearly_the_same_link() {
    // The last row equals the others by the column's own `=`, or in all but the column that `where` reads.
    let cases = [("citext", "'post', 'a'", "'post', 'A'"), ("text", "'page', 'A'", "'post', 'A'")];
    for (role, (kind, own, shared)) in ROLES.into_iter().flat_map(|role| cases.map(|case| (role, case))) {
        let world = World::new(
            &format!(
                "CREATE EXTENSION citext; CREATE TABLE posts (slug text PRIMARY KEY, workspace_id bigint);
                 CREATE TABLE likes (workspace_id bigint, kind text, slug {kind})"
            ),
            "INSERT INTO posts VALUES (substr('aA', :w, 1), :w)",
            &(by_column("posts")
                + "likes = [{ column = 'workspace_id' }, { via = 'posts', on = { slug = 'slug' }, where = { kind = 'post' } }]"),
        )
        .await;
        let world = world.acting_as(role).await;
        world.db.run(&format!("INSERT INTO likes SELECT 1, {own} FROM generate_series(1, 300)")).await;
        world.db.run(&format!("INSERT INTO likes VALUES (1, {shared})")).await;
        world.blocks("likes has 1 row that its links").await;
        assert_eq!(world.db.count("likes WHERE kind = 'post' AND slug::text = 'A'").await, 1);

        world.db.run("DELETE FROM likes WHERE kind = 'post' AND slug::text = 'A'").await;
        world.retry().await.succeeded();
        world.db.assert_only_neighbour().await;
    }
}

#[tokio::test]
async fn a_link_to_a_key_that_tenants_share_blocks() {
    let world = World::new(
        "CREATE TABLE ads (workspace_id bigint, id int, PRIMARY KEY (workspace_id, id)); CREATE TABLE clicks (ad_id int)",
        "INSERT INTO ads VALUES (:w, 1); INSERT INTO clicks SELECT 1 WHERE :w = 2",
        &(by_column("ads") + "clicks = { via = 'ads', on = { ad_id = 'id' } }"),
    )
    .await;
    assert_plan_names_blocker(&world, "both to this tenant and to another").await;
    world.blocks("clicks has 1 row").await;
}

#[tokio::test]
async fn a_referrer_that_our_role_cannot_see_is_never_harmed() {
    let hide = ["ALTER TABLE awards ENABLE ROW LEVEL SECURITY", "REVOKE ALL ON awards FROM ROLE"];
    for (hide, action) in hide.into_iter().flat_map(|hide| [(hide, "CASCADE"), (hide, "NO ACTION")]) {
        let world = World::new(
            &format!(
                "CREATE TABLE contacts (id int PRIMARY KEY, workspace_id bigint); CREATE TABLE awards (contact_id int REFERENCES contacts ON DELETE {action})"
            ),
            "INSERT INTO contacts VALUES (:w, :w)",
            &(by_column("contacts") + "awards = { keep = 'shared' }"),
        ).await;
        let mut world = world.acting_as(Role::Plain).await;
        let role = world.db.name.clone();
        world
            .db
            .run(&format!("GRANT SET ON PARAMETER session_replication_role TO {role}; {}", hide.replace("ROLE", &role)))
            .await;
        world.db.change_neighbour("INSERT INTO awards VALUES (1)").await;
        match action {
            "CASCADE" => _ = world.assert_preflight_blocks("awards_contact_id_fkey").await,
            _ => _ = world.blocks("awards_contact_id_fkey").await,
        }
    }
}

#[tokio::test]
async fn a_rule_blocks_if_it_claims_a_row_whose_foreign_key_names_another_tenant() {
    for rule in ["column = 'id'", "match = 'workspace_id = $1 OR featured'"] {
        let world = World::new(
            "CREATE TABLE notes (id int, workspace_id bigint NOT NULL REFERENCES workspaces, featured boolean)",
            "INSERT INTO notes VALUES (3 - :w, :w, true)",
            &format!("notes = {{ {rule} }}"),
        )
        .await;
        world.assert_preflight_blocks("notes has 1 row").await;
        world.blocks("both to this tenant and to another").await;
    }
}

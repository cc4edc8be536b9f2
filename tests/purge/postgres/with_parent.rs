//! Tables whose rows are deleted in their parents' batches.

use super::by_column;
use crate::support::{ROLES, Role, World};

/// Posts have two comments each, and comments one vote. Tags are few, and have many posts. Only the superuser's
/// schema has partitions and a composite key, because deleting those with their parent needs the replica role.
async fn forum(role: Role, more_rows: &str) -> World {
    let below_posts = match role {
        Role::Superuser => {
            "CREATE TABLE comments (id bigint, part int, post_id bigint NOT NULL REFERENCES posts, PRIMARY KEY (id, part)) PARTITION BY LIST (part);
             CREATE TABLE comments_0 PARTITION OF comments FOR VALUES IN (0);
             CREATE TABLE comments_1 PARTITION OF comments FOR VALUES IN (1);
             CREATE TABLE votes (comment_id bigint NOT NULL, part int NOT NULL, FOREIGN KEY (comment_id, part) REFERENCES comments);"
        }
        Role::Plain => {
            "CREATE TABLE comments (id bigint PRIMARY KEY, part int, post_id bigint NOT NULL REFERENCES posts);
             CREATE TABLE votes (comment_id bigint NOT NULL REFERENCES comments ON DELETE RESTRICT, part int NOT NULL);"
        }
    };
    let mut world = World::new(
        &format!(
            "CREATE TABLE posts (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces);
             CREATE TABLE tags (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces);
             CREATE TABLE post_tags (post_id bigint REFERENCES posts, tag_id bigint REFERENCES tags, PRIMARY KEY (post_id, tag_id));
             {below_posts}
             CREATE INDEX ON post_tags (tag_id); CREATE INDEX ON comments (post_id); CREATE INDEX ON votes (comment_id, part);"
        ),
        &format!(
            "INSERT INTO tags VALUES (:w, :w);
             INSERT INTO posts SELECT :w * 1000 + n, :w FROM generate_series(1, 600) n;
             INSERT INTO post_tags SELECT id, :w FROM posts WHERE workspace_id = :w;
             INSERT INTO comments SELECT id + part * 10000, part, id FROM posts, generate_series(0, 1) part WHERE workspace_id = :w;
             INSERT INTO votes SELECT id, part FROM comments WHERE post_id / 1000 = :w; {more_rows}"
        ),
        &(by_column("posts tags")
            + "post_tags = [{ via = 'posts' }, { via = 'tags' }]\ncomments = { via = 'posts' }\nvotes = { via = 'comments' }"),
    )
    .await.acting_as(role).await;
    world.db.run("ANALYZE").await;
    world.config.limits = "batch_rows = 400".into();
    world
}

/// Purges, and returns for each batch how many rows it added to the tallies, and the names of their tables.
pub async fn batches(world: &World) -> Vec<(usize, String)> {
    world.run(&["migrate"]).await.succeeded();
    world
        .db
        .run(
            "CREATE TABLE tenant_purge.seen (tx xid8, resource text, removed bigint);
             CREATE FUNCTION harness.see() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
                 INSERT INTO tenant_purge.seen VALUES (pg_current_xact_id(), NEW.resource, NEW.removed - coalesce(OLD.removed, 0));
                 RETURN NULL;
             END $$;
             CREATE TRIGGER see AFTER INSERT OR UPDATE ON tenant_purge.tallies FOR EACH ROW EXECUTE FUNCTION harness.see();
             ALTER TABLE tenant_purge.tallies ENABLE ALWAYS TRIGGER see",
        )
        .await;
    world.purges_cleanly().await;
    let sql =
        "SELECT sum(removed) || ':' || string_agg(resource, ' ' ORDER BY resource) FROM tenant_purge.seen GROUP BY tx";
    let split = |line: &String| line.split_once(':').map(|(rows, tables)| (rows.parse().unwrap(), tables.to_owned()));
    world.db.texts(sql).await.iter().filter_map(split).collect()
}

#[tokio::test]
async fn children_are_deleted_in_their_parents_batches_which_stay_bounded() {
    for role in ROLES {
        let batches = batches(&forum(role, "").await).await;
        assert!(batches.len() > 8 && batches.iter().all(|(rows, _)| *rows <= 400), "{batches:?}");
        assert!(batches.iter().all(|(_, tables)| tables.contains("votes") == tables.contains("posts")), "{batches:?}");
    }
}

#[tokio::test]
async fn a_parent_with_more_children_than_a_batch_holds_has_them_removed_first() {
    for role in ROLES {
        let batches =
            batches(&forum(role, "INSERT INTO votes SELECT :w * 1000 + 300, 0 FROM generate_series(1, 3000)").await)
                .await;
        assert!(batches.iter().all(|(rows, _)| *rows <= 400), "{batches:?}");
        assert!(batches.iter().any(|(_, tables)| tables == "votes"), "{batches:?}");
    }
}

#[tokio::test]
async fn a_child_that_also_belongs_to_a_neighbour_is_not_deleted_with_its_parent() {
    for role in ROLES {
        for shared in ["(1300, 2)", "(2300, 1)"] {
            let mut world = forum(role, "").await;
            world.db.change_neighbour(&format!("INSERT INTO post_tags VALUES {shared}")).await;
            world.blocks("both to this tenant and to another").await;
        }
    }
}

#[tokio::test]
async fn a_child_that_moves_to_a_neighbour_while_its_parent_is_deleted_stays() {
    for role in ROLES {
        let world = forum(role, "").await;
        let mover =
            world.db.begin("UPDATE votes SET comment_id = comment_id + 701 WHERE comment_id % 10000 = 1300").await;
        let purge = world.start_delete();
        world.db.until_blocked().await;
        mover.commit().await;
        assert_eq!(purge.finish().await.succeeded()["removed"]["app"]["votes"], 1198);
        world.db.assert_neighbour_whole().await;
        assert_eq!(world.db.count("votes").await, 1202);
    }
}

/// Lock-then-delete would need that right, and would not keep to `batch_rows`.
#[tokio::test]
async fn a_child_that_is_edited_while_its_parent_is_deleted_needs_no_right_to_update_it() {
    let world = forum(Role::Plain, "").await;
    world.db.run(&format!("REVOKE UPDATE ON votes FROM {}", world.db.name)).await;
    let editor = world.db.begin("UPDATE votes SET part = part WHERE comment_id = 1300").await;
    let purge = world.start_delete();
    world.db.until_blocked().await;
    editor.commit().await;
    world.assert_purged(&purge.finish().await.succeeded()).await;
}

#[tokio::test]
async fn a_child_that_is_written_while_its_parent_is_deleted_is_removed_and_counted() {
    for role in ROLES {
        let world = forum(role, "").await;
        let writer = world.db.begin("INSERT INTO votes VALUES (1300, 0)").await;
        let purge = world.start_delete();
        world.db.until_blocked().await;
        writer.commit().await;
        assert_eq!(purge.finish().await.succeeded()["removed"]["app"]["votes"], 1201);
        world.db.assert_only_neighbour().await;
    }
}

#[tokio::test]
async fn a_neighbours_row_that_refers_to_a_child_deleted_with_its_parent_blocks() {
    for role in ROLES {
        let mut world = forum(role, "").await;
        world.db.run("CREATE TABLE quotes (workspace_id bigint, comment_id bigint, part int)").await;
        let key = if role == Role::Plain { "comment_id" } else { "comment_id, part" };
        world.db.run(&format!("ALTER TABLE quotes ADD FOREIGN KEY ({key}) REFERENCES comments")).await;
        world.db.change_neighbour("INSERT INTO quotes VALUES (2, 1300, 0)").await;
        world.config.tables += &format!("\n{}", by_column("quotes"));
        world.acting_as(role).await.blocks("quotes_comment_id").await;
    }
}

#[tokio::test]
async fn one_neighbours_row_is_found_among_a_thousand_keys_of_any_type() {
    for (kind, key) in [("int2", "n"), ("uuid", "md5(n::text)::uuid"), ("varchar(20)", "'{\"a, ' || n")] {
        let mut world = World::new(
            &format!(
                "CREATE TABLE posts (id {kind} PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces);
                 CREATE TABLE comments (post_id {kind} NOT NULL REFERENCES posts);
                 CREATE TABLE quotes (post_id {kind} REFERENCES posts, workspace_id bigint REFERENCES workspaces);
                 CREATE INDEX ON comments (post_id); CREATE INDEX ON quotes (post_id)"
            ),
            &format!(
                "INSERT INTO posts SELECT {key}, :w FROM generate_series(:w * 1000, :w * 1000 + 999) n;
                 INSERT INTO comments SELECT id FROM posts WHERE workspace_id = :w"
            ),
            &(by_column("posts quotes") + "comments = { via = 'posts' }"),
        )
        .await;
        world.db.change_neighbour(&format!("INSERT INTO quotes SELECT {key}, 2 FROM (VALUES (1500)) one(n)")).await;
        world.blocks("quotes_post_id_fkey").await;
        world.db.change_neighbour("DELETE FROM quotes").await;
        world.assert_purged(&world.retry().await.succeeded()).await;
    }
}

//! Follows `docs/tutorial.md` as a reader would, so that the page's commands keep working.

use std::path::Path;

use tempfile::TempDir;
use tokio::process::Command;

use crate::support::{Database, Role};

const PAGE: &str = include_str!("../../docs/tutorial.md");

/// Turns the page's code blocks into one shell script, which reports each command that fails on standard output.
/// An `sh` block is run as it is, and each line of a `toml` block replaces that table's rule in `purge.toml`.
fn script() -> String {
    let mut script = String::from("trap 'echo \"failed: $BASH_COMMAND\"' ERR\n");
    let blocks = PAGE.split("```").skip(1).step_by(2);
    // The first block creates the folder and the database, which the test provides instead.
    for block in blocks.skip(1) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => script += commands,
            ("toml", rules) => {
                for rule in rules.lines() {
                    let (table, _) = rule.split_once(" = ").unwrap();
                    script += &format!("sed -i 's|^{table} = .*|{rule}|' purge.toml\n");
                }
            }
            _ => {}
        }
    }
    script
}

#[tokio::test]
async fn the_tutorial_purges_one_workspace_and_leaves_the_other() {
    let db = Database::new("", "").await;
    let folder = TempDir::new().unwrap();
    let binaries = Path::new(env!("CARGO_BIN_EXE_tenant-purge")).parent().unwrap();
    let output = Command::new("bash")
        .args(["-c", &script()])
        .current_dir(folder.path())
        .env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()))
        .env("DATABASE_URL", db.url(Role::Superuser))
        .env_remove("AMQP_URL")
        .output()
        .await
        .unwrap();

    // The tutorial shows two commands that fail on purpose: `check` for the tables marked for review, and `plan` for
    // the blocker.
    let stdout = String::from_utf8_lossy(&output.stdout);
    let failed: Vec<&str> = stdout.lines().filter_map(|line| line.strip_prefix("failed: ")).collect();
    assert_eq!(failed, ["tenant-purge check", "tenant-purge plan 1"], "{output:?}");
    assert!(stdout.lines().last().unwrap().starts_with("valid: tenant 1"), "{stdout}");

    assert_eq!(db.texts("SELECT name FROM workspaces").await, ["Globex"]);
    assert_eq!(db.texts("SELECT id::text FROM users ORDER BY id").await, ["2", "3"]);
    assert_eq!(db.texts("SELECT id::text FROM tasks WHERE copied_from IS NULL ORDER BY id").await, ["200", "201"]);
}

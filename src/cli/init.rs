//! `init`: drafts `purge.toml` from the database's catalog, or adds rules for new tables to it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::json;

use super::Exit;
use super::output::Output;
use crate::config::draft::{self, Suggestion, Verdict};
use crate::config::{Config, Source, canonical_table_name};
use crate::database::Database;
use crate::database::catalog::Catalog;
use crate::domain::text::digest;
use crate::participants::postgres::inspect::init::{Hints, describe_tenants, suggest};
use crate::participants::{LocatedDatabase, Sections, locate};
use crate::purge::control_database;

/// Write purge.toml from the database's catalog, and change nothing else
///
/// If the catalog does not show whether a table has tenant data, the table is marked `review`. No purge runs until
/// you have given each such table a rule.
#[derive(clap::Args)]
pub struct Args {
    /// The table with one row for each tenant
    #[arg(long, value_name = "TABLE", required_unless_present = "update", value_parser = table_name)]
    tenant_table: Option<String>,
    /// The name of a column that holds the tenant's key but has no foreign key. May be repeated
    #[arg(long, value_name = "COLUMN")]
    tenant_column: Vec<String>,
    /// Mark a table `keep` instead of `review` if it has no tenant column and does not refer to tenant data
    #[arg(long)]
    keep_unrelated: bool,
    /// Add rules for new tables to an existing file, preserving your edits and comments
    #[arg(long)]
    update: bool,
}

/// Converts the `--tenant-table` argument to the form in which the configuration names a table.
fn table_name(typed: &str) -> Result<String, std::convert::Infallible> {
    Ok(canonical_table_name(typed))
}

/// A configuration file, and the rules to add to it.
struct Draft {
    source: Source,
    /// The new rules of each PostgreSQL participant, which is identified by its position in the file.
    additions: Vec<(usize, Vec<Suggestion>)>,
    /// The names of the columns that were found to hold the tenant's key.
    tenant_columns: BTreeSet<String>,
}

pub async fn run(args: Args, path: &Path, out: Output) -> Result<Exit> {
    if path.exists() && !args.update {
        bail!("{} exists already; --update adds new tables to it", path.display());
    }
    let control = control_database().await?;
    let Draft { source, additions, tenant_columns } = match &args.tenant_table {
        Some(table) if !path.exists() => draft_new_file(&args, table, path, &control).await?,
        _ => draft_update(&args, Source::read(path)?, &control).await?,
    };
    if let Some(unknown) = args.tenant_column.iter().find(|name| !tenant_columns.contains(*name)) {
        bail!("--tenant-column: no table has a column `{unknown}`");
    }
    let suggestions: Vec<&Suggestion> = additions.iter().flat_map(|(_, suggestions)| suggestions).collect();
    if !suggestions.is_empty() || !path.exists() {
        let text = draft::extend(&source, &additions)?;
        save(path, &text).map_err(|error| anyhow!("cannot write {}: {error}", path.display()))?;
    }
    report(path, &suggestions, out);
    Ok(Exit::Success)
}

/// Drafts a file whose only participant is the control database.
async fn draft_new_file(args: &Args, tenant_table: &str, path: &Path, control: &Database) -> Result<Draft> {
    let catalog = Catalog::read(control).await?;
    let tenants = describe_tenants(&catalog, tenant_table)?;
    let hints = Hints {
        tenants: &tenants,
        is_control: true,
        tenant_columns: &args.tenant_column,
        keep_unrelated: args.keep_unrelated,
        rules: &BTreeMap::new(),
    };
    let (suggestions, tenant_columns) = suggest(&catalog, &hints);
    let skeleton = draft::skeleton(&deployment_name(control).await?, &tenants);
    Ok(Draft { source: Source::new(path, skeleton), additions: vec![(0, suggestions)], tenant_columns })
}

/// Drafts rules for the tables that have none, in every database of an existing file.
async fn draft_update(args: &Args, source: Source, control: &Database) -> Result<Draft> {
    let config = Config::parse(&source)?;
    let sections = Sections::parse(&source)?;
    if let Some(table) = &args.tenant_table
        && *table != config.tenants.table
    {
        bail!("the file's tenant table is {}; leave out --tenant-table", config.tenants.table);
    }
    let mut databases = locate(&sections, control).await?;
    // The control database comes first, because only it can have foreign keys to the tenant table. They show what the
    // tenant columns are called, and those names are then looked for in the other databases.
    databases.sort_by_key(|located| !located.is_control);
    let mut known_columns = args.tenant_column.clone();
    let mut draft = Draft { source, additions: Vec::new(), tenant_columns: BTreeSet::new() };
    for LocatedDatabase { position, config: postgres, database, is_control, .. } in databases {
        database.probe().await?;
        let hints = Hints {
            tenants: &config.tenants,
            is_control,
            tenant_columns: &known_columns,
            keep_unrelated: args.keep_unrelated,
            rules: &postgres.tables,
        };
        let (suggestions, found_columns) = suggest(&Catalog::read(&database).await?, &hints);
        known_columns.extend(found_columns.iter().cloned());
        draft.tenant_columns.extend(found_columns);
        draft.additions.push((position, suggestions));
    }
    Ok(draft)
}

/// Names the deployment after its database, and adds a hash that depends on the server. Deployments that share a
/// broker need different names, and databases on two servers often have the same name.
async fn deployment_name(control: &Database) -> Result<String> {
    let sql = "SELECT current_database()::text, system_identifier::text FROM pg_control_system()";
    let (name, system_id): (String, String) = sqlx::query_as(sql).fetch_one(&mut *control.begin().await?).await?;
    let sanitized: String =
        name.chars().take(50).map(|c| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' }).collect();
    Ok(format!("{sanitized}-{}", &digest(system_id + &name)[..4]))
}

/// Writes the file. An existing one is replaced atomically, and keeps its permissions.
fn save(path: &Path, text: &str) -> Result<()> {
    if !path.exists() {
        return Ok(std::fs::File::create_new(path)?.write_all(text.as_bytes())?);
    }
    let path = path.canonicalize()?;
    let mut temporary = tempfile::NamedTempFile::new_in(path.parent().context("it has no folder")?)?;
    temporary.write_all(text.as_bytes())?;
    temporary.as_file().set_permissions(path.metadata()?.permissions())?;
    temporary.as_file().sync_all()?;
    temporary.persist(path)?;
    Ok(())
}

fn report(path: &Path, suggestions: &[&Suggestion], out: Output) {
    let mut purged = Vec::new();
    let mut kept = Vec::new();
    let mut review = Vec::new();
    for suggestion in suggestions {
        match &suggestion.verdict {
            Verdict::Purge(_) | Verdict::Refresh => purged.push(&suggestion.table),
            Verdict::Keep(_) => kept.push(suggestion),
            Verdict::Review(why) => review.push((&suggestion.table, why)),
        }
    }
    // The tables most likely to hide tenant data come first: those with JSON columns, then those with a comment.
    kept.sort_by_key(|suggestion| (!suggestion.has_json, suggestion.comment.is_empty()));
    let mut lines = vec![format!(
        "{}: new rules for {} tables to purge, {} to keep and {} to review.",
        path.display(),
        purged.len(),
        kept.len(),
        review.len()
    )];
    if !kept.is_empty() {
        lines.push("These tables are kept. Make sure that they hold no tenant data:".to_owned());
    }
    for Suggestion { table, comment, .. } in &kept {
        lines.push(if comment.is_empty() { format!("  {table}") } else { format!("  {table} ({comment})") });
    }
    if !review.is_empty() {
        lines.push("These tables need your review. No purge runs until each has a rule:".to_owned());
    }
    lines.extend(review.iter().map(|(table, why)| format!("  {table}: {why}")));
    if purged.is_empty() && !kept.is_empty() {
        let hint = "If a column holds the tenant's key without a foreign key, name it with --tenant-column.";
        lines.push(hint.to_owned());
    }
    lines.push("Next: tenant-purge check, then tenant-purge plan TENANT".to_owned());
    let kept: Vec<&String> = kept.iter().map(|suggestion| &suggestion.table).collect();
    let review: Vec<_> = review.iter().map(|(table, why)| json!({ "table": table, "reason": why })).collect();
    out.print(
        &json!({ "config": path.display().to_string(), "purged": purged, "kept": kept, "review": review }),
        lines,
    );
}

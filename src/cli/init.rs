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
use crate::domain::text::digest;
use crate::participants::postgres::suggest::{Catalog, Hints, describe_tenants, suggest};
use crate::purge::{Located, control_database, locate};

/// Write purge.toml from the database's catalog, and change nothing else
///
/// Tables that the catalog leaves in doubt are marked `review`, and nothing runs until you have
/// given each of those a rule.
#[derive(clap::Args)]
pub struct Args {
    /// The table with one row for each tenant
    #[arg(long, value_name = "TABLE", required_unless_present = "update", value_parser = table_name)]
    tenant_table: Option<String>,
    /// A column name that holds the tenant's key without a foreign key. May be repeated
    #[arg(long, value_name = "COLUMN")]
    tenant_column: Vec<String>,
    /// Keep the tables that have no tenant column and no reference to tenant data
    #[arg(long)]
    keep_unrelated: bool,
    /// Add rules for new tables to an existing file, and keep its edits and comments
    #[arg(long)]
    update: bool,
}

pub async fn run(args: Args, path: &Path, out: &Output) -> Result<Exit> {
    if path.exists() && !args.update {
        bail!("{} exists already; --update adds new tables to it", path.display());
    }
    let control = control_database().await?;
    let (source, additions, columns) = match args.tenant_table.as_ref().filter(|_| !path.exists()) {
        Some(table) => {
            let catalog = Catalog::read(&control).await?;
            let tenants = describe_tenants(&catalog, table)?;
            let hints = Hints {
                tenants: &tenants,
                is_home: true,
                tenant_columns: &args.tenant_column,
                keep_unrelated: args.keep_unrelated,
                rules: &BTreeMap::new(),
            };
            let (suggestions, columns) = suggest(&catalog, &hints);
            (
                Source::new(path, draft::skeleton(&deployment_name(&control).await?, &tenants)),
                vec![(0, suggestions)],
                columns,
            )
        }
        None => update(&args, Source::read(path)?, &control).await?,
    };
    if let Some(unknown) = args.tenant_column.iter().find(|name| !columns.contains(*name)) {
        bail!("--tenant-column: no table has a column `{unknown}`");
    }
    let suggestions: Vec<&Suggestion> = additions.iter().flat_map(|(_, suggestions)| suggestions).collect();
    if !suggestions.is_empty() || !path.exists() {
        save(path, &draft::extend(&source, &additions)?)
            .map_err(|error| anyhow!("cannot write {}: {error}", path.display()))?;
    }
    report(path, &suggestions, out);
    Ok(Exit::Success)
}

fn table_name(typed: &str) -> Result<String, std::convert::Infallible> {
    Ok(canonical_table_name(typed))
}

type Additions = Vec<(usize, Vec<Suggestion>)>;

async fn update(args: &Args, source: Source, control: &Database) -> Result<(Source, Additions, BTreeSet<String>)> {
    let config = Config::parse(&source)?;
    if args.tenant_table.as_ref().is_some_and(|table| *table != config.tenants.table) {
        bail!("the file's tenant table is {}; leave out --tenant-table", config.tenants.table);
    }
    let mut databases = locate(&config, control).await?;
    // The tenant table's database first: the others have no foreign key to learn a column's name from.
    databases.sort_by_key(|located| !located.is_home);
    let (mut additions, mut columns, mut known) = (Vec::new(), BTreeSet::new(), args.tenant_column.clone());
    for Located { position, config: postgres, database, is_home } in databases {
        database.probe().await?;
        let hints = Hints {
            tenants: &config.tenants,
            is_home,
            tenant_columns: &known,
            keep_unrelated: args.keep_unrelated,
            rules: &postgres.tables,
        };
        let (suggestions, found) = suggest(&Catalog::read(&database).await?, &hints);
        known.extend(found.iter().cloned());
        columns.extend(found);
        additions.push((position, suggestions));
    }
    Ok((source, additions, columns))
}

/// Deployments that share a broker must differ in name, and databases on two servers often do not.
async fn deployment_name(control: &Database) -> Result<String> {
    let sql = "SELECT current_database()::text, system_identifier::text FROM pg_control_system()";
    let (name, server): (String, String) = sqlx::query_as(sql).fetch_one(&mut *control.begin().await?).await?;
    let plain: String =
        name.chars().take(50).map(|c| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' }).collect();
    Ok(format!("{plain}-{}", &digest(server + &name)[..4]))
}

/// An update replaces the file whole or not at all.
fn save(path: &Path, text: &str) -> Result<()> {
    if !path.exists() {
        return Ok(std::fs::File::create_new(path)?.write_all(text.as_bytes())?);
    }
    let path = path.canonicalize()?;
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().context("it has no folder")?)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().set_permissions(path.metadata()?.permissions())?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(path).map(drop)?)
}

fn report(path: &Path, suggestions: &[&Suggestion], out: &Output) {
    let (mut purged, mut kept, mut review) = (Vec::new(), Vec::new(), Vec::new());
    for suggestion in suggestions {
        match &suggestion.verdict {
            Verdict::Purge(_) | Verdict::Refresh => purged.push(&suggestion.table),
            Verdict::Keep(_) => kept.push(suggestion),
            Verdict::Review(why) => review.push((&suggestion.table, why)),
        }
    }
    kept.sort_by_key(|suggestion| (!suggestion.has_json, suggestion.comment.is_empty()));
    let mut lines = vec![format!(
        "{}: new rules for {} tables to purge, {} to keep and {} to review.",
        path.display(),
        purged.len(),
        kept.len(),
        review.len()
    )];
    lines.extend((!kept.is_empty()).then(|| "Kept. Make sure that they hold no tenant data:".to_owned()));
    lines.extend(kept.iter().map(|kept| {
        if kept.comment.is_empty() {
            format!("  {}", kept.table)
        } else {
            format!("  {} ({})", kept.table, kept.comment)
        }
    }));
    lines.extend((!review.is_empty()).then(|| "To review. Nothing runs until each has a rule:".to_owned()));
    lines.extend(review.iter().map(|(table, why)| format!("  {table}: {why}")));
    if purged.is_empty() && !kept.is_empty() {
        lines
            .push("If a column holds the tenant's key without a foreign key, name it with --tenant-column.".to_owned());
    }
    lines.push("Next: tenant-purge check, then tenant-purge plan TENANT".to_owned());
    let kept: Vec<&String> = kept.iter().map(|suggestion| &suggestion.table).collect();
    let review: Vec<_> = review.iter().map(|(table, why)| json!({ "table": table, "reason": why })).collect();
    out.print(
        &json!({ "config": path.display().to_string(), "purged": purged, "kept": kept, "review": review }),
        lines,
    );
}

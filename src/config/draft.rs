//! Writes `purge.toml`, and adds rules to one without disturbing what people have written.

use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, Value};

use super::{Link, Source, Tenants};
use crate::domain::fault::Result;

pub enum Verdict {
    Purge(Vec<Link>),
    Refresh,
    Keep(String),
    Review(String),
}

pub struct Suggestion {
    pub table: String,
    pub verdict: Verdict,
    pub comment: String,
    /// Tenant data often hides in such columns.
    pub has_json: bool,
}

/// A configuration with one PostgreSQL participant and no rules.
pub fn skeleton(deployment: &str, tenants: &Tenants) -> String {
    let text = |value: &str| Value::from(value).to_string();
    let label = tenants.label.as_deref().map(|label| format!("label = {}\n", text(label))).unwrap_or_default();
    let fingerprint = match tenants.fingerprint.first() {
        Some(column) => {
            format!("fingerprint = [{}]   # never changes; tells a tenant from a later one with its key", text(column))
        }
        None => {
            "fingerprint = []   # no creation time found: name columns that never change, if there are any".to_owned()
        }
    };
    format!(
        r#"deployment = {}

[tenants]
table = {}
key = {}
{label}{fingerprint}

[ledger]
url = "purge-ledger"   # a folder beside this file; in production, s3://bucket/prefix/

[[participants]]
name = "app"
kind = "postgres"
url = "${{DATABASE_URL}}"

[participants.tables]
"#,
        text(deployment),
        text(&tenants.table),
        text(&tenants.key)
    )
}

/// Adds each participant's new rules after its others. Participants are given by their position.
pub fn extend(source: &Source, additions: &[(usize, Vec<Suggestion>)]) -> Result<String> {
    let mut document: DocumentMut = source.text.parse().map_err(|_| source.error("this is not TOML"))?;
    for (position, suggestions) in additions.iter().filter(|(_, suggestions)| !suggestions.is_empty()) {
        let tables = document["participants"][*position]["tables"].or_insert(Item::Table(Table::new()));
        let takes_comments = tables.as_table().is_some_and(|table| !table.is_dotted());
        let tables = tables.as_table_like_mut().ok_or_else(|| source.error("`tables` must be a table of rules"))?;
        for suggestion in suggestions {
            let mut rule = rule(&suggestion.verdict);
            if takes_comments && !suggestion.comment.is_empty() {
                rule.decor_mut().set_suffix(format!("   # {}", suggestion.comment.replace(char::is_control, " ")));
            }
            tables.insert(&suggestion.table, Item::Value(rule));
        }
    }
    let mut text = document.to_string();
    if source.text.contains("\r\n") {
        text = text.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    Ok(text)
}

fn rule(verdict: &Verdict) -> Value {
    let only = |key: &str, value: Value| Value::from(InlineTable::from_iter([(key, value)]));
    let link = |link: &Link| match link {
        Link::Column { column, .. } => only("column", column.into()),
        Link::Match { sql } => only("match", sql.into()),
        Link::ReferencedBy { referrer, .. } => only("referenced_by", referrer.into()),
        Link::Via { parent, on, .. } => {
            let on = InlineTable::from_iter(on.iter().map(|(from, to)| (from.as_str(), Value::from(to))));
            InlineTable::from_iter([("via", Value::from(parent)), ("on", on.into())]).into()
        }
    };
    match verdict {
        Verdict::Purge(links) if links.len() == 1 => link(&links[0]),
        Verdict::Purge(links) => Array::from_iter(links.iter().map(link)).into(),
        Verdict::Refresh => only("refresh", true.into()),
        Verdict::Keep(why) => only("keep", why.into()),
        Verdict::Review(why) => only("review", why.into()),
    }
}

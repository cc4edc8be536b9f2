//! Writes a first `purge.toml` for `init`, and adds rules to an existing one without disturbing its layout or comments.

use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, Value};

use super::{Link, Source, Tenants};
use crate::domain::fault::Result;

/// The rule that `init` suggests for a table. `Keep` and `Review` hold their reason.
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
    /// True if the table has a JSON column, which may hold tenant data that no foreign key reveals.
    pub has_json: bool,
}

/// Returns the text of a configuration with one PostgreSQL participant and no rules.
pub fn skeleton(deployment: &str, tenants: &Tenants) -> String {
    let quoted = |value: &str| Value::from(value).to_string();
    let label = tenants.label.as_deref().map(|label| format!("label = {}\n", quoted(label))).unwrap_or_default();
    let fingerprint = match tenants.fingerprint.first() {
        Some(column) => {
            format!(
                "fingerprint = [{}]   # never changes; tells a tenant from a later one with its key",
                quoted(column)
            )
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
        quoted(deployment),
        quoted(&tenants.table),
        quoted(&tenants.key)
    )
}

/// Returns the file's text with the suggested rules added after each participant's existing ones. Each item of
/// `additions` is a participant's index in `[[participants]]`, with the rules to add to it.
pub fn extend(source: &Source, additions: &[(usize, Vec<Suggestion>)]) -> Result<String> {
    let mut document: DocumentMut = source.text.parse().map_err(|_| source.error("this is not TOML"))?;
    for (position, suggestions) in additions.iter().filter(|(_, suggestions)| !suggestions.is_empty()) {
        let tables = document["participants"][*position]["tables"].or_insert(Item::Table(Table::new()));
        let can_hold_comments = tables.as_table().is_some_and(|table| !table.is_dotted());
        let tables = tables.as_table_like_mut().ok_or_else(|| source.error("`tables` must be a table of rules"))?;
        for suggestion in suggestions {
            let mut rule = rule(&suggestion.verdict);
            if can_hold_comments && !suggestion.comment.is_empty() {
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
    let setting = |name: &str, value: Value| Value::from(InlineTable::from_iter([(name, value)]));
    let link = |link: &Link| match link {
        Link::Column { column, .. } => setting("column", column.into()),
        Link::Match { sql } => setting("match", sql.into()),
        Link::ReferencedBy { referrer, .. } => setting("referenced_by", referrer.into()),
        Link::Via { parent, on, .. } => {
            let on = InlineTable::from_iter(on.iter().map(|(from, to)| (from.as_str(), Value::from(to))));
            InlineTable::from_iter([("via", Value::from(parent)), ("on", on.into())]).into()
        }
    };
    match verdict {
        Verdict::Purge(links) if links.len() == 1 => link(&links[0]),
        Verdict::Purge(links) => Array::from_iter(links.iter().map(link)).into(),
        Verdict::Refresh => setting("refresh", true.into()),
        Verdict::Keep(why) => setting("keep", why.into()),
        Verdict::Review(why) => setting("review", why.into()),
    }
}

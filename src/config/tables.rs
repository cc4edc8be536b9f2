//! The rules under `[participants.tables]`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use toml::Spanned;
use toml::de::DeValue;

use super::retain::{self, Replacement, Retain};
use super::source::Source;
use super::values::{canonical_table_name, one_or_many};
use crate::domain::fault::Result;
use crate::domain::text::duration;

/// One way in which a row can be the tenant's.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Link {
    Column { column: String, filter: Filter },
    Via { parent: String, on: Columns, filter: Filter },
    Match { sql: String },
    ReferencedBy { referrer: String, on: Columns },
}

/// The referring column, then the column that it refers to.
pub type Columns = BTreeMap<String, String>;
/// Values that the row's own columns must have, as text.
pub type Filter = BTreeMap<String, String>;

/// The objects that a table's rows name.
#[derive(Clone, Debug, Serialize)]
pub struct Objects {
    pub store: String,
    /// A column, or an SQL expression.
    pub key: String,
    pub filter: Filter,
    /// `where`, if it is SQL.
    pub condition: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { store = \"files\", key = \"storage_key\" }")]
struct WrittenObjects {
    store: String,
    key: String,
    r#where: Option<toml::Value>,
}

/// Serialized into plans. What is off is left out, so that a new option changes no stored plan.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Rule {
    /// A row is the tenant's if any of these says so. With none, the table is kept.
    pub links: Vec<Link>,
    #[serde(skip)]
    pub keep: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub review: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub set_null: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub objects: Vec<Objects>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delete_with: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retain: Option<Retain>,
    #[serde(skip_serializing_if = "is_off")]
    pub refresh: bool,
    #[serde(skip_serializing_if = "is_off")]
    pub skip_delete_triggers: bool,
    #[serde(skip_serializing_if = "is_off")]
    pub trust_row_security: bool,
    #[serde(skip_serializing_if = "is_off")]
    pub remove_shared: bool,
    #[serde(skip_serializing_if = "is_off")]
    pub optional: bool,
    /// The file and line, for errors.
    #[serde(skip)]
    pub place: String,
}

fn is_off(option: &bool) -> bool {
    !option
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a rule, such as { column = \"workspace_id\" }")]
struct Written {
    column: Option<String>,
    via: Option<String>,
    on: Columns,
    r#where: Option<toml::Value>,
    r#match: Option<String>,
    #[serde(deserialize_with = "one_or_many")]
    referenced_by: Vec<String>,
    keep: Option<String>,
    review: Option<String>,
    #[serde(deserialize_with = "one_or_many")]
    set_null: Vec<String>,
    #[serde(deserialize_with = "one_or_many")]
    objects: Vec<WrittenObjects>,
    delete_with: Option<String>,
    retain: Option<String>,
    r#for: Option<String>,
    set: BTreeMap<String, Replacement>,
    refresh: bool,
    skip_delete_triggers: bool,
    trust_row_security: bool,
    remove_shared: bool,
    optional: bool,
}

#[derive(Deserialize)]
#[serde(transparent)]
struct AnyOf(#[serde(deserialize_with = "one_or_many")] Vec<Written>);

pub fn read(source: &Source, section: &Spanned<DeValue>) -> Result<BTreeMap<String, Rule>> {
    let tables = section.get_ref().as_table();
    let tables = tables.ok_or_else(|| source.error_at(section.span().start, "`tables` must be a table of rules"))?;
    let mut rules = BTreeMap::new();
    for (key, value) in tables {
        let (name, at) = (key.get_ref().as_ref(), key.span().start);
        if let Some(table) = dotted_name(value.get_ref()) {
            return Err(source
                .error_at(at, format!("`{table}` is no setting; a name with a dot needs quotes: \"{name}.{table}\"")));
        }
        let AnyOf(written) = source.deserialize(value.clone())?;
        let mut rule = combine(written).map_err(|problem| source.error_at(at, format!("{name}: {problem}")))?;
        rule.place = source.place(at);
        if rules.insert(canonical_table_name(name), rule).is_some() {
            return Err(source.error_at(at, format!("{name} has two rules, with and without `public.`")));
        }
    }
    Ok(rules)
}

/// TOML reads an unquoted `crm.contacts = { column = … }` as a table `crm` that holds a rule.
fn dotted_name<'a>(value: &'a DeValue) -> Option<&'a str> {
    let is_rule = |value: &DeValue| {
        ["column", "via", "match", "referenced_by", "keep", "review", "refresh", "retain"]
            .iter()
            .any(|key| value.get(key).is_some())
    };
    let mut entries = value.as_table()?.iter().map(|(key, value)| (key.get_ref().as_ref(), value.get_ref()));
    entries.find(|(key, value)| !["on", "where", "objects", "set"].contains(key) && is_rule(value)).map(|(key, _)| key)
}

fn combine(alternatives: Vec<Written>) -> Result<Rule, String> {
    let mut rule = Rule::default();
    for mut written in alternatives {
        if let Some(retain) = take_retention(&mut written, rule.links.len())?
            && rule.retain.replace(retain).is_some()
        {
            return Err("`retain` may stand only once in a rule".into());
        }
        rule.links.extend(links(&written)?);
        rule.keep |= written.keep.is_some();
        rule.review = rule.review.or(written.review);
        rule.set_null.extend(written.set_null);
        for WrittenObjects { store, key, r#where } in written.objects {
            let (filter, condition) = selection(r#where)?;
            rule.objects.push(Objects { store, key, filter, condition });
        }
        rule.delete_with = rule.delete_with.or(written.delete_with);
        rule.refresh |= written.refresh;
        rule.skip_delete_triggers |= written.skip_delete_triggers;
        rule.trust_row_security |= written.trust_row_security;
        rule.remove_shared |= written.remove_shared;
        rule.optional |= written.optional;
    }
    if [rule.keep, rule.refresh, !rule.links.is_empty()].into_iter().filter(|said| *said).count() > 1 {
        return Err("a table is either kept, refreshed or purged, and this rule says more than one".into());
    }
    if rule.retain.is_some() && rule.links.is_empty() {
        return Err("`retain` needs one of `column`, `via`, `match` and `referenced_by`, to say whose the rows are. \
                    The tenant's own row stays if retained rows refer to it"
            .into());
    }
    Ok(rule)
}

/// Beside `retain`, `where` and `set_null` are about the retained rows.
fn take_retention(written: &mut Written, next_link: usize) -> Result<Option<Retain>, String> {
    let (why, period) = match (&written.retain, &written.r#for) {
        (None, None) if written.set.is_empty() => return Ok(None),
        (None, _) => return Err("`for` and `set` go with `retain`, which gives the reason".into()),
        (Some(_), None) => return Err("`retain` needs `for`, such as for = \"10y\"".into()),
        (Some(why), Some(period)) => (why.clone(), duration(period).map_err(|why| format!("`for`: {why}"))?),
    };
    // Elsewhere `6m` is six minutes. Here it is more likely a slip for six months, and would lose records.
    if period.is_zero() || written.r#for.as_ref().is_some_and(|span| span.trim_end().ends_with('m')) {
        return Err("`for` must be longer than zero, and say `months` or `min` rather than `m`".into());
    }
    let strip = retain::strip(&written.set, &std::mem::take(&mut written.set_null))?;
    let (filter, condition) = selection(written.r#where.take())?;
    let has_link = written.column.is_some() || written.via.is_some();
    let beside = (has_link && !filter.is_empty()).then_some(next_link);
    Ok(Some(Retain { why, period, strip, condition, filter, beside }))
}

fn selection(written: Option<toml::Value>) -> Result<(Filter, Option<String>), String> {
    match written {
        None => Ok((Filter::new(), None)),
        Some(toml::Value::String(sql)) => Ok((Filter::new(), Some(sql))),
        Some(toml::Value::Table(values)) => Ok((filter(&values)?, None)),
        Some(_) => Err("`where` is SQL or a table of values".into()),
    }
}

fn filter(values: &toml::Table) -> Result<Filter, String> {
    let text = |(column, value): (&String, &toml::Value)| match value {
        toml::Value::String(text) => Ok((column.clone(), text.clone())),
        toml::Value::Integer(_) | toml::Value::Boolean(_) => Ok((column.clone(), value.to_string())),
        _ => Err(format!("`where` needs text, a whole number or a boolean for {column}")),
    };
    values.iter().map(text).collect()
}

fn links(written: &Written) -> Result<Vec<Link>, String> {
    let (filter, None) = selection(written.r#where.clone())? else {
        return Err(
            "here `where` is a table of values, such as { item_type = \"Contact\" }; for SQL, use `match`".into()
        );
    };
    let on = written.on.clone();
    if !on.is_empty() && written.via.is_none() && written.referenced_by.is_empty() {
        return Err("`on` goes with `via` or `referenced_by`".into());
    }
    if !filter.is_empty() && written.via.is_none() && written.column.is_none() {
        return Err("`where` goes with `via` or `column`".into());
    }
    let referenced_by =
        |referrer: &String| Link::ReferencedBy { referrer: canonical_table_name(referrer), on: on.clone() };
    Ok(match (&written.column, &written.via, &written.r#match, written.referenced_by.as_slice()) {
        (Some(column), None, None, []) => vec![Link::Column { column: column.clone(), filter }],
        (None, Some(parent), None, []) => vec![Link::Via { parent: canonical_table_name(parent), on, filter }],
        (None, None, Some(sql), []) if sql.contains("$1") => vec![Link::Match { sql: sql.clone() }],
        (None, None, Some(_), []) => return Err("`match` must use $1, the tenant's key, or it would match every tenant's rows".into()),
        (None, None, None, referrers) => referrers.iter().map(referenced_by).collect(),
        _ => return Err("`column`, `via`, `match` and `referenced_by` exclude each other; for any of several, write a list: [{ … }, { … }]".into()),
    })
}

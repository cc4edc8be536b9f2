//! Reads the rules under `[participants.tables]`, which say for each table how to find a tenant's rows.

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
    /// The row's `column` holds the tenant key.
    Column { column: String, filter: Filter },
    /// The row refers to a row of `parent` that is the tenant's.
    Via { parent: String, on: Columns, filter: Filter },
    /// The row satisfies this SQL condition, in which `$1` is the tenant key.
    Match { sql: String },
    /// A row of `referrer` that is the tenant's refers to the row.
    ReferencedBy { referrer: String, on: Columns },
}

/// Maps each referring column to the column that it refers to.
pub type Columns = BTreeMap<String, String>;
/// Maps columns of the row to the values, as text, that they must have.
pub type Filter = BTreeMap<String, String>;

/// The objects that a table's rows name.
#[derive(Clone, Debug, Serialize)]
pub struct Objects {
    pub store: String,
    /// The column or SQL expression that gives the object key.
    pub key: String,
    /// The entry's `where`, if that is written as a table of values.
    pub filter: Filter,
    /// The entry's `where`, if that is written as SQL.
    pub condition: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { store = \"files\", key = \"storage_key\" }")]
struct WrittenObjects {
    store: String,
    key: String,
    r#where: Option<toml::Value>,
}

/// The rule for one table. It is serialized into plans. Options that are not set are left out, so that adding an option
/// to this type does not change the plans that are already stored.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Rule {
    /// A row is the tenant's if any of these links says so. Without links, no row of the table is deleted.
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
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub refresh: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skip_delete_triggers: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub trust_row_security: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub remove_shared: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    /// The rule's file and line, for error messages.
    #[serde(skip)]
    pub place: String,
}

/// A rule as it is written in the file, or one item of a rule that is written as a list.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a rule, such as { column = \"workspace_id\" }")]
struct WrittenRule {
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

/// The items of one table's rule, which is written as a single item or as a list.
#[derive(Deserialize)]
#[serde(transparent)]
struct Alternatives(#[serde(deserialize_with = "one_or_many")] Vec<WrittenRule>);

pub fn read(source: &Source, section: &Spanned<DeValue>) -> Result<BTreeMap<String, Rule>> {
    let tables = section.get_ref().as_table();
    let tables = tables.ok_or_else(|| source.error_at(section.span().start, "`tables` must be a table of rules"))?;
    let mut rules = BTreeMap::new();
    for (spanned_name, value) in tables {
        let name = spanned_name.get_ref().as_ref();
        let at = spanned_name.span().start;
        if let Some(table) = dotted_name(value.get_ref()) {
            let problem = format!("`{table}` is not a setting; a name with a dot needs quotes: \"{name}.{table}\"");
            return Err(source.error_at(at, problem));
        }
        let Alternatives(written) = source.deserialize(value.clone())?;
        let mut rule = combine(written).map_err(|problem| source.error_at(at, format!("{name}: {problem}")))?;
        rule.place = source.place(at);
        if rules.insert(canonical_table_name(name), rule).is_some() {
            return Err(source.error_at(at, format!("{name} has two rules, with and without `public.`")));
        }
    }
    Ok(rules)
}

/// Detects a qualified table name that lacks its quotes, and returns the part after the dot. TOML reads the key
/// `crm.contacts` as a table `crm` that holds the rule `contacts`.
fn dotted_name<'a>(value: &'a DeValue) -> Option<&'a str> {
    const SETTINGS_THAT_MAKE_A_RULE: [&str; 8] =
        ["column", "via", "match", "referenced_by", "keep", "review", "refresh", "retain"];
    // The values of these settings are TOML tables too. Their keys can be column names, such as `keep` or `column`,
    // which must not be taken for a rule's settings.
    const SETTINGS_THAT_HOLD_TABLES: [&str; 4] = ["on", "where", "objects", "set"];
    let is_rule = |value: &DeValue| SETTINGS_THAT_MAKE_A_RULE.iter().any(|setting| value.get(setting).is_some());
    let mut entries = value.as_table()?.iter().map(|(name, value)| (name.get_ref().as_ref(), value.get_ref()));
    entries.find(|(name, value)| !SETTINGS_THAT_HOLD_TABLES.contains(name) && is_rule(value)).map(|(name, _)| name)
}

/// Merges the items of a rule that is written as a list.
fn combine(alternatives: Vec<WrittenRule>) -> Result<Rule, String> {
    let mut rule = Rule::default();
    for mut written in alternatives {
        if let Some(retain) = take_retention(&mut written, rule.links.len())? {
            if rule.retain.is_some() {
                return Err("`retain` may appear only once in a rule".into());
            }
            rule.retain = Some(retain);
        }
        rule.links.extend(links(&written)?);
        rule.keep |= written.keep.is_some();
        rule.review = rule.review.or(written.review);
        rule.set_null.extend(written.set_null);
        for WrittenObjects { store, key, r#where } in written.objects {
            let (filter, condition) = read_where(r#where)?;
            rule.objects.push(Objects { store, key, filter, condition });
        }
        rule.delete_with = rule.delete_with.or(written.delete_with);
        rule.refresh |= written.refresh;
        rule.skip_delete_triggers |= written.skip_delete_triggers;
        rule.trust_row_security |= written.trust_row_security;
        rule.remove_shared |= written.remove_shared;
        rule.optional |= written.optional;
    }
    let is_purged = !rule.links.is_empty();
    let actions_chosen = [rule.keep, rule.refresh, is_purged].into_iter().filter(|is_chosen| *is_chosen).count();
    if actions_chosen > 1 {
        return Err("a table is either kept, refreshed or purged, and this rule says more than one".into());
    }
    if rule.retain.is_some() && !is_purged {
        return Err("`retain` needs one of `column`, `via`, `match` and `referenced_by`, to find each row's \
                    tenant. The tenant's own row stays if retained rows refer to it"
            .into());
    }
    Ok(rule)
}

/// Reads `retain` from one item of a rule. In an item with `retain`, `where` and `set_null` describe the retained rows,
/// so they are taken out of `written`. `next_link` is the index that the item's link will have in `Rule::links`.
fn take_retention(written: &mut WrittenRule, next_link: usize) -> Result<Option<Retain>, String> {
    let (why, period) = match (&written.retain, &written.r#for) {
        (None, None) if written.set.is_empty() => return Ok(None),
        (None, _) => return Err("`for` and `set` go with `retain`, which gives the reason".into()),
        (Some(_), None) => return Err("`retain` needs `for`, such as for = \"10y\"".into()),
        (Some(why), Some(period)) => (why.clone(), duration(period).map_err(|problem| format!("`for`: {problem}"))?),
    };
    // `6m` means six minutes. Here it is more likely a mistake for six months, which would delete records early.
    let mut units = written.r#for.iter().flat_map(|text| text.split(|c: char| !c.is_alphabetic()));
    if period.is_zero() || units.any(|unit| unit == "m") {
        return Err("`for` must be longer than zero, and say `months` or `min` rather than `m`".into());
    }
    let strip = retain::strip(&written.set, &std::mem::take(&mut written.set_null))?;
    let (filter, condition) = read_where(written.r#where.take())?;
    let has_link = written.column.is_some() || written.via.is_some();
    let ambiguous_link = (has_link && !filter.is_empty()).then_some(next_link);
    Ok(Some(Retain { why, period, strip, condition, filter, ambiguous_link }))
}

/// Reads a `where`, which is either a table of values or an SQL condition.
fn read_where(written: Option<toml::Value>) -> Result<(Filter, Option<String>), String> {
    match written {
        None => Ok((Filter::new(), None)),
        Some(toml::Value::String(sql)) => Ok((Filter::new(), Some(sql))),
        Some(toml::Value::Table(values)) => Ok((read_filter(&values)?, None)),
        Some(_) => Err("`where` must be an SQL condition or a table of values".into()),
    }
}

fn read_filter(values: &toml::Table) -> Result<Filter, String> {
    let text = |(column, value): (&String, &toml::Value)| match value {
        toml::Value::String(text) => Ok((column.clone(), text.clone())),
        toml::Value::Integer(_) | toml::Value::Boolean(_) => Ok((column.clone(), value.to_string())),
        _ => Err(format!("`where` needs text, a whole number or a boolean for {column}")),
    };
    values.iter().map(text).collect()
}

fn links(written: &WrittenRule) -> Result<Vec<Link>, String> {
    let (filter, None) = read_where(written.r#where.clone())? else {
        return Err(
            "in a link, `where` must be a table of values, such as { item_type = \"Contact\" }; for SQL, use `match`"
                .into(),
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
    match (&written.column, &written.via, &written.r#match, written.referenced_by.as_slice()) {
        (Some(column), None, None, []) => Ok(vec![Link::Column { column: column.clone(), filter }]),
        (None, Some(parent), None, []) => Ok(vec![Link::Via { parent: canonical_table_name(parent), on, filter }]),
        (None, None, Some(sql), []) if sql.contains("$1") => Ok(vec![Link::Match { sql: sql.clone() }]),
        (None, None, Some(_), []) => {
            Err("`match` must use $1, the tenant's key, or it would match every tenant's rows".into())
        }
        (None, None, None, referrers) => Ok(referrers.iter().map(referenced_by).collect()),
        _ => Err("`column`, `via`, `match` and `referenced_by` exclude each other; to combine them, write a list: \
                  [{ … }, { … }]"
            .into()),
    }
}

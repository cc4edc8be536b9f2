//! Gives each table its rule, and reports tables without a rule and rules without a table.

use std::collections::{BTreeMap, BTreeSet};

use wildmatch::WildMatchPattern;

use super::{Model, Table, TableId};
use crate::config::{Filter, Link, Parent, Rule, Tenants};
use crate::database::catalog::{Oid, Relation, RelationKind};
use crate::domain::text::{list, nearest};
use crate::participants::FindingKind;
use crate::participants::postgres::problems::Problems;

/// The names of the rules that apply to a table: the one with its exact name, or else each pattern that matches.
pub fn rules_for<'a>(rules: &'a BTreeMap<String, Rule>, table: &str) -> Vec<&'a String> {
    let matches =
        |pattern: &&String| pattern.contains('*') && WildMatchPattern::<'*', '\0'>::new(pattern).matches(table);
    match rules.get_key_value(table) {
        Some((name, _)) => vec![name],
        None => rules.keys().filter(matches).collect(),
    }
}

pub fn add_missing_rule(problems: &mut Problems, table: &str) {
    problems.add(FindingKind::NoRule, format!("{table} has no rule; `tenant-purge init --update` proposes one"));
}

pub fn add_tables(
    model: &mut Model,
    rules: &BTreeMap<String, Rule>,
    tenants: Option<&Tenants>,
    problems: &mut Problems,
) {
    let mut relations: Vec<&Relation> = model.catalog.relations.values().collect();
    relations.sort_by_key(|relation| &relation.name);
    let parent = tenants.and_then(|tenants| tenants.parent.as_ref());
    let mut used_rules = BTreeSet::new();
    let mut without_rule = Vec::new();
    let mut for_review = Vec::new();
    for relation in relations.iter().filter(|relation| !relation.is_partition && relation.kind != RelationKind::View) {
        let name = &relation.name;
        let applicable = rules_for(rules, name);
        used_rules.extend(applicable.iter().copied());
        // A pattern for TimescaleDB's own schema must not take a chunk away from its hypertable's rule.
        if relation.is_chunk {
            continue;
        }
        let is_tenant_parent = parent.is_some_and(|parent| parent.table == *name);
        // Set for the tenant table alone, to which patterns do not apply.
        let tenants = tenants.filter(|tenants| tenants.table == *name);
        let rule_name = if tenants.is_some() { Some(name) } else { applicable.first().copied() };
        let mut rule = rule_name.and_then(|name| rules.get(name)).cloned();
        if let Some(reason) = rule.as_ref().and_then(|rule| rule.review.as_ref()) {
            for_review.push(format!("{name} ({reason})"));
        }
        let lacks_rule = rule.is_none() && tenants.is_none();
        // A table that inherits from another follows that table's rule, unless it has one of its own.
        if (lacks_rule && !relation.parents.is_empty()) || relation.kind == RelationKind::Materialized {
            continue;
        }
        if lacks_rule && !is_tenant_parent && !relation.from_extension {
            without_rule.push(name);
        }
        let id = model.tables.len();
        let checked = match (tenants, &mut rule) {
            (Some(tenants), rule) => {
                model.tenant_table = Some(id);
                link_tenant_table(rule.get_or_insert_default(), tenants)
            }
            (None, Some(_)) if applicable.len() > 1 => {
                Err(format!("the patterns {} all match; give it its own rule", list(applicable)))
            }
            (None, Some(rule)) if !is_tenant_parent => check_rule_suits_relation(rule, relation).map_err(str::to_owned),
            (None, _) => Ok(()),
        };
        let rule = rule.unwrap_or_default();
        let strip = rule.retain.iter().flat_map(|retain| retain.strip.clone()).collect();
        model.tables.push(Table { id, name: name.clone(), oid: relation.oid, rule, strip, ..Table::default() });
        if let Err(problem) = checked {
            problems.add_wrong_rule(&model.tables[id], &problem);
        }
    }
    if let Some(tenants) = tenants.filter(|_| model.tenant_table.is_none()) {
        problems.add(FindingKind::NoTable, format!("the tenant table {} is gone", tenants.table));
    }
    if let Some(pair) = relations.windows(2).find(|pair| pair[0].name == pair[1].name) {
        problems.add(FindingKind::WrongRule, format!("two tables are both spelt {}; rename one", pair[0].name));
    }
    for (name, rule) in rules.iter().filter(|(name, rule)| !used_rules.contains(name) && !rule.optional) {
        problems.add(FindingKind::NoTable, format!("{}: {}", rule.place, why_rule_is_unused(model, name)));
    }
    for name in without_rule {
        add_missing_rule(problems, name);
    }
    for table in for_review {
        problems.add(FindingKind::Review, format!("{table} is marked for review; replace `review` with a rule"));
    }
    add_leaves(model);
    model.relies_on_row_security =
        model.tables.iter().any(|table| table.rule.trust_row_security && model.has_row_security(table.id));
    if let Some((tenant_table, parent)) = model.tenant_table.zip(parent)
        && let Err(problem) = link_tenant_parent(model, tenant_table, parent)
    {
        problems.add(FindingKind::WrongRule, format!("[tenants]: parent: {problem}"));
    }
}

fn why_rule_is_unused(model: &Model, name: &str) -> String {
    match model.catalog.relations.values().find(|relation| relation.name == name) {
        Some(relation) if relation.is_partition => format!("{name} is a partition, and follows its parent's rule"),
        Some(_) => format!("{name} is a view, which holds no rows and takes no rule"),
        None => format!("there is no table {name}{}", nearest(name, model.tables.iter().map(|table| &*table.name))),
    }
}

/// Gives each relation to the nearest of its ancestors that is a table of the model.
fn add_leaves(model: &mut Model) {
    let ids: BTreeMap<Oid, TableId> = model.tables.iter().map(|table| (table.oid, table.id)).collect();
    for relation in model.catalog.relations.values() {
        let Some(&id) = model.catalog.lineage(relation.oid).find_map(|ancestor| ids.get(&ancestor.oid)) else {
            continue;
        };
        model.table_of.insert(relation.oid, id);
        if relation.kind != RelationKind::Partitioned {
            model.tables[id].leaves.push(relation.oid);
        }
    }
}

/// The tenant table's rule may carry options, but `[tenants]` says which row is the tenant.
fn link_tenant_table(rule: &mut Rule, tenants: &Tenants) -> Result<(), String> {
    let is_by_key =
        |link: &Link| matches!(link, Link::Column { column, filter } if *column == tenants.key && filter.is_empty());
    let has_only_options = rule.links.iter().all(is_by_key) && !rule.keep && !rule.refresh && rule.retain.is_none();
    rule.links = vec![Link::Column { column: tenants.key.clone(), filter: Filter::new() }];
    if !has_only_options {
        return Err("this is the tenant table, whose row always goes last; its rule may only have options".into());
    }
    Ok(())
}

/// Treats `[tenants] parent` like any table that is `referenced_by` the tenant table.
fn link_tenant_parent(model: &mut Model, tenant_table: TableId, parent: &Parent) -> Result<(), String> {
    let Parent { table, column, .. } = parent;
    let id = model.table_named(table)?;
    model.column(tenant_table, column)?;
    if model.is_purged(id) {
        return Err(format!("{table} goes only with --with-parent, so its rule must be `keep`"));
    }
    let keys = model.foreign_keys_from(tenant_table).filter(|key| model.table_of[&key.parent] == id);
    let by_foreign_key = keys.flat_map(|key| model.catalog.pairs(key)).find(|(from, _)| from.name == *column);
    let target = match (by_foreign_key, model.relation(id).primary_key().as_slice()) {
        (Some((_, target)), _) | (None, &[target]) => target.name.clone(),
        _ => return Err(format!("no foreign key or primary key says what {column} refers to in {table}")),
    };
    let referrer = model.name(tenant_table).to_owned();
    model.tables[id].rule.links = vec![Link::ReferencedBy { referrer, on: [(column.clone(), target)].into() }];
    model.tables[id].rule.keep = false;
    model.tenant_parent = Some(id);
    Ok(())
}

fn check_rule_suits_relation(rule: &Rule, relation: &Relation) -> Result<(), &'static str> {
    if rule.refresh {
        Err("`refresh` is for materialized views")
    } else if rule.links.is_empty() && !rule.keep && rule.review.is_none() {
        Err("the rule needs one of `column`, `via`, `match`, `referenced_by` and `keep`")
    } else if relation.kind == RelationKind::Foreign && !rule.links.is_empty() {
        Err("this is a foreign table; `keep` it here, and make its own database a participant")
    } else {
        Ok(())
    }
}

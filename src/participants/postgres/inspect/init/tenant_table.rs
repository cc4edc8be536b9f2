//! Finds the tenant table's key, label and fingerprint.

use std::collections::BTreeMap;

use super::names::plain;
use super::{Catalog, Column, Relation, Schema};
use crate::config::Tenants;
use crate::domain::fault::{Fault, Result};
use crate::domain::text::nearest;

const LABELS: [&str; 7] = ["name", "displayname", "title", "slug", "subdomain", "domain", "email"];
const CREATION_TIMES: [&str; 10] = [
    "createdat",
    "insertedat",
    "created",
    "createdon",
    "createddate",
    "createdtime",
    "createdate",
    "createtime",
    "creationdate",
    "datecreated",
];

pub fn describe_tenants(catalog: &Catalog, name: &str) -> Result<Tenants> {
    let schema = Schema::new(catalog);
    let tables = || schema.ordinary_tables();
    let Some(table) = tables().find(|table| table.name == name) else {
        let elsewhere =
            tables().find(|table| table.bare_name == name).map(|table| format!("; did you mean `{}`?", table.name));
        let hint = elsewhere.unwrap_or_else(|| nearest(name, tables().map(|table| table.name.as_str())));
        return Err(Fault::blocked(format!("the database has no table `{name}`{hint}")));
    };
    let first_named = |names: &[&str], fits: fn(&Column) -> bool| {
        let find = |name: &str| table.columns.iter().find(|column| plain(&column.name) == name && fits(column));
        names.iter().find_map(|name| find(name)).map(|column| column.name.clone())
    };
    let creation_time = first_named(&CREATION_TIMES, |column| column.is_time() || column.is_integer());
    Ok(Tenants {
        table: table.name.clone(),
        key: key_of(&schema, table)?.name.clone(),
        label: first_named(&LABELS, Column::is_string),
        fingerprint: creation_time.into_iter().collect(),
        ..Tenants::default()
    })
}

/// The primary key, or else the unique column that most foreign keys refer to.
fn key_of<'a>(schema: &Schema, table: &'a Relation) -> Result<&'a Column> {
    if let [key] = table.primary_key()[..] {
        return Ok(key);
    }
    let mut referrers: BTreeMap<&str, usize> = BTreeMap::new();
    for (_, target) in schema.keys_to(table).iter().flat_map(|key| &key.pairs) {
        *referrers.entry(&target.name).or_default() += 1;
    }
    let unique = table.columns.iter().rev().filter(|column| table.is_unique(&[&column.name]));
    unique.max_by_key(|column| referrers.get(column.name.as_str())).ok_or_else(|| {
        Fault::blocked(format!("{} has no single column with a unique index to name a tenant by", table.name))
    })
}

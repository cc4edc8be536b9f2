//! Which tables are certainly a tenant's: those with a tenant column, and those with a NOT NULL
//! key to such a table.

use std::collections::{BTreeMap, BTreeSet};

use super::names::{is_same_name, plain};
use super::{Column, Hints, Key, Link, Oid, Relation, RelationKind, Schema, rules_for};
use crate::domain::text::list;

/// Beyond this, a further parent would make each statement large for little more safety.
const MAX_PATHS: usize = 32;
/// Other tables use these names for other things.
const GENERIC: [&str; 6] = ["id", "parentid", "ownerid", "sourceid", "targetid", "objectid"];

/// `current_workspace_id` says where a row is, not whose.
const WHEREABOUTS: [&str; 8] = ["current", "last", "default", "active", "selected", "recent", "previous", "preferred"];

pub struct Owners<'a> {
    pub root: Option<Oid>,
    key: Option<&'a Column>,
    pub tenant_columns: BTreeSet<String>,
    /// What to propose for each owned table that has no rule yet, and why.
    pub links: BTreeMap<Oid, (Vec<Link>, String)>,
    /// Each owned table, with its number of paths to a tenant column.
    paths: BTreeMap<Oid, usize>,
    /// The tenant table's name, in the singular.
    stems: Vec<String>,
    /// Owned tables, by what a column that points at them may be called.
    by_plain_name: BTreeMap<String, &'a str>,
}

impl<'a> Owners<'a> {
    pub fn find(schema: &Schema<'a>, hints: &Hints) -> Self {
        let root = schema.tables.iter().copied().find(|table| hints.is_home && table.name == hints.tenants.table);
        let key = root.and_then(|root| root.column(&hints.tenants.key));
        let (tenant_columns, links) = (BTreeSet::new(), BTreeMap::new());
        let mut owners = Self {
            root: root.map(|root| root.oid),
            key,
            tenant_columns,
            links,
            stems: Vec::new(),
            by_plain_name: BTreeMap::new(),
            paths: root.iter().map(|root| (root.oid, 1)).collect(),
        };
        owners.name_tenant_columns(schema, hints, root);
        let mut open = Vec::new();
        for table in schema
            .tables
            .iter()
            .copied()
            .filter(|table| matches!(table.kind, RelationKind::Table | RelationKind::Partitioned))
        {
            match rules_for(hints.rules, &table.name).first().map(|name| &hints.rules[*name]) {
                _ if owners.root == Some(table.oid) => {}
                Some(rule) if rule.links.is_empty() => {}
                Some(_) => _ = owners.paths.insert(table.oid, 1),
                None => open.push(table),
            }
        }
        open.retain(|table| !owners.claim_by_column(schema, table));
        owners.claim_by_parents(schema, open);
        owners.name_owned_tables(schema);
        owners.back_up_weak_columns(schema);
        owners
    }

    /// A table's own name wins over the name of another table's primary key.
    fn name_owned_tables(&mut self, schema: &Schema<'a>) {
        for table in self.paths.keys().map(|oid| &schema.catalog[*oid]) {
            self.by_plain_name.insert(plain(&table.bare_name), &table.name);
            if let [key] = table.primary_key()[..]
                && !schema.has_foreign_key(table, key)
                && let Some(stem) = plain(&key.name).strip_suffix("id").filter(|stem| stem.len() > 2)
            {
                self.by_plain_name.entry(stem.to_owned()).or_insert(&table.name);
            }
        }
    }

    pub fn is_owned(&self, table: Oid) -> bool {
        self.paths.contains_key(&table)
    }

    fn name_tenant_columns(&mut self, schema: &Schema, hints: &Hints, root: Option<&Relation>) {
        let table = plain(hints.tenants.table.rsplit('.').next().unwrap_or_default());
        let singulars = [
            table.strip_suffix("ies").map(|stem| format!("{stem}y")),
            table.strip_suffix("es").map(String::from),
            table.strip_suffix('s').map(String::from),
            Some(table.clone()),
        ];
        let key = plain(&hints.tenants.key);
        self.stems = singulars.into_iter().flatten().collect();
        let mut usual: BTreeSet<String> = self.stems.iter().map(|stem| format!("{stem}_{key}")).collect();
        // A key called `instance_id` goes by that name everywhere.
        usual.extend(
            (key.ends_with("id") && key.len() > 4 && !GENERIC.contains(&key.as_str()))
                .then(|| hints.tenants.key.clone()),
        );

        let mut uses: BTreeMap<String, Vec<String>> = BTreeMap::new();
        let to_root = root.map_or(&[][..], |root| schema.keys_to(root)).iter().filter(|key| self.owns(key));
        to_root
            .filter_map(|key| self.direct(key))
            .for_each(|column| uses.entry(plain(&column.name)).or_default().push(column.name.clone()));
        let most = uses.values().map(Vec::len).max().unwrap_or(0);
        usual.extend(
            uses.into_iter()
                .filter(|(name, spellings)| spellings.len() == most && !GENERIC.contains(&name.as_str()))
                .flat_map(|(_, spellings)| spellings),
        );

        // A name that the existing rules keep using is usual too.
        let ruled = hints.rules.values().flat_map(|rule| &rule.links);
        let ruled: Vec<String> = ruled
            .filter_map(|link| if let Link::Column { column, .. } = link { Some(column.clone()) } else { None })
            .collect();
        usual.extend(
            ruled
                .iter()
                .filter(|name| {
                    ruled.iter().filter(|other| is_same_name(other, name)).count() * 2 >= ruled.len()
                        && !GENERIC.contains(&plain(name).as_str())
                })
                .cloned(),
        );

        let columns = schema.tables.iter().flat_map(|table| &table.columns).map(|column| &column.name);
        self.tenant_columns = columns
            .filter(|name| usual.iter().any(|usual| is_same_name(usual, name)) || hints.tenant_columns.contains(name))
            .cloned()
            .collect();
    }

    /// Whether a key makes its row the property of what it refers to.
    fn owns(&self, key: &Key) -> bool {
        let is_whereabouts = |name: &&str| {
            WHEREABOUTS.iter().any(|word| plain(name).starts_with(word)) && !self.tenant_columns.contains(*name)
        };
        key.is_required()
            && !key.keeps_child
            && key.parent.oid != key.child.oid
            && !(self.root == Some(key.parent.oid) && key.columns().iter().any(is_whereabouts))
    }

    /// A tenant column that may be NULL misses rows, and one of another type may hold something
    /// else. The table's parents then make up for the one, and expose the other.
    fn back_up_weak_columns(&mut self, schema: &Schema) {
        let mut sources: BTreeMap<Oid, Vec<Oid>> = BTreeMap::new();
        for (oid, (links, _)) in self.links.iter().filter(|(_, (links, _))| matches!(links[0], Link::Via { .. })) {
            let is_linked = |key: &&Key| {
                links.iter().any(|link| matches!(link, Link::Via { parent, .. } if *parent == key.parent.name))
            };
            sources.insert(
                *oid,
                schema.keys_from(&schema.catalog[*oid]).iter().filter(is_linked).map(|key| key.parent.oid).collect(),
            );
        }
        for table in &schema.tables {
            let Some(Link::Column { column, .. }) = self.links.get(&table.oid).map(|(links, _)| &links[0]) else {
                continue;
            };
            let is_strong =
                |column: &Column| column.not_null && self.key.is_none_or(|key| key.is_string() == column.is_string());
            if table.column(column).is_some_and(is_strong) {
                continue;
            }
            let keys =
                schema.keys_from(table).iter().filter(|key| self.owns(key) && self.links.contains_key(&key.parent.oid));
            let keys: Vec<&Key> = keys.filter(|key| !leads_to(&sources, key.parent.oid, table.oid)).take(2).collect();
            sources.insert(table.oid, keys.iter().map(|key| key.parent.oid).collect());
            if let Some((links, why)) = self.links.get_mut(&table.oid).filter(|_| !keys.is_empty()) {
                links.extend(keys.iter().map(|key| key.via()));
                *why = "a tenant column and a NOT NULL foreign key; a row on which they disagree blocks".to_owned();
            }
        }
    }

    /// The column of a foreign key that holds the tenant's key and nothing else.
    fn direct<'k>(&self, key: &Key<'k>) -> Option<&'k Column> {
        let [(column, target)] = key.pairs[..] else { return None };
        (self.root == Some(key.parent.oid) && self.key.is_some_and(|ours| ours.name == target.name)).then_some(column)
    }

    /// Why a column with a tenant column's name is none, if it is not.
    fn impostor(&self, schema: &Schema, table: &Relation, column: &Column) -> Option<String> {
        let mut keys = schema.keys_from(table).iter().filter(|key| key.columns() == [&column.name]);
        if keys.clone().any(|key| key.keeps_child) {
            return Some(format!(
                "{} is ON DELETE SET NULL or SET DEFAULT, so its rows may be meant to outlive the tenant: `keep` with \
                 `set_null`, or `column`",
                column.name
            ));
        }
        if keys.clone().any(|key| self.direct(key).is_some()) {
            return None;
        }
        // In another database, the tenant column may refer to a local copy of the tenant table.
        if let Some(key) = keys.find(|key| self.root.is_some() && !self.tenant_columns.contains(&key.pairs[0].1.name)) {
            return Some(format!(
                "{} refers to {}.{}, not to the tenant's key",
                column.name, key.parent.name, key.pairs[0].1.name
            ));
        }
        let fits = self.key.is_none_or(|key| {
            key.base_type == column.base_type || column.is_string() || (key.is_number() && column.is_number())
        });
        (!fits).then(|| format!("{} has the type {}, unlike the tenant's key", column.name, column.base_type))
    }

    fn claim_by_column(&mut self, schema: &Schema, table: &Relation) -> bool {
        let named = table.columns.iter().filter(|column| {
            self.tenant_columns.contains(&column.name) && self.impostor(schema, table, column).is_none()
        });
        let mut columns: Vec<&Column> = named.collect();
        let keyed = |column: &Column| {
            schema.keys_from(table).iter().any(|key| self.direct(key).is_some_and(|direct| direct.name == column.name))
        };
        if columns.is_empty() {
            columns = schema
                .keys_from(table)
                .iter()
                .filter(|key| self.owns(key))
                .filter_map(|key| self.direct(key))
                .collect();
        }
        let why = match columns[..] {
            [] => return false,
            [column] if keyed(column) => "a foreign key to the tenant",
            [_] => "named like a tenant column",
            _ => "a row that names two tenants blocks",
        };
        let why = if columns.iter().any(|column| column.not_null) {
            why.to_owned()
        } else {
            format!("{why}; rows with NULL there stay")
        };
        let links = columns
            .iter()
            .map(|column| Link::Column { column: column.name.clone(), filter: BTreeMap::new() })
            .collect();
        self.paths.insert(table.oid, columns.len());
        self.links.insert(table.oid, (links, why));
        true
    }

    /// A table names every parent that it must have, so that a row which joins two tenants is
    /// noticed. So it waits for those of its parents that are about to be owned, unless they wait for it.
    fn claim_by_parents(&mut self, schema: &Schema, mut open: Vec<&Relation>) {
        let owning =
            open.iter().map(|table| (table.oid, schema.keys_from(table).iter().filter(|key| self.owns(key)).collect()));
        let owning: BTreeMap<Oid, Vec<&Key>> = owning.collect();
        let required = |table: &Relation| owning[&table.oid].iter().copied();
        let candidates: BTreeSet<Oid> = open.iter().map(|table| table.oid).collect();
        let (mut coming, mut frontier) = (BTreeSet::new(), self.paths.keys().copied().collect::<Vec<Oid>>());
        while let Some(parent) = frontier.pop() {
            let children =
                schema.keys_to(&schema.catalog[parent]).iter().filter(|key| self.owns(key)).map(|key| key.child.oid);
            frontier.extend(children.filter(|child| candidates.contains(child) && coming.insert(*child)));
        }
        open.retain(|table| coming.contains(&table.oid));
        while !open.is_empty() {
            let can_start = |table: &Relation| required(table).any(|key| self.is_owned(key.parent.oid));
            let waits = |table: &Relation| {
                required(table).any(|key| coming.contains(&key.parent.oid) && !self.is_owned(key.parent.oid))
            };
            let mut ready: Vec<&Relation> =
                open.iter().copied().filter(|table| can_start(table) && !waits(table)).collect();
            if ready.is_empty() {
                ready.extend(open.iter().copied().find(|table| can_start(table)));
            }
            for table in ready {
                let mut keys: Vec<&Key> = required(table).filter(|key| self.is_owned(key.parent.oid)).collect();
                keys.sort_by_key(|key| self.paths[&key.parent.oid]);
                let mut paths = 0;
                keys.retain(|key| {
                    let more = self.paths[&key.parent.oid];
                    (paths == 0 || paths + more <= MAX_PATHS).then(|| paths += more).is_some()
                });
                let why = if keys.len() == 1 {
                    "a NOT NULL foreign key"
                } else {
                    "NOT NULL foreign keys; a row that joins two tenants blocks"
                };
                self.paths.insert(table.oid, paths);
                self.links.insert(table.oid, (keys.iter().map(|key| key.via()).collect(), why.to_owned()));
            }
            open.retain(|table| !self.is_owned(table.oid));
        }
    }

    /// What a person should know before keeping a table that the catalog does not tie to a tenant.
    pub fn hints(&self, schema: &Schema, table: &Relation) -> Vec<String> {
        let namesake = |column: &Column| {
            let stem = plain(&column.name).strip_suffix("id")?.to_owned();
            is_same_name(&column.name, &format!("{stem}_id")).then_some(())?;
            let names = [format!("{stem}s"), format!("{stem}es"), stem];
            let target = names.iter().find_map(|name| self.by_plain_name.get(name))?;
            Some(format!("{} may point at {target}", column.name))
        };
        let referrers: BTreeSet<&String> = schema
            .keys_to(table)
            .iter()
            .filter(|key| self.is_owned(key.child.oid))
            .map(|key| &key.child.name)
            .collect();
        let referred = (!referrers.is_empty()).then(|| format!("referred to by {}", list(referrers)));
        table
            .columns
            .iter()
            .filter(|column| !schema.has_foreign_key(table, column))
            .filter_map(namesake)
            .chain(referred)
            .collect()
    }

    /// Why a table that is not certainly a tenant's may be one all the same.
    pub fn doubt(&self, schema: &Schema, table: &Relation) -> Option<String> {
        let mut named = table.columns.iter().filter(|column| self.tenant_columns.contains(&column.name));
        if let Some(why) = named.find_map(|column| self.impostor(schema, table, column)) {
            return Some(why);
        }
        let to_owned: Vec<&Key> = schema.keys_from(table).iter().filter(|key| self.is_owned(key.parent.oid)).collect();
        if !to_owned.is_empty() {
            let links = to_owned.iter().map(|key| format!("{} ({})", key.parent.name, key.columns().join(", ")));
            return Some(match to_owned.iter().any(|key| key.is_required()) {
                true => format!("it points at {}, which may not own it: `via` it, or `referenced_by`", list(links)),
                false => format!("only a nullable link to {}: `via` it, or `keep` with `set_null`", list(links)),
            });
        }
        let is_alike = |column: &&Column| {
            let name = plain(&column.name);
            let mut endings = self.stems.iter().filter_map(|stem| name.strip_prefix(stem));
            let is_about_tenants = endings.any(|ending| ["", "ids", "uuid", "slug", "key"].contains(&ending));
            !schema.has_foreign_key(table, column)
                && (is_about_tenants || self.tenant_columns.iter().any(|usual| name.ends_with(&plain(usual))))
        };
        if let Some(column) = table.columns.iter().find(is_alike) {
            return Some(format!("{} may hold the tenant's key", column.name));
        }
        let one_to_one = schema
            .keys_to(table)
            .iter()
            .find(|key| self.is_owned(key.child.oid) && key.child.is_unique(&key.columns()));
        one_to_one.map(|key| format!("{} points at it one-to-one: `referenced_by`, or `keep`", key.child.name))
    }
}

fn leads_to(sources: &BTreeMap<Oid, Vec<Oid>>, from: Oid, target: Oid) -> bool {
    from == target || sources.get(&from).is_some_and(|next| next.iter().any(|next| leads_to(sources, *next, target)))
}

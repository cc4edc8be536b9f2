//! Finds the *owned* tables, whose rows certainly belong to tenants: those with a tenant column, and those with a NOT
//! NULL foreign key to an owned table. For the other tables, it says what a person should look at.

use std::collections::{BTreeMap, BTreeSet};

use super::names::{is_same_name, plain};
use super::{Column, Hints, Key, Link, Oid, Relation, Schema, rules_for};
use crate::domain::text::list;

/// The most paths to a tenant column that a further `via` may bring a table to. Each path is a subquery.
const MAX_PATHS: usize = 32;
/// Column names that are too common to mark a tenant column.
const GENERIC_NAMES: [&str; 6] = ["id", "parentid", "ownerid", "sourceid", "targetid", "objectid"];
/// A column such as `users.current_workspace_id` selects a tenant, and does not make the row that tenant's.
const SELECTOR_PREFIXES: [&str; 8] =
    ["current", "last", "default", "active", "selected", "recent", "previous", "preferred"];

#[derive(Default)]
pub struct Owners<'a> {
    pub tenant_table: Option<Oid>,
    tenant_key: Option<&'a Column>,
    pub tenant_columns: BTreeSet<String>,
    /// What to propose for each owned table that has no rule yet, and why.
    pub links: BTreeMap<Oid, (Vec<Link>, String)>,
    /// Each owned table, with its number of paths to a tenant column.
    paths: BTreeMap<Oid, usize>,
    /// The tenant table's name, and each singular that it may have.
    stems: Vec<String>,
    /// The names of owned tables, by the word that a column which points at them may have before `_id`.
    by_plain_name: BTreeMap<String, &'a str>,
}

impl<'a> Owners<'a> {
    pub fn find(schema: &Schema<'a>, hints: &Hints) -> Self {
        let tenant_table =
            schema.tables.iter().copied().find(|table| hints.is_control && table.name == hints.tenants.table);
        let mut owners = Self {
            tenant_table: tenant_table.map(|table| table.oid),
            tenant_key: tenant_table.and_then(|table| table.column(&hints.tenants.key)),
            paths: tenant_table.iter().map(|table| (table.oid, 1)).collect(),
            ..Self::default()
        };
        owners.find_tenant_columns(schema, hints, tenant_table);
        let mut undecided = Vec::new();
        for table in schema.ordinary_tables() {
            match rules_for(hints.rules, &table.name).first().map(|name| &hints.rules[*name]) {
                _ if owners.tenant_table == Some(table.oid) => {}
                Some(rule) if rule.links.is_empty() => {}
                Some(_) => _ = owners.paths.insert(table.oid, 1),
                None => undecided.push(table),
            }
        }
        undecided.retain(|table| !owners.claim_by_column(schema, table));
        owners.claim_by_parents(schema, undecided);
        owners.index_by_plain_name(schema);
        owners.add_via_to_unreliable_columns(schema);
        owners
    }

    /// Lists each owned table under its own name and that of its primary key. A table's own name wins a conflict.
    fn index_by_plain_name(&mut self, schema: &Schema<'a>) {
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

    /// Collects the names that a tenant column usually has in this schema, and then every spelling of them.
    fn find_tenant_columns(&mut self, schema: &Schema, hints: &Hints, tenant_table: Option<&Relation>) {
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
        // A key with a specific name, such as `instance_id`, has that name in other tables too.
        if key.ends_with("id") && key.len() > 4 && !is_generic(&key) {
            usual.insert(hints.tenants.key.clone());
        }

        // The commonest name among the foreign keys to the tenant table is usual.
        let mut uses: BTreeMap<String, Vec<String>> = BTreeMap::new();
        let keys = tenant_table.into_iter().flat_map(|table| schema.keys_to(table));
        for column in keys.filter(|key| self.implies_ownership(key)).filter_map(|key| self.tenant_column_of(key)) {
            uses.entry(plain(&column.name)).or_default().push(column.name.clone());
        }
        let most = uses.values().map(Vec::len).max().unwrap_or(0);
        uses.retain(|name, spellings| spellings.len() == most && !is_generic(name));
        usual.extend(uses.into_values().flatten());

        // So is a name that at least half of the existing `column` links use.
        let links = hints.rules.values().flat_map(|rule| &rule.links);
        let in_rules: Vec<&String> =
            links.filter_map(|link| if let Link::Column { column, .. } = link { Some(column) } else { None }).collect();
        for &name in &in_rules {
            let count = in_rules.iter().filter(|other| is_same_name(other, name)).count();
            if count * 2 >= in_rules.len() && !is_generic(name) {
                usual.insert(name.clone());
            }
        }

        let is_usual = |name: &str| usual.iter().any(|usual| is_same_name(usual, name));
        let names = schema.tables.iter().flat_map(|table| &table.columns).map(|column| &column.name);
        self.tenant_columns =
            names.filter(|name| is_usual(name) || hints.tenant_columns.contains(name)).cloned().collect();
    }

    /// Whether a foreign key shows that its child row belongs to its parent row.
    fn implies_ownership(&self, key: &Key) -> bool {
        let is_selector = |name: &&str| {
            SELECTOR_PREFIXES.iter().any(|word| plain(name).starts_with(word)) && !self.tenant_columns.contains(*name)
        };
        let selects_tenant = self.tenant_table == Some(key.parent.oid) && key.columns().iter().any(is_selector);
        key.is_required() && !key.keeps_child && key.parent.oid != key.child.oid && !selects_tenant
    }

    /// The table's foreign keys that imply ownership.
    fn owning_keys<'s, 'k>(&self, schema: &'s Schema<'k>, table: &Relation) -> Vec<&'s Key<'k>> {
        schema.keys_from(table).iter().filter(|key| self.implies_ownership(key)).collect()
    }

    /// Adds up to two `via` links to a table whose tenant column is unreliable. If the column may be NULL, they find
    /// the rows that it misses. If its type is unlike the tenant key's, it may hold something else, and a row then
    /// blocks.
    fn add_via_to_unreliable_columns(&mut self, schema: &Schema) {
        // The `via` parents of each table, by which a link that would make the rules circular is recognised.
        let mut parents: BTreeMap<Oid, Vec<Oid>> = BTreeMap::new();
        for (oid, (links, _)) in self.links.iter().filter(|(_, (links, _))| matches!(links[0], Link::Via { .. })) {
            let is_linked = |key: &&Key| {
                links.iter().any(|link| matches!(link, Link::Via { parent, .. } if *parent == key.parent.name))
            };
            let linked = schema.keys_from(&schema.catalog[*oid]).iter().filter(is_linked);
            parents.insert(*oid, linked.map(|key| key.parent.oid).collect());
        }
        for table in &schema.tables {
            let Some(Link::Column { column, .. }) = self.links.get(&table.oid).map(|(links, _)| &links[0]) else {
                continue;
            };
            let has_like_type =
                |column: &Column| self.tenant_key.is_none_or(|key| key.is_string() == column.is_string());
            if table.column(column).is_some_and(|column| column.not_null && has_like_type(column)) {
                continue;
            }
            let mut keys = self.owning_keys(schema, table);
            keys.retain(|key| {
                self.links.contains_key(&key.parent.oid) && !leads_to(&parents, key.parent.oid, table.oid)
            });
            keys.truncate(2);
            parents.insert(table.oid, keys.iter().map(|key| key.parent.oid).collect());
            if let Some((links, why)) = self.links.get_mut(&table.oid).filter(|_| !keys.is_empty()) {
                links.extend(keys.iter().map(|key| key.via()));
                *why = "a tenant column and a NOT NULL foreign key; a row on which they disagree blocks".to_owned();
            }
        }
    }

    /// The foreign key's column, if it has only one, and that refers to the tenant key.
    fn tenant_column_of<'k>(&self, key: &Key<'k>) -> Option<&'k Column> {
        let [(column, target)] = key.pairs[..] else { return None };
        let is_to_tenant_key = self.tenant_key.is_some_and(|tenant_key| tenant_key.name == target.name);
        (self.tenant_table == Some(key.parent.oid) && is_to_tenant_key).then_some(column)
    }

    /// The reason, if there is one, to doubt that a column which is named like a tenant column really is one.
    fn doubt_about_column(&self, schema: &Schema, table: &Relation, column: &Column) -> Option<String> {
        let name = &column.name;
        let mut keys = schema.keys_from(table).iter().filter(|key| key.columns() == [name]);
        if keys.clone().any(|key| key.keeps_child) {
            return Some(format!(
                "{name} is ON DELETE SET NULL or SET DEFAULT, so its rows may be meant to outlive the tenant: `keep` \
                 with `set_null`, or `column`"
            ));
        }
        if keys.clone().any(|key| self.tenant_column_of(key).is_some()) {
            return None;
        }
        // In another database, the tenant column may refer to a local copy of the tenant table.
        if self.tenant_table.is_some()
            && let Some(key) = keys.find(|key| !self.tenant_columns.contains(&key.pairs[0].1.name))
        {
            let (parent, target) = (&key.parent.name, &key.pairs[0].1.name);
            return Some(format!("{name} refers to {parent}.{target}, not to the tenant's key"));
        }
        let fits = self.tenant_key.is_none_or(|key| {
            key.base_type == column.base_type || column.is_string() || (key.is_number() && column.is_number())
        });
        (!fits).then(|| format!("{name} has the type {}, unlike the tenant's key", column.base_type))
    }

    /// Proposes a `column` link for each of the table's tenant columns, and returns whether it has any.
    fn claim_by_column(&mut self, schema: &Schema, table: &Relation) -> bool {
        let named = table.columns.iter().filter(|column| self.tenant_columns.contains(&column.name));
        let mut columns: Vec<&Column> =
            named.filter(|column| self.doubt_about_column(schema, table, column).is_none()).collect();
        if columns.is_empty() {
            columns =
                self.owning_keys(schema, table).into_iter().filter_map(|key| self.tenant_column_of(key)).collect();
        }
        let refers_to_tenant = |column: &Column| {
            let mut referring = schema.keys_from(table).iter().filter_map(|key| self.tenant_column_of(key));
            referring.any(|other| other.name == column.name)
        };
        let why = match columns[..] {
            [] => return false,
            [column] if refers_to_tenant(column) => "a foreign key to the tenant",
            [_] => "named like a tenant column",
            _ => "a row that names two tenants blocks",
        };
        let caveat = if columns.iter().any(|column| column.not_null) { "" } else { "; rows with NULL there stay" };
        let link = |column: &Column| Link::Column { column: column.name.clone(), filter: BTreeMap::new() };
        self.paths.insert(table.oid, columns.len());
        self.links.insert(table.oid, (columns.into_iter().map(link).collect(), format!("{why}{caveat}")));
        true
    }

    /// Proposes `via` links for the tables that lead to an owned table through foreign keys that imply ownership.
    ///
    /// A table gets a link to each such parent, so that a row which joins two tenants is noticed. So parents are
    /// decided before their children. In a cycle, the first table that has an owned parent is decided first.
    fn claim_by_parents(&mut self, schema: &Schema, mut undecided: Vec<&Relation>) {
        let keys: BTreeMap<Oid, Vec<&Key>> =
            undecided.iter().map(|table| (table.oid, self.owning_keys(schema, table))).collect();
        let mut reachable = BTreeSet::new();
        let mut frontier: Vec<Oid> = self.paths.keys().copied().collect();
        while let Some(parent) = frontier.pop() {
            let inbound = schema.keys_to(&schema.catalog[parent]).iter().filter(|key| self.implies_ownership(key));
            let children = inbound.map(|key| key.child.oid);
            frontier.extend(children.filter(|child| keys.contains_key(child) && reachable.insert(*child)));
        }
        undecided.retain(|table| reachable.contains(&table.oid));
        while !undecided.is_empty() {
            let parents = |table: &Relation| keys[&table.oid].iter().map(|key| key.parent.oid);
            let has_owned_parent = |table: &&Relation| parents(table).any(|parent| self.is_owned(parent));
            let is_undecided = |parent: Oid| reachable.contains(&parent) && !self.is_owned(parent);
            let candidates = undecided.iter().copied().filter(has_owned_parent);
            let mut ready: Vec<&Relation> =
                candidates.clone().filter(|table| !parents(table).any(is_undecided)).collect();
            if ready.is_empty() {
                ready.extend(candidates.take(1));
            }
            for table in ready {
                self.link_to_owned_parents(table, keys[&table.oid].clone());
            }
            undecided.retain(|table| !self.is_owned(table.oid));
        }
    }

    /// Proposes a `via` for those of `keys` whose parent is owned: always one, and more as far as `MAX_PATHS` allows.
    fn link_to_owned_parents(&mut self, table: &Relation, mut keys: Vec<&Key>) {
        keys.retain(|key| self.is_owned(key.parent.oid));
        keys.sort_by_key(|key| self.paths[&key.parent.oid]);
        let mut links = Vec::new();
        let mut paths = 0;
        for key in keys {
            let more = self.paths[&key.parent.oid];
            if paths == 0 || paths + more <= MAX_PATHS {
                paths += more;
                links.push(key.via());
            }
        }
        let why = match links.len() {
            1 => "a NOT NULL foreign key",
            _ => "NOT NULL foreign keys; a row that joins two tenants blocks",
        };
        self.paths.insert(table.oid, paths);
        self.links.insert(table.oid, (links, why.to_owned()));
    }

    /// What a person should know before keeping a table that the catalog does not tie to a tenant.
    pub fn possible_links(&self, schema: &Schema, table: &Relation) -> Vec<String> {
        let guess_target = |column: &Column| {
            let stem = plain(&column.name).strip_suffix("id")?.to_owned();
            if !is_same_name(&column.name, &format!("{stem}_id")) {
                return None;
            }
            let names = [format!("{stem}s"), format!("{stem}es"), stem];
            let target = names.iter().find_map(|name| self.by_plain_name.get(name))?;
            Some(format!("{} may point at {target}", column.name))
        };
        let from_owned = schema.keys_to(table).iter().filter(|key| self.is_owned(key.child.oid));
        let referrers: BTreeSet<&String> = from_owned.map(|key| &key.child.name).collect();
        let referred = (!referrers.is_empty()).then(|| format!("referred to by {}", list(referrers)));
        let without_foreign_key = table.columns.iter().filter(|column| !schema.has_foreign_key(table, column));
        without_foreign_key.filter_map(guess_target).chain(referred).collect()
    }

    /// The reason, if there is one, to suspect that a table which is not owned has tenant data all the same.
    pub fn doubt(&self, schema: &Schema, table: &Relation) -> Option<String> {
        let mut named = table.columns.iter().filter(|column| self.tenant_columns.contains(&column.name));
        if let Some(why) = named.find_map(|column| self.doubt_about_column(schema, table, column)) {
            return Some(why);
        }
        let to_owned: Vec<&Key> = schema.keys_from(table).iter().filter(|key| self.is_owned(key.parent.oid)).collect();
        let links = list(to_owned.iter().map(|key| format!("{} ({})", key.parent.name, key.columns().join(", "))));
        if to_owned.iter().any(|key| key.is_required()) {
            return Some(format!("it points at {links}, which may not own it: `via` it, or `referenced_by`"));
        } else if !to_owned.is_empty() {
            return Some(format!("only a nullable link to {links}: `via` it, or `keep` with `set_null`"));
        }
        let resembles_tenant_column = |column: &&Column| {
            let name = plain(&column.name);
            let mut endings = self.stems.iter().filter_map(|stem| name.strip_prefix(stem));
            let is_about_tenants = endings.any(|ending| ["", "ids", "uuid", "slug", "key"].contains(&ending));
            !schema.has_foreign_key(table, column)
                && (is_about_tenants || self.tenant_columns.iter().any(|usual| name.ends_with(&plain(usual))))
        };
        if let Some(column) = table.columns.iter().find(resembles_tenant_column) {
            return Some(format!("{} may hold the tenant's key", column.name));
        }
        let mut inbound = schema.keys_to(table).iter();
        let one_to_one = inbound.find(|key| self.is_owned(key.child.oid) && key.child.is_unique(&key.columns()))?;
        Some(format!("{} points at it one-to-one: `referenced_by`, or `keep`", one_to_one.child.name))
    }
}

fn is_generic(column_name: &str) -> bool {
    GENERIC_NAMES.contains(&plain(column_name).as_str())
}

fn leads_to(parents: &BTreeMap<Oid, Vec<Oid>>, from: Oid, target: Oid) -> bool {
    from == target || parents.get(&from).into_iter().flatten().any(|parent| leads_to(parents, *parent, target))
}

//! Proposes a rule for each table, with its reason, for the command `init`. What the catalog does not make certain is
//! marked for review.

mod names;
mod owners;
mod tenant_table;

use std::collections::{BTreeMap, BTreeSet};

use self::owners::Owners;
pub use self::tenant_table::describe_tenants;
use crate::config::draft::{Suggestion, Verdict};
use crate::config::{Link, Rule, Tenants};
use crate::database::catalog::{A_FUNCTION, Catalog, Column, ForeignKey, Oid, Relation, RelationKind};
use crate::domain::text::list;
use crate::participants::postgres::ownership::rules_for;

/// What the command line and the existing configuration tell `init`.
pub struct Hints<'a> {
    pub tenants: &'a Tenants,
    /// Whether the tenant table is in this database.
    pub is_control: bool,
    pub tenant_columns: &'a [String],
    pub keep_unrelated: bool,
    /// The existing rules. Their tables get no proposal.
    pub rules: &'a BTreeMap<String, Rule>,
}

/// The catalog's tables and foreign keys, with each partition treated as part of its partitioned table.
struct Schema<'a> {
    catalog: &'a Catalog,
    tables: Vec<&'a Relation>,
    outbound: BTreeMap<Oid, Vec<Key<'a>>>,
    inbound: BTreeMap<Oid, Vec<Key<'a>>>,
}

/// A foreign key between two tables of a [`Schema`].
#[derive(Clone)]
struct Key<'a> {
    child: &'a Relation,
    parent: &'a Relation,
    pairs: Vec<(&'a Column, &'a Column)>,
    /// ON DELETE SET NULL or SET DEFAULT.
    keeps_child: bool,
}

impl Key<'_> {
    fn is_required(&self) -> bool {
        self.pairs.iter().all(|(column, _)| column.not_null)
    }

    fn via(&self) -> Link {
        let on = self.pairs.iter().map(|(from, to)| (from.name.clone(), to.name.clone())).collect();
        Link::Via { parent: self.parent.name.clone(), on, filter: BTreeMap::new() }
    }

    fn columns(&self) -> Vec<&str> {
        self.pairs.iter().map(|(column, _)| column.name.as_str()).collect()
    }
}

impl<'a> Schema<'a> {
    fn new(catalog: &'a Catalog) -> Self {
        let mut tables: Vec<&Relation> = catalog.relations.values().filter(|table| !is_partition(table)).collect();
        tables.retain(|table| table.kind != RelationKind::View && !table.from_extension);
        tables.sort_by_key(|table| &table.name);
        let mut schema = Self { catalog, tables, outbound: BTreeMap::new(), inbound: BTreeMap::new() };
        for key in &catalog.foreign_keys {
            schema.add(key);
        }
        schema
    }

    fn add(&mut self, key: &'a ForeignKey) {
        let key = Key {
            child: self.whole_table(key.child),
            parent: self.whole_table(key.parent),
            pairs: self.catalog.pairs(key),
            keeps_child: key.keeps_child,
        };
        let known = self.outbound.entry(key.child.oid).or_default();
        if !known.iter().any(|other| other.parent.oid == key.parent.oid && other.columns() == key.columns()) {
            known.push(key.clone());
            self.inbound.entry(key.parent.oid).or_default().push(key);
        }
    }

    /// The table of which this relation is a partition, or else the relation itself.
    fn whole_table(&self, oid: Oid) -> &'a Relation {
        self.catalog.lineage(oid).find(|relation| !is_partition(relation)).unwrap_or(&self.catalog[oid])
    }

    /// The tables, without foreign tables and materialized views.
    fn ordinary_tables(&self) -> impl Iterator<Item = &'a Relation> {
        self.tables
            .iter()
            .copied()
            .filter(|table| matches!(table.kind, RelationKind::Table | RelationKind::Partitioned))
    }

    fn keys_from(&self, table: &Relation) -> &[Key<'a>] {
        self.outbound.get(&table.oid).map_or(&[], Vec::as_slice)
    }

    fn has_foreign_key(&self, table: &Relation, column: &Column) -> bool {
        self.keys_from(table).iter().any(|key| key.columns().contains(&column.name.as_str()))
    }

    fn keys_to(&self, table: &Relation) -> &[Key<'a>] {
        self.inbound.get(&table.oid).map_or(&[], Vec::as_slice)
    }
}

/// TimescaleDB's chunks count as partitions.
fn is_partition(relation: &Relation) -> bool {
    relation.is_partition || relation.is_chunk
}

/// Returns a suggestion for each table and materialized view that needs a rule, and the names of the tenant columns.
pub fn suggest(catalog: &Catalog, hints: &Hints) -> (Vec<Suggestion>, BTreeSet<String>) {
    let schema = Schema::new(catalog);
    let owners = Owners::find(&schema, hints);
    let lacks_rule =
        |table: &&&Relation| rules_for(hints.rules, &table.name).is_empty() && owners.tenant_table != Some(table.oid);
    let (views, tables): (Vec<&Relation>, Vec<&Relation>) =
        schema.tables.iter().filter(lacks_rule).partition(|table| table.kind == RelationKind::Materialized);
    let mut suggestions: Vec<Suggestion> =
        tables.into_iter().filter_map(|table| for_table(&schema, &owners, hints, table)).collect();
    let for_review: BTreeSet<String> =
        suggestions.iter().filter(|s| matches!(s.verdict, Verdict::Review(_))).map(|s| s.table.clone()).collect();
    suggestions.extend(views.into_iter().map(|view| for_view(&schema, &owners, &for_review, view)));
    (suggestions, owners.tenant_columns)
}

/// None for a table that inherits from another, and can follow that table's rule.
fn for_table(schema: &Schema, owners: &Owners, hints: &Hints, table: &Relation) -> Option<Suggestion> {
    if schema.catalog.lineage(table.oid).skip(1).any(|ancestor| owners.is_owned(ancestor.oid)) {
        return None;
    }
    let json: Vec<&String> =
        table.columns.iter().filter(|c| c.base_type.starts_with("json")).map(|c| &c.name).collect();
    let json_note = (!json.is_empty()).then(|| format!("look at its JSON: {}", list(&json)));
    let mut notes = Vec::new();
    let verdict = if table.kind == RelationKind::Foreign {
        Verdict::Review("a foreign table: keep it here, and purge it in its own database".into())
    } else if let Some((links, why)) = owners.links.get(&table.oid) {
        notes.push(why.clone());
        notes.extend(cautions(schema, table));
        Verdict::Purge(links.clone())
    } else if let Some(doubt) = owners.doubt(schema, table) {
        notes.extend(json_note);
        Verdict::Review(doubt)
    } else if !table.parents.is_empty() {
        return None;
    } else {
        notes.extend(json_note.into_iter().chain(polymorphic_link(table)).chain(owners.possible_links(schema, table)));
        let why = "no tenant column and no reference to tenant data".to_owned();
        if hints.keep_unrelated { Verdict::Keep(why) } else { Verdict::Review(why) }
    };
    Some(Suggestion { table: table.name.clone(), verdict, comment: notes.join("; "), has_json: !json.is_empty() })
}

fn cautions(schema: &Schema, table: &Relation) -> Vec<String> {
    let family = [table].into_iter().chain(table.children.iter().map(|child| &schema.catalog[*child]));
    let triggers: BTreeSet<&String> =
        family.flat_map(|relation| &relation.triggers).filter(|t| t.on_delete).map(|t| &t.name).collect();
    let large: Vec<&String> =
        table.columns.iter().filter(|column| column.holds_large_objects()).map(|column| &column.name).collect();
    let cautions = [
        (!triggers.is_empty()).then(|| format!("its delete triggers will run: {}", list(&triggers))),
        (!large.is_empty()).then(|| format!("the large objects in {} go with it", list(&large))),
        table.has_row_security.then(|| "row security applies to this role, which blocks until you decide".to_owned()),
    ];
    cautions.into_iter().flatten().collect()
}

/// A note on a pair of columns, a type and an id, by which Rails and Django refer to any table without a foreign key.
fn polymorphic_link(table: &Relation) -> Option<String> {
    let pair = table.columns.iter().find_map(|column| match column.name.as_str() {
        "content_type_id" => Some((column, table.column("object_id")?)),
        name => Some((column, table.column(&format!("{}_id", name.strip_suffix("_type")?))?)),
    });
    pair.map(|(kind, id)| format!("{} and {} may point at tenant data", kind.name, id.name))
}

fn for_view(schema: &Schema, owners: &Owners, for_review: &BTreeSet<String>, view: &Relation) -> Suggestion {
    let reads = schema.catalog.reads(view.oid);
    let tables =
        || reads.iter().filter(|oid| schema.catalog.relations.contains_key(oid)).map(|oid| schema.whole_table(*oid));
    let mut comment = String::new();
    let verdict = if let Some(table) = tables().find(|table| owners.is_owned(table.oid)) {
        comment = format!("a materialized view over {}", table.name);
        Verdict::Refresh
    } else if let Some(table) = tables().find(|table| for_review.contains(&table.name)) {
        Verdict::Review(format!("a materialized view over {}: refresh it if that is purged", table.name))
    } else if reads.contains(&A_FUNCTION) {
        Verdict::Review("a materialized view that calls a function, which may read tenant data".into())
    } else {
        Verdict::Keep("a materialized view over shared data".into())
    };
    Suggestion { table: view.name.clone(), verdict, comment, has_json: false }
}

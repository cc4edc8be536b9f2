//! What `init` proposes. It decides only what the catalog makes certain, and says why.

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

pub struct Hints<'a> {
    pub tenants: &'a Tenants,
    /// Whether the tenant table is in this database.
    pub is_home: bool,
    pub tenant_columns: &'a [String],
    pub keep_unrelated: bool,
    /// Decided already, and not proposed again.
    pub rules: &'a BTreeMap<String, Rule>,
}

/// The catalog with each partition folded into its parent.
struct Schema<'a> {
    catalog: &'a Catalog,
    tables: Vec<&'a Relation>,
    outbound: BTreeMap<Oid, Vec<Key<'a>>>,
    inbound: BTreeMap<Oid, Vec<Key<'a>>>,
}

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
        let mut tables: Vec<&Relation> = catalog
            .relations
            .values()
            .filter(|r| !r.is_partition && !r.is_chunk && r.kind != RelationKind::View && !r.from_extension)
            .collect();
        tables.sort_by_key(|table| &table.name);
        let mut schema = Self { catalog, tables, outbound: BTreeMap::new(), inbound: BTreeMap::new() };
        for key in &catalog.foreign_keys {
            schema.add(key);
        }
        schema
    }

    fn add(&mut self, key: &'a ForeignKey) {
        let key = Key {
            child: self.head(key.child),
            parent: self.head(key.parent),
            pairs: self.catalog.pairs(key),
            keeps_child: key.keeps_child,
        };
        let known = self.outbound.entry(key.child.oid).or_default();
        if !known.iter().any(|other| other.parent.oid == key.parent.oid && other.columns() == key.columns()) {
            known.push(key.clone());
            self.inbound.entry(key.parent.oid).or_default().push(key);
        }
    }

    fn head(&self, oid: Oid) -> &'a Relation {
        self.catalog
            .lineage(oid)
            .find(|relation| !relation.is_partition && !relation.is_chunk)
            .unwrap_or(&self.catalog[oid])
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

/// Also returns the names that were taken for tenant columns.
pub fn suggest(catalog: &Catalog, hints: &Hints) -> (Vec<Suggestion>, BTreeSet<String>) {
    let schema = Schema::new(catalog);
    let owners = Owners::find(&schema, hints);
    let is_open = |table: &&&Relation| rules_for(hints.rules, &table.name).is_empty() && owners.root != Some(table.oid);
    let (views, tables): (Vec<&Relation>, Vec<&Relation>) =
        schema.tables.iter().filter(is_open).partition(|table| table.kind == RelationKind::Materialized);
    let mut suggestions: Vec<Suggestion> =
        tables.into_iter().filter_map(|table| for_table(&schema, &owners, hints, table)).collect();
    let unclear: BTreeSet<String> =
        suggestions.iter().filter(|s| matches!(s.verdict, Verdict::Review(_))).map(|s| s.table.clone()).collect();
    suggestions.extend(views.into_iter().map(|view| for_view(&schema, &owners, &unclear, view)));
    (suggestions, owners.tenant_columns)
}

fn for_table(schema: &Schema, owners: &Owners, hints: &Hints, table: &Relation) -> Option<Suggestion> {
    let json: Vec<&str> =
        table.columns.iter().filter(|c| c.base_type.starts_with("json")).map(|c| c.name.as_str()).collect();
    let suggestion = |verdict, comment: String| Suggestion {
        table: table.name.clone(),
        verdict,
        comment,
        has_json: !json.is_empty(),
    };
    let mut ancestors = schema.catalog.lineage(table.oid).skip(1).peekable();
    let inherits = ancestors.peek().is_some();
    if ancestors.any(|ancestor| owners.is_owned(ancestor.oid)) {
        return None;
    }
    if table.kind == RelationKind::Foreign {
        return Some(suggestion(
            Verdict::Review("a foreign table: keep it here, and purge it in its own database".into()),
            String::new(),
        ));
    }
    if let Some((links, why)) = owners.links.get(&table.oid) {
        let comment = [why.clone()].into_iter().chain(cautions(schema, table)).collect::<Vec<_>>().join("; ");
        return Some(suggestion(Verdict::Purge(links.clone()), comment));
    }
    let comment = if json.is_empty() { String::new() } else { format!("look at its JSON: {}", list(&json)) };
    match owners.doubt(schema, table) {
        Some(doubt) => Some(suggestion(Verdict::Review(doubt), comment)),
        None if inherits => None,
        None => {
            let why = "no tenant column and no reference to tenant data".to_owned();
            let comment = [comment]
                .into_iter()
                .chain(polymorphic_link(table))
                .chain(owners.hints(schema, table))
                .filter(|part| !part.is_empty())
                .collect::<Vec<_>>()
                .join("; ");
            Some(suggestion(if hints.keep_unrelated { Verdict::Keep(why) } else { Verdict::Review(why) }, comment))
        }
    }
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

/// Rails and Django link to rows of any table by a type and an id, with no foreign key.
fn polymorphic_link(table: &Relation) -> Option<String> {
    let pair = table.columns.iter().find_map(|column| match column.name.as_str() {
        "content_type_id" => Some((column, table.column("object_id")?)),
        name => Some((column, table.column(&format!("{}_id", name.strip_suffix("_type")?))?)),
    });
    pair.map(|(kind, id)| format!("{} and {} may point at tenant data", kind.name, id.name))
}

fn for_view(schema: &Schema, owners: &Owners, unclear: &BTreeSet<String>, view: &Relation) -> Suggestion {
    let reads = schema.catalog.reads(view.oid);
    let tables = || reads.iter().filter(|oid| schema.catalog.relations.contains_key(oid)).map(|oid| schema.head(*oid));
    let (verdict, comment) = if let Some(table) = tables().find(|table| owners.is_owned(table.oid)) {
        (Verdict::Refresh, format!("a materialized view over {}", table.name))
    } else if let Some(table) = tables().find(|table| unclear.contains(&table.name)) {
        (
            Verdict::Review(format!("a materialized view over {}: refresh it if that is purged", table.name)),
            String::new(),
        )
    } else if reads.contains(&A_FUNCTION) {
        (Verdict::Review("a materialized view that calls a function, which may read tenant data".into()), String::new())
    } else {
        (Verdict::Keep("a materialized view over shared data".into()), String::new())
    };
    Suggestion { table: view.name.clone(), verdict, comment, has_json: false }
}

//! Finds what points at tenant data, and which columns of those references the purge may set to NULL.

use super::{Claim, ColumnPair, KeyConstraint, Model, Reference, ReferenceId, TableId};
use crate::config::{Columns, Filter, Objects, Tenants};
use crate::database::catalog::{Column, RelationKind};
use crate::database::tokens::Names;
use crate::participants::FindingKind;
use crate::participants::postgres::problems::Problems;

pub fn add_foreign_keys(model: &mut Model) {
    for position in 0..model.catalog.foreign_keys.len() {
        let key = &model.catalog.foreign_keys[position];
        let (child, parent) = (model.table_of[&key.child], model.table_of[&key.parent]);
        if !model.is_purged(parent) {
            continue;
        }
        let columns = model.catalog.pairs(key).into_iter().zip(&key.operators);
        let pairs = columns.map(|((child, parent), operator)| ColumnPair {
            child: child.clone(),
            parent: parent.clone(),
            operator: Some(operator.clone()),
        });
        let covers_all_children = model.tables[child].oid == key.child
            && (model.catalog[key.child].kind == RelationKind::Partitioned || model.tables[child].leaves.len() == 1);
        let foreign_key = Some(KeyConstraint {
            child: key.child,
            parent: key.parent,
            changes_children: key.changes_children,
            match_full: key.match_full,
            enforced: covers_all_children && key.validated,
        });
        let name = key.name.clone();
        add(model, Reference { name, child, parent, foreign_key, pairs: pairs.collect(), ..Reference::default() });
    }
}

pub fn add_declared_link(
    model: &mut Model,
    child: TableId,
    parent: TableId,
    pairs: Vec<ColumnPair>,
    filter: Filter,
) -> ReferenceId {
    let link = Reference { child, parent, pairs, filter, ..Reference::default() };
    let name = format!("{}({})", model.name(child), link.child_columns().join(", "));
    add(model, Reference { name, ..link })
}

fn add(model: &mut Model, reference: Reference) -> ReferenceId {
    let id = model.references.len();
    model.tables[reference.child].outbound.push(id);
    model.tables[reference.parent].inbound.push(id);
    model.references.push(Reference { id, ..reference });
    id
}

pub fn column_names(pairs: &[ColumnPair]) -> Columns {
    pairs.iter().map(|pair| (pair.child.name.clone(), pair.parent.name.clone())).collect()
}

/// Works out which columns may be set to NULL, and which references stay within a tenant. All claims must be known.
pub fn apply_rules(model: &mut Model, tenants: Option<&Tenants>, problems: &mut Problems) {
    let changes = ColumnChanges::new(model, tenants);
    for table in 0..model.tables.len() {
        for column in model.tables[table].rule.set_null.clone() {
            if let Err(problem) = allow_set_null(model, &changes, table, &column, tenants) {
                problems.add_wrong_rule(&model.tables[table], &problem);
            }
        }
    }
    for id in 0..model.tables.len() {
        let columns =
            model.tables[id].rule.objects.iter().filter_map(|objects| model.relation(id).column(&objects.key));
        let clearable = columns.filter(|column| !column.has_check && changes.may_clear(model, id, column).is_ok());
        model.tables[id].clearable_object_keys = clearable.map(|column| column.name.clone()).collect();
        require_visible_object_keys(model, id, problems);
    }
    for id in 0..model.references.len() {
        model.references[id].stays_within_tenant = stays_within_tenant(model, &model.references[id]);
        model.references[id].clearable_columns = clearable_columns(model, &changes, &model.references[id]);
        require_visible_referrers(model, &model.references[id], problems);
    }
}

/// Says whether a column may be changed. An `Err` gives the reason against it, as a clause that follows "because".
pub struct ColumnChanges {
    /// The names that each `match` of any table uses.
    matches: Vec<Names>,
    fingerprint: Vec<String>,
}

impl ColumnChanges {
    pub fn new(model: &Model, tenants: Option<&Tenants>) -> Self {
        let conditions = model.tables.iter().flat_map(|table| table.match_conditions());
        let fingerprint = tenants.map(|tenants| tenants.fingerprint.clone()).unwrap_or_default();
        Self { matches: conditions.map(|sql| Names::in_sql(sql)).collect(), fingerprint }
    }

    fn may_clear(&self, model: &Model, table: TableId, column: &Column) -> Result<(), &'static str> {
        let mut copies = model.relations(table).filter_map(|relation| relation.column(&column.name));
        if copies.any(|column| column.not_null || column.generated) {
            return Err("that column is NOT NULL or generated");
        }
        self.may_change(model, table, &column.name, &model.tables[table].claims)
    }

    /// Refuses a column that the fingerprint, these `claims` or another table's rule uses, or that other rows refer to.
    pub fn may_change(&self, model: &Model, table: TableId, name: &str, claims: &[Claim]) -> Result<(), &'static str> {
        let finds_own_tenant = claims.iter().any(|claim| match claim {
            Claim::Column { filter, .. } | Claim::Via(_, filter) => {
                model.lookup_columns(claim).contains(&name) || filter.contains_key(name)
            }
            Claim::Match(sql) => Names::in_sql(sql).may_read_column(name),
            Claim::Orphan(_) | Claim::ReferencedBy(_) | Claim::WasReferencedBy(_) => false,
        });
        let claims_its_parent = model.outbound(table).filter(|to| to.child_columns().contains(&name)).any(|to| {
            model.tables[to.parent].claims.iter().any(|claim| matches!(claim, Claim::ReferencedBy(id) if *id == to.id))
        });
        let table_name = &model.relation(table).bare_name;
        let is_read_by_a_match =
            self.matches.iter().any(|sql| sql.may_read_column(name) && sql.may_read_table(table_name));
        if model.is_tenant_table(table) && self.fingerprint.iter().any(|column| column == name) {
            Err("that column is part of the fingerprint, by which a restored tenant is recognised")
        } else if finds_own_tenant {
            Err("the rule uses that column to find the row's tenant")
        } else if claims_its_parent || is_read_by_a_match {
            Err("another table's rule uses that column to find the tenant's rows")
        } else if is_referred_to(model, table, name) {
            Err("other rows refer to that column")
        } else {
            Ok(())
        }
    }
}

fn is_referred_to(model: &Model, table: TableId, column: &str) -> bool {
    if model.is_purged(table) {
        return model.inbound(table).any(|reference| reference.parent_columns().contains(&column));
    }
    let keys = model.catalog.foreign_keys.iter().filter(|key| model.table_of[&key.parent] == table);
    keys.flat_map(|key| model.catalog.pairs(key)).any(|(_, parent)| parent.name == column)
}

fn allow_set_null(
    model: &mut Model,
    changes: &ColumnChanges,
    table: TableId,
    name: &str,
    tenants: Option<&Tenants>,
) -> Result<(), String> {
    let column = model.column(table, name)?;
    changes.may_clear(model, table, &column).map_err(|why| format!("`set_null` cannot clear {name}, because {why}"))?;
    let mut ids: Vec<_> =
        model.outbound(table).filter(|to| to.child_columns().contains(&name)).map(|to| to.id).collect();
    if ids.is_empty() {
        // Without a foreign key, only the column's name can say that it holds the tenant key.
        let plain = |name: &str| name.to_lowercase().replace('_', "");
        let is_named_like = |other: &Column| plain(&other.name) != "id" && plain(name).ends_with(&plain(&other.name));
        let is_similar = |claim: &Claim| matches!(claim, Claim::Column { column, .. } if is_named_like(column));
        let mut claims = model.tables.iter().flat_map(|table| &table.claims);
        let holds_tenant_key = claims.any(is_similar) && !model.is_in_foreign_key(table, name);
        let Some((tenant_table, tenants)) = model.tenant_table.zip(tenants).filter(|_| holds_tenant_key) else {
            return Err(format!(
                "`set_null` names {name}, but no foreign key says which tenant data it refers to; add one, NOT VALID if need be"
            ));
        };
        let pair = ColumnPair { child: column, parent: model.column(tenant_table, &tenants.key)?, operator: None };
        ids.push(add_declared_link(model, table, tenant_table, vec![pair], Filter::new()));
    }
    for id in ids {
        model.references[id].set_null.push(name.to_owned());
    }
    Ok(())
}

fn clearable_columns(model: &Model, changes: &ColumnChanges, reference: &Reference) -> Vec<String> {
    let table = &model.tables[reference.child];
    let is_clearable = |column: &&Column| {
        changes.may_clear(model, table.id, column).is_ok()
            && !table.rule.objects.iter().any(|objects| helps_name_objects(objects, &column.name))
    };
    let clearable = reference.pairs.iter().map(|pair| &pair.child).filter(is_clearable);
    let clearable: Vec<String> = clearable.map(|column| column.name.clone()).collect();
    // An update moves a row, and a rescan could not find it again once the tables that its `match` reads are empty.
    let is_found_only_once = !model.tables_read_by_match(table.id).is_empty();
    let needs_all_cleared = reference.foreign_key.is_some_and(|key| key.match_full);
    if is_found_only_once || (needs_all_cleared && clearable.len() < reference.pairs.len()) {
        return Vec::new();
    }
    clearable
}

fn helps_name_objects(objects: &Objects, column: &str) -> bool {
    objects.key == column
        || objects.filter.contains_key(column)
        || objects.condition.iter().chain([&objects.key]).any(|sql| Names::in_sql(sql).may_read_column(column))
}

fn stays_within_tenant(model: &Model, reference: &Reference) -> bool {
    let columns = column_names(&reference.pairs);
    let implies_same_tenant = |claim: &Claim| match (claim, &model.tables[reference.parent].claims[..]) {
        (Claim::Via(id, filter), _) => {
            let via = &model.references[*id];
            via.parent == reference.parent && *filter == reference.filter && column_names(&via.pairs) == columns
        }
        // The reference includes the tenant columns of both tables.
        (Claim::Column { column, filter, .. }, [Claim::Column { column: target, .. }]) => {
            filter.is_empty() && columns.get(&column.name) == Some(&target.name) && column.base_type == target.base_type
        }
        _ => false,
    };
    reference.closes_rule_cycle || model.tables[reference.child].claims.iter().any(implies_same_tenant)
}

/// An object stays if any row names it, so our role must see every row that can.
fn require_visible_object_keys(model: &Model, table: TableId, problems: &mut Problems) {
    let relation = model.relation(table);
    let names_large_objects = model.is_purged(table) && relation.names_large_objects();
    if relation.has_row_security && (names_large_objects || !model.tables[table].rule.objects.is_empty()) {
        let name = &relation.name;
        let message = format!("row security hides rows of {name} from this role, and they may name the same objects");
        problems.add_with_fix(FindingKind::RowSecurity, message, Some(model.catalog.server.bypass_row_security()));
    }
}

/// Reports referring rows that our role cannot see, since the purge could change or orphan them. A foreign key that
/// does not cascade is safe, because PostgreSQL's own check sees every row and refuses the delete.
fn require_visible_referrers(model: &Model, reference: &Reference, problems: &mut Problems) {
    let (child, parent) = (&model.tables[reference.child], &model.tables[reference.parent]);
    let relation = model.referring_relation(reference);
    let is_stopped_by_postgres = reference.foreign_key.is_some_and(|key| !key.changes_children)
        && reference.set_null.is_empty()
        && !parent.is_shareable();
    let is_trusted = reference.stays_within_tenant && child.rule.trust_row_security && !child.may_have_two_owners;
    if !model.has_hidden_referrers(reference) || is_stopped_by_postgres || (is_trusted && relation.may_select) {
        return;
    }
    let harm = format!(
        "{} refers to {} through {}, and the purge could change or orphan rows there without seeing them",
        relation.name, parent.name, reference.name
    );
    let server = &model.catalog.server;
    if relation.may_select {
        let message = format!("{harm}: row security hides some from this role");
        problems.add_with_fix(FindingKind::RowSecurity, message, Some(server.bypass_row_security()));
    } else {
        let fix = format!("GRANT SELECT ON {} TO {};", relation.sql, server.role);
        problems.add_with_fix(FindingKind::Rights, format!("{harm}: this role may not read it"), Some(fix));
    }
}

//! What points at tenant data, and what may be done about each such reference.

use super::claims::columns_of;
use super::{Claim, Filter, Key, Model, Pair, Reference, ReferenceId, TableId};
use crate::config::Tenants;
use crate::participants::postgres::catalog::{Column, RelationKind};

impl Model {
    pub(super) fn add_foreign_keys(&mut self) {
        for index in 0..self.catalog.keys.len() {
            let key = &self.catalog.keys[index];
            let (child, parent) = (self.table_of[&key.child], self.table_of[&key.parent]);
            if !self.is_purged(parent) {
                continue;
            }
            let columns = self.catalog.pairs(key).into_iter().zip(&key.operators);
            let pairs = columns.map(|((child, parent), operator)| Pair {
                child: child.clone(),
                parent: parent.clone(),
                operator: Some(operator.clone()),
            });
            let whole = self.tables[child].oid == key.child
                && (self.catalog[key.child].kind == RelationKind::Partitioned || self.tables[child].leaves.len() == 1);
            let details = Key {
                child: key.child,
                parent: key.parent,
                acts: key.acts,
                match_full: key.match_full,
                enforced: whole && key.validated,
            };
            self.add_reference(key.name.clone(), child, parent, pairs.collect(), Some(details), Filter::new());
        }
    }

    pub(super) fn declare(&mut self, child: TableId, parent: TableId, pairs: Vec<Pair>, filter: Filter) -> ReferenceId {
        let columns: Vec<&str> = pairs.iter().map(|pair| pair.child.name.as_str()).collect();
        let name = format!("{}({})", self.tables[child].name, columns.join(", "));
        self.add_reference(name, child, parent, pairs, None, filter)
    }

    fn add_reference(
        &mut self,
        name: String,
        child: TableId,
        parent: TableId,
        pairs: Vec<Pair>,
        key: Option<Key>,
        filter: Filter,
    ) -> ReferenceId {
        let id = self.references.len();
        let holder = &self.catalog[key.map_or(self.tables[child].oid, |key| key.child)];
        let hidden = holder.filtered || !holder.may_select;
        let (set_null, cut) = (Vec::new(), Vec::new());
        self.references.push(Reference {
            name,
            child,
            parent,
            key,
            pairs,
            filter,
            hidden,
            confined: false,
            set_null,
            cut,
            pins: false,
            trails: false,
        });
        self.tables[child].outbound.push(id);
        self.tables[parent].inbound.push(id);
        id
    }

    pub(super) fn treat_references(&mut self, tenants: Option<&Tenants>) {
        let claims = self.tables.iter().flat_map(|table| &table.claims);
        self.matches =
            claims.filter_map(|claim| if let Claim::Match(sql) = claim { Some(sql.clone()) } else { None }).collect();
        self.readers = self.tables_read_by_matches();
        for table in 0..self.tables.len() {
            for column in self.tables[table].rule.set_null.clone() {
                if let Err(problem) = self.allow_set_null(table, &column, tenants) {
                    self.wrong_rule(table, problem);
                }
            }
        }
        for id in 0..self.tables.len() {
            let keys = self.tables[id].rule.objects.iter().filter_map(|objects| self.relation(id).column(&objects.key));
            let clearable = keys.filter(|column| !column.checked && self.may_clear(id, column, tenants).is_ok());
            self.tables[id].clearable_keys = clearable.map(|column| column.name.clone()).collect();
            self.require_sight_of_names(id);
        }
        for id in 0..self.references.len() {
            self.references[id].confined = self.references[id].trails || self.is_confined(&self.references[id]);
            self.require_sight(id);
            // For now, all that could be cut. Sorting leaves only what must be.
            let reference = &self.references[id];
            let free = |column: &&Column| {
                self.may_clear(reference.child, column, tenants).is_ok()
                    && !self.helps_name_objects(reference.child, column)
            };
            let cut: Vec<String> =
                reference.pairs.iter().map(|pair| &pair.child).filter(free).map(|column| column.name.clone()).collect();
            // An update moves a row, and a later look would no longer know it for the tenant's.
            let is_seen_once = self.readers.iter().any(|(reader, _)| *reader == reference.child);
            let is_partial = reference.key.is_some_and(|key| key.match_full) && cut.len() < reference.pairs.len();
            if !is_seen_once && !is_partial {
                self.references[id].cut = cut;
            }
        }
    }

    fn allow_set_null(&mut self, table: TableId, name: &str, tenants: Option<&Tenants>) -> Result<(), String> {
        let column = self.column(table, name)?;
        self.may_clear(table, &column, tenants)
            .map_err(|why| format!("`set_null` cannot clear {name}, which {why}"))?;
        let mut ids = self.tables[table].outbound.clone();
        ids.retain(|id| self.references[*id].child_columns().contains(&name));
        if ids.is_empty() {
            // Without a foreign key, only its name can say that it holds the tenant's key.
            let plain = |name: &str| name.to_lowercase().replace('_', "");
            let is_named_so = self.tables.iter().flat_map(|table| &table.claims).any(|claim| {
                matches!(claim, Claim::Column { column, .. } if plain(&column.name) != "id" && plain(name).ends_with(&plain(&column.name)))
            });
            let has_other_key = self.catalog.keys.iter().any(|key| {
                self.table_of[&key.child] == table
                    && self.catalog.pairs(key).iter().any(|(child, _)| child.name == name)
            });
            let Some((root, tenants)) = self.root.zip(tenants).filter(|_| is_named_so && !has_other_key) else {
                return Err(format!(
                    "`set_null` names {name}, but no foreign key says which tenant data it refers to; add one, NOT VALID if need be"
                ));
            };
            let pair = Pair { child: column, parent: self.column(root, &tenants.key)?, operator: None };
            ids.push(self.declare(table, root, vec![pair], Filter::new()));
        }
        ids.into_iter().for_each(|id| self.references[id].set_null.push(name.to_owned()));
        Ok(())
    }

    fn may_clear(&self, id: TableId, column: &Column, tenants: Option<&Tenants>) -> Result<(), &'static str> {
        let (table, name) = (&self.tables[id], column.name.as_str());
        let is_required =
            |oid| self.catalog[oid].column(name).is_some_and(|column| column.not_null || column.generated);
        if table.leaves.iter().copied().chain([table.oid]).any(is_required) {
            Err("is NOT NULL or generated")
        } else if self.root == Some(id) && tenants.is_some_and(|tenants| tenants.fingerprint.contains(&column.name)) {
            Err("tells whose a row is")
        } else {
            self.may_change(id, name, &table.claims)
        }
    }

    /// Changing a column must not lose track of whose a row is by these `claims`, nor spread to other rows.
    pub(super) fn may_change<'c>(
        &self,
        id: TableId,
        name: &str,
        claims: impl IntoIterator<Item = &'c Claim>,
    ) -> Result<(), &'static str> {
        let table = &self.tables[id];
        let owns = claims.into_iter().any(|claim| match claim {
            Claim::Column { column, filter, .. } => column.name == name || filter.contains_key(name),
            Claim::Via(id, filter) => self.references[*id].child_columns().contains(&name) || filter.contains_key(name),
            Claim::Match(sql) => sql.to_lowercase().contains(&name.to_lowercase()),
            Claim::Orphan(_) | Claim::Referred(_) | Claim::Released(_) => false,
        });
        let claims_another = table.outbound.iter().any(|id| {
            let reference = &self.references[*id];
            reference.child_columns().contains(&name)
                && self.tables[reference.parent]
                    .claims
                    .iter()
                    .any(|claim| matches!(claim, Claim::Referred(by) if by == id))
        });
        let mentions = |sql: &String, word: &str| sql.to_lowercase().contains(&word.to_lowercase());
        let is_read_by_a_match =
            self.matches.iter().any(|sql| mentions(sql, name) && mentions(sql, &self.relation(id).bare_name));
        let is_target = || match self.is_purged(id) {
            true => table.inbound.iter().any(|id| self.references[*id].parent_columns().contains(&name)),
            false => self.catalog.keys.iter().any(|key| {
                self.table_of[&key.parent] == id
                    && self.catalog.pairs(key).iter().any(|(_, parent)| parent.name == name)
            }),
        };
        if owns || claims_another || is_read_by_a_match {
            Err("tells whose a row is")
        } else if is_target() {
            Err("other rows refer to")
        } else {
            Ok(())
        }
    }

    fn helps_name_objects(&self, table: TableId, column: &Column) -> bool {
        let mentions = |sql: &String| sql.to_lowercase().contains(&column.name.to_lowercase());
        self.tables[table]
            .rule
            .objects
            .iter()
            .any(|objects| objects.filter.keys().chain(&objects.condition).chain([&objects.key]).any(mentions))
    }

    /// An object stays if any row names it, so every such row must be in sight.
    fn require_sight_of_names(&mut self, id: TableId) {
        let relation = self.relation(id);
        let has_large = self.is_purged(id) && relation.columns.iter().any(Column::holds_large_objects);
        if (has_large || !self.tables[id].rule.objects.is_empty()) && relation.filtered {
            let message = format!(
                "row security hides rows of {} from this role, and they may name the same objects",
                relation.name
            );
            self.problem("row_security", message, Some(format!("ALTER ROLE {} BYPASSRLS;", self.catalog.server.role)));
        }
    }

    fn is_confined(&self, reference: &Reference) -> bool {
        let columns = columns_of(&reference.pairs);
        self.tables[reference.child].claims.iter().any(|claim| {
            match (claim, self.tables[reference.parent].claims.as_slice()) {
                (Claim::Via(id, filter), _) => {
                    let via = &self.references[*id];
                    via.parent == reference.parent && *filter == reference.filter && columns_of(&via.pairs) == columns
                }
                (Claim::Column { column, filter, .. }, [Claim::Column { column: target, .. }]) => {
                    filter.is_empty()
                        && columns.get(&column.name) == Some(&target.name)
                        && column.base_type == target.base_type
                }
                _ => false,
            }
        })
    }

    /// PostgreSQL's own check sees every row, and stops a delete behind a plain key. In all other
    /// cases a row that we cannot see could come to harm.
    fn require_sight(&mut self, id: ReferenceId) {
        let reference = &self.references[id];
        let (child, parent) = (&self.tables[reference.child], &self.tables[reference.parent]);
        let holder = &self.catalog[reference.key.map_or(child.oid, |key| key.child)];
        let is_stopped =
            reference.key.is_some_and(|key| !key.acts) && reference.set_null.is_empty() && !parent.is_by_reference();
        let is_trusted = reference.confined && child.rule.trust_row_security && !child.contestable;
        if !reference.hidden || is_stopped || (is_trusted && holder.may_select) {
            return;
        }
        let harm = format!(
            "{} refers to {} through {}, and its rows could be changed or stranded unseen",
            holder.name, parent.name, reference.name
        );
        let role = &self.catalog.server.role;
        match holder.may_select {
            true => self.problem(
                "row_security",
                format!("{harm}: row security hides some from this role"),
                Some(format!("ALTER ROLE {role} BYPASSRLS;")),
            ),
            false => self.problem(
                "rights",
                format!("{harm}: this role may not read it"),
                Some(format!("GRANT SELECT ON {} TO {role};", holder.sql)),
            ),
        }
    }
}

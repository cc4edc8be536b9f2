//! Statements that find the rows which would block a purge. Each starts from the tenant's rows that `claims` find.

use super::ownership::Parents;
use super::{Row, Sql, all, any};
use crate::database::{literal, quote};
use crate::domain::tenant::Subject;
use crate::participants::postgres::catalog::{CheckConstraint, Column};
use crate::participants::postgres::model::{Claim, Reference, TableId};

impl Sql<'_> {
    /// `FROM … WHERE …` for rows that are the tenant's and another's.
    pub fn contested_rows(&self, table: TableId, claims: &[Claim]) -> String {
        let row = self.row(table, None);
        // Leaving out the claim's own link, where it has one parent with one owner, often leaves a plain join.
        let is_settled = |link: &Claim| {
            matches!(claims, [only] if std::ptr::eq(only, link)) && !self.model.may_name_two_owners(link)
        };
        let rival = self.rival_by(&row, self.model.tables[table].links().filter(|link| !is_settled(link)));
        format!("{} AND {} AND {rival}", self.all_of(&row), self.claimed_by(&row, claims))
    }

    /// `FROM … WHERE …` for rows that stay and refer to rows that go, once the `leaving` tenants have been purged.
    pub fn foreign_referrers(&self, reference: &Reference, claims: &[Claim], leaving: &[Subject]) -> String {
        let child = self.row(reference.child, None);
        let refers = self.has_parent(&child, reference, |parent| self.is_deleted(parent, claims));
        let let_go_earlier = leaving.iter().map(|other| {
            let other = Sql::new(self.model, other);
            other.with_literals(&other.lets_go(&child, reference))
        });
        let lets_go = any([self.lets_go(&child, reference)].into_iter().chain(let_go_earlier));
        format!("{} AND {refers} AND ({lets_go}) IS NOT TRUE", self.children_of(reference, &child))
    }

    /// Those of them that would violate this constraint once `set_null` has cleared the reference.
    pub fn referrers_that_refuse_null(
        &self,
        reference: &Reference,
        check: &CheckConstraint,
        claims: &[Claim],
        leaving: &[Subject],
    ) -> String {
        let nulls: Vec<_> = reference.set_null.iter().map(|name| (name, None)).collect();
        let violates = self.violates(&self.row(reference.child, None), check, &nulls);
        format!("{} AND {violates}", self.foreign_referrers(reference, claims, leaving))
    }

    /// `FROM … WHERE …` for retained rows that would violate this constraint once they are stripped.
    pub fn rows_that_refuse_stripping(&self, table: TableId, check: &CheckConstraint, claims: &[Claim]) -> String {
        let row = self.row(table, None);
        let violates = self.violates(&row, check, &self.replacements(&row));
        format!("{} AND {}", self.all_of(&row), all([self.claimed_by(&row, claims), self.retained(&row), violates]))
    }

    /// Whether the row would violate the constraint if these columns had these values, or NULL.
    fn violates(&self, row: &Row, check: &CheckConstraint, changes: &[(&String, Option<String>)]) -> String {
        let columns = check.columns.iter().filter_map(|name| self.model.relation(row.table).column(name));
        let values = columns.map(|Column { name, base_type, .. }| {
            let value = match changes.iter().find(|(changed, _)| *changed == name) {
                Some((_, value)) => format!("{}::{base_type}", value.as_deref().unwrap_or("NULL")),
                None => row.column(name),
            };
            format!("{value} AS {}", quote(name))
        });
        let values = values.collect::<Vec<_>>().join(", ");
        format!("EXISTS (SELECT FROM (SELECT {values}) AS tenant_purge_changed WHERE ({}) IS FALSE)", check.condition)
    }

    /// Whether the purge deletes this row. Unlike `in_aim`, it knows that retained rows keep the tenant's own.
    fn is_deleted(&self, row: &Row, claims: &[Claim]) -> String {
        let retained = Some(self.retained(row)).filter(|retained| retained != "false");
        all([self.claimed_by(row, claims)].into_iter().chain(retained.map(|retained| format!("NOT {retained}"))))
    }

    fn claimed_by(&self, row: &Row, claims: &[Claim]) -> String {
        any(claims.iter().map(|claim| self.claimed(row, claim, Parents::Free)))
    }

    /// Whether the purge deletes this row, or strips it of the reference.
    fn lets_go(&self, row: &Row, reference: &Reference) -> String {
        match self.model.is_stripped(reference) {
            true => self.owned(row, Parents::Free),
            false => self.is_deleted(row, &self.model.tables[row.table].claims),
        }
    }

    /// `FROM … WHERE …` for the rows that the purge deletes.
    pub fn rows_to_remove(&self, table: TableId, claims: &[Claim]) -> String {
        let row = self.row(table, None);
        format!("{} AND {}", self.all_of(&row), self.is_deleted(&row, claims))
    }

    /// `FROM … WHERE …` for those of them that name a large object which only another role may unlink.
    pub fn rows_with_foreign_large_objects(&self, table: TableId, claims: &[Claim]) -> String {
        let row = self.row(table, None);
        let columns = self.model.relation(table).columns.iter().filter(|column| column.holds_large_objects());
        let values: Vec<String> = columns.map(|column| row.column(&column.name)).collect();
        format!(
            "{} AND NOT current_setting('lo_compat_privileges')::boolean AND EXISTS (
                 SELECT FROM pg_largeobject_metadata AS tenant_purge_object
                 WHERE tenant_purge_object.oid IN ({}) AND NOT pg_has_role(tenant_purge_object.lomowner, 'USAGE'))",
            self.rows_to_remove(table, claims),
            values.join(", ")
        )
    }

    /// For the first `most` rows of a `FROM … WHERE …` on this table: how many there are in all, and a condition
    /// that finds the row, such as `id = 12`.
    pub fn first_keys(&self, table: TableId, rows: &str, most: usize) -> String {
        let (row, relation) = (self.row(table, None), self.model.relation(table));
        let part = |name: &str, is_number: bool| {
            let (value, print) = (row.column(name), if is_number { "%s" } else { "%L" });
            let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
            let shown = if is_plain { name.to_owned() } else { quote(name) };
            (format!("format('%s = {print}', {}, {value})", literal(&shown)), value)
        };
        let by_column = |column: &Column| part(&column.name, column.is_integer());
        let (parts, order): (Vec<String>, Vec<String>) = match relation.primary_key() {
            key if !key.is_empty() => key.into_iter().map(by_column).unzip(),
            _ if relation.children.is_empty() => [part("ctid", false)].into_iter().unzip(),
            _ => [part("tableoid", true), part("ctid", false)].into_iter().unzip(),
        };
        format!(
            "SELECT count(*) OVER (), concat_ws(' AND ', {}) {rows} ORDER BY {} LIMIT {most}",
            parts.join(", "),
            order.join(", ")
        )
    }
}

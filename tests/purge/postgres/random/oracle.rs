//! The expected result of a purge of tenant 1, worked out row by row from the manual's rules.

use serde_json::Value;

use super::schema::{Ownership, Schema, name};

pub struct Verdict {
    /// For each table and row, whether the row belongs to tenant 1.
    owned: Vec<Vec<bool>>,
    /// For each table and row, whether the row belongs both to tenant 1 and to another tenant.
    multi_owner: Vec<Vec<bool>>,
    pub blocks: bool,
}

fn parents(schema: &Schema, table: usize, row: usize) -> Vec<(usize, usize)> {
    let table = &schema.tables[table];
    let Ownership::Via(links) = &table.ownership else { return Vec::new() };
    links.iter().filter_map(|link| Some((table.links[*link].parent, table.rows[row].targets[*link]?))).collect()
}

/// Each reference to a row: its table, link and row.
fn referrers(schema: &Schema, table: usize, row: usize) -> Vec<(usize, usize, usize)> {
    let mut found = Vec::new();
    for (child, other) in schema.tables.iter().enumerate() {
        for link in (0..other.links.len()).filter(|link| other.links[*link].parent == table) {
            found.extend(
                (0..other.rows.len())
                    .filter(|at| other.rows[*at].targets[link] == Some(row))
                    .map(|at| (child, link, at)),
            );
        }
    }
    found
}

/// Whether the table is `ancestor`, or leads to it through `via` links.
fn is_owned_through(schema: &Schema, table: usize, ancestor: usize) -> bool {
    let own = &schema.tables[table];
    table == ancestor
        || matches!(&own.ownership, Ownership::Via(links) if links.iter().any(|link| is_owned_through(schema, own.links[*link].parent, ancestor)))
}

fn is_owned(schema: &Schema, table: usize, row: usize) -> bool {
    match schema.tables[table].ownership {
        Ownership::Keep => false,
        Ownership::Column => schema.tables[table].rows[row].tenant == 1,
        Ownership::Via(_) => parents(schema, table, row).into_iter().any(|(table, row)| is_owned(schema, table, row)),
        Ownership::ReferencedBy(by, by_link) => {
            let mut all = referrers(schema, table, row);
            all.retain(|(child, link, _)| {
                let is_kept = schema.tables[*child].ownership == Ownership::Keep;
                !is_kept && !is_owned_through(schema, *child, table) && !schema.tables[*child].links[*link].set_null
            });
            all.iter().any(|(child, link, _)| (*child, *link) == (by, by_link))
                && all.iter().all(|(child, _, at)| is_owned(schema, *child, *at))
        }
    }
}

/// Whether a NOT NULL foreign key to the tenant table points at another tenant. That gives the row a second owner, but
/// only where the table's rule uses no foreign key to the tenant table itself.
fn has_key_to_other_tenant(schema: &Schema, at: usize, row: usize) -> bool {
    let table = &schema.tables[at];
    let rule_uses_such_a_key = match &table.ownership {
        Ownership::Column => at == 0 || schema.has_tenant_key(at),
        Ownership::Via(links) => links.iter().any(|link| table.links[*link].parent == 0),
        Ownership::ReferencedBy(..) | Ownership::Keep => true,
    };
    let mut links = table.links.iter().zip(&table.rows[row].targets);
    !rule_uses_such_a_key && links.any(|(link, target)| link.parent == 0 && !link.nullable && *target != Some(0))
}

fn has_other_owner(schema: &Schema, table: usize, row: usize) -> bool {
    let by_rule = match schema.tables[table].ownership {
        Ownership::Column => schema.tables[table].rows[row].tenant != 1,
        _ => parents(schema, table, row).into_iter().any(|(table, row)| has_other_owner(schema, table, row)),
    };
    by_rule || has_key_to_other_tenant(schema, table, row)
}

impl Verdict {
    pub fn of(schema: &Schema) -> Self {
        let each = |test: &dyn Fn(usize, usize) -> bool| -> Vec<Vec<bool>> {
            schema
                .tables
                .iter()
                .enumerate()
                .map(|(at, table)| (0..table.rows.len()).map(|row| test(at, row)).collect())
                .collect()
        };
        let owned = each(&|table, row| is_owned(schema, table, row));
        let multi_owner = each(&|table, row| owned[table][row] && has_other_owner(schema, table, row));
        let has_foreign_referrer = each(&|table, row| {
            owned[table][row]
                && referrers(schema, table, row)
                    .into_iter()
                    .any(|(child, link, at)| !owned[child][at] && !schema.tables[child].links[link].set_null)
        });
        let blocks = multi_owner.iter().chain(&has_foreign_referrer).flatten().any(|blocks| *blocks);
        Self { owned, multi_owner, blocks }
    }

    /// `found` has each table's rows as `Schema::select` gives them.
    pub fn judge(&self, schema: &Schema, status: &Value, found: &[Vec<Vec<Option<usize>>>]) -> Result<(), String> {
        let expect = |holds: bool, what: String| if holds { Ok(()) } else { Err(what) };
        expect(
            status["state"] == if self.blocks { "failed" } else { "completed" },
            format!("the model says blocks = {}", self.blocks),
        )?;
        let summary = status["failure"]["summary"].as_str().unwrap_or_default();
        expect(!self.blocks || summary.contains("repoint or remove them"), "it failed for another reason".into())?;
        let row_of = |table: usize, position: usize| found[table].iter().find(|row| row[0] == Some(position));
        for (at, table) in schema.tables.iter().enumerate() {
            let own = name(at);
            let gone = table.rows.len() - found[at].len();
            expect(
                status["removed"]["app"][&own].as_u64().unwrap_or(0) == gone as u64,
                format!("{gone} rows of {own} are gone"),
            )?;
            for (position, row) in table.rows.iter().enumerate() {
                let must_stay = !self.owned[at][position] || self.multi_owner[at][position];
                let Some(now) = row_of(at, position) else {
                    expect(!must_stay, format!("row {position} of {own} was lost"))?;
                    continue;
                };
                expect(must_stay || self.blocks, format!("row {position} of {own} is left"))?;
                for (number, link) in table.links.iter().enumerate() {
                    let (before, after) = (row.targets[number], now[number + 1]);
                    let may_be_cleared = link.set_null && before.is_some_and(|target| self.owned[link.parent][target]);
                    expect(
                        !must_stay || after == before || (may_be_cleared && after.is_none()),
                        format!("row {position} of {own} was changed"),
                    )?;
                    let is_orphan = after.is_some_and(|target| row_of(link.parent, target).is_none());
                    expect(
                        !is_orphan || (!must_stay && !schema.has_key(at, number)),
                        format!("row {position} of {own} is an orphan"),
                    )?;
                }
            }
        }
        Ok(())
    }
}

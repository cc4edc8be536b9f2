//! What a database knows of the objects that its rows name, for the participant that stores them.

use std::collections::HashSet;

use sqlx::Row;

use super::Reader;
use crate::config::Objects;
use crate::database::literal;
use crate::domain::fault::{Result, Within};
use crate::domain::tenant::Subject;
use crate::participants::postgres::Postgres;
use crate::participants::postgres::ownership::{Model, Table};
pub use crate::participants::postgres::sql::objects::{MAX_KEY_BYTES, Whose};
use crate::participants::postgres::sql::saved_keys::list_for_store;
use crate::participants::postgres::sql::{Scope, Selection, objects as sql};
use crate::store::{saved_keys, tallies};

/// Each page reads all of the chosen rows again, so that no transaction stays open while the store is asked. Large
/// pages keep the number of those reads down.
const VALUES_PER_PAGE: usize = 100_000;

/// One entry of `objects`, as it applies to one table.
pub struct ObjectRule {
    pub table: String,
    /// The file and line of the rule.
    pub place: String,
    pub objects: Objects,
}

impl ObjectRule {
    /// Whether both come from one entry, as for the tables that `"uploads_*"` matches.
    pub fn is_same_entry(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.objects, &other.objects);
        (&self.place, &ours.key, &ours.filter, &ours.condition)
            == (&other.place, &theirs.key, &theirs.filter, &theirs.condition)
    }
}

/// A query for the values, such as object keys, by which a rule names objects.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub database: &'a Postgres,
    pub subject: &'a Subject,
    pub rule: &'a ObjectRule,
    pub source: Source,
    /// A regular expression that the values must match.
    pub pattern: Option<&'a str>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Rows(Whose),
    /// The keys saved from removed rows. All rules of a store share one list.
    SavedKeys,
}

impl Values<'_> {
    /// The first `limit` values that PostgreSQL comes across, sorted and without duplicates.
    pub async fn sample(&self, limit: usize) -> Result<Vec<String>> {
        let mut values = self.read(|value, rows| format!("SELECT {value} {rows} LIMIT {limit}"), "").await?;
        values.sort();
        values.dedup();
        Ok(values)
    }

    /// The distinct values that follow `page`, in S3's own order. An empty `page` asks for the first.
    pub async fn page_after(&self, page: &[String]) -> Result<Vec<String>> {
        if (1..VALUES_PER_PAGE).contains(&page.len()) {
            return Ok(Vec::new());
        }
        let select = |value: &str, rows: Selection| {
            format!("SELECT DISTINCT {value} {} ORDER BY 1 LIMIT {VALUES_PER_PAGE}", rows.and(format!("{value} > $3")))
        };
        self.read(select, page.last().map_or("", String::as_str)).await
    }

    /// SQL with which an operator can list the rows.
    pub async fn query(&self) -> Result<Option<String>> {
        let reader = Reader::new(self.database, self.subject).await?;
        Ok(self.value_and_rows(reader.scope()).map(|(_, rows)| reader.scope().runnable_query(&rows)))
    }

    /// The SQL for a value, and the rows to read it from. None if the rule's table has been dropped.
    fn value_and_rows(&self, scope: Scope) -> Option<(String, Selection)> {
        let (value, mut rows) = match self.source {
            Source::Rows(whose) => {
                sql::values(scope, scope.model.table_named(&self.rule.table).ok()?, &self.rule.objects, whose)
            }
            Source::SavedKeys => sql::saved_values(&self.rule.objects.store),
        };
        if let Some(pattern) = self.pattern {
            rows = rows.and(format!("{value} ~ {}", literal(pattern)));
        }
        Some((value, rows))
    }

    async fn read(&self, select: impl Fn(&str, Selection) -> String, after: &str) -> Result<Vec<String>> {
        let reader = Reader::new(self.database, self.subject).await?;
        let Some((value, rows)) = self.value_and_rows(reader.scope()) else { return Ok(Vec::new()) };
        let query = reader.scope().query(format!("SELECT ARRAY({})", select(&value, rows))).bind(after);
        Ok(reader.rows(&self.rule.table, query).await?[0].try_get(0)?)
    }
}

/// Each entry of `objects` for this store, with its table.
fn rules_for_store<'a>(model: &'a Model, store: &str) -> Vec<(&'a Table, &'a Objects)> {
    let all = model.tables.iter().flat_map(|table| table.rule.objects.iter().map(move |objects| (table, objects)));
    all.filter(|(_, objects)| objects.store == store).collect()
}

impl Postgres {
    pub async fn object_rules(&self, subject: &Subject, store: &str) -> Result<Vec<ObjectRule>> {
        let describe = |(table, objects): (&Table, &Objects)| ObjectRule {
            table: table.name.clone(),
            place: table.rule.place.clone(),
            objects: objects.clone(),
        };
        Ok(rules_for_store(&Reader::new(self, subject).await?.plan.model, store).into_iter().map(describe).collect())
    }

    /// The name of the key's type, if that is an array or JSON.
    pub async fn container_type(&self, subject: &Subject, rule: &ObjectRule) -> Result<Option<String>> {
        let reader = Reader::new(self, subject).await?;
        let Ok(table) = reader.plan.model.table_named(&rule.table) else { return Ok(None) };
        let query = reader.scope().query(sql::container_type(reader.scope(), table, &rule.objects));
        Ok(reader.rows(&rule.table, query).await?[0].try_get(0)?)
    }

    /// The first of `rules` from whose table this request has removed rows.
    pub async fn first_with_removed_rows<'a>(
        &self,
        subject: &Subject,
        rules: &'a [ObjectRule],
    ) -> Result<Option<&'a ObjectRule>> {
        let Some(request) = subject.request else { return Ok(None) };
        let removed = tallies::read(&mut *self.database.begin().await?, request).await?;
        Ok(rules.iter().find(|rule| removed.get(&rule.table) > 0))
    }

    /// The keys that removed rows have named, in S3's own order.
    pub async fn saved_objects(
        &self,
        subject: &Subject,
        store: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<String>> {
        let Some(request) = subject.request else { return Ok(Vec::new()) };
        saved_keys::page(&mut *self.database.begin().await?, request, &list_for_store(store), after, limit).await
    }

    pub async fn saved_among(&self, subject: &Subject, store: &str, keys: &[&str]) -> Result<Vec<String>> {
        let Some(request) = subject.request else { return Ok(Vec::new()) };
        saved_keys::among(&mut *self.database.begin().await?, request, &list_for_store(store), keys).await
    }

    /// Those of `keys` that are named by the rows that `whose` selects, in the tables that the catalog has now.
    pub async fn named_by(
        &self,
        subject: &Subject,
        store: &str,
        whose: Whose,
        keys: &[&str],
    ) -> Result<HashSet<String>> {
        let reader = Reader::new(self, subject).await?;
        let scope = reader.scope();
        let mut tx = self.database.begin().await?;
        let mut session = reader.session(&mut tx).await?;
        let mut named = HashSet::new();
        for (table, objects) in rules_for_store(scope.model, store) {
            let query = scope.query(sql::named_among(scope, table.id, objects, whose)).bind(keys);
            named.extend(session.value::<Vec<String>>(query).await.within(&table.name)?);
        }
        tx.commit().await?;
        Ok(named)
    }

    /// How many object keys the tenant's rows name now, for `plan`.
    pub async fn count_named(&self, subject: &Subject, store: &str) -> Result<u64> {
        let reader = Reader::new(self, subject).await?;
        let mut count = 0;
        for (table, objects) in rules_for_store(&reader.plan.model, store) {
            count += reader.count(table.id, sql::count_keys(reader.scope(), table.id, objects, Whose::Removed)).await?;
        }
        Ok(count)
    }
}

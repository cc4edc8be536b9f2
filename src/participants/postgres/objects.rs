//! What a database knows of the objects that its rows name, for the participant that stores them.

use std::collections::HashSet;

use super::model::{Model, TableId, objects_list};
use super::removal::Work;
use super::sql::Sql;
pub use super::sql::{MAX_KEY_BYTES, Whose};
use super::{COUNT_TIMEOUT, Postgres};
use crate::config::Objects;
use crate::database::{Query, literal};
use crate::domain::fault::{Result, Within};
use crate::domain::tenant::Subject;
use crate::store::{saved_keys, tallies};

/// Each page reads all of the chosen rows again, so that no transaction stays open while the store is asked. Large
/// pages keep the number of those reads down.
const VALUES_PER_PAGE: usize = 100_000;

/// One entry of `objects`, as it applies to one table.
pub struct ObjectRule {
    pub table: String,
    /// The configuration's line.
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

    /// None once the table has been dropped.
    fn table_in(&self, model: &Model) -> Option<TableId> {
        model.tables.iter().position(|table| table.name == self.table)
    }
}

/// Some of the values by which a rule names objects.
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
    /// The first few that PostgreSQL comes across, sorted. It reads no further.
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
        let select = |value: &str, rows: &str| {
            format!("SELECT DISTINCT {value} {rows} AND {value} > $3 ORDER BY 1 LIMIT {VALUES_PER_PAGE}")
        };
        self.read(select, page.last().map_or("", String::as_str)).await
    }

    /// SQL with which an operator can list the rows.
    pub async fn query(&self) -> Result<Option<String>> {
        let model = self.database.model().await?;
        let sql = Sql::new(&model, self.subject);
        Ok(self.value_and_rows(&sql).map(|(_, rows)| sql.for_people(&rows)))
    }

    fn value_and_rows(&self, sql: &Sql) -> Option<(String, String)> {
        let (value, rows) = match self.source {
            Source::Rows(whose) => sql.values(self.rule.table_in(sql.model)?, &self.rule.objects, whose),
            Source::SavedKeys => Sql::saved_values(&self.rule.objects.store),
        };
        let matching = self.pattern.map(|pattern| format!(" AND {value} ~ {}", literal(pattern)));
        Some((value, rows + &matching.unwrap_or_default()))
    }

    async fn read(&self, select: impl Fn(&str, &str) -> String, after: &str) -> Result<Vec<String>> {
        let model = self.database.model().await?;
        let sql = Sql::new(&model, self.subject);
        let Some((value, rows)) = self.value_and_rows(&sql) else { return Ok(Vec::new()) };
        let query = sql.query(format!("SELECT ARRAY({})", select(&value, &rows))).bind(after);
        self.database.read_value(&model, self.subject, query).await.within(&self.rule.table)
    }
}

impl Postgres {
    pub async fn object_rules(&self, subject: &Subject, store: &str) -> Result<Vec<ObjectRule>> {
        let model = self.model().await?;
        let describe = |(id, objects): (TableId, &Objects)| {
            let table = &model.tables[id];
            ObjectRule { table: table.name.clone(), place: table.rule.place.clone(), objects: objects.clone() }
        };
        Ok(Sql::new(&model, subject).in_store(store).into_iter().map(describe).collect())
    }

    /// The name of the key's type, if that is an array or JSON.
    pub async fn container_type(&self, subject: &Subject, rule: &ObjectRule) -> Result<Option<String>> {
        let model = self.model().await?;
        let (sql, Some(id)) = (Sql::new(&model, subject), rule.table_in(&model)) else { return Ok(None) };
        self.read_value(&model, subject, sql.query(sql.container_type(id, &rule.objects))).await.within(&rule.table)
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
        saved_keys::page(&mut *self.database.begin().await?, request, &objects_list(store), after, limit).await
    }

    pub async fn saved_among(&self, subject: &Subject, store: &str, keys: &[&str]) -> Result<Vec<String>> {
        let Some(request) = subject.request else { return Ok(Vec::new()) };
        saved_keys::among(&mut *self.database.begin().await?, request, &objects_list(store), keys).await
    }

    /// Those of `keys` that these rows name, in the tables that the catalog has now.
    pub async fn named_by(
        &self,
        subject: &Subject,
        store: &str,
        whose: Whose,
        keys: &[&str],
    ) -> Result<HashSet<String>> {
        let (model, mut tx) = (self.model().await?, self.database.begin().await?);
        let mut work = Work::begin(&mut tx, &model, subject, &self.config.settings, COUNT_TIMEOUT).await?;
        let mut named = HashSet::new();
        for (table, query) in work.sql.naming(store, whose) {
            named.extend(work.value::<Vec<String>>(work.sql.query(query).bind(keys)).await.within(table)?);
        }
        tx.commit().await?;
        Ok(named)
    }

    /// How many keys the tenant's rows name now, for `plan`.
    pub async fn count_named(&self, subject: &Subject, store: &str) -> Result<u64> {
        let model = self.model().await?;
        let queries = Sql::new(&model, subject).count_named(store);
        Ok(self.numbers(&model, subject, &queries).await?.into_iter().sum())
    }

    /// Read-only, since the query holds the configuration's own SQL.
    async fn read_value<T>(&self, model: &Model, subject: &Subject, query: Query) -> Result<T>
    where
        T: for<'r> sqlx::Decode<'r, sqlx::Postgres> + sqlx::Type<sqlx::Postgres>,
    {
        let mut tx = self.database.begin().await?;
        let mut work = Work::begin(&mut tx, model, subject, &self.config.settings, COUNT_TIMEOUT).await?;
        work.connection.defer("SET TRANSACTION READ ONLY");
        let value = work.value(query).await?;
        tx.commit().await?;
        Ok(value)
    }
}

//! What a database knows of the objects that its rows name, for the participant that stores them.

use std::collections::HashSet;

use super::model::objects_list;
use super::removal::Work;
use super::{COUNT_TIMEOUT, Postgres};
use crate::domain::fault::{Result, Within};
use crate::domain::tenant::Subject;
use crate::store::saved_keys;

impl Postgres {
    pub fn names_objects_in(&self, store: &str) -> bool {
        self.config.tables.values().flat_map(|rule| &rule.objects).any(|objects| objects.store == store)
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

    /// Those of `keys` that a row still names, and that must therefore stay.
    pub async fn still_named(&self, subject: &Subject, store: &str, keys: &[&str]) -> Result<HashSet<String>> {
        let (model, mut tx) = (self.model().await?, self.database.begin().await?);
        let mut work = Work::begin(&mut tx, &model, subject, &self.config.settings, COUNT_TIMEOUT).await?;
        let mut named = HashSet::new();
        for (table, query) in work.sql.naming(store) {
            named.extend(work.value::<Vec<String>>(work.sql.query(query).bind(keys)).await.within(table)?);
        }
        tx.commit().await?;
        Ok(named)
    }

    /// How many keys the tenant's rows name now, for `plan`.
    pub async fn count_named(&self, subject: &Subject, store: &str) -> Result<u64> {
        let model = self.model().await?;
        let queries = super::sql::Sql::new(&model, subject).count_named(store);
        Ok(self.numbers(&model, subject, &queries).await?.into_iter().sum())
    }
}

//! Finds, while the rows are still there, what would make a purge complete with objects left.
//!
//! Deleting a key that names nothing succeeds, so a wrong `objects` rule shows no error of its own, and once the rows
//! are gone nothing leads to their files. Two tests guard against that:
//!
//! 1. Some value of the rule must name an object. Files do get lost, so one value of any tenant is enough.
//! 2. No value of the tenant's may be a misspelling of an object that exists, such as `/up/a.pdf` for `up/a.pdf`.

use std::collections::HashSet;

use super::bucket::{HIDDEN, PAGE};
use super::lookup::Lookup;
use super::prefix::Prefix;
use super::{S3, misspelling};
use crate::domain::blocker::Blocker;
use crate::domain::fault::{FaultKind, Result};
use crate::domain::tenant::Subject;
use crate::participants::postgres::Postgres;
use crate::participants::postgres::objects::{ObjectRule, Source, Values, Whose};
use crate::participants::{Finding, Participant};

/// How many values are read before all are.
const SAMPLE: usize = 15;
const SHOWN_CHARS: usize = 200;

impl S3 {
    pub(super) async fn find_blockers(&self, subject: &Subject) -> Result<Vec<Blocker>> {
        let prefixes = match Prefix::all(&self.layout, &subject.key) {
            Ok(prefixes) => prefixes,
            Err(fault) => return Ok(vec![Blocker::new(fault.summary)]),
        };
        let (mut blockers, lookup) = (self.prefix_blockers(&prefixes).await?, Lookup::new(&self.bucket));
        for database in &self.rows.databases {
            let rules = database.object_rules(subject, &self.rows.store).await?;
            let test = RuleTest { s3: self, lookup: &lookup, database, rules: &rules, subject, prefixes: &prefixes };
            blockers.extend(test.blockers().await?);
        }
        Ok(blockers)
    }

    /// For `check`: the rules that are wrong for every tenant.
    pub(super) async fn wrong_rules(&self) -> Result<Vec<Finding>> {
        let (subject, lookup) = (&Subject::of(self.rows.tenants.nobody()), Lookup::new(&self.bucket));
        let mut findings = Vec::new();
        for database in &self.rows.databases {
            match database.manifest().await {
                // That database reports it as a finding of its own.
                Err(fault) if fault.kind == FaultKind::Blocked => continue,
                other => _ = other?,
            }
            let rules = database.object_rules(subject, &self.rows.store).await?;
            let test = RuleTest { s3: self, lookup: &lookup, database, rules: &rules, subject, prefixes: &[] };
            for rule in &rules {
                let problem = test.problem_for_all(rule).await?;
                findings.extend(problem.map(|problem| Finding::error("objects", format!("{}: {problem}", rule.place))));
            }
        }
        Ok(findings)
    }

    async fn prefix_blockers(&self, prefixes: &[Prefix]) -> Result<Vec<Blocker>> {
        let hiding = self.bucket.hiding_object(prefixes.iter().map(Prefix::as_str).collect()).await?;
        let mut blockers = Vec::from_iter(hiding.map(|key| Blocker { keys: vec![key.into()], ..Blocker::new(HIDDEN) }));
        // A key may begin with a slash, so the configuration alone does not show that this is a mistake.
        for bare in prefixes.iter().filter_map(|prefix| prefix.as_str().strip_prefix('/')) {
            if self.goes_by_name(bare, prefixes) && !self.bucket.versions(bare, None, 1).await?.items.is_empty() {
                blockers.push(Blocker::new(format!(
                    "the prefix /{bare} has a leading slash, so it misses the objects under {bare}; remove the slash"
                )));
            }
        }
        Ok(blockers)
    }
}

/// Tests the `objects` rules of one database against the bucket.
struct RuleTest<'a> {
    s3: &'a S3,
    lookup: &'a Lookup<'a>,
    database: &'a Postgres,
    rules: &'a [ObjectRule],
    subject: &'a Subject,
    prefixes: &'a [Prefix],
}

#[derive(PartialEq)]
enum Search {
    Found,
    NoneFound,
    NoValues,
}

impl<'a> RuleTest<'a> {
    async fn blockers(&self) -> Result<Vec<Blocker>> {
        let mut blockers = Vec::new();
        for rule in self.rules {
            let mut blocker = self.names_nothing(rule).await?;
            for whose in [Whose::Removed, Whose::Retained] {
                if blocker.is_none() {
                    blocker = self.misspells(self.values(rule, Source::Rows(whose))).await?;
                }
            }
            blockers.extend(blocker);
        }
        // Correcting a rule does not correct the keys that were saved under it.
        if let Some(rule) = self.database.first_with_removed_rows(self.subject, self.rules).await? {
            blockers.extend(self.misspells(self.values(rule, Source::SavedKeys)).await?);
        }
        Ok(blockers)
    }

    async fn problem_for_all(&self, rule: &'a ObjectRule) -> Result<Option<String>> {
        if let Some(type_name) = self.database.container_type(self.subject, rule).await? {
            return Ok(Some(format!(
                "{} has the type {type_name}, whose text is never the key of an object in {}. Have `key` give one \
                 element as text, such as \"files[1]\" or \"file->>'key'\"",
                describe(rule),
                rule.objects.store
            )));
        }
        let sample = self.values(rule, Source::Rows(Whose::All)).sample(SAMPLE).await?;
        let is_wrong = !sample.is_empty() && self.search(&self.in_each_table(rule, Whose::All)).await? != Search::Found;
        Ok(is_wrong.then(|| format!("{}. Correct `key`, or the store's `bucket`", self.none_found(rule, &sample))))
    }

    /// The first test. A value among the saved keys is left out, since this purge may have deleted its object.
    async fn names_nothing(&self, rule: &'a ObjectRule) -> Result<Option<Blocker>> {
        let own = self.values(rule, Source::Rows(Whose::Unsaved));
        let sample = own.sample(SAMPLE).await?;
        if sample.is_empty() || self.names_any(&sample).await? {
            return Ok(None);
        }
        let others = self.in_each_table(rule, Whose::Others);
        // An earlier purge has deleted the tenant's own objects, so only others' values can show the rule to be wrong.
        if self.subject.was_purged && self.search(&others).await? != Search::NoneFound {
            return Ok(None);
        }
        let mut sets = self.in_each_table(rule, Whose::Unsaved);
        sets.extend(others.into_iter().filter(|_| !self.subject.was_purged));
        if self.search(&sets).await? != Search::NoneFound {
            return Ok(None);
        }
        let summary = format!(
            "{}. The rows would go and their files stay. Correct `key` or the store's `bucket`, or waive this if the \
             files are gone already",
            self.none_found(rule, &sample)
        );
        self.blocker(summary, own, &sample).await.map(Some)
    }

    /// Stops at the first value that names an object. It tries a sample of each set, and only then every value.
    async fn search(&self, sets: &[Values<'a>]) -> Result<Search> {
        let mut with_values: Vec<&Values> = Vec::new();
        for values in sets {
            let sample = values.sample(SAMPLE).await?;
            if self.names_any(&sample).await? {
                return Ok(Search::Found);
            }
            with_values.extend((!sample.is_empty()).then_some(values));
        }
        for values in &with_values {
            let mut page = values.page_after(&[]).await?;
            while !page.is_empty() {
                for some in page.chunks(PAGE as usize) {
                    if self.names_any(some).await? {
                        return Ok(Search::Found);
                    }
                }
                page = values.page_after(&page).await?;
            }
        }
        Ok(if with_values.is_empty() { Search::NoValues } else { Search::NoneFound })
    }

    /// The first value is tried alone, since with a right rule that one request is usually enough.
    async fn names_any(&self, values: &[String]) -> Result<bool> {
        let (first, rest) = values.split_at(values.len().min(1));
        Ok(!self.lookup.existing(first.to_vec()).await?.is_empty()
            || !self.lookup.existing(rest.to_vec()).await?.is_empty())
    }

    /// The second test. PostgreSQL picks the values by their shape, so ordinary keys cost no request to the store.
    async fn misspells(&self, values: Values<'a>) -> Result<Option<Blocker>> {
        let pattern = misspelling::pattern(&self.s3.bucket.name);
        let values = Values { pattern: Some(&pattern), ..values };
        let mut page = values.page_after(&[]).await?;
        while !page.is_empty() {
            for some in page.chunks(PAGE as usize) {
                let wrong = self.misspelled_among(some, values.source).await?;
                if !wrong.is_empty() {
                    return self.blocker(self.misspelled(&values, &wrong), values, &wrong).await.map(Some);
                }
            }
            page = values.page_after(&page).await?;
        }
        Ok(None)
    }

    /// Some of the values that stand for an object which the purge would not know of.
    async fn misspelled_among(&self, values: &[String], source: Source) -> Result<Vec<String>> {
        let exact = self.lookup.existing(values.to_vec()).await?;
        let guess = |value: &str| misspelling::intended_keys(value, &self.s3.bucket.name);
        let missing: Vec<&str> = values.iter().map(String::as_str).filter(|value| !exact.contains(*value)).collect();
        let guesses: Vec<String> = missing.iter().flat_map(|value| guess(value)).collect();
        let overlooked = self.overlooked(self.lookup.existing(guesses).await?, source).await?;
        let is_wrong = |value: &&str| guess(value).iter().any(|key| overlooked.contains(key));
        let mut wrong: Vec<String> = missing.into_iter().filter(is_wrong).map(str::to_owned).collect();

        let folders: Vec<&str> = values.iter().map(String::as_str).filter(|value| value.ends_with('/')).collect();
        // A folder that other tenants' rows name too is not this tenant's.
        let shared = self.s3.named_by(self.subject, Whose::Others, &folders).await?;
        for value in folders.into_iter().filter(|value| !shared.contains(*value)) {
            let folder = value.trim_start_matches('/');
            if wrong.len() < Blocker::KEYS_SHOWN && !folder.is_empty() && self.overlooks_in(folder, source).await? {
                wrong.push(value.to_owned());
            }
        }
        Ok(wrong)
    }

    async fn overlooks_in(&self, folder: &str, source: Source) -> Result<bool> {
        let mut keys: HashSet<String> =
            self.lookup.uploads().await?.iter().filter(|key| key.starts_with(folder)).cloned().collect();
        let mut after = None;
        loop {
            let Some(page) = self.s3.bucket.versions_by_name(folder, after, PAGE).await? else { return Ok(false) };
            keys.extend(page.items.into_iter().map(|item| item.key));
            if !self.overlooked(std::mem::take(&mut keys), source).await?.is_empty() {
                return Ok(true);
            }
            after = page.next;
            if after.is_none() {
                return Ok(false);
            }
        }
    }

    /// Leaves out the objects that the purge treats correctly even though a value misspells them.
    async fn overlooked(&self, mut keys: HashSet<String>, source: Source) -> Result<HashSet<String>> {
        let (s3, subject) = (self.s3, self.subject);
        let all: Vec<&str> = keys.iter().map(String::as_str).collect();
        // A retained row's object must stay, so for it neither the tenant's prefix nor a removed row is an answer.
        if source == Source::Rows(Whose::Retained) {
            let mut known = s3.spared(subject, self.prefixes, &all).await?;
            known.extend(s3.named_by(subject, Whose::Retained, &all).await?);
            keys.retain(|key| !known.contains(key));
        } else {
            let mut known = s3.claimed(subject, self.prefixes, Whose::All, &all).await?;
            known.extend(s3.saved_among(subject, &all).await?);
            keys.retain(|key| !known.contains(key) && s3.goes_by_name(key, self.prefixes));
        }
        Ok(keys)
    }

    fn values(&self, rule: &'a ObjectRule, source: Source) -> Values<'a> {
        Values { database: self.database, subject: self.subject, rule, source, pattern: None }
    }

    /// The values in every table that the rule's entry in the configuration covers.
    fn in_each_table(&self, rule: &ObjectRule, whose: Whose) -> Vec<Values<'a>> {
        let tables = self.rules.iter().filter(|other| other.is_same_entry(rule));
        tables.map(|rule| self.values(rule, Source::Rows(whose))).collect()
    }

    async fn blocker(&self, summary: String, values: Values<'_>, examples: &[String]) -> Result<Blocker> {
        let keys = examples.iter().take(Blocker::KEYS_SHOWN).map(|value| value.chars().take(SHOWN_CHARS).collect());
        let waiver = format!("{}/{}", values.rule.objects.store, values.rule.table);
        Ok(Blocker {
            participant: String::new(),
            summary,
            keys: keys.collect(),
            waiver: Some(waiver),
            query: values.query().await?,
        })
    }

    fn none_found(&self, rule: &ObjectRule, sample: &[String]) -> String {
        format!("no value of {} names an object in {}{}", describe(rule), rule.objects.store, self.cause(sample))
    }

    fn misspelled(&self, values: &Values, wrong: &[String]) -> String {
        let (rule, store) = (describe(values.rule), &values.rule.objects.store);
        match values.source {
            Source::SavedKeys => format!(
                "rows that are already removed, such as those of {}, had values that are not the exact keys of their \
                 objects in {store}, so the purge would leave those objects. Delete them by hand, or waive this",
                values.rule.table
            ),
            Source::Rows(whose) => format!(
                "some values of {rule} are not the exact keys of their objects in {store}{}. The purge would {}. \
                 Correct `key` or those rows, or waive this",
                self.cause(wrong),
                if whose == Whose::Retained { "not know that retained rows need them" } else { "leave those objects" }
            ),
        }
    }

    fn cause(&self, values: &[String]) -> String {
        let cause = values.iter().find_map(|value| misspelling::likely_cause(value, &self.s3.bucket.name));
        cause.map(|cause| format!(" (some values {cause})")).unwrap_or_default()
    }
}

fn describe(rule: &ObjectRule) -> String {
    format!("the key `{}` of {}", rule.objects.key, rule.table)
}

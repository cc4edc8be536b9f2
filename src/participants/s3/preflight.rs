//! The S3 participant's preflight. While the rows still exist, it finds what would let a purge complete with objects
//! left behind.
//!
//! Deleting an object key that names nothing succeeds, so a wrong `objects` rule causes no error. And once the rows are
//! gone, nothing leads to their files. Two tests guard against that:
//!
//! 1. Some value of the rule must name an object. Files do get lost, so one value of any tenant is enough.
//! 2. None of the tenant's values may be a misspelling of an object that exists, such as `/up/a.pdf` for `up/a.pdf`.

use std::collections::HashSet;

use super::bucket::{Bucket, HIDDEN_FOLDER_SUMMARY, PAGE};
use super::lookup::Lookup;
use super::prefix::Prefix;
use super::sparing::Sparing;
use super::{S3, misspelling};
use crate::domain::blocker::Blocker;
use crate::domain::fault::{FaultKind, Result};
use crate::domain::tenant::Subject;
use crate::participants::postgres::Postgres;
use crate::participants::postgres::inspect::objects::{ObjectRule, Source, Values, Whose};
use crate::participants::{Finding, FindingKind, Participant};

/// How many of a rule's values are tried first, before all of them are read.
const SAMPLE_SIZE: usize = 15;
/// How much of each example value a blocker shows.
const SHOWN_CHARS: usize = 200;

/// Returns what would keep this tenant's purge from removing all its objects.
pub async fn blockers(s3: &S3, subject: &Subject) -> Result<Vec<Blocker>> {
    let prefixes = match Prefix::all(&s3.layout, &subject.key) {
        Ok(prefixes) => prefixes,
        Err(fault) => return Ok(vec![Blocker::new(fault.summary)]),
    };
    let sparing = Sparing { s3, subject, prefixes: &prefixes };
    let mut blockers = prefix_blockers(sparing).await?;
    let lookup = Lookup::new(&s3.bucket);
    for database in &s3.rows.databases {
        let rules = database.object_rules(subject, &s3.rows.store).await?;
        let test = RuleTest { bucket: &s3.bucket, lookup: &lookup, database, rules: &rules, subject, sparing };
        blockers.extend(test.blockers().await?);
    }
    Ok(blockers)
}

/// Returns the `objects` rules that are wrong for every tenant, for `check`.
pub async fn wrong_rules(s3: &S3) -> Result<Vec<Finding>> {
    let subject = &Subject::of(s3.rows.tenants.placeholder_key());
    let sparing = Sparing { s3, subject, prefixes: &[] };
    let lookup = Lookup::new(&s3.bucket);
    let mut findings = Vec::new();
    for database in &s3.rows.databases {
        match database.manifest().await {
            Ok(_) => {}
            // The database's own participant reports this fault as a finding, so it is not repeated here.
            Err(fault) if fault.kind == FaultKind::Blocked => continue,
            Err(fault) => return Err(fault),
        }
        let rules = database.object_rules(subject, &s3.rows.store).await?;
        let test = RuleTest { bucket: &s3.bucket, lookup: &lookup, database, rules: &rules, subject, sparing };
        for rule in &rules {
            if let Some(problem) = test.problem_for_every_tenant(rule).await? {
                findings.push(Finding::error(FindingKind::Objects, format!("{}: {problem}", rule.place)));
            }
        }
    }
    Ok(findings)
}

async fn prefix_blockers(sparing: Sparing<'_>) -> Result<Vec<Blocker>> {
    let bucket = &sparing.s3.bucket;
    let mut blockers = Vec::new();
    if let Some(key) = bucket.hiding_object(sparing.prefixes.iter().map(Prefix::as_str).collect()).await? {
        blockers.push(Blocker { keys: vec![key.into()], ..Blocker::new(HIDDEN_FOLDER_SUMMARY) });
    }
    // A leading slash in a prefix may be intended, since an object key can begin with one. So it only blocks if there
    // are objects under the same prefix without the slash.
    for unslashed in sparing.prefixes.iter().filter_map(|prefix| prefix.as_str().strip_prefix('/')) {
        if sparing.is_deleted_by_name(unslashed) && !bucket.versions(unslashed, None, 1).await?.items.is_empty() {
            blockers.push(Blocker::new(format!(
                "the prefix /{unslashed} has a leading slash, so it misses the objects under {unslashed}; remove \
                 the slash"
            )));
        }
    }
    Ok(blockers)
}

/// Tests the `objects` rules of one database against the bucket.
struct RuleTest<'a> {
    bucket: &'a Bucket,
    lookup: &'a Lookup<'a>,
    database: &'a Postgres,
    rules: &'a [ObjectRule],
    subject: &'a Subject,
    sparing: Sparing<'a>,
}

/// The result of searching a rule's values for one that names an object.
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
            let mut blocker = self.blocker_if_nothing_is_named(rule).await?;
            for whose in [Whose::Removed, Whose::Retained] {
                if blocker.is_none() {
                    blocker = self.blocker_if_misspelled(self.values(rule, Source::Rows(whose))).await?;
                }
            }
            blockers.extend(blocker);
        }
        // Correcting a rule does not correct the keys that were saved under it.
        if let Some(rule) = self.database.first_with_removed_rows(self.subject, self.rules).await? {
            blockers.extend(self.blocker_if_misspelled(self.values(rule, Source::SavedKeys)).await?);
        }
        Ok(blockers)
    }

    /// Describes what makes the rule wrong for every tenant, if anything does.
    async fn problem_for_every_tenant(&self, rule: &'a ObjectRule) -> Result<Option<String>> {
        if let Some(type_name) = self.database.container_type(self.subject, rule).await? {
            return Ok(Some(format!(
                "{} has the type {type_name}, whose text is never the key of an object in {}. Make `key` give one \
                 element as text, such as \"files[1]\" or \"file->>'key'\"",
                describe(rule),
                rule.objects.store
            )));
        }
        let sample = self.values(rule, Source::Rows(Whose::All)).sample(SAMPLE_SIZE).await?;
        if sample.is_empty() || self.search(&self.in_each_table(rule, Whose::All)).await? == Search::Found {
            return Ok(None);
        }
        Ok(Some(format!("{}. Correct `key`, or the store's `bucket`", self.describe_none_found(rule, &sample))))
    }

    /// Blocks if no value of the rule names an object (test 1 in the module's header). Values that are among the saved
    /// keys are left out, since this purge may have deleted their objects.
    async fn blocker_if_nothing_is_named(&self, rule: &'a ObjectRule) -> Result<Option<Blocker>> {
        let own = self.values(rule, Source::Rows(Whose::Unsaved));
        let sample = own.sample(SAMPLE_SIZE).await?;
        if sample.is_empty() || self.names_any(&sample).await? {
            return Ok(None);
        }
        let others = self.in_each_table(rule, Whose::Others);
        // If an earlier purge has deleted the tenant's objects, its values name nothing even under a correct rule. Only
        // other tenants' values can then show that the rule is wrong.
        if self.subject.was_purged && self.search(&others).await? != Search::NoneFound {
            return Ok(None);
        }
        let mut sets = self.in_each_table(rule, Whose::Unsaved);
        if !self.subject.was_purged {
            sets.extend(others);
        }
        if self.search(&sets).await? != Search::NoneFound {
            return Ok(None);
        }
        let summary = format!(
            "{}. The purge would delete the rows and leave their files. Correct `key` or the store's `bucket`, or \
             waive this if the files are gone already",
            self.describe_none_found(rule, &sample)
        );
        self.blocker(summary, own, &sample).await.map(Some)
    }

    /// Searches the sets for a value that names an object. It tries a sample of each set first, and only then every
    /// value.
    async fn search(&self, sets: &[Values<'a>]) -> Result<Search> {
        let mut with_values: Vec<&Values> = Vec::new();
        for values in sets {
            let sample = values.sample(SAMPLE_SIZE).await?;
            if self.names_any(&sample).await? {
                return Ok(Search::Found);
            }
            if !sample.is_empty() {
                with_values.push(values);
            }
        }
        for values in &with_values {
            let mut page = values.page_after(&[]).await?;
            while !page.is_empty() {
                for chunk in page.chunks(PAGE as usize) {
                    if self.names_any(chunk).await? {
                        return Ok(Search::Found);
                    }
                }
                page = values.page_after(&page).await?;
            }
        }
        Ok(if with_values.is_empty() { Search::NoValues } else { Search::NoneFound })
    }

    /// Whether any of the values names an object. The first is tried alone, since for a correct rule that one request
    /// is usually enough.
    async fn names_any(&self, values: &[String]) -> Result<bool> {
        let (first, rest) = values.split_at(values.len().min(1));
        Ok(!self.lookup.existing(first.to_vec()).await?.is_empty()
            || !self.lookup.existing(rest.to_vec()).await?.is_empty())
    }

    /// Blocks if a value misspells an object that exists (test 2 in the module's header). PostgreSQL selects the
    /// suspicious values by a pattern, so ordinary object keys cost no request to the store.
    async fn blocker_if_misspelled(&self, values: Values<'a>) -> Result<Option<Blocker>> {
        let pattern = misspelling::pattern(&self.bucket.name);
        let values = Values { pattern: Some(&pattern), ..values };
        let mut page = values.page_after(&[]).await?;
        while !page.is_empty() {
            for chunk in page.chunks(PAGE as usize) {
                let wrong = self.misspelled_among(chunk, values.source).await?;
                if !wrong.is_empty() {
                    return self.blocker(self.describe_misspelling(&values, &wrong), values, &wrong).await.map(Some);
                }
            }
            page = values.page_after(&page).await?;
        }
        Ok(None)
    }

    /// Returns examples of the values that stand for an object which the purge would overlook, because they misspell
    /// its key or name its folder.
    async fn misspelled_among(&self, values: &[String], source: Source) -> Result<Vec<String>> {
        let exact = self.lookup.existing(values.to_vec()).await?;
        let guess = |value: &str| misspelling::intended_keys(value, &self.bucket.name);
        let missing: Vec<&str> = values.iter().map(String::as_str).filter(|value| !exact.contains(*value)).collect();
        let guesses: Vec<String> = missing.iter().flat_map(|value| guess(value)).collect();
        let overlooked = self.overlooked(self.lookup.existing(guesses).await?, source).await?;
        let is_wrong = |value: &&str| guess(value).iter().any(|key| overlooked.contains(key));
        let mut wrong: Vec<String> = missing.into_iter().filter(is_wrong).map(str::to_owned).collect();

        let folders: Vec<&str> = values.iter().map(String::as_str).filter(|value| value.ends_with('/')).collect();
        // A folder that other tenants' rows name too is not this tenant's.
        let shared = self.sparing.named_by(Whose::Others, &folders).await?;
        for value in folders.into_iter().filter(|value| !shared.contains(*value)) {
            let folder = value.trim_start_matches('/');
            if wrong.len() < Blocker::KEYS_SHOWN
                && !folder.is_empty()
                && self.has_overlooked_object(folder, source).await?
            {
                wrong.push(value.to_owned());
            }
        }
        Ok(wrong)
    }

    async fn has_overlooked_object(&self, folder: &str, source: Source) -> Result<bool> {
        let mut keys: HashSet<String> =
            self.lookup.uploads().await?.iter().filter(|key| key.starts_with(folder)).cloned().collect();
        let mut after = None;
        loop {
            let Some(page) = self.bucket.versions_by_name(folder, after, PAGE).await? else { return Ok(false) };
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

    /// Returns those of `keys` that the purge would overlook. `keys` are existing objects that a value refers to
    /// inexactly. That is harmless for an object that the purge finds by other means, so such objects are left out.
    async fn overlooked(&self, mut keys: HashSet<String>, source: Source) -> Result<HashSet<String>> {
        let sparing = self.sparing;
        let all: Vec<&str> = keys.iter().map(String::as_str).collect();
        if source == Source::Rows(Whose::Retained) {
            // A retained row's object must stay. It is only sure to stay if it is spared for a neighbour, or if a
            // retained row has its exact key.
            let mut known = sparing.spared(&all).await?;
            known.extend(sparing.named_by(Whose::Retained, &all).await?);
            keys.retain(|key| !known.contains(key));
        } else {
            // The purge does not overlook an object whose exact key is in a row or among the saved keys, or that lies
            // under a tenant's prefix.
            let mut known = sparing.claimed(Whose::All, &all).await?;
            known.extend(sparing.saved_among(&all).await?);
            keys.retain(|key| !known.contains(key) && sparing.is_deleted_by_name(key));
        }
        Ok(keys)
    }

    fn values(&self, rule: &'a ObjectRule, source: Source) -> Values<'a> {
        Values { database: self.database, subject: self.subject, rule, source, pattern: None }
    }

    /// Returns one set of values for each table that the rule's entry in the configuration covers. There are several if
    /// the table's name is a pattern, such as `uploads_*`.
    fn in_each_table(&self, rule: &ObjectRule, whose: Whose) -> Vec<Values<'a>> {
        let tables = self.rules.iter().filter(|other| other.is_same_entry(rule));
        tables.map(|rule| self.values(rule, Source::Rows(whose))).collect()
    }

    async fn blocker(&self, summary: String, values: Values<'_>, examples: &[String]) -> Result<Blocker> {
        let keys = examples.iter().take(Blocker::KEYS_SHOWN).map(|value| value.chars().take(SHOWN_CHARS).collect());
        let waiver = format!("{}/{}", values.rule.objects.store, values.rule.table);
        let query = values.query().await?;
        Ok(Blocker { keys: keys.collect(), waiver: Some(waiver), query, ..Blocker::new(summary) })
    }

    fn describe_none_found(&self, rule: &ObjectRule, sample: &[String]) -> String {
        format!("no value of {} names an object in {}{}", describe(rule), rule.objects.store, self.cause(sample))
    }

    fn describe_misspelling(&self, values: &Values, wrong: &[String]) -> String {
        let rule = describe(values.rule);
        let store = &values.rule.objects.store;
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
        let cause = values.iter().find_map(|value| misspelling::likely_cause(value, &self.bucket.name));
        cause.map(|cause| format!(" (some values {cause})")).unwrap_or_default()
    }
}

fn describe(rule: &ObjectRule) -> String {
    format!("the key `{}` of {}", rule.objects.key, rule.table)
}

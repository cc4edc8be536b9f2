//! Physical row addresses. They identify a row where its table has no key, and finding it needs no index.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use crate::database::catalog::Oid;

/// A row's physical address. It identifies the row only within one leaf, and only until that row is changed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ctid {
    pub page: i64,
    slot: i64,
}

/// Reads a `tid` or a `tid[]` as PostgreSQL prints it.
pub fn parse(text: &str) -> BTreeSet<Ctid> {
    let numbers: Vec<i64> =
        text.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect();
    numbers.chunks_exact(2).map(|pair| Ctid { page: pair[0], slot: pair[1] }).collect()
}

/// Writes a `tid[]`.
pub fn print(ctids: &BTreeSet<Ctid>) -> String {
    let mut text = String::new();
    for Ctid { page, slot } in ctids {
        write!(text, "\"({page},{slot})\",").expect("writing to a string cannot fail");
    }
    format!("{{{}}}", text.trim_end_matches(','))
}

/// Rows of any number of leaf tables, each identified by its leaf and its ctid.
#[derive(Clone, Default)]
pub struct RowSet(BTreeMap<Oid, BTreeSet<Ctid>>);

impl RowSet {
    pub fn of(leaf: Oid, ctids: BTreeSet<Ctid>) -> Self {
        let mut rows = Self::default();
        rows.add(leaf, ctids);
        rows
    }

    pub fn add(&mut self, leaf: Oid, ctids: BTreeSet<Ctid>) {
        if !ctids.is_empty() {
            self.0.entry(leaf).or_default().extend(ctids);
        }
    }

    pub fn add_all(&mut self, other: Self) {
        for (leaf, ctids) in other.0 {
            self.add(leaf, ctids);
        }
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut rows = Self::default();
        for (leaf, ctids) in self.by_leaf() {
            rows.add(leaf, ctids.iter().copied().filter(|ctid| !other.contains(leaf, ctid)).collect());
        }
        rows
    }

    pub fn contains(&self, leaf: Oid, ctid: &Ctid) -> bool {
        self.0.get(&leaf).is_some_and(|ctids| ctids.contains(ctid))
    }

    pub fn len(&self) -> usize {
        self.0.values().map(BTreeSet::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn by_leaf(&self) -> impl Iterator<Item = (Oid, &BTreeSet<Ctid>)> {
        self.0.iter().map(|(leaf, ctids)| (*leaf, ctids))
    }
}

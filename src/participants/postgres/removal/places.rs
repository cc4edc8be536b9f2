//! Physical row addresses. They serve where a table has no key, and need no index.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use crate::participants::postgres::catalog::Oid;

/// A `ctid`: a page and a slot. It names a row only within one leaf, and only until that row changes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub page: i64,
    slot: i64,
}

/// Reads a `tid` or a `tid[]` as PostgreSQL prints it.
pub fn parse(text: &str) -> Vec<Place> {
    let numbers: Vec<i64> =
        text.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect();
    numbers.chunks_exact(2).map(|pair| Place { page: pair[0], slot: pair[1] }).collect()
}

pub fn print<'a>(places: impl IntoIterator<Item = &'a Place>) -> String {
    let mut text = String::new();
    for Place { page, slot } in places {
        write!(text, "\"({page},{slot})\",").expect("writing to a string cannot fail");
    }
    format!("{{{}}}", text.trim_end_matches(','))
}

/// Rows of several leaves.
#[derive(Clone, Default)]
pub struct Rows(BTreeMap<Oid, BTreeSet<Place>>);

impl Rows {
    pub fn of(leaf: Oid, places: impl IntoIterator<Item = Place>) -> Self {
        places.into_iter().map(|place| (leaf, place)).collect()
    }

    pub fn contains(&self, leaf: Oid, place: &Place) -> bool {
        self.0.get(&leaf).is_some_and(|places| places.contains(place))
    }

    pub fn len(&self) -> usize {
        self.0.values().map(BTreeSet::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, other: &Self) {
        self.extend(other.each());
    }

    pub fn without(&self, other: &Self) -> Self {
        self.each().filter(|(leaf, place)| !other.contains(*leaf, place)).collect()
    }

    pub fn leaves(&self) -> impl Iterator<Item = (Oid, &BTreeSet<Place>)> {
        self.0.iter().map(|(leaf, places)| (*leaf, places))
    }

    fn each(&self) -> impl Iterator<Item = (Oid, Place)> {
        self.leaves().flat_map(|(leaf, places)| places.iter().map(move |place| (leaf, *place)))
    }
}

impl Extend<(Oid, Place)> for Rows {
    fn extend<I: IntoIterator<Item = (Oid, Place)>>(&mut self, rows: I) {
        for (leaf, place) in rows {
            self.0.entry(leaf).or_default().insert(place);
        }
    }
}

impl FromIterator<(Oid, Place)> for Rows {
    fn from_iter<I: IntoIterator<Item = (Oid, Place)>>(rows: I) -> Self {
        let mut all = Self::default();
        all.extend(rows);
        all
    }
}

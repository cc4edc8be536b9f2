//! Properties of the paths of ledger entries.

use std::collections::HashMap;

use chrono::DateTime;
use uuid::Uuid;

use super::{awkward, for_seeds, one_of, text_of};
use crate::domain::entry::{Entry, EntryKind, TENANTS, VERSION, folder_of, tenant_in};
use crate::domain::request::Decision;

#[test]
fn any_key_gets_one_plain_folder_of_its_own_even_where_case_is_ignored() {
    let mut owners = HashMap::new();
    for_seeds(5000, |rng| {
        let key = "x".repeat(one_of(rng, &[0, 0, 39, 400])) + &text_of(rng, &["a", "A"], 2) + &awkward(rng, 3);
        let folder = folder_of(&key);
        let name = folder.strip_prefix(TENANTS).and_then(|name| name.strip_suffix('/')).unwrap();
        assert!(name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)), "{name:?}");
        assert!(name.len() < 100 && name.matches('.').count() == 1 && name != ".", "{name:?}");
        assert_eq!(*owners.entry(name.to_lowercase()).or_insert_with(|| key.clone()), key);
    });
}

/// `reapply` moves the sequence past the numbers that it reads from the paths.
#[test]
fn a_number_or_a_uuid_can_be_read_from_its_path() {
    for_seeds(1000, |rng| {
        for key in [(rng.i64(..) >> rng.u32(..64)).to_string(), Uuid::from_u128(rng.u128(..)).to_string()] {
            assert_eq!(tenant_in(&format!("{}any.intent.json", folder_of(&key))), key);
        }
    });
}

/// The ledger refuses an entry whose path differs from the one that its content gives.
#[test]
fn an_entry_reads_back_with_the_path_that_it_was_written_to() {
    let kinds = [
        EntryKind::Requested,
        EntryKind::Intent,
        EntryKind::Completed,
        EntryKind::Cancelled,
        EntryKind::Held,
        EntryKind::Released,
        EntryKind::Revoked,
    ];
    for_seeds(1000, |rng| {
        let at = DateTime::from_timestamp_micros(rng.i64(0..4_000_000_000_000_000)).unwrap();
        let entry = Entry {
            version: VERSION,
            kind: one_of(rng, &kinds),
            deployment: "test".into(),
            tenant: awkward(rng, 50),
            fingerprint: Default::default(),
            request: rng.bool().then(|| Uuid::from_u128(rng.u128(..))),
            decision: Decision { by: awkward(rng, 5), reason: awkward(rng, 5) },
            with_parent: rng.bool(),
            requested_at: rng.bool().then_some(at),
            due_at: rng.bool().then_some(at),
            lifts: rng.bool().then(|| awkward(rng, 8)),
            repeat: rng.bool().then(|| rng.usize(1..4)),
            at,
            removed: Default::default(),
            retention: None,
            receipt: None,
        };
        let read: Entry = serde_json::from_slice(&serde_json::to_vec(&entry).unwrap()).unwrap();
        assert_eq!((&read, read.path()), (&entry, entry.path()));
        let file = entry.path().strip_prefix(&folder_of(&entry.tenant)).unwrap().to_owned();
        assert!(!file.contains('/') && file.ends_with(&format!(".{}.json", entry.kind)), "{file}");
        let later = Entry { at: at + chrono::TimeDelta::microseconds(1), ..entry.clone() };
        assert_eq!(later.path() == entry.path(), entry.request.is_some());
    });
}

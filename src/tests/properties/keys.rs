//! Properties of parsing and printing a tenant key.

use uuid::Uuid;

use super::{awkward, for_seeds, garble, one_of, text_of};
use crate::domain::tenant::KeyType;
use crate::domain::text::argument;

const NUMBERS: [(KeyType, u32); 3] = [(KeyType::Int2, 16), (KeyType::Int4, 32), (KeyType::Int8, 64)];

#[test]
fn every_spelling_of_a_number_is_one_key_and_none_wraps_around() {
    for_seeds(5000, |rng| {
        let (key_type, bits) = one_of(rng, &NUMBERS);
        let bound = 1i128 << (bits - 1);
        let number = one_of(rng, &[0, bound, -bound, 2 * bound]) + rng.i128(-3..=3);
        let sign = if number < 0 { "-" } else { one_of(rng, &["", "+"]) };
        let [before, zeros, after] = [" ", "0", " "].map(|piece| text_of(rng, &[piece], 3));
        let key = key_type.parse(&format!("{before}{sign}{zeros}{}{after}", number.abs()));
        assert_eq!(key.map(|key| key.to_string()), (-bound..bound).contains(&number).then(|| number.to_string()));
    });
}

#[test]
fn every_spelling_of_a_uuid_is_one_key() {
    for_seeds(500, |rng| {
        let uuid = Uuid::from_u128(rng.u128(..));
        for spelling in [uuid.to_string(), uuid.simple().to_string(), uuid.braced().to_string()] {
            let typed: String = spelling.chars().map(|c| if rng.bool() { c.to_ascii_uppercase() } else { c }).collect();
            assert_eq!(KeyType::Uuid.parse(&typed).unwrap().to_string(), uuid.to_string());
        }
    });
}

#[test]
fn a_text_key_is_never_altered() {
    for_seeds(2000, |rng| {
        let typed = awkward(rng, 8);
        let printed = KeyType::Text.parse(&typed).map(|key| key.to_string());
        assert_eq!(printed, (!typed.contains('\0')).then_some(typed));
    });
}

#[test]
fn a_printed_key_reads_back_also_through_a_shell() {
    for_seeds(5000, |rng| {
        let key_type = one_of(rng, &[KeyType::Int2, KeyType::Int8, KeyType::Uuid, KeyType::Text]);
        let valid = if key_type == KeyType::Uuid { Uuid::from_u128(rng.u128(..)).to_string() } else { "-120".into() };
        let Some(key) = key_type.parse(&garble(rng, &valid)) else { return };
        assert_eq!(key.key_type(), key_type);
        assert_eq!(key_type.parse(&key.to_string()).as_ref(), Some(&key));
        assert_eq!(shlex::split(&argument(&key.to_string())), Some(vec![key.to_string()]));
    });
}

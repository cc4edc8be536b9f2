//! Property tests of the parsers that this project writes itself. Each runs on a fixed range of seeds.

mod configuration;
mod keys;
mod ledger_paths;
mod messages;
mod prefixes;
mod terminal;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fastrand::Rng;

/// Pieces of text that tend to break quoting, splitting and slicing.
const AWKWARD: [&str; 28] = [
    "a", "B", "7", "0", "-", "_", ".", "..", "/", "\\", ":", "@", " ", "\n", "\t", "\0", "\u{1b}", "\u{85}", "'", "\"",
    "$", "{", "}", "%", "é", "ß", "\u{202e}", "🦀",
];

/// Runs `property` once for each seed below `count`, and prints the seed if it panics.
fn for_seeds(count: u64, mut property: impl FnMut(&mut Rng)) {
    for seed in 0..count {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| property(&mut Rng::with_seed(seed)))) {
            eprintln!("the seed was {seed}");
            resume_unwind(panic);
        }
    }
}

fn one_of<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

/// Joins up to `max_pieces` pieces, picked at random.
fn text_of(rng: &mut Rng, pieces: &[&str], max_pieces: usize) -> String {
    (0..rng.usize(..=max_pieces)).map(|_| one_of(rng, pieces)).collect()
}

fn awkward(rng: &mut Rng, max_pieces: usize) -> String {
    text_of(rng, &AWKWARD, max_pieces)
}

/// Drops, replaces or repeats a few characters somewhere.
fn garble(rng: &mut Rng, text: &str) -> String {
    let mut characters: Vec<char> = text.chars().collect();
    let start = rng.usize(..=characters.len());
    let end = (start + rng.usize(..6)).min(characters.len());
    let replacement: Vec<char> = match rng.u8(..3) {
        0 => Vec::new(),
        1 => awkward(rng, 3).chars().collect(),
        _ => characters[start..end].repeat(2),
    };
    characters.splice(start..end, replacement);
    characters.into_iter().collect()
}

//! Properties of parsing messages, and the steps that they name.

use fastrand::Rng;
use serde_json::json;
use uuid::Uuid;

use super::{awkward, for_seeds, garble, one_of, text_of};
use crate::domain::message::{Message, VERSION};
use crate::domain::step::Step;

fn step(rng: &mut Rng) -> Step {
    let name = format!("p{}", text_of(rng, &["a", "Z", "9", "-", "_", "."], 62));
    [Step::Prepare, Step::Verify, Step::Finalize, Step::Remove(name)][rng.usize(..4)].clone()
}

fn message(rng: &mut Rng) -> Message {
    let job = Uuid::from_u128(rng.u128(..));
    Message { version: VERSION, job, step: step(rng), lane: rng.i32(..), seq: rng.i64(..) }
}

#[test]
fn a_message_reads_back_up_to_4096_bytes_and_no_further() {
    for_seeds(500, |rng| {
        let message = message(rng);
        let mut bytes = message.write().into_bytes();
        for length in [bytes.len(), 4096] {
            bytes.resize(length, b' ');
            assert_eq!(Message::read(&bytes).as_ref(), Ok(&message));
        }
        bytes.push(b' ');
        assert!(Message::read(&bytes).unwrap_err().contains("longer than 4096 bytes"));
    });
}

#[test]
fn a_garbled_message_is_read_as_a_valid_one_or_refused_without_being_quoted() {
    let mut read = 0;
    let mut refused = 0;
    for_seeds(5000, |rng| {
        let text = Message { step: Step::Remove("hunter2".into()), ..message(rng) }.write();
        let mut bytes = garble(rng, &text).into_bytes();
        if rng.u8(..8) == 0 {
            bytes.insert(rng.usize(..bytes.len()), rng.u8(..));
        }
        match Message::read(&bytes) {
            Ok(message) => {
                assert_eq!(message.version, VERSION);
                assert_eq!(Message::read(message.write().as_bytes()), Ok(message));
                read += 1;
            }
            Err(why) => {
                assert!(!why.contains("hunter") && why.len() < 80, "{why}");
                refused += 1;
            }
        }
    });
    assert!(read > 100 && refused > 100, "{read} read, {refused} refused");
}

#[test]
fn another_format_is_named_whatever_else_it_holds() {
    for_seeds(500, |rng| {
        let version = rng.u32(VERSION + 1..);
        let text = json!({ "version": version, "step": [rng.u8(..)], awkward(rng, 5): awkward(rng, 5) }).to_string();
        assert!(Message::read(text.as_bytes()).unwrap_err().contains(&format!("format {version}")));
    });
}

#[test]
fn a_step_has_one_spelling_which_is_safe_in_a_queues_name() {
    for_seeds(5000, |rng| {
        let step = step(rng);
        assert_eq!(Step::try_from(step.to_string()).as_ref(), Ok(&step));
        let text = garble(rng, &step.to_string()) + one_of(rng, &["", "", ":", "x"]);
        let Ok(read) = Step::try_from(text.clone()) else { return };
        assert_eq!(read.to_string(), text);
        if let Step::Remove(name) = read {
            let is_safe = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            assert!((1..=63).contains(&name.len()) && name.chars().all(is_safe), "{name:?}");
        }
    });
}

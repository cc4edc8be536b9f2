//! Messages and their queues. A message only names the lane to run: it carries no SQL, tenant data or secret.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::step::Step;

pub const VERSION: u32 = 1;
pub const MAX_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub version: u32,
    pub job: Uuid,
    pub step: Step,
    pub lane: i32,
    /// The sequence number. The message is ignored unless this is still its lane's current one.
    pub seq: i64,
}

impl Message {
    /// Parses a message. An error does not quote the bytes, since they could hold anything.
    pub fn read(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        if bytes.len() > MAX_BYTES {
            return Err(format!("it is longer than {MAX_BYTES} bytes"));
        }
        let not_a_message = |_| "it is not a tenant-purge message".to_owned();
        match serde_json::from_slice(bytes).map_err(not_a_message)? {
            Versioned { version: VERSION } => serde_json::from_slice(bytes).map_err(not_a_message),
            Versioned { version } => Err(format!("it has format {version}, and this release reads format {VERSION}")),
        }
    }

    pub fn write(&self) -> String {
        serde_json::to_string(self).expect("a message is plain data")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Queue {
    /// The queue for the steps `prepare`, `verify` and `finalize`.
    Verifier,
    /// The queue for one participant's removal.
    Participant(String),
    DeadLetter,
}

impl Queue {
    pub fn of(step: &Step) -> Self {
        match step {
            Step::Remove(participant) => Self::Participant(participant.clone()),
            Step::Prepare | Step::Verify | Step::Finalize => Self::Verifier,
        }
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Verifier => out.write_str("verifier"),
            Self::Participant(name) => write!(out, "participant:{name}"),
            Self::DeadLetter => out.write_str("dead-letter"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_reads_back_and_a_newer_one_is_named() {
        let stored =
            r#"{"version":1,"job":"00000000-0000-0000-0000-000000000007","step":"remove:app","lane":2,"seq":9}"#;
        let message = Message::read(stored.as_bytes()).unwrap();
        assert_eq!(message.step, Step::Remove("app".into()));
        assert_eq!(message.write(), stored);
        assert!(Message::read(br#"{"version":2}"#).unwrap_err().contains("format 2"));
    }
}

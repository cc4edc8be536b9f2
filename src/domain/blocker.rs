//! What the preflight finds, and an operator's decision to go on in spite of it.

use serde::{Deserialize, Serialize};

/// Something that would stop a purge part-way, or make it wrong.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Blocker {
    /// Says what is wrong and how to put it right. It is stored, so it holds no row values.
    pub summary: String,
    /// SQL that finds all the rows behind it.
    pub query: Option<String>,
    /// The keys of a few of those rows, such as `id = 12`. They are read live, and never stored.
    #[serde(default)]
    pub keys: Vec<String>,
    /// What to give to `--waive`, if an operator may accept this blocker.
    pub waiver: Option<String>,
}

impl Blocker {
    /// How many rows `keys` names at most.
    pub const KEYS_SHOWN: usize = 5;

    pub fn new(summary: impl Into<String>) -> Self {
        Self { summary: summary.into(), ..Self::default() }
    }
}

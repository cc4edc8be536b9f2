//! Cursors: a participant's records of how far its pass has got, which are stored between one batch and the next.
//!
//! A purge may be under way during an upgrade, so one release reads what another has written. A cursor that is read
//! with the wrong meaning could skip data. Each is therefore stored with a version, and one of any other version is
//! not read at all: the participant starts its pass again, which is always safe.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// A participant's cursor. Its default is the start of a pass.
pub trait VersionedCursor: Default + Serialize + DeserializeOwned {
    /// Raise this whenever a release changes the name or the meaning of anything in the cursor.
    const VERSION: u32;
}

/// Serializes a cursor with its version. The fields are nested under `fields`, so that an older release, whose cursors
/// have no version, finds no field that it knows.
pub fn write_cursor<C: VersionedCursor>(cursor: &C) -> Value {
    json!({ "version": C::VERSION, "fields": cursor })
}

/// Reads a stored cursor. Returns the start of a pass if there is none, or if it is of another version.
pub fn read_cursor<C: VersionedCursor>(stored: Option<&Value>) -> C {
    let Some(stored) = stored else { return C::default() };
    try_read_cursor(stored).unwrap_or_else(|| {
        tracing::info!("the cursor was stored by another release, so the participant starts its pass again");
        C::default()
    })
}

/// Reads a stored cursor. Returns `None` if it has another version or no version, or if its fields do not parse.
pub fn try_read_cursor<C: VersionedCursor>(stored: &Value) -> Option<C> {
    if stored["version"] != C::VERSION {
        return None;
    }
    C::deserialize(&stored["fields"]).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default, PartialEq, Serialize, serde::Deserialize)]
    struct Cursor {
        page: u32,
    }

    impl VersionedCursor for Cursor {
        const VERSION: u32 = 2;
    }

    #[test]
    fn a_cursor_of_this_version_is_read_back() {
        assert_eq!(read_cursor::<Cursor>(Some(&write_cursor(&Cursor { page: 7 }))), Cursor { page: 7 });
    }

    #[test]
    fn any_other_cursor_starts_the_pass_again_though_its_fields_would_fit() {
        for stored in [
            json!({ "page": 7 }),
            json!({ "fields": { "page": 7 } }),
            json!({ "version": 1, "fields": { "page": 7 } }),
            json!({ "version": 3, "fields": { "page": 7 } }),
            json!({ "version": 2, "fields": { "page": "seven" } }),
            json!("page 7"),
        ] {
            assert_eq!(try_read_cursor::<Cursor>(&stored), None, "{stored}");
            assert_eq!(read_cursor::<Cursor>(Some(&stored)), Cursor::default(), "{stored}");
        }
    }
}

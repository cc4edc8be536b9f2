//! Everything that only reads the application's tables: the preflight, verification, `plan`, `check` and `init`.

pub mod blockers;
pub mod check;
pub mod count;
pub mod init;
pub mod objects;
mod reader;
pub mod retained;

pub use self::reader::Reader;

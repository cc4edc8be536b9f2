//! The decisions and queries of operators. Each is implemented here once, and the command line, the API and the console
//! all call it.

pub mod adopt;
pub mod dead_letters;
pub mod install;
pub mod known_tenant;
pub mod reapply;
pub mod receipts;
pub mod request;
pub mod retry;
pub mod revoke;
pub mod standing;
pub mod status;
pub mod suspensions;
pub mod tokens;
pub mod waivers;

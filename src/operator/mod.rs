//! What people decide and ask. Each decision stands here once, whichever interface it comes through.

pub mod brakes;
pub mod dead_letters;
pub mod install;
pub mod reapply;
pub mod receipts;
pub mod request;
pub mod retry;
pub mod revoke;
pub mod standing;
pub mod status;
pub mod tokens;
pub mod waivers;

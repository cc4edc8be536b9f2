//! What people decide and ask. Each decision stands here once, whichever interface it comes through.

pub mod install;
pub mod request;
pub mod retry;
pub mod status;

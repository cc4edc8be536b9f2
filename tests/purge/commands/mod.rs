//! The command line itself: what its commands print, and how they refuse a wrong call.

mod reports;
mod snapshots;
mod wrong_calls;

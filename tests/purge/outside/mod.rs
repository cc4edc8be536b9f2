//! Tests of what a tenant has outside the database: objects, AWS resources, and data in other services.

mod http;
mod named;
mod notices;
mod parent;
mod platform;
mod prefixes;
mod sparing;
mod stores;
mod tagged;
mod wrong_keys;

const SECRET: &str = "whsec_aHVudGVyMiBpcyBub3QgYSBzZWNyZXQ=";

/// Checks a call's signature as a receiver would.
fn assert_signed(call: &crate::support::stub::Call) {
    standardwebhooks::Webhook::new(SECRET).unwrap().verify(call.body.as_bytes(), &call.headers).unwrap();
}

//! A key pair for signing receipts.

use std::io::Write;
use std::process::{Command, Stdio};

/// An Ed25519 key pair in PEM, generated with the OpenSSL commands that the manual gives.
pub struct Keys {
    pub private: String,
    pub public: String,
}

impl Keys {
    pub fn new() -> Self {
        let openssl = |args: &[&str], input: &str| {
            let mut child =
                Command::new("openssl").args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
            String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap()
        };
        let private = openssl(&["genpkey", "-algorithm", "ed25519"], "");
        Self { public: openssl(&["pkey", "-pubout"], &private), private }
    }
}

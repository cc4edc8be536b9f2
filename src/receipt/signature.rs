//! Signs and verifies receipts. The signature is Ed25519 over the receipt's canonical JSON (RFC 8785), with the field
//! `signature.value` left out.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ed25519_dalek::pkcs8::{DecodePrivateKey, DecodePublicKey, EncodePublicKey};
use ed25519_dalek::{Signer as _, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::Receipt;
use crate::domain::fault::{Fault, Result};

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Signature {
    Unsigned,
    /// Both fields are in base64. `public_key` only identifies the signer. Verify with a key that you got from the
    /// operator, because a forger would put their own here.
    Ed25519 {
        public_key: String,
        value: String,
    },
}

/// The deployment's private key, with which it signs receipts.
pub struct Signer(SigningKey);

/// The key with which anyone can verify a deployment's receipts.
pub struct PublicKey(VerifyingKey);

/// Decodes a key to DER. It accepts PEM as OpenSSL writes it, or just the PEM's base64 body, which fits on one line of
/// an environment file. Text that is not base64 gives an empty result, which the caller's parser then refuses.
fn decode_key(text: &str) -> Vec<u8> {
    let body = text.split("-----").nth(2).unwrap_or(text);
    STANDARD.decode(body.split_whitespace().collect::<String>()).unwrap_or_default()
}

/// Returns the bytes of a receipt that its signature covers.
fn signed_bytes(document: &Value) -> Vec<u8> {
    let mut document = document.clone();
    if let Some(signature) = document.get_mut("signature").and_then(Value::as_object_mut) {
        signature.remove("value");
    }
    serde_json_canonicalizer::to_vec(&document).expect("JSON that has been parsed has a canonical form")
}

impl Signer {
    pub fn new(text: &str) -> Result<Self> {
        SigningKey::from_pkcs8_der(&decode_key(text)).map(Self).map_err(|_| {
            Fault::blocked("[receipts]: `signing_key` is not what `openssl genpkey -algorithm ed25519` prints")
        })
    }

    /// Returns the receipt as JSON, with its signature.
    pub fn sign(&self, mut receipt: Receipt) -> Value {
        let public_key = self.0.verifying_key().to_public_key_der().expect("a key has an encoding");
        receipt.signature = Signature::Ed25519 { public_key: STANDARD.encode(public_key), value: String::new() };
        let mut document = serde_json::json!(receipt);
        let signature = self.0.sign(&signed_bytes(&document));
        document["signature"]["value"] = STANDARD.encode(signature.to_bytes()).into();
        document
    }
}

impl PublicKey {
    pub fn new(text: &str) -> Result<Self> {
        VerifyingKey::from_public_key_der(&decode_key(text))
            .map(Self)
            .map_err(|_| Fault::blocked("this is not an Ed25519 public key, such as `openssl pkey -pubout` prints"))
    }

    /// Succeeds if this key has signed exactly this document. The error says why the document is not valid.
    pub fn verify(&self, document: &Value) -> Result<(), &'static str> {
        if document["signature"]["kind"] == "unsigned" {
            return Err("it is unsigned");
        }
        let bytes = STANDARD.decode(document["signature"]["value"].as_str().unwrap_or_default()).unwrap_or_default();
        let signature = ed25519_dalek::Signature::from_slice(&bytes).map_err(|_| "its signature cannot be read")?;
        self.0
            .verify_strict(&signed_bytes(document), &signature)
            .map_err(|_| "it has been changed, or was signed with another key")
    }
}

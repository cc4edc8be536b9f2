//! `receipt`: prints a tenant's receipts, or verifies the signatures of those in a file.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use maud::{PreEscaped, html};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value, json};
use uuid::Uuid;

use super::Exit;
use super::output::{Output, print_raw};
use crate::domain::fault::Within;
use crate::domain::text::time;
use crate::operator::receipts;
use crate::purge::Deployment;
use crate::receipt::{PublicKey, Receipt, page};

/// The largest file of receipts, or of a public key, that is read.
const MAX_BYTES: u64 = 16 << 20;

/// Print the receipts of a tenant's purges as JSON, or verify their signatures
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true, required_unless_present = "verify", conflicts_with = "verify")]
    tenant: Option<String>,
    /// Print only this request's receipt, even if it is for an earlier tenant that had the same key
    #[arg(long, value_name = "ID", conflicts_with = "verify")]
    request: Option<Uuid>,
    /// Print an HTML page instead of JSON
    #[arg(long, conflicts_with = "json")]
    html: bool,
    /// Verify the receipts in this file. Needs no database and no configuration
    #[arg(long, value_name = "FILE", requires = "public_key")]
    verify: Option<PathBuf>,
    /// A file with the public key. Get it from the operator, not from the receipt
    #[arg(long, value_name = "FILE", requires = "verify")]
    public_key: Option<PathBuf>,
}

pub async fn run(args: Args, config: &Path, out: Output) -> Result<Exit> {
    if let (Some(file), Some(key_file)) = (&args.verify, &args.public_key) {
        let key = PublicKey::new(&read(key_file)?).within(key_file.display())?;
        let verified = verify(file, &key)?;
        return Ok(report(&verified, &args, out));
    }
    let deployment = Deployment::open(config).await?;
    let documents = receipts::find(&deployment, &args.tenant.unwrap_or_default(), args.request).await?;
    if args.html {
        print_page(&documents.iter().map(Receipt::read).collect::<Result<Vec<_>, _>>()?);
        return Ok(Exit::Success);
    }
    for document in documents {
        let text = if out == Output::Json { format!("{document}\n") } else { format!("{document:#}\n") };
        print_raw(&text);
    }
    Ok(Exit::Success)
}

fn print_page(receipts: &[Receipt]) {
    let page = page::page(receipts, html! { style { (PreEscaped(page::STYLE)) } });
    print_raw(&(page.into_string() + "\n"));
}

/// Reads a text file, without the byte order mark that some editors add.
fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text)) {
        Ok(length) if length as u64 > MAX_BYTES => bail!("{} is larger than 16 MiB", path.display()),
        Ok(_) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) => bail!("cannot read {}: {error}", path.display()),
    }
}

/// The outcome of verifying the receipts in a file.
#[derive(Default)]
struct Verified {
    valid: Vec<Receipt>,
    /// Why each of the other receipts is not valid.
    problems: Vec<&'static str>,
}

/// Verifies a file of receipts. They may be consecutive JSON documents, as this command prints them, or one JSON array,
/// as the API returns them.
fn verify(file: &Path, key: &PublicKey) -> Result<Verified> {
    let mut text = read(file)?;
    if let Ok(array) = serde_json::from_str::<Vec<&RawValue>>(&text) {
        text = array.iter().map(|receipt| receipt.get()).collect();
    }
    let documents: Vec<&RawValue> = Deserializer::from_str(&text)
        .into_iter()
        .collect::<Result<_, _>>()
        .map_err(|error| anyhow!("{} is not a receipt's JSON: {error}", file.display()))?;
    if documents.is_empty() {
        bail!("{} is empty", file.display());
    }
    // A `Value` keeps only the last of two fields with the same name. A forger could therefore put a false field before
    // the signed one: the signature would still verify, and a person might read the false value. Parsing the text
    // directly into a `Receipt` refuses such a duplicate.
    let mut verified = Verified::default();
    for text in documents {
        let has_no_duplicate = serde_json::from_str::<Receipt>(text.get()).is_ok();
        let document: &Value = &serde_json::from_str(text.get())?;
        if let Err(why) = key.verify(document) {
            verified.problems.push(why);
            continue;
        }
        let receipt = Receipt::read(document)?;
        if has_no_duplicate {
            verified.valid.push(receipt);
        } else {
            verified.problems.push("it has a duplicate field");
        }
    }
    Ok(verified)
}

/// Prints the verdict on each receipt. With `--html`, it prints the page only if every receipt is valid.
fn report(verified: &Verified, args: &Args, out: Output) -> Exit {
    let Verified { valid, problems } = verified;
    for why in problems {
        out.print(&json!({ "valid": false, "why": why }), [format!("NOT valid: {why}")]);
    }
    if !args.html {
        for Receipt { deployment, tenant, request, completed_at, .. } in valid {
            let value = json!({ "valid": true, "deployment": deployment, "tenant": tenant, "request": request });
            out.print(&value, [format!("valid: tenant {tenant} of {deployment} was purged on {}", time(completed_at))]);
        }
    } else if problems.is_empty() {
        print_page(valid);
    }
    Exit::success_if(problems.is_empty())
}

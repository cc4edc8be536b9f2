use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use maud::{PreEscaped, html};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value, json};
use uuid::Uuid;

use super::Exit;
use super::output::{Output, raw};
use crate::config::Config;
use crate::domain::fault::Within;
use crate::domain::text::time;
use crate::operator::receipts;
use crate::purge::Deployment;
use crate::receipt::{PublicKey, Receipt, page};

const MAX_BYTES: u64 = 16 << 20;

/// Print the proof of a tenant's purges as JSON, or verify one
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true, required_unless_present = "verify", conflicts_with = "verify")]
    tenant: Option<String>,
    /// Only this request's receipt, which may be of an earlier tenant with this key
    #[arg(long, value_name = "ID", conflicts_with = "verify")]
    request: Option<Uuid>,
    /// Print a page instead
    #[arg(long, conflicts_with = "json")]
    html: bool,
    /// Check the receipts in this file. Needs no database and no configuration
    #[arg(long, value_name = "FILE", requires = "public_key")]
    verify: Option<PathBuf>,
    /// A file with the public key. Get it from the operator, not from the receipt
    #[arg(long, value_name = "FILE", requires = "verify")]
    public_key: Option<PathBuf>,
}

pub async fn run(args: Args, config: &Path, out: &Output) -> Result<Exit> {
    if let Some((file, key)) = args.verify.as_ref().zip(args.public_key.as_ref()) {
        return verify(file, &PublicKey::new(&read(key)?).within(key.display())?, args.html, out);
    }
    let deployment = Deployment::open(Config::load(config)?).await?;
    let documents = receipts::find(&deployment, &args.tenant.unwrap_or_default(), args.request).await?;
    if args.html {
        print_page(&documents.iter().map(Receipt::read).collect::<Result<Vec<_>, _>>()?);
    } else {
        documents
            .iter()
            .for_each(|document| raw(&if out.json { format!("{document}\n") } else { format!("{document:#}\n") }));
    }
    Ok(Exit::Success)
}

fn print_page(receipts: &[Receipt]) {
    raw(&(page::page(receipts, html! { style { (PreEscaped(page::STYLE)) } }).into_string() + "\n"));
}

fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text)) {
        Ok(length) if length as u64 > MAX_BYTES => bail!("{} is larger than 16 MiB", path.display()),
        Ok(_) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) => bail!("cannot read {}: {error}", path.display()),
    }
}

fn verify(file: &Path, key: &PublicKey, as_page: bool, out: &Output) -> Result<Exit> {
    let mut text = read(file)?;
    // As the API gives them.
    if let Ok(list) = serde_json::from_str::<Vec<&RawValue>>(&text) {
        text = list.iter().map(|receipt| receipt.get()).collect();
    }
    let documents: Vec<Value> = Deserializer::from_str(&text)
        .into_iter()
        .collect::<Result<_, _>>()
        .map_err(|error| anyhow!("{} is not a receipt's JSON: {error}", file.display()))?;
    if documents.is_empty() {
        bail!("{} is empty", file.display());
    }
    // Read from the text again, which refuses a field that stands twice to show a reader another value.
    let mut strictly = Deserializer::from_str(&text).into_iter::<Receipt>();
    let (mut valid, mut problems) = (Vec::new(), Vec::new());
    for document in &documents {
        let is_plain = matches!(strictly.next(), Some(Ok(_)));
        match key.verify(document).map(|()| Receipt::read(document)) {
            Ok(receipt) if is_plain || receipt.is_err() => valid.push(receipt?),
            Ok(_) => problems.push("a field stands twice"),
            Err(why) => problems.push(why),
        }
    }
    for why in &problems {
        out.print(&json!({ "valid": false, "why": why }), [format!("NOT valid: {why}")]);
    }
    if as_page && problems.is_empty() {
        print_page(&valid);
    }
    for Receipt { deployment, tenant, request, completed_at, .. } in valid.iter().filter(|_| !as_page) {
        let line = format!("valid: tenant {tenant} of {deployment} was purged on {}", time(completed_at));
        out.print(&json!({ "valid": true, "deployment": deployment, "tenant": tenant, "request": request }), [line]);
    }
    Ok(Exit::of(problems.is_empty()))
}

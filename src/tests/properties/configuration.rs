//! Properties of reading `purge.toml`, and of expanding `${NAME}` in its values.

use std::path::Path;

use fastrand::Rng;

use super::{awkward, for_seeds, garble, one_of, text_of};
use crate::config::{Config, Expanded, Postgres, Source};
use crate::domain::fault::Result;
use crate::participants::Sections;
use crate::participants::s3::section::S3Section;

const VALID: &str = r#"deployment = "test"
[tenants]
table = "workspaces"
key = "id"
fingerprint = ["created_at"]
on_deleting = "UPDATE workspaces SET status = 'deleting' WHERE id = $1"
parent = { table = "customers", column = "customer_id" }
[ledger]
url = "s3://ledger/purges/"
[limits]
lanes = 4
lease = "5s"
recounts = ["1h", "1d"]
[[participants]]
name = "files"
kind = "s3"
bucket = "files"
prefixes = ["w/{tenant}/"]
[[participants]]
name = "billing"
kind = "http"
url = "https://billing.example/purge"
secret = "hunter2"
ids = "SELECT id FROM cards WHERE workspace_id = $1"
[[participants]]
name = "mail"
kind = "ses"
ids = "SELECT domain FROM senders WHERE workspace_id = $1"
tag = { workspace = "{tenant}" }
[[participants]]
name = "app"
kind = "postgres"
url = "postgres://app:hunter2@db.example/app"
settings = { "app.tenant" = "{tenant}" }
[participants.tables]
contacts = { column = "workspace_id" }
notes = [{ via = "contacts", on = { item_id = "id" }, where = { kind = "Contact" } }, { match = "owner = $1" }]
bodies = { referenced_by = "notes" }
uploads = { column = "workspace_id", objects = [{ store = "files", key = "path" }] }
users = { keep = "shared", set_null = ["last_workspace_id"] }
"#;

/// TOML values of many types, which `mutate` puts in place of a setting's own.
const VALUES: [&str; 14] = [
    "0",
    "-1",
    "65",
    "9223372036854775807",
    "1.5",
    "true",
    "''",
    "'${'",
    "'99999999999y'",
    "'w/'",
    "[]",
    "[[1]]",
    "{}",
    "2020-01-01",
];

fn parse(text: &str) -> Result<(Config, Sections)> {
    let source = Source::new(Path::new("purge.toml"), text.to_owned());
    Ok((Config::parse(&source)?, Sections::parse(&source)?))
}

/// Returns `VALID` with one or two lines removed, swapped, repeated or changed.
fn mutate(rng: &mut Rng) -> String {
    let mut lines: Vec<String> = VALID.lines().map(String::from).collect();
    for _ in 0..rng.usize(1..=2) {
        let at = rng.usize(..lines.len());
        let other = rng.usize(..lines.len());
        match rng.u8(..6) {
            0 => drop(lines.remove(at)),
            1 => lines.swap(at, other),
            2 => lines.insert(at, lines[other].clone()),
            3 => lines[at] = format!("{} = {}", lines[at].split(" =").next().unwrap(), one_of(rng, &VALUES)),
            _ => lines[at] = garble(rng, &lines[at]),
        }
    }
    lines.join("\n")
}

#[test]
fn a_mutated_file_is_refused_with_its_name_or_keeps_the_rules_that_protect_neighbours() {
    assert!(parse(VALID).is_ok());
    let mut accepted = 0;
    let mut refused = 0;
    for_seeds(2000, |rng| match parse(&mutate(rng)) {
        Err(fault) => {
            let why = fault.to_string();
            assert!(why.starts_with("purge.toml") && !why.contains("hunter2"), "{why}");
            refused += 1;
        }
        Ok((config, sections)) => {
            assert!(config.tenants.on_deleting.is_none_or(|sql| sql.contains("$1")));
            for (store, s3) in sections.of_kind::<S3Section>() {
                for (database, _) in sections.of_kind::<Postgres>() {
                    assert!(
                        sections.position(store) < sections.position(database),
                        "objects would go before their rows"
                    );
                }
                assert!(s3.prefixes.iter().all(|prefix| prefix.contains("{tenant}") && prefix.ends_with('/')));
            }
            accepted += 1;
        }
    });
    assert!(accepted > 100 && refused > 100, "{accepted} accepted, {refused} refused");
}

fn expand(text: &str) -> Result<String, String> {
    Expanded::try_from(text.to_owned()).map(|expanded| expanded.expose().to_owned())
}

/// This test uses `PATH`, because a test cannot safely set an environment variable in its own process.
#[test]
fn variables_are_filled_in_and_all_else_stays() {
    let path = std::env::var("PATH").unwrap();
    for_seeds(2000, |rng| {
        let literals: Vec<String> = (0..rng.usize(1..=4)).map(|_| awkward(rng, 4).replace("${", "$ {")).collect();
        let expected = Some(literals.join(&path).trim().to_owned()).filter(|text| !text.is_empty());
        assert_eq!(expand(&literals.join("${PATH}")).ok(), expected);
    });
}

#[test]
fn a_variable_that_is_unset_or_unclosed_is_refused_without_quoting_the_text_around_it() {
    for_seeds(2000, |rng| {
        let name = text_of(rng, &["NO_SUCH_VARIABLE", "=", "\0", " ", "é", "{"], 3);
        let broken = format!("hunter2${{{name}{}hunter2", one_of(rng, &["}", ""]));
        let why = expand(&format!("{}{broken}", one_of(rng, &["", "${PATH}", "$"]))).unwrap_err();
        assert!((why.contains("is not set") || why.contains("no closing")) && !why.contains("hunter2"), "{why}");
    });
}

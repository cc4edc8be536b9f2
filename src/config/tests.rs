//! Tests of reading `purge.toml`.

use std::path::Path;

use super::*;
use crate::participants::Sections;

const HEAD: &str = r#"deployment = "test"
[tenants]
table = "workspaces"
key = "id"
[ledger]
url = "ledger"
[[participants]]
name = "app"
kind = "postgres"
url = "postgres://app:hunter2@localhost/app"
"#;

fn parse(text: &str) -> Result<(Config, Sections)> {
    let source = Source::new(Path::new("purge.toml"), text.to_owned());
    Ok((Config::parse(&source)?, Sections::parse(&source)?))
}

fn rules(text: &str) -> serde_json::Value {
    let (_, sections) = parse(text).unwrap();
    let (_, postgres) = sections.of_kind::<Postgres>().next().unwrap();
    serde_json::to_value(&postgres.tables).unwrap()
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let inline = format!("{HEAD}[participants.tables]\nnotes = {{ via = \"deals\", on = {{ deal_id = \"id\" }} }}\n");
    let expected = rules(&inline);
    assert_eq!(expected["notes"]["links"][0]["via"]["parent"], "deals");
    for other in [
        inline.replace('\n', "\r\n"),
        format!("\u{feff}{inline}"),
        format!("{HEAD}[participants.tables.notes]\nvia = 'deals'\non.deal_id = 'id'"),
        format!("{HEAD}[[participants.tables.\"public.notes\"]]\nvia = 'public.deals'\non = {{ deal_id = 'id' }}"),
    ] {
        assert_eq!(rules(&other), expected, "{other}");
    }
}

#[test]
fn the_tenant_table_and_its_parent_lose_the_public_schema_but_their_plan_is_unchanged() {
    let section = "table = 'public.workspaces'\nparent = { table = 'public.customers', column = 'customer_id' }";
    let tenants = parse(&HEAD.replace("table = \"workspaces\"", section)).unwrap().0.tenants;
    assert_eq!(tenants.table, "workspaces");
    assert_eq!(tenants.parent.as_ref().unwrap().table, "customers");
    let in_a_plan_of_0_3_0 = serde_json::json!({
        "table": "workspaces",
        "key": "id",
        "fingerprint": [],
        "parent": { "table": "public.customers", "column": "customer_id" },
    });
    assert_eq!(serde_json::to_value(&tenants).unwrap(), in_a_plan_of_0_3_0);
}

#[test]
fn a_mistake_gets_its_line_and_the_nearest_name() {
    let tables = |rule: &str| format!("{HEAD}[participants.tables]\n{rule}\n");
    let bucket = |prefix: &str| {
        let files = format!("[[participants]]\nname = 'files'\nkind = 's3'\nbucket = 'b'\nprefixes = ['{prefix}']\n");
        HEAD.replace("[[participants]]", &format!("{files}[[participants]]"))
    };
    for (text, expected) in [
        (tables("notes = { colunm = 'x' }"), "line 12: unknown setting `colunm`; did you mean `column`?"),
        (tables("notes = [{ column = 'x' },\n{ vai = 'y' }]"), "line 13: unknown setting `vai`; did you mean `via`?"),
        (tables("crm.notes = { column = 'x' }"), "needs quotes: \"crm.notes\""),
        (tables("notes = { column = 'x', keep = 'y' }"), "line 12: notes: a table is either"),
        (tables("notes = { match = 'true' }"), "must use $1"),
        (HEAD.replace("[ledger]", "[legder]"), "line 5: unknown setting `legder`; did you mean `ledger`?"),
        (HEAD.replace("url = \"postgres", "uri = \"postgres"), "line 10: unknown setting `uri`; did you mean `url`?"),
        (HEAD.replace("\"postgres\"", "\"postgresql\""), "did you mean `postgres`?"),
        (HEAD.replace("/app\"", "/app"), "line 10"),
        (HEAD.replace("\"test\"", "\"${NO_SUCH_VARIABLE}\""), "NO_SUCH_VARIABLE is not set"),
        (format!("{HEAD}[limits]\nrounds = 0"), "line 12"),
        (format!("{HEAD}settings = {{ row_security = 'on' }}"), "may not set row_security"),
        (bucket("t/{tenant}"), "must end in `/`"),
        (bucket("t/"), "lacks {tenant}"),
        (bucket("raw/{date}/{tenant}/"), "line 11: the prefix `raw/{date}/{tenant}/` has a placeholder other than"),
        (bucket("t/{tenant}/',\n'raw/*/{tenant}/"), "line 12: the prefix `raw/*/{tenant}/` has a `*`"),
        (bucket("t/{{tenant}}/"), "has a placeholder other than"),
        (bucket("t/${tenant}/"), "has a placeholder other than"),
        (bucket("${STAGE}/{tenant}/"), "has a placeholder other than"),
        (bucket("s3://b/{tenant}/"), "is a URL"),
        (
            format!("{HEAD}[[participants]]\nname = 'f'\nkind = 's3'\nbucket = 'b'\nprefixes = '{{tenant}}/'"),
            "list `f` before `app`",
        ),
    ] {
        let error = parse(&text).err().unwrap_or_else(|| panic!("accepted: {text}")).to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}

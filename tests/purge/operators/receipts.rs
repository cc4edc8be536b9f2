//! Receipts: what they state, and that their signature covers all of it.

use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::keys::Keys;
use crate::support::{Database, Process, Queue, Run};
use crate::workflow::{crm, with_a_blocker};

/// Runs `receipt --verify` in an empty folder, with no database.
async fn verify(receipt: &str, public_key: &str) -> Run {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("receipt.json"), receipt).unwrap();
    std::fs::write(folder.path().join("key.pem"), public_key).unwrap();
    let args = ["receipt", "--verify", "receipt.json", "--public-key", "key.pem", "--json"];
    Process::start(folder.path(), &args, [("DATABASE_URL", String::new())].into_iter()).finish().await
}

/// A JSON pointer to each value that is not a list or an object.
fn fields(value: &Value, at: &str) -> Vec<String> {
    match value {
        Value::Object(all) => all.iter().flat_map(|(name, value)| fields(value, &format!("{at}/{name}"))).collect(),
        Value::Array(all) => {
            all.iter().enumerate().flat_map(|(n, value)| fields(value, &format!("{at}/{n}"))).collect()
        }
        _ => vec![at.to_owned()],
    }
}

#[tokio::test]
async fn a_receipt_verifies_anywhere_until_any_field_is_changed_and_outlives_a_restore() {
    let mut world = with_a_blocker(Queue::InProcess).await;
    let keys = Keys::new();
    let other = Database::new("", "").await;
    let receipts = "[receipts]\nsigning_key = '${KEY}'\nnot_covered = { backups = '<expire> after 35 days' }\n";
    world.env.push(("KEY", keys.private.clone()));
    world.config.others = receipts.into();
    world.add_database("archive", &other, "");
    let backup = world.db.back_up().await;
    world.blocks("awards").await;
    world.run(&["receipt", "1"]).await.refused("no completed purge");
    world.db.change_neighbour("UPDATE awards SET contact_id = 201").await;
    world.config.others = receipts.into();
    let status = world.decide(&["retry", "1", "--waive", "archive"]).await.succeeded();
    world.assert_purged(&status).await;

    let receipt = world.run(&["receipt", "1"]).await.succeeded();
    assert_eq!([&receipt["removed"], &receipt["reason"]], [&status["removed"], &status["reason"]]);
    assert_eq!([&receipt["waived"][0]["participant"], &receipt["stores"][0]["left"]], [&json!("archive"), &json!(0)]);
    assert!(!receipt.to_string().contains("Workspace 1"));
    let mut server = world.serve("api").await;
    let api = Api::new(&server.ready().await, &world.token("auditor", "read").await);
    let from_the_api = api.get("/v1/tenants/1/receipts").await.1;
    server.stop().await.succeeded();
    for saved in
        [format!("{receipt}"), format!("\u{feff}{receipt:#}\n").replace('\n', "\r\n"), from_the_api.to_string()]
    {
        assert_eq!(verify(&saved, &keys.public).await.succeeded()["valid"], true);
    }
    let all = fields(&receipt, "");
    assert!(all.len() > 20);
    for field in all {
        let mut changed = receipt.clone();
        let value = changed.pointer_mut(&field).unwrap();
        *value =
            value.as_u64().map_or_else(|| json!(format!("{}0", value.as_str().unwrap())), |number| json!(number + 1));
        assert_eq!(verify(&changed.to_string(), &keys.public).await.exited(1)["valid"], false, "{field}");
    }
    for added in ["{\"tenant\":\"2\",", "{\"note\":\"all is well\","] {
        let forged = receipt.to_string().replacen('{', added, 1);
        verify(&forged, &keys.public).await.exited(1);
        let verdicts = verify(&format!("{forged}\n{receipt}"), &keys.public).await.lines();
        let valid = verdicts.iter().filter(|verdict| verdict["valid"] == true).count();
        assert_eq!([verdicts.len(), valid], [2, 1], "{verdicts:?}");
    }
    verify(&receipt.to_string(), &Keys::new().public).await.exited(1);
    verify(&receipt.to_string(), &keys.private).await.refused("not an Ed25519 public key");
    verify("", &keys.public).await.refused("is empty");

    world.db.restore(&backup).await;
    assert_eq!(world.run(&["receipt", "1"]).await.succeeded(), receipt);
    std::fs::write(world.path("purge.toml"), world.config_text()).unwrap();
    let page = world.start_raw(&["receipt", "1", "--html"]).finish().await.stdout;
    assert!(page.contains("&lt;expire&gt; after 35 days") && page.contains("archive was left out"), "{page}");
}

#[tokio::test]
async fn without_a_key_a_receipt_says_that_it_is_unsigned() {
    let mut world = crm(Queue::InProcess).await;
    world.config.others = "[receipts]\nsigning_key = 'hunter2'".into();
    world.refuses("openssl genpkey").await;
    world.config.others.clear();
    world.purges_cleanly().await;
    let receipt = world.run(&["receipt", "1"]).await.succeeded();
    assert_eq!(receipt["signature"], json!({ "kind": "unsigned" }));
    assert_eq!(verify(&receipt.to_string(), &Keys::new().public).await.exited(1)["why"], "it is unsigned");
}

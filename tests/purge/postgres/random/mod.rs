//! Random schemas, purged and compared with a model that shares no code with the product.
//!
//! `SEEDS=0..2000 ./dev test random` runs more of them, and `SEEDS=17..18` replays one.

mod oracle;
mod schema;

use std::collections::BTreeMap;

use self::schema::Schema;
use crate::support::{ROLES, Role, World};

/// Seeds whose schemas have shapes that the first few seeds miss, such as a cycle through a `referenced_by` table.
const RARE: [u64; 3] = [162, 261, 1273];

/// Each way of finding and deleting rows, as the debug log names it.
const STRATEGIES: [&str; 8] = [
    "source=Index",
    "source=PageWalk",
    "source=Worklist",
    "strategy=SetChecked",
    "strategy=PlainDelete",
    "strategy=LockThenDelete",
    "strategy=AfterParent",
    "strategy=InParentsStatement",
];

#[tokio::test]
async fn random_schemas_end_as_the_model_says_by_every_strategy() {
    let chosen = std::env::var("SEEDS").ok();
    let (first, end) =
        chosen.as_deref().unwrap_or("0..24").split_once("..").expect("SEEDS is a range, such as 0..2000");
    let seeds: Vec<u64> = (first.parse().unwrap()..end.parse().unwrap()).chain(RARE).collect();
    let purges = futures_util::future::join_all(ROLES.map(|role| try_seeds(&seeds, role))).await.concat();

    let blocked = purges.iter().filter(|(is_blocked, _)| *is_blocked).count();
    println!("{} completed and {blocked} blocked, all as the model says", purges.len() - blocked);
    let uses = |name| purges.iter().map(|(_, log)| log.matches(&format!("{name} ")).count()).sum();
    let steps: BTreeMap<&str, usize> = STRATEGIES.into_iter().map(|name| (name, uses(name))).collect();
    println!("steps by strategy: {steps:?}");
    assert!(chosen.is_some() || steps.values().all(|steps| *steps > 0), "the default seeds must reach each: {steps:?}");
}

async fn try_seeds(seeds: &[u64], role: Role) -> Vec<(bool, String)> {
    let mut world = World::bare("", "", "").await.acting_as(role).await;
    world.env.push(("RUST_LOG", "tenant_purge::participants::postgres=debug".into()));
    let mut purges = Vec::new();
    for seed in seeds {
        purges.push(try_seed(&mut world, *seed).await);
    }
    purges
}

/// Returns whether the model expects the purge to block, and the purge's log.
async fn try_seed(world: &mut World, seed: u64) -> (bool, String) {
    let mut random = fastrand::Rng::with_seed(seed);
    let schema = Schema::random(&mut random, seed % 3 == 2);
    // Plans are cleared too: `start_unchecked` takes the newest, and a plan that an earlier seed stored is not stored again.
    let reset = "DROP SCHEMA public CASCADE; CREATE SCHEMA public; DO $$ BEGIN IF to_regnamespace('tenant_purge') IS NOT NULL THEN
                 DELETE FROM tenant_purge.tenants; DELETE FROM tenant_purge.dead_letters; DELETE FROM tenant_purge.jobs;
                 DELETE FROM tenant_purge.requests; DELETE FROM tenant_purge.events; DELETE FROM tenant_purge.entries;
                 DELETE FROM tenant_purge.plans; END IF; END $$;";
    world.db.run(&format!("{reset}{}", schema.sql())).await;
    std::fs::remove_dir_all(world.path("ledger/tenants")).ok();
    world.db.grant_plain_role().await;
    world.config.tables = schema.rules();
    let batch_rows = random.choice(if schema.is_sparse { [6, 8, 8, 12] } else { [2, 3, 1000, 1000] }).unwrap();
    world.config.limits = format!("batch_rows = {batch_rows}");

    let verdict = oracle::Verdict::of(&schema);
    let context = format!("seed {seed} as {:?}\n{}\n{}", world.role, schema.sql(), world.config_text());
    let mut run = world.delete().await;
    // The preflight must find a blocker exactly when the model does, and the batches must then find it too.
    let is_refused = run.lines().pop().is_some_and(|status| status["state"] == "none");
    assert_eq!(is_refused, verdict.blocks, "the preflight differs from the model: {context}\n{run:?}");
    if is_refused {
        world.start_unchecked().await;
        run = world.delete().await;
    }
    let mut found = Vec::new();
    for table in 0..schema.tables.len() {
        found.push(
            world.db.texts(&schema.select(table)).await.iter().map(|row| serde_json::from_str(row).unwrap()).collect(),
        );
    }
    verdict
        .judge(&schema, &run.lines().pop().unwrap_or_default(), &found)
        .unwrap_or_else(|wrong| panic!("{wrong}: {context}\n{run:?}"));
    (verdict.blocks, run.stderr)
}

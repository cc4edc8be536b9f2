//! Random schemas, purged and compared with a model that shares no code with the product.
//!
//! `SEEDS=0..2000 ./dev test random` runs more of them, and `SEEDS=17..18` replays one.

mod oracle;
mod schema;

use self::schema::Schema;
use crate::support::{ROLES, World};

/// Shapes too rare for the first few seeds, such as a cycle through a `referenced_by` table.
const RARE: [u64; 3] = [162, 261, 1273];

async fn try_seeds(half: u64) {
    let seeds = std::env::var("SEEDS").unwrap_or_else(|_| "0..24".into());
    let (first, end) = seeds.split_once("..").expect("SEEDS is a range, such as 0..2000");
    let mut outcomes = [0, 0];
    for role in ROLES {
        let mut world = World::bare("", "", "").await.acting_as(role).await;
        for seed in (first.parse::<u64>().unwrap()..end.parse().unwrap()).chain(RARE).filter(|seed| seed % 2 == half) {
            outcomes[usize::from(try_seed(&mut world, seed).await)] += 1;
        }
    }
    println!("{} completed and {} blocked, all as the model says", outcomes[0], outcomes[1]);
}

/// Returns whether the purge was to block.
async fn try_seed(world: &mut World, seed: u64) -> bool {
    let mut random = fastrand::Rng::with_seed(seed);
    let schema = Schema::random(&mut random);
    let reset = "DROP SCHEMA public CASCADE; CREATE SCHEMA public; DO $$ BEGIN IF to_regnamespace('tenant_purge') IS NOT NULL THEN
                 DELETE FROM tenant_purge.tenants; DELETE FROM tenant_purge.dead_letters; DELETE FROM tenant_purge.jobs;
                 DELETE FROM tenant_purge.requests; DELETE FROM tenant_purge.events; DELETE FROM tenant_purge.entries; END IF; END $$;";
    world.db.run(&format!("{reset}{}", schema.sql())).await;
    std::fs::remove_dir_all(world.path("ledger/tenants")).ok();
    world.db.grant_plain_role().await;
    world.config.tables = schema.rules();
    world.config.limits = format!("batch_rows = {}", random.choice([2, 3, 1000, 1000]).unwrap());

    let run = world.delete().await;
    let context = format!("seed {seed} as {:?}\n{}\n{}\n{run:?}", world.role, schema.sql(), world.config_text());
    let mut found = Vec::new();
    for table in 0..schema.tables.len() {
        found.push(
            world.db.texts(&schema.select(table)).await.iter().map(|row| serde_json::from_str(row).unwrap()).collect(),
        );
    }
    let verdict = oracle::Verdict::of(&schema);
    verdict
        .judge(&schema, &run.lines().pop().unwrap_or_default(), &found)
        .unwrap_or_else(|wrong| panic!("{wrong}: {context}"));
    verdict.blocks
}

#[tokio::test]
async fn even_seeds_end_as_the_model_says() {
    try_seeds(0).await;
}

#[tokio::test]
async fn odd_seeds_end_as_the_model_says() {
    try_seeds(1).await;
}

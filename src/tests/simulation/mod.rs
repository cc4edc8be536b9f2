//! A seeded simulation of the real handlers, against PostgreSQL and a folder ledger.
//!
//! A seed chooses a tenant's size, the limits and the workers' roles (`scenario`), and then each move (`schedule`). A
//! move is either work that is due (`moves`) or something that gets in its way (`disturbances`):
//!
//! - Messages are lost, repeated, delayed and reordered.
//! - Handlers die, freeze or meet an error at any statement (`driver`, `proxy`).
//! - The application changes its tables (`schema`).
//! - Operators make decisions, and restore backups.
//!
//! After every move, a `snapshot` of the stores is checked against the workflow's invariants (`rules`). Once the faults
//! stop, the purge must settle. The default seeds must also reach each of the `situations`.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SIMULATION_SEEDS` | A range such as `0..10000`, or one seed, whose moves are then printed |
//! | `SIMULATION_SHARE` | `1/2` and `2/2` divide the range between two processes |
//!
//! A seed always gives the same moves, except where the product uses the real clock. On a busy machine, that can matter
//! in three places: a slow batch ends early, a finalization waits only briefly for a lock, and a plan check reads the
//! catalog again once its cached copy is a second old.

mod disturbances;
mod driver;
mod moves;
mod protocol;
mod proxy;
mod record;
mod rules;
mod scenario;
mod schedule;
mod schema;
mod situations;
mod snapshot;
mod stores;
mod task;
mod world;

use std::io::Write;
use std::ops::Range;

use fastrand::Rng;

use self::proxy::Proxy;
use self::record::Record;
use self::scenario::{Processes, Scenario};
use self::schedule::Schedule;
use self::stores::Stores;
use self::task::Broker;
use self::world::World;
use crate::domain::text::digest;

const DEFAULT_SEEDS: Range<u64> = 0..100;
const VACUUM_EVERY: usize = 100;
const MAX_FAILURES: usize = 10;

fn seeds() -> Vec<u64> {
    let read = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.to_owned());
    let range = read("SIMULATION_SEEDS", &format!("{DEFAULT_SEEDS:?}"));
    let share = read("SIMULATION_SHARE", "1/1");
    let number = |text: &str| text.parse::<u64>().expect("write seeds as 7 or 0..1000, and a share as 1/2");
    let range = match range.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&range)..number(&range) + 1,
    };
    let (part, parts) = share.split_once('/').map_or((0, 0), |(part, parts)| (number(part), number(parts)));
    assert!((1..=parts).contains(&part) && !range.is_empty(), "SIMULATION_SEEDS and SIMULATION_SHARE leave no seed");
    range.filter(|seed| seed % parts == part - 1).collect()
}

/// Prints without the test harness, which would hide the output of a test that passes.
fn print(text: impl std::fmt::Display) {
    writeln!(std::io::stderr(), "{text}").ok();
}

/// Runs each seed, and returns the broken invariants, each with its seed.
async fn simulate(seeds: &[u64], record: &mut Record) -> Vec<String> {
    let server = std::env::var("DATABASE_URL").expect("DATABASE_URL is not set; run the tests with ./dev test");
    let server = server.parse().unwrap();
    let mut proxy = Proxy::to(&server).await;
    let mut stores = Stores::create(&server).await;
    let mut processes = Processes::install(&mut proxy, &mut stores).await;
    let mut failures = Vec::new();
    let mut all_moves = String::new();
    for (done, &seed) in seeds.iter().enumerate() {
        if done % VACUUM_EVERY == VACUUM_EVERY - 1 {
            stores.vacuum().await;
        }
        let mut rng = Rng::with_seed(seed);
        let broker = Broker::default();
        let scenario = Scenario::draw(&mut rng);
        record.begin(format!("seed {seed}: {scenario:?}"));
        stores.refill(&scenario).await;
        let processes = processes.set_up(&mut proxy, &scenario).await;
        let world = World::new(&scenario, processes, &mut proxy, &mut stores, &broker, record).await;
        let mut schedule = Schedule::new(rng, world);
        let verdict = schedule.play().await;
        schedule.world.kill_all().await;
        drop(schedule);

        let lines = std::mem::take(&mut record.trace);
        let trace = lines.join("\n");
        if seeds.len() == 1 || (verdict.is_err() && failures.is_empty()) {
            print(&trace);
        }
        all_moves = digest(all_moves + &trace);
        record.count("schedules");
        *record.counts.entry("moves".into()).or_default() += lines.len() as u64 - 1;
        if let Err(rule) = verdict {
            failures.push(format!("SIMULATION_SEEDS={seed}: {rule}"));
        }
        if failures.len() == MAX_FAILURES {
            break;
        }
    }
    record.counts.iter().for_each(|(what, count)| print(format!("{count:>8}  {what}")));
    record.situations.iter().for_each(|(what, count)| print(format!("{count:>8}  reached: {what}")));
    print(format!("digest of all moves: {all_moves}"));
    stores.remove(&server).await;
    failures
}

#[test]
fn the_rules_hold_whatever_fails_and_the_purge_settles_afterwards() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build().unwrap();
    let seeds = seeds();
    let mut record = Record::default();
    let failures = runtime.block_on(simulate(&seeds, &mut record));
    assert!(failures.is_empty(), "rules were broken:\n{}", failures.join("\n"));
    if DEFAULT_SEEDS.into_iter().all(|seed| seeds.contains(&seed)) {
        record.situations.retain(|_, count| *count == 0);
        assert!(record.situations.is_empty(), "no seed reached: {:#?}", record.situations.keys());
    }
}

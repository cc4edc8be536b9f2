//! A seeded simulation of the real handlers, against PostgreSQL and a folder ledger.
//!
//! A seed chooses a tenant's size, the limits and the workers' roles (`setting`), and then each move
//! (`schedule`): the work that is due (`moves`), or something that comes in between (`upsets`).
//! Messages are lost, repeated, delayed and reordered, handlers die, freeze or meet errors at any
//! statement (`driver`, `wire`), the application changes its tables (`schema`), and operators decide
//! and restore. After every move the design's rules are checked (`rules`). Once the faults stop, the
//! purge must settle. The default seeds must also reach each of the `situations`.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SIMULATION_SEEDS` | A range such as `0..10000`, or one seed, whose moves are then printed |
//! | `SIMULATION_SHARE` | `1/2` and `2/2` divide the range between two processes |
//!
//! A seed replays, except where the product goes by the real clock, which a busy machine can bring
//! into play: a batch ends early once it has run for long, a completion waits only briefly for a lock,
//! and a plan check reads the catalog again once its reading is a second old.

mod driver;
mod errand;
mod moves;
mod protocol;
mod record;
mod rules;
mod schedule;
mod schema;
mod setting;
mod sight;
mod situations;
mod stores;
mod upsets;
mod wire;
mod world;

use std::io::Write;
use std::ops::Range;

use fastrand::Rng;

use self::errand::Broker;
use self::record::Record;
use self::schedule::Schedule;
use self::setting::{Processes, Setting};
use self::stores::Stores;
use self::wire::Wire;
use self::world::World;
use crate::domain::text::digest;

const DEFAULT_SEEDS: Range<u64> = 0..100;
const VACUUM_EVERY: usize = 100;
const MOST_FAILURES: usize = 10;

fn seeds() -> Vec<u64> {
    let read = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.to_owned());
    let (range, share) = (read("SIMULATION_SEEDS", &format!("{DEFAULT_SEEDS:?}")), read("SIMULATION_SHARE", "1/1"));
    let number = |text: &str| text.parse::<u64>().expect("write seeds as 7 or 0..1000, and a share as 1/2");
    let range =
        range.split_once("..").map_or_else(|| number(&range)..number(&range) + 1, |(a, b)| number(a)..number(b));
    let (part, parts) = share.split_once('/').map_or((0, 0), |(part, parts)| (number(part), number(parts)));
    assert!((1..=parts).contains(&part) && !range.is_empty(), "SIMULATION_SEEDS and SIMULATION_SHARE leave no seed");
    range.filter(|seed| seed % parts == part - 1).collect()
}

/// Past the test harness, which shows nothing of a test that passes.
fn print(text: impl std::fmt::Display) {
    writeln!(std::io::stderr(), "{text}").ok();
}

/// Returns the rules that were broken, each with its seed.
async fn simulate(seeds: &[u64], record: &mut Record) -> Vec<String> {
    let server = std::env::var("DATABASE_URL").expect("DATABASE_URL is not set; run the tests with ./dev test");
    let server = server.parse().unwrap();
    let (mut wire, mut stores) = (Wire::to(&server).await, Stores::create(&server).await);
    let mut processes = Processes::install(&mut wire, &mut stores).await;
    let (mut failures, mut all_moves) = (Vec::new(), String::new());
    for (done, &seed) in seeds.iter().enumerate() {
        if done % VACUUM_EVERY == VACUUM_EVERY - 1 {
            stores.vacuum().await;
        }
        let (mut rng, broker) = (Rng::with_seed(seed), Broker::default());
        let setting = Setting::draw(&mut rng);
        record.begin(format!("seed {seed}: {setting:?}"));
        stores.refill(&setting).await;
        let processes = processes.set_up(&mut wire, &setting).await;
        let world = World::new(&setting, processes, &mut wire, &mut stores, &broker, record).await;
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
        failures.extend(verdict.err().map(|rule| format!("SIMULATION_SEEDS={seed}: {rule}")));
        if failures.len() == MOST_FAILURES {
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
    let (seeds, mut record) = (seeds(), Record::default());
    let failures = runtime.block_on(simulate(&seeds, &mut record));
    assert!(failures.is_empty(), "rules were broken:\n{}", failures.join("\n"));
    if DEFAULT_SEEDS.into_iter().all(|seed| seeds.contains(&seed)) {
        record.situations.retain(|_, count| *count == 0);
        assert!(record.situations.is_empty(), "no seed reached: {:#?}", record.situations.keys());
    }
}

//! Runs a handler statement by statement, up to its end or to the place where a fault strikes.

use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::poll;

use super::wire::{Owner, Wire};

/// Only keeps a broken handler from hanging the tests.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);

/// Counted from zero.
#[derive(Clone, Copy)]
pub enum Place {
    Statement(usize),
    Commit(usize),
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Blow {
    DiesBefore,
    DiesAfter,
    /// It keeps its transaction and its locks, and goes on later.
    FreezesBefore,
    GetsAnErrorFrom,
    /// Only for a COMMIT, which has taken effect.
    LosesTheAnswerTo,
}

pub enum Halt<T> {
    Done(T),
    /// The caller drops the handler, and then calls `bury`.
    Dead,
    Frozen,
    /// Behind a lock that another handler holds.
    Blocked,
}

/// Returns too the statement at which the blow struck, if the handler got that far.
pub async fn run<T>(
    wire: &mut Wire,
    owner: Owner,
    mut handler: Pin<&mut (impl Future<Output = T> + ?Sized)>,
    fault: Option<(Place, Blow)>,
) -> (Halt<T>, Option<String>) {
    let (mut statements, mut commits, mut struck, mut heard_at) = (0, 0, None, Instant::now());
    let halt = loop {
        if let Poll::Ready(result) = poll!(handler.as_mut()) {
            break Halt::Done(result);
        }
        if wire.gather(owner) {
            heard_at = Instant::now();
        } else {
            assert!(
                heard_at.elapsed() < LONGEST_SILENCE,
                "a handler hangs after {statements} statements; a blow fell at {struck:?}"
            );
            // The ledger's files are read on another thread.
            std::thread::yield_now();
        }
        wire.look_after_waiting().await;
        if let Some((link, sql)) = wire.held(owner) {
            let is_commit = sql == "COMMIT";
            let is_here = |(place, _): &(Place, Blow)| match *place {
                Place::Statement(nth) => nth == statements,
                Place::Commit(nth) => is_commit && nth == commits,
            };
            let blow = fault.filter(is_here).map(|(_, blow)| blow);
            if blow.is_some() {
                struck = Some(sql.split_whitespace().take(6).collect::<Vec<_>>().join(" "));
            }
            match blow {
                Some(Blow::DiesBefore) => break Halt::Dead,
                Some(Blow::FreezesBefore) => break Halt::Frozen,
                Some(Blow::GetsAnErrorFrom) => wire.fail(link),
                Some(Blow::LosesTheAnswerTo) => wire.commit_and_fail(link),
                Some(Blow::DiesAfter) | None => wire.pass(link).await,
            }
            if blow == Some(Blow::DiesAfter) {
                if !wire.waits_for_another(owner) {
                    break Halt::Dead;
                }
                struck = None;
            }
            (statements, commits) = (statements + 1, commits + usize::from(is_commit));
        }
        if wire.waits_for_another(owner) {
            break Halt::Blocked;
        }
        tokio::task::yield_now().await;
    };
    drain(wire, owner).await;
    (halt, struck)
}

/// For work that nothing interrupts.
pub async fn complete<T>(wire: &mut Wire, work: impl Future<Output = T>) -> T {
    match run(wire, Owner::MAX, pin!(work), None).await.0 {
        Halt::Done(result) => result,
        _ => panic!("a handler was left running"),
    }
}

/// Ends what a dropped handler had open, as PostgreSQL would on losing its connections.
pub async fn bury(wire: &mut Wire, owner: Owner) {
    // There is one such thread, so this waits for any file that the handler was writing.
    tokio::task::spawn_blocking(|| ()).await.unwrap();
    let started = Instant::now();
    loop {
        wire.discard(owner);
        drain(wire, owner).await;
        if wire.held(owner).is_none() && !wire.has_transaction(owner) {
            return;
        }
        assert!(started.elapsed() < LONGEST_SILENCE, "a dead handler's transaction stays open");
    }
}

/// A transaction that is dropped is rolled back by a task of the pool's.
async fn drain(wire: &mut Wire, owner: Owner) {
    loop {
        tokio::task::yield_now().await;
        if !wire.gather(owner) {
            return wire.look_after_waiting().await;
        }
    }
}

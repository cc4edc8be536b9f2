//! Runs a handler statement by statement, until it ends or a fault is injected.

use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::poll;

use super::proxy::{Owner, Proxy};

/// This timeout only keeps a broken handler from hanging the tests.
const HANG_TIMEOUT: Duration = Duration::from_secs(120);

/// Where a fault is injected: at a handler's nth statement, or at its nth commit, counted from zero.
#[derive(Clone, Copy)]
pub enum FaultPoint {
    Statement(usize),
    Commit(usize),
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum FaultMode {
    DiesBefore,
    DiesAfter,
    /// The handler keeps its transaction and its locks, and goes on later.
    FreezesBefore,
    GetsAnErrorFrom,
    /// The COMMIT takes effect, but the handler gets an error.
    LosesTheAnswerTo,
}

pub enum Halt<T> {
    Done(T),
    /// The handler was killed. The caller must drop it, and then call `roll_back_abandoned`.
    Dead,
    Frozen,
    /// The handler waits for a lock that another handler holds.
    Blocked,
}

/// Returns why the handler stopped, and the statement at which the fault was injected, if it got that far.
pub async fn run<T>(
    proxy: &mut Proxy,
    owner: Owner,
    mut handler: Pin<&mut (impl Future<Output = T> + ?Sized)>,
    fault: Option<(FaultPoint, FaultMode)>,
) -> (Halt<T>, Option<String>) {
    let mut statements = 0;
    let mut commits = 0;
    let mut faulted_statement = None;
    let mut last_activity = Instant::now();
    let halt = loop {
        if let Poll::Ready(result) = poll!(handler.as_mut()) {
            break Halt::Done(result);
        }
        if proxy.receive(owner) {
            last_activity = Instant::now();
        } else {
            assert!(
                last_activity.elapsed() < HANG_TIMEOUT,
                "a handler hangs after {statements} statements; a fault was injected at {faulted_statement:?}"
            );
            // The ledger's files are read on another thread.
            std::thread::yield_now();
        }
        proxy.finish_unblocked().await;
        if let Some((link, sql)) = proxy.held(owner) {
            let is_commit = sql == "COMMIT";
            let is_here = |(place, _): &(FaultPoint, FaultMode)| match *place {
                FaultPoint::Statement(nth) => nth == statements,
                FaultPoint::Commit(nth) => is_commit && nth == commits,
            };
            let mode = fault.filter(is_here).map(|(_, mode)| mode);
            if mode.is_some() {
                faulted_statement = Some(sql.split_whitespace().take(6).collect::<Vec<_>>().join(" "));
            }
            match mode {
                Some(FaultMode::DiesBefore) => break Halt::Dead,
                Some(FaultMode::FreezesBefore) => break Halt::Frozen,
                Some(FaultMode::GetsAnErrorFrom) => proxy.fail(link),
                Some(FaultMode::LosesTheAnswerTo) => proxy.commit_and_fail(link),
                Some(FaultMode::DiesAfter) | None => proxy.pass(link).await,
            }
            if mode == Some(FaultMode::DiesAfter) {
                if !proxy.waits_for_another(owner) {
                    break Halt::Dead;
                }
                faulted_statement = None;
            }
            statements += 1;
            commits += usize::from(is_commit);
        }
        if proxy.waits_for_another(owner) {
            break Halt::Blocked;
        }
        tokio::task::yield_now().await;
    };
    drain(proxy, owner).await;
    (halt, faulted_statement)
}

/// Runs work to its end, with no fault.
pub async fn complete<T>(proxy: &mut Proxy, work: impl Future<Output = T>) -> T {
    match run(proxy, Owner::MAX, pin!(work), None).await.0 {
        Halt::Done(result) => result,
        _ => panic!("a handler was left running"),
    }
}

/// Rolls back the open transactions of a dropped handler, as PostgreSQL would when its connections closed.
pub async fn roll_back_abandoned(proxy: &mut Proxy, owner: Owner) {
    // There is one blocking thread, so this waits for any file that the handler was writing.
    tokio::task::spawn_blocking(|| ()).await.unwrap();
    let started = Instant::now();
    loop {
        proxy.discard(owner);
        drain(proxy, owner).await;
        if proxy.held(owner).is_none() && !proxy.has_transaction(owner) {
            return;
        }
        assert!(started.elapsed() < HANG_TIMEOUT, "a dead handler's transaction stays open");
    }
}

/// Serves the connections until they are quiet, because the pool rolls back a dropped transaction in the background.
async fn drain(proxy: &mut Proxy, owner: Owner) {
    loop {
        tokio::task::yield_now().await;
        if !proxy.receive(owner) {
            return proxy.finish_unblocked().await;
        }
    }
}

//! Keeps connections, and uses as few of them as it can.
//!
//! Each server process has its own caches and its own map of the shared buffers, so short statements
//! run markedly faster in a few busy ones than in many. sqlx's pool takes turns among all that it has.

use std::io::ErrorKind;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use deadpool::managed::{self, Metrics, Object, PoolError, QueueMode, RecycleError, RecycleResult, WeakPool};
use sqlx::postgres::PgConnectOptions;
use sqlx::{Connection, PgConnection};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::{code, run};
use crate::domain::delay;

/// For each user of a pool. It has at most two: the control schema, and the participant in the same database.
const SHARE: usize = 16;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(10);
/// Less than it takes to open a connection and warm it up.
const WAIT_FOR_A_USED_ONE: Duration = Duration::from_millis(5);
const JUST_USED: Duration = Duration::from_millis(20);
const LONGEST_IDLE: Duration = Duration::from_secs(60);
const LONGEST_LIFE: Duration = Duration::from_secs(1800);

/// What a connection starts with.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    Plainly,
    /// With `session_replication_role = replica`, unless a pooler or the server refuses that. Each change of that
    /// setting discards every plan that a session has, so a transaction that needs it is faster for finding it set.
    /// Nothing may rely on either value.
    AsReplica,
}

struct Connector(PgConnectOptions, Start);

struct Kept {
    connection: PgConnection,
    /// Nothing while it may have a transaction open.
    idle_since: Option<Instant>,
}

impl Kept {
    fn was_used_within(&self, time: Duration) -> bool {
        self.idle_since.is_some_and(|since| since.elapsed() < time)
    }
}

impl managed::Manager for Connector {
    type Type = Kept;
    type Error = sqlx::Error;

    async fn create(&self) -> sqlx::Result<Kept> {
        if self.1 == Start::AsReplica {
            // Unlike a SET, this cannot stay behind in a connection that a pooler then gives to the application.
            match PgConnection::connect_with(&self.0.clone().options([("session_replication_role", "replica")])).await {
                Err(sqlx::Error::Database(_)) => {}
                other => return Ok(Kept { connection: other?, idle_since: None }),
            }
        }
        Ok(Kept { connection: PgConnection::connect_with(&self.0).await?, idle_since: None })
    }

    async fn recycle(&self, kept: &mut Kept, metrics: &Metrics) -> RecycleResult<sqlx::Error> {
        if kept.idle_since.is_none() || metrics.age() > LONGEST_LIFE {
            return Err(RecycleError::message("not fit for use"));
        }
        if !kept.was_used_within(JUST_USED) {
            kept.connection.ping().await?;
        }
        kept.idle_since = None;
        Ok(())
    }
}

#[derive(Clone)]
struct Stock {
    kept: managed::Pool<Connector>,
    returned: Arc<Notify>,
}

impl Stock {
    fn new(connector: Connector) -> Self {
        let builder = managed::Pool::builder(connector).max_size(2 * SHARE);
        let kept = builder.queue_mode(QueueMode::Lifo).build().expect("only timeouts can be refused");
        tokio::spawn(close_idle(kept.weak()));
        Self { kept, returned: Arc::default() }
    }
}

#[derive(Clone)]
pub struct Pool {
    /// For each `Start`.
    stocks: [Stock; 2],
    share: Arc<Semaphore>,
    /// The sum of its users' shares.
    most: Arc<AtomicUsize>,
}

impl Pool {
    pub fn new(options: PgConnectOptions) -> Self {
        let stocks = [Start::Plainly, Start::AsReplica].map(|start| Stock::new(Connector(options.clone(), start)));
        Self { stocks, share: Arc::new(Semaphore::new(SHARE)), most: Arc::new(SHARE.into()) }
    }

    /// The same connections for a second user, who can take none of the first one's share.
    pub fn for_another(&self) -> Self {
        self.most.fetch_add(SHARE, Ordering::Relaxed);
        Self { share: Arc::new(Semaphore::new(SHARE)), ..self.clone() }
    }

    pub fn options(&self) -> &PgConnectOptions {
        &self.stocks[0].kept.manager().0
    }

    /// Fails at once with the cause.
    pub async fn try_once(&self) -> sqlx::Result<Held> {
        timeout(CONNECT_TIMEOUT, self.get(Start::Plainly)).await.unwrap_or(Err(sqlx::Error::PoolTimedOut))
    }

    /// Waits for a server that is restarting, or has no connection to spare.
    pub async fn acquire(&self, start: Start) -> sqlx::Result<Held> {
        let mut cause = sqlx::Error::PoolTimedOut;
        let keep_trying = async {
            let mut failures = 0;
            loop {
                match self.get(start).await {
                    Err(error) if is_for_a_moment(&error) => (cause, failures) = (error, failures + 1),
                    other => return other,
                }
                self.make_room(start).await;
                sleep(delay::after(failures.min(8), FIRST_RETRY)).await;
            }
        };
        timeout(CONNECT_TIMEOUT, keep_trying).await.unwrap_or(Err(cause))
    }

    /// Closes the idle connections of the other kind.
    async fn make_room(&self, start: Start) {
        close(self.stocks[1 - start as usize].kept.retain(|_, _| false).removed).await;
    }

    async fn get(&self, start: Start) -> sqlx::Result<Held> {
        let Stock { kept, returned } = &self.stocks[start as usize];
        let permit = self.share.clone().acquire_owned().await.expect("it is never closed");
        let one_is_free = async {
            while matches!(kept.status(), status if status.size > 0 && status.available == 0) {
                returned.notified().await;
            }
        };
        timeout(WAIT_FOR_A_USED_ONE, one_is_free).await.ok();
        let open: usize = self.stocks.iter().map(|stock| stock.kept.status().size).sum();
        if kept.status().available == 0 && open >= self.most.load(Ordering::Relaxed) {
            self.make_room(start).await;
        }
        match kept.get().await {
            Ok(kept) => Ok(Held(Some(Loan { kept, returned: returned.clone(), _permit: permit }))),
            Err(PoolError::Backend(error)) => Err(error),
            Err(_) => Err(sqlx::Error::PoolClosed),
        }
    }
}

fn is_for_a_moment(error: &sqlx::Error) -> bool {
    matches!(code(error), "53300" | "57P03")
        || matches!(error, sqlx::Error::Io(cause) if cause.kind() == ErrorKind::ConnectionRefused)
}

async fn close_idle(pool: WeakPool<Connector>) {
    while let Some(idle) = pool.upgrade().map(|pool| pool.retain(|kept, _| kept.was_used_within(LONGEST_IDLE))) {
        close(idle.removed).await;
        sleep(LONGEST_IDLE / 4).await;
    }
}

async fn close(all: Vec<Kept>) {
    for kept in all {
        timeout(CONNECT_TIMEOUT, kept.connection.close()).await.ok();
    }
}

struct Loan {
    kept: Object<Connector>,
    returned: Arc<Notify>,
    _permit: OwnedSemaphorePermit,
}

impl Loan {
    fn give_back(mut self) {
        self.kept.idle_since = Some(Instant::now());
        drop(self.kept);
        self.returned.notify_one();
    }
}

/// A connection in use. Whatever it has open when it is dropped is rolled back.
pub struct Held(Option<Loan>);

impl Held {
    pub async fn commit(mut self) -> sqlx::Result<()> {
        run(&mut self, "COMMIT").await.map(|()| self.release())
    }

    pub async fn rollback(mut self) -> sqlx::Result<()> {
        run(&mut self, "ROLLBACK").await.map(|()| self.release())
    }

    /// No transaction may be open.
    pub(super) fn release(mut self) {
        self.0.take().expect("it is held").give_back();
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let Some(mut loan) = self.0.take() else { return };
        tokio::spawn(async move {
            match run(&mut loan.kept.connection, "ROLLBACK").await {
                Ok(()) => loan.give_back(),
                Err(_) => drop(Object::take(loan.kept)),
            }
        });
    }
}

impl Deref for Held {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.0.as_ref().expect("it is held").kept.connection
    }
}

impl DerefMut for Held {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.0.as_mut().expect("it is held").kept.connection
    }
}

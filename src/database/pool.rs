//! A pool of connections, on `deadpool`.
//!
//! sqlx's own pool has one kind of connection, and this has two: see [`StartRole`]. sqlx's also hides why connecting
//! fails, and keeps trying to connect past a role's connection limit while a connection lies idle.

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

use super::{SqlState, run};
use crate::domain::delay;

/// A pool has at most two users: the control schema, and the participant in the same database.
const CONNECTIONS_PER_USER: usize = 16;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(10);
/// How long to wait for a connection that is in use before opening another. A new server process starts with empty caches,
/// so a few busy connections are faster than many.
const WAIT_FOR_RELEASE: Duration = Duration::from_millis(5);
/// A connection that has been idle for longer is pinged before it is used.
const PING_AFTER: Duration = Duration::from_millis(20);
const LONGEST_IDLE: Duration = Duration::from_secs(60);
const LONGEST_LIFE: Duration = Duration::from_secs(1800);

/// The `session_replication_role` with which a connection is opened.
///
/// Each change of that setting discards a session's query plans, so a transaction that needs the replica role is faster
/// on a connection that already has it. This is only an optimization: a pooler or the server may refuse the option.
#[derive(Clone, Copy, PartialEq)]
pub enum StartRole {
    Default,
    Replica,
}

struct Connector {
    options: PgConnectOptions,
    role: StartRole,
    released: Arc<Notify>,
}

struct Backend {
    connection: PgConnection,
    /// None while it is in use, or may have a transaction open.
    idle_since: Option<Instant>,
}

impl Backend {
    fn was_used_within(&self, time: Duration) -> bool {
        self.idle_since.is_some_and(|since| since.elapsed() < time)
    }
}

impl managed::Manager for Connector {
    type Type = Backend;
    type Error = sqlx::Error;

    async fn create(&self) -> sqlx::Result<Backend> {
        if self.role == StartRole::Replica {
            // Unlike a SET, an option cannot stay behind in a connection that a pooler then gives to the application.
            let options = self.options.clone().options([("session_replication_role", "replica")]);
            match PgConnection::connect_with(&options).await {
                Err(sqlx::Error::Database(_)) => {}
                other => return Ok(Backend { connection: other?, idle_since: None }),
            }
        }
        Ok(Backend { connection: PgConnection::connect_with(&self.options).await?, idle_since: None })
    }

    async fn recycle(&self, backend: &mut Backend, metrics: &Metrics) -> RecycleResult<sqlx::Error> {
        if backend.idle_since.is_none() || metrics.age() > LONGEST_LIFE {
            return Err(RecycleError::message("the connection is too old, or was not released"));
        }
        if !backend.was_used_within(PING_AFTER) {
            backend.connection.ping().await?;
        }
        backend.idle_since = None;
        Ok(())
    }
}

#[derive(Clone)]
pub struct Pool {
    /// Indexed by `StartRole`.
    by_role: [managed::Pool<Connector>; 2],
    /// One for each connection that this user may hold.
    permits: Arc<Semaphore>,
    /// The limit on open connections, of both roles and all users.
    max_open: Arc<AtomicUsize>,
}

impl Pool {
    pub fn new(options: PgConnectOptions) -> Self {
        let by_role = [StartRole::Default, StartRole::Replica].map(|role| {
            let builder =
                managed::Pool::builder(Connector { options: options.clone(), role, released: Arc::default() });
            // Reusing the latest connection lets the others become idle, and be closed.
            let builder = builder.max_size(2 * CONNECTIONS_PER_USER).queue_mode(QueueMode::Lifo);
            let pool = builder.build().expect("building fails only for timeouts, and none is set");
            tokio::spawn(keep_closing_idle(pool.weak()));
            pool
        });
        let permits = Arc::new(Semaphore::new(CONNECTIONS_PER_USER));
        Self { by_role, permits, max_open: Arc::new(CONNECTIONS_PER_USER.into()) }
    }

    /// Shares the connections with a second user. It has its own permits, so that neither can starve the other.
    pub fn for_second_user(&self) -> Self {
        self.max_open.fetch_add(CONNECTIONS_PER_USER, Ordering::Relaxed);
        Self { permits: Arc::new(Semaphore::new(CONNECTIONS_PER_USER)), ..self.clone() }
    }

    pub fn options(&self) -> &PgConnectOptions {
        &self.by_role[0].manager().options
    }

    /// Tries to connect once, and fails with the cause.
    pub async fn try_once(&self) -> sqlx::Result<Checkout> {
        timeout(CONNECT_TIMEOUT, self.get(StartRole::Default)).await.unwrap_or(Err(sqlx::Error::PoolTimedOut))
    }

    /// Keeps trying while the server is restarting, or has no connection to spare.
    pub async fn acquire(&self, role: StartRole) -> sqlx::Result<Checkout> {
        let mut last_error = sqlx::Error::PoolTimedOut;
        let keep_trying = async {
            let mut failures = 0;
            loop {
                match self.get(role).await {
                    Err(error) if is_worth_retrying(&error) => last_error = error,
                    other => return other,
                }
                failures += 1;
                self.close_idle_of_other_role(role).await;
                sleep(delay::after(failures.min(8), FIRST_RETRY)).await;
            }
        };
        timeout(CONNECT_TIMEOUT, keep_trying).await.unwrap_or(Err(last_error))
    }

    async fn close_idle_of_other_role(&self, role: StartRole) {
        close(self.by_role[1 - role as usize].retain(|_, _| false).removed).await;
    }

    async fn get(&self, role: StartRole) -> sqlx::Result<Checkout> {
        let permit = self.permits.clone().acquire_owned().await.expect("the semaphore is never closed");
        let pool = &self.by_role[role as usize];
        let released = &pool.manager().released;
        let one_is_idle = async {
            while pool.status().size > 0 && pool.status().available == 0 {
                released.notified().await;
            }
        };
        timeout(WAIT_FOR_RELEASE, one_is_idle).await.ok();
        let open: usize = self.by_role.iter().map(|pool| pool.status().size).sum();
        if pool.status().available == 0 && open >= self.max_open.load(Ordering::Relaxed) {
            self.close_idle_of_other_role(role).await;
        }
        match pool.get().await {
            Ok(backend) => Ok(Checkout(Some(InUse { backend, released: released.clone(), _permit: permit }))),
            Err(PoolError::Backend(error)) => Err(error),
            Err(_) => Err(sqlx::Error::PoolClosed),
        }
    }
}

fn is_worth_retrying(error: &sqlx::Error) -> bool {
    matches!(SqlState::of(error), Some(SqlState::TooManyConnections | SqlState::CannotConnectNow))
        || matches!(error, sqlx::Error::Io(cause) if cause.kind() == ErrorKind::ConnectionRefused)
}

/// Returns once the pool has been dropped.
async fn keep_closing_idle(pool: WeakPool<Connector>) {
    while let Some(idle) = pool.upgrade().map(|pool| pool.retain(|backend, _| backend.was_used_within(LONGEST_IDLE))) {
        close(idle.removed).await;
        sleep(LONGEST_IDLE / 4).await;
    }
}

async fn close(backends: Vec<Backend>) {
    for backend in backends {
        timeout(CONNECT_TIMEOUT, backend.connection.close()).await.ok();
    }
}

struct InUse {
    backend: Object<Connector>,
    released: Arc<Notify>,
    _permit: OwnedSemaphorePermit,
}

impl InUse {
    fn release(mut self) {
        self.backend.idle_since = Some(Instant::now());
        drop(self.backend);
        self.released.notify_one();
    }
}

/// A connection in use. Dropping it rolls back whatever transaction it has open.
pub struct Checkout(Option<InUse>);

const HOLDS_CONNECTION: &str = "the connection is taken only by methods that consume the checkout";

impl Checkout {
    pub async fn commit(mut self) -> sqlx::Result<()> {
        run(&mut self, "COMMIT").await.map(|()| self.release())
    }

    pub async fn rollback(mut self) -> sqlx::Result<()> {
        run(&mut self, "ROLLBACK").await.map(|()| self.release())
    }

    /// Returns the connection to the pool. It must have no transaction open.
    pub(super) fn release(mut self) {
        self.0.take().expect(HOLDS_CONNECTION).release();
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        let Some(mut in_use) = self.0.take() else { return };
        tokio::spawn(async move {
            match run(&mut in_use.backend.connection, "ROLLBACK").await {
                Ok(()) => in_use.release(),
                Err(_) => drop(Object::take(in_use.backend)),
            }
        });
    }
}

impl Deref for Checkout {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.0.as_ref().expect(HOLDS_CONNECTION).backend.connection
    }
}

impl DerefMut for Checkout {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.0.as_mut().expect(HOLDS_CONNECTION).backend.connection
    }
}

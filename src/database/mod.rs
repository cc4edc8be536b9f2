//! Connections to PostgreSQL, for the control schema and the participants alike.

mod address;
pub mod catalog;
mod deferring;
mod errors;
mod opaque;
mod pool;
mod query;
pub mod tokens;

use std::borrow::Cow;
use std::env;
use std::str::FromStr;

use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions, PgSslMode};
use sqlx::{ConnectOptions, Connection, PgConnection};

pub use deferring::Deferring;
pub use errors::{SqlClass, SqlState, is_raised};
pub use opaque::Opaque;
pub use pool::{Checkout as Transaction, StartRole};
pub use query::{Query, keyed, literal, quote, run, set_local, unkeyed};

use self::pool::Pool;
use crate::domain::fault::{Fault, Result};

const CACHED_STATEMENTS: usize = 200;
const OLDEST_SERVER: u32 = 150_000;

/// Every transaction starts with this, whatever the server's defaults are:
///
/// - A set-checked delete needs READ COMMITTED, which gives each statement a fresh snapshot.
/// - Keys and fingerprints travel as text, which must read back the same in any session.
/// - A worker that freezes must not keep its locks.
/// - Planning the control schema's statements costs more than running them, so their plans are kept.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL TimeZone = 'UTC'; \
    SET LOCAL DateStyle = 'ISO, MDY'; SET LOCAL IntervalStyle = 'postgres'; SET LOCAL extra_float_digits = 3; \
    SET LOCAL bytea_output = 'hex'; SET LOCAL jit = off; SET LOCAL idle_in_transaction_session_timeout = '30s'; \
    SET LOCAL plan_cache_mode = force_generic_plan";
/// Statements on the application's tables are planned for their own values, since tenants differ greatly in size.
pub const CUSTOM_PLANS: &str = "SET LOCAL plan_cache_mode TO DEFAULT";
/// Overrides `Commit::Asynchronous`. Once this transaction has committed, all earlier ones are on disk too.
pub const SYNCHRONOUS_COMMIT: &str = "SET LOCAL synchronous_commit TO DEFAULT";

pub enum Commit {
    Synchronous,
    /// Does not wait for the disk. This suits a write that is simply made again if a crash loses it.
    Asynchronous,
}

#[derive(Clone)]
pub struct Database {
    pool: Pool,
    /// May hold a password.
    url: String,
    /// Host, port, name and route: safe to show and to store.
    pub address: String,
}

impl Database {
    /// Connects on first use. `setting` names where the URL came from.
    pub fn new(url: &str, setting: &str) -> Result<Self> {
        let is_postgres = ["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme));
        let options = PgConnectOptions::from_str(url).ok().filter(|_| is_postgres).ok_or_else(|| {
            Fault::blocked(format!(
                "{setting} is not a URL like postgres://user:password@host:5432/name, with special characters \
                 percent-encoded"
            ))
        })?;
        let address = address::of(&options);
        let options = verify_if_given_a_ca(options, url);
        let name = options.get_application_name().unwrap_or("tenant-purge").to_owned();
        // PgBouncer refuses this parameter at startup, and `BEGIN` sets it anyway.
        let options = options.extra_float_digits(None);
        let is_cache_set = url.contains("statement-cache-capacity=");
        let options = if is_cache_set { options } else { options.statement_cache_capacity(CACHED_STATEMENTS) };
        let pool = Pool::new(options.application_name(&name).disable_statement_logging());
        Ok(Self { pool, url: url.to_owned(), address })
    }

    /// Like `new`, but shares this database's connections if the URL is the same.
    pub fn sharing_pool(&self, url: &str, setting: &str) -> Result<Self> {
        if url == self.url {
            return Ok(Self { pool: self.pool.for_second_user(), ..self.clone() });
        }
        Self::new(url, setting)
    }

    /// Connects once and fails with the cause, whereas the other methods keep trying for a while.
    pub async fn probe(&self) -> Result<()> {
        let connection = self.pool.try_once().await.map_err(|error| self.unreachable(error))?;
        let too_old = connection.server_version_num().is_some_and(|version| version < OLDEST_SERVER);
        connection.release();
        if too_old {
            return Err(Fault::blocked(format!(
                "PostgreSQL at {} is older than 15, the oldest supported",
                self.address
            )));
        }
        Ok(())
    }

    pub async fn begin(&self) -> Result<Transaction> {
        self.begin_as(StartRole::Default, Commit::Synchronous).await
    }

    pub async fn begin_asynchronous(&self) -> Result<Transaction> {
        self.begin_as(StartRole::Default, Commit::Asynchronous).await
    }

    pub async fn begin_as(&self, start: StartRole, commit: Commit) -> Result<Transaction> {
        // Behind a pooler no query plan is cached, so starting with the replica role would save nothing.
        let mut tx = self.connection(if self.is_pooled() { StartRole::Default } else { start }).await?;
        let begin = match commit {
            Commit::Synchronous => BEGIN.to_owned(),
            Commit::Asynchronous => format!("{BEGIN}; SET LOCAL synchronous_commit = off"),
        };
        run(&mut tx, begin).await.map_err(|error| self.unreachable(error))?;
        Ok(tx)
    }

    /// Runs `work` in a transaction that sqlx itself has begun, so that the transactions of its migrator nest in it.
    pub async fn around_migrations(&self, work: impl AsyncFnOnce(&mut PgConnection) -> Result<()>) -> Result<()> {
        let mut connection = self.connection(StartRole::Default).await?;
        let mut tx = connection.begin_with(BEGIN).await?;
        work(&mut tx).await?;
        tx.commit().await?;
        connection.release();
        Ok(())
    }

    /// Whether we connect through a pooler such as PgBouncer, for which the URL must turn off the statement cache.
    fn is_pooled(&self) -> bool {
        self.url.contains("statement-cache-capacity=0")
    }

    async fn connection(&self, start: StartRole) -> Result<Transaction> {
        self.pool.acquire(start).await.map_err(|error| self.unreachable(error))
    }

    /// Runs SQL without parameters in one round trip, with no transaction that could be left open. Any other query
    /// needs a transaction, or a pooler could give the connection away between preparing the statement and running it.
    pub async fn run(&self, sql: String) -> Result<()> {
        let mut connection = self.connection(StartRole::Default).await?;
        run(&mut connection, sql).await?;
        connection.release();
        Ok(())
    }

    /// Like `run`, for a query whose first value is a number.
    pub async fn number(&self, sql: &'static str) -> Result<i64> {
        let mut connection = self.connection(StartRole::Default).await?;
        let row = sqlx::raw_sql(sql).fetch_one(&mut *connection).await?;
        connection.release();
        Ok(sqlx::Row::try_get(&row, 0)?)
    }

    /// Opens a connection that receives each NOTIFY on the channel. None behind a pooler, which cannot pass those on.
    pub async fn listen(&self, channel: &str) -> Result<Option<PgListener>> {
        if self.is_pooled() {
            return Ok(None);
        }
        let own = PgPoolOptions::new().max_connections(1).connect_lazy_with(self.pool.options().clone());
        let mut listener = PgListener::connect_with(&own).await.map_err(|error| self.unreachable(error))?;
        listener.listen(channel).await?;
        Ok(Some(listener))
    }

    /// Whether two URLs lead to one database. Names and system identifiers cannot tell, since a clone has the same
    /// ones and another route has another name. But an advisory lock is seen only in its own database.
    pub async fn is_same_as(&self, other: &Self) -> Result<bool> {
        if self.address == other.address {
            return Ok(true);
        }
        let token = uuid::Uuid::new_v4().as_u64_pair().1 as i64;
        let try_lock = || sqlx::query_scalar::<_, bool>("SELECT pg_try_advisory_xact_lock($1)").bind(token);
        let (mut ours, mut theirs) = (self.begin().await?, other.begin().await?);
        try_lock().fetch_one(&mut *ours).await?;
        Ok(!try_lock().fetch_one(&mut *theirs).await?)
    }

    fn unreachable(&self, error: sqlx::Error) -> Fault {
        let cause = Fault::from(error).summary;
        Fault::transient(format!("cannot connect to PostgreSQL at {}: {cause}", self.address))
    }
}

/// libpq checks the server's certificate under `sslmode=require` once it has a root certificate, and sqlx does not.
fn verify_if_given_a_ca(options: PgConnectOptions, url: &str) -> PgConnectOptions {
    let names_a_ca = |(name, _): (Cow<str>, _)| ["sslrootcert", "ssl-root-cert", "ssl-ca"].contains(&&*name);
    let query = url.split_once('?').map_or("", |(_, query)| query);
    let has_ca =
        url::form_urlencoded::parse(query.as_bytes()).any(names_a_ca) || env::var_os("PGSSLROOTCERT").is_some();
    match options.get_ssl_mode() {
        PgSslMode::Require if has_ca => options.ssl_mode(PgSslMode::VerifyCa),
        _ => options,
    }
}

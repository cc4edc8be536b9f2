//! The command line. This file parses the arguments and dispatches them, and each command has a file of its own.
//!
//! The doc comments on clap's types are the `--help` text. The commands share `confirm`, `decision`, `describe`,
//! `follow` and `output`.

mod adopt;
mod cancel;
mod check;
mod confirm;
mod decision;
mod delete;
mod describe;
mod dlq;
mod events;
mod follow;
mod hold;
mod init;
mod ledger;
mod migrate;
pub mod output;
mod pause;
mod plan;
mod reapply;
mod receipt;
mod request;
mod retry;
mod serve;
mod sql;
mod standing;
mod status;
mod token;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use self::decision::Reason;
use self::output::Output;
use crate::purge::Deployment;

const AFTER_HELP: &str = "\
Environment:
  DATABASE_URL  The URL of the database that has the tenant table
  AMQP_URL      The URL of RabbitMQ. Without it, queues run inside the process
  AWS_*         The AWS SDK's usual variables
  RUST_LOG      How much to log, such as tenant_purge=debug

Exit status:
  0  Success
  1  A purge has failed or is blocked, or the command found problems
  2  The command could not run, for example because of a wrong argument or configuration

To begin: tenant-purge init --tenant-table workspaces";

/// Removes one tenant from a multi-tenant SaaS, proves that nothing is left, and touches no neighbour
#[derive(Parser)]
#[command(version, after_help = AFTER_HELP)]
struct Cli {
    /// The configuration file
    #[arg(long, global = true, value_name = "FILE", default_value = "purge.toml", display_order = 100)]
    config: PathBuf,
    /// Print results as JSON Lines
    #[arg(long, global = true, display_order = 101)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Init(init::Args),
    Check(check::Args),
    Plan(plan::Args),
    Delete(delete::Args),
    Migrate(migrate::Args),
    Serve(serve::Args),
    Request(request::Args),
    Cancel(cancel::Args),
    /// Stop removing a tenant's data until `release`. Also works before a purge is requested
    Hold(hold::Args),
    /// Lift one of a tenant's holds. Its purge continues once no hold is left
    Release(hold::ReleaseArgs),
    /// Stop removal for all tenants until `resume`. Running batches finish first
    Pause(Reason),
    /// Lift one pause. Removal continues once no pause is left
    Resume(pause::ResumeArgs),
    Retry(retry::Args),
    Status(status::Args),
    Events(events::Args),
    Standing(standing::Args),
    #[command(subcommand)]
    Dlq(dlq::Command),
    #[command(subcommand)]
    Ledger(ledger::Command),
    Reapply(reapply::Args),
    Adopt(adopt::Args),
    Receipt(receipt::Args),
    #[command(subcommand)]
    Token(token::Command),
    #[command(subcommand)]
    Sql(sql::Command),
    /// Print a tab-completion script for a shell
    Completions {
        shell: clap_complete::Shell,
    },
}

/// The exit code of a command that ran. A command that could not run returns an error instead, and exits with 2.
#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Success = 0,
    Failure = 1,
}

impl Exit {
    fn success_if(succeeded: bool) -> Self {
        if succeeded { Self::Success } else { Self::Failure }
    }
}

/// Runs the command that the process's arguments name.
pub async fn run() -> ExitCode {
    let cli = Cli::parse();
    start_logging(&cli.command);
    match dispatch(cli).await {
        Ok(exit) => ExitCode::from(exit as u8),
        Err(error) => {
            output::note(format!("error: {error}"));
            ExitCode::from(2)
        }
    }
}

/// Logs to standard error. Unless `RUST_LOG` says otherwise, `serve` logs its work and other commands only warnings.
fn start_logging(command: &Command) {
    let default = if matches!(command, Command::Serve(_)) { "off,tenant_purge=info" } else { "off,tenant_purge=warn" };
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(default)))
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(std::io::stderr)
        .init();
}

async fn dispatch(cli: Cli) -> Result<Exit> {
    let out = if cli.json { Output::Json } else { Output::Text };
    let open = async || anyhow::Ok(Arc::new(Deployment::open(&cli.config).await?));
    match cli.command {
        Command::Init(args) => init::run(args, &cli.config, out).await,
        Command::Check(args) => check::run(args, &*open().await?, out).await,
        Command::Plan(args) => plan::run(args, &*open().await?, out).await,
        Command::Delete(args) => delete::run(args, open().await?, out).await,
        Command::Migrate(args) => migrate::run(args, &cli.config, out).await,
        Command::Serve(args) => serve::run(args, open().await?, out).await,
        Command::Request(args) => request::run(args, &*open().await?, out).await,
        Command::Cancel(args) => cancel::run(args, &*open().await?, out).await,
        Command::Hold(args) => hold::hold(args, &*open().await?, out).await,
        Command::Release(args) => hold::release(args, &*open().await?, out).await,
        Command::Pause(reason) => pause::pause(reason, &*open().await?, out).await,
        Command::Resume(args) => pause::resume(args, &*open().await?, out).await,
        Command::Ledger(command) => ledger::run(command, &*open().await?, out).await,
        Command::Reapply(args) => reapply::run(args, open().await?, out).await,
        Command::Token(command) => token::run(command, &*open().await?, out).await,
        Command::Retry(args) => retry::run(args, open().await?, out).await,
        Command::Status(args) => status::run(args, &*open().await?, out).await,
        Command::Events(args) => events::run(args, &*open().await?, out).await,
        Command::Standing(args) => standing::run(args, &*open().await?, out).await,
        Command::Dlq(command) => dlq::run(command, &*open().await?, out).await,
        Command::Adopt(args) => adopt::run(args, &*open().await?, out).await,
        Command::Receipt(args) => receipt::run(args, &cli.config, out).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tenant-purge", &mut script);
            output::print_raw(&String::from_utf8_lossy(&script));
            Ok(Exit::Success)
        }
        Command::Sql(command) => sql::run(command, &*open().await?, out).await,
    }
}

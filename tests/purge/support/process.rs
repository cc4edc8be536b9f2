//! Runs the binary as a child process, and makes assertions about what it printed.
//!
//! `TENANT_PURGE=FILE` runs another binary, for example to show that a new test fails on an earlier release.

use std::path::Path;
use std::process::Stdio;

use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

use super::eventually;

/// Sends a signal to a process, or to a process group if `id` is negative. It uses the shell's `kill`, because adding
/// a crate for signals would change the features of shared dependencies, and Cargo would build most of them again
/// for the tests.
pub fn kill(id: i64, signal: &str) -> bool {
    let call = format!("kill -s {signal} -- {id}");
    std::process::Command::new("sh").args(["-c", &call]).status().is_ok_and(|status| status.success())
}

/// A running `tenant-purge`. It is killed when this is dropped.
pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// The exit code and output of a process that has ended. The code is -1 if a signal ended it.
#[derive(Debug)]
pub struct Run {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

fn read(file: &NamedTempFile) -> String {
    std::fs::read_to_string(file.path()).unwrap()
}

impl Process {
    pub fn start(folder: &Path, args: &[&str], env: impl Iterator<Item = (&'static str, String)>) -> Self {
        Self::start_without(folder, args, env, &[])
    }

    /// Starts the binary in `folder`, with the variables in `env` and without those in `unset`.
    pub fn start_without(
        folder: &Path,
        args: &[&str],
        env: impl Iterator<Item = (&'static str, String)>,
        unset: &[&str],
    ) -> Self {
        let stdout = NamedTempFile::new().unwrap();
        let stderr = NamedTempFile::new().unwrap();
        let binary = std::env::var("TENANT_PURGE").unwrap_or(env!("CARGO_BIN_EXE_tenant-purge").into());
        let mut command = Command::new(binary);
        for name in unset {
            command.env_remove(name);
        }
        command.args(args).current_dir(folder).env_remove("RUST_LOG").envs(env).kill_on_drop(true);
        let child = command
            .stdin(Stdio::piped())
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap();
        Self { child, stdout, stderr }
    }

    /// Waits until `serve` is ready, and returns the JSON that it printed, which has its addresses.
    pub async fn ready(&mut self) -> Value {
        let announcement = async || {
            assert!(self.child.try_wait().unwrap().is_none(), "it has exited: {}", read(&self.stderr));
            serde_json::from_str(&read(&self.stdout)).ok()
        };
        eventually("the worker to start", announcement).await
    }

    /// Waits until standard error contains `words`.
    pub async fn logs(&self, words: &str) {
        eventually(words, async || read(&self.stderr).contains(words).then_some(())).await;
    }

    pub fn signal(&self, signal: &str) {
        assert!(kill(self.child.id().unwrap().into(), signal));
    }

    /// Writes `text` to standard input, closes that, and waits for the process to exit.
    pub async fn type_in(mut self, text: &str) -> Run {
        self.child.stdin.take().unwrap().write_all(text.as_bytes()).await.unwrap();
        self.finish().await
    }

    /// Sends SIGTERM, and waits for the process to exit.
    pub async fn stop(self) -> Run {
        self.signal("TERM");
        self.finish().await
    }

    /// Waits for the process to exit, and asserts that it has printed none of the tests' passwords.
    pub async fn finish(mut self) -> Run {
        let exited = tokio::time::timeout(std::time::Duration::from_secs(180), self.child.wait()).await;
        let status = exited.unwrap_or_else(|_| panic!("it did not exit: {}", read(&self.stderr))).unwrap();
        let run = Run { code: status.code().unwrap_or(-1), stdout: read(&self.stdout), stderr: read(&self.stderr) };
        for secret in ["hunter2", &super::server("AWS_SECRET_ACCESS_KEY")] {
            assert!(!run.stdout.contains(secret) && !run.stderr.contains(secret), "a password was shown: {run:?}");
        }
        run
    }
}

impl Run {
    /// Parses each line of standard output as JSON.
    pub fn lines(&self) -> Vec<Value> {
        self.stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {self:?}")))
            .collect()
    }

    /// Asserts the exit code, and returns the last line of JSON, or null if there is none.
    #[track_caller]
    pub fn exited(&self, code: i32) -> Value {
        assert_eq!(self.code, code, "{self:?}");
        self.lines().pop().unwrap_or_default()
    }

    #[track_caller]
    pub fn succeeded(&self) -> Value {
        self.exited(0)
    }

    /// Asserts that the purge has failed with a message that contains `words`, and returns its status.
    #[track_caller]
    pub fn failed(&self, words: &str) -> Value {
        let status = self.exited(1);
        assert_failed(&status, words);
        status
    }

    /// Asserts that the preflight has found a blocker that contains `words`, and returns that blocker.
    #[track_caller]
    pub fn blocked(&self, words: &str) -> Value {
        let status = self.exited(1);
        let mut blockers = status["blockers"].as_array().into_iter().flatten();
        let found = blockers.find(|blocker| blocker["summary"].as_str().unwrap().contains(words));
        found.unwrap_or_else(|| panic!("expected a blocker with `{words}`: {self:?}")).clone()
    }

    /// Asserts that the command could not run: it exited with 2, printed no result, and gave one line of error that
    /// contains `words`.
    #[track_caller]
    pub fn refused(&self, words: &str) {
        assert!(self.code == 2 && self.stdout.is_empty(), "{self:?}");
        assert!(self.stderr.contains(words) && self.stderr.lines().count() == 1, "expected `{words}`: {self:?}");
    }
}

/// Asserts that `status` is of a failed purge, whose message contains `words`.
#[track_caller]
pub fn assert_failed(status: &Value, words: &str) {
    let summary = status["failure"]["summary"].as_str().unwrap_or_default();
    assert!(status["state"] == "failed" && summary.contains(words), "expected `{words}`: {status}");
}

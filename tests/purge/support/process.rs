//! The binary as a child process.

use std::io::{Read, Seek};
use std::path::Path;
use std::process::Stdio;

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

use super::eventually;

/// A negative id is a group's. A crate for this would have every dependency built again for the tests.
pub fn kill(id: i64, signal: &str) -> bool {
    let call = format!("kill -s {signal} -- {id}");
    std::process::Command::new("sh").args(["-c", &call]).status().is_ok_and(|status| status.success())
}

pub struct Process {
    child: Child,
    stdout: tempfile::NamedTempFile,
    stderr: tempfile::NamedTempFile,
}

#[derive(Debug)]
pub struct Run {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

fn read(file: &tempfile::NamedTempFile) -> String {
    let (mut file, mut text) = (file.reopen().unwrap(), String::new());
    file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
    text
}

impl Process {
    pub fn start(folder: &Path, args: &[&str], env: impl Iterator<Item = (&'static str, String)>) -> Self {
        Self::start_without(folder, args, env, &[])
    }

    /// The child does not inherit the variables in `unset`.
    pub fn start_without(
        folder: &Path,
        args: &[&str],
        env: impl Iterator<Item = (&'static str, String)>,
        unset: &[&str],
    ) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        // Another binary shows that a test fails on an earlier release.
        let binary = std::env::var("TENANT_PURGE").unwrap_or(env!("CARGO_BIN_EXE_tenant-purge").into());
        let mut command = Command::new(binary);
        unset.iter().for_each(|name| _ = command.env_remove(name));
        command.args(args).current_dir(folder).envs(env).env_remove("RUST_LOG").kill_on_drop(true);
        let child = command
            .stdin(Stdio::piped())
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap();
        Self { child, stdout, stderr }
    }

    /// Waits for `serve` to say that it is serving, and returns what it said.
    pub async fn ready(&mut self) -> Value {
        let said = async || {
            assert!(self.child.try_wait().unwrap().is_none(), "it has exited: {}", read(&self.stderr));
            serde_json::from_str(&read(&self.stdout)).ok()
        };
        eventually("the worker to start", said).await
    }

    pub async fn logs(&self, words: &str) {
        eventually(words, async || read(&self.stderr).contains(words).then_some(())).await;
    }

    pub fn signal(&self, signal: &str) {
        assert!(kill(self.child.id().unwrap().into(), signal));
    }

    pub async fn type_in(mut self, text: &str) -> Run {
        self.child.stdin.take().unwrap().write_all(text.as_bytes()).await.unwrap();
        self.finish().await
    }

    pub async fn stop(self) -> Run {
        self.signal("TERM");
        self.finish().await
    }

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
    pub fn lines(&self) -> Vec<Value> {
        self.stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {self:?}")))
            .collect()
    }

    /// Returns the last line of JSON.
    #[track_caller]
    pub fn exited(&self, code: i32) -> Value {
        assert_eq!(self.code, code, "{self:?}");
        self.lines().pop().unwrap_or_default()
    }

    #[track_caller]
    pub fn succeeded(&self) -> Value {
        self.exited(0)
    }

    #[track_caller]
    pub fn failed(&self, words: &str) -> Value {
        let status = self.exited(1);
        assert_failed(&status, words);
        status
    }

    /// The preflight has failed. Returns the blocker that has these words.
    #[track_caller]
    pub fn blocked(&self, words: &str) -> Value {
        let status = self.exited(1);
        let mut blockers = status["blockers"].as_array().into_iter().flatten();
        let found = blockers.find(|blocker| blocker["summary"].as_str().unwrap().contains(words));
        found.unwrap_or_else(|| panic!("expected a blocker with `{words}`: {self:?}")).clone()
    }

    /// One line, and nothing on standard output.
    #[track_caller]
    pub fn refused(&self, words: &str) {
        assert!(self.code == 2 && self.stdout.is_empty(), "{self:?}");
        assert!(self.stderr.contains(words) && self.stderr.lines().count() == 1, "expected `{words}`: {self:?}");
    }
}

#[track_caller]
pub fn assert_failed(status: &Value, words: &str) {
    let summary = status["failure"]["summary"].as_str().unwrap_or_default();
    assert!(status["state"] == "failed" && summary.contains(words), "expected `{words}`: {status}");
}

//! Headless Chromium, driven through chromedriver.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use base64::Engine;
use reqwest::Method;
use serde_json::{Value, json};

use super::api::Api;
use super::{eventually, server};

/// WebDriver's code for the Enter key.
pub const ENTER: &str = "\u{e007}";
/// WebDriver's code for the Tab key.
pub const TAB: &str = "\u{e004}";

pub struct Browser {
    driver: Child,
    session: Api,
    _home: tempfile::TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let home = tempfile::tempdir().unwrap();
        let is_root = home.path().metadata().unwrap().uid() == 0;
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).env("HOME", home.path()).stdout(Stdio::null()).stderr(Stdio::null());
        let driver = command.process_group(0).spawn().expect("chromedriver is on PATH under ./dev test");
        let mut browser =
            Self { driver, session: Api { url: format!("http://127.0.0.1:{port}/session"), token: None }, _home: home };
        eventually("chromedriver", async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.ok()).await;

        let binary =
            std::env::split_paths(&server("PATH")).map(|folder| folder.join("chromium")).find(|path| path.exists());
        // These flags keep the browser off the network: it makes no background requests, and can resolve no host name.
        let flags = "headless disable-gpu disable-quic no-first-run disable-background-networking \
                     disable-component-update disable-sync disable-dev-shm-usage no-proxy-server";
        let mut args: Vec<String> = flags.split_whitespace().map(|flag| format!("--{flag}")).collect();
        args.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        // Chromium will not start as root with its sandbox on.
        if is_root {
            args.push("--no-sandbox".into());
        }
        let options = json!({
            "goog:chromeOptions": { "binary": binary, "args": args },
            "goog:loggingPrefs": { "browser": "SEVERE" },
        });
        let opened = browser.post("", json!({ "capabilities": { "alwaysMatch": options } })).await;
        browser.session.url += &format!("/{}", opened["sessionId"].as_str().unwrap());
        browser
    }

    /// Sends a WebDriver command, and returns its value.
    async fn post(&self, path: &str, body: Value) -> Value {
        let (status, answer) = self.session.call(Method::POST, path, &body).await;
        assert_eq!(status, 200, "{path} {body}: {answer}");
        answer["value"].clone()
    }

    pub async fn visit(&self, url: &str) {
        self.post("/url", json!({ "url": url })).await;
    }

    /// Evaluates JavaScript in the page. Returns null while the browser is loading another page.
    pub async fn evaluate(&self, expression: &str) -> Value {
        let script = json!({ "script": format!("return {expression}"), "args": [] });
        let (status, answer) = self.session.call(Method::POST, "/execute/sync", &script).await;
        if status == 200 { answer["value"].clone() } else { Value::Null }
    }

    /// Waits until an element that matches `selector` contains `text`.
    pub async fn shows(&self, selector: &str, text: &str) {
        let condition = format!(
            "[...document.querySelectorAll({})].some(e => e.innerText.includes({}))",
            json!(selector),
            json!(text)
        );
        eventually(&format!("`{text}` in {selector}"), async || {
            (self.evaluate(&condition).await == true).then_some(())
        })
        .await;
    }

    /// Focuses the element that matches `selector`, and then presses each of `keys`.
    pub async fn press(&self, selector: &str, keys: &str) {
        self.shows(selector, "").await;
        self.evaluate(&format!("document.querySelector({}).focus()", json!(selector))).await;
        let strokes =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        self.post(
            "/actions",
            json!({ "actions": [{ "type": "key", "id": "keys", "actions": strokes.collect::<Vec<_>>() }] }),
        )
        .await;
    }

    /// Asserts that the page fits the width of a phone and of a desktop. With `SCREENSHOTS=FOLDER`, it also saves a
    /// picture of each under `name`.
    pub async fn look(&self, name: &str) {
        for (device, width, height) in [("phone", 375, 1100), ("desktop", 1150, 760)] {
            let metrics = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
            self.post("/goog/cdp/execute", json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": metrics }))
                .await;
            assert_eq!(
                self.evaluate("document.documentElement.scrollWidth <= innerWidth").await,
                true,
                "{name} is too wide for a {device}"
            );
            if let Ok(folder) = std::env::var("SCREENSHOTS") {
                let (_, screenshot) = self.session.get("/screenshot").await;
                let png = base64::engine::general_purpose::STANDARD.decode(screenshot["value"].as_str().unwrap());
                std::fs::write(format!("{folder}/{name}-{device}.png"), png.unwrap()).unwrap();
            }
        }
    }

    /// Returns the errors in the browser's console.
    pub async fn errors(&self) -> String {
        self.post("/se/log", json!({ "type": "browser" })).await.to_string()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        super::process::kill(-i64::from(self.driver.id()), "KILL");
        self.driver.wait().ok();
    }
}

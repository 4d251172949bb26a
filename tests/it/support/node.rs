//! The real binary, serving.

use std::{
    fs::{self, File},
    ops::Deref,
    path::PathBuf,
    process::Command,
};

use serde_json::Value;

use super::{
    client::Client,
    eventually,
    process::{Process, Signal, free_port},
    site::Site,
    until,
};

pub struct Node {
    client: Client,
    command: Command,
    output: PathBuf,
    pub process: Process,
}

impl Node {
    pub async fn start(command: Command, site: &Site) -> Self {
        let mut node = Self::spawn(command, site);
        node.wait_until_ready().await;
        node
    }

    pub fn spawn(command: Command, site: &Site) -> Self {
        Self::spawn_on(command, site, free_port())
    }

    pub fn spawn_on(mut command: Command, site: &Site, port: u16) -> Self {
        let output = site.path(&format!("node-{port}.log"));
        let file = File::options().create(true).append(true).open(&output).unwrap();
        command.env("PORT", port.to_string()).stdout(file.try_clone().unwrap()).stderr(file);
        let client = Client::new(port, site.environment.get("API_KEY").cloned());
        Self { client, process: Process::spawn(&mut command), command, output }
    }

    pub async fn wait_until_ready(&mut self) {
        until("the node to be ready", async || {
            assert_eq!(self.process.status(), None, "the node has ended");
            self.client.is_ready().await
        })
        .await;
    }

    /// Sends a signal, and returns the exit code.
    pub async fn end(&mut self, signal: Signal) -> Option<i32> {
        self.process.signal(signal);
        self.exit_code().await
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        eventually("the node to end", async || self.process.status()).await.code()
    }

    pub async fn stop(&mut self) {
        assert_eq!(self.end(Signal::TERM).await, Some(0));
    }

    /// Starts an ended node again, on the same port.
    pub async fn revive(&mut self) {
        self.respawn();
        self.wait_until_ready().await;
    }

    /// Like [`Self::revive`], without waiting.
    pub fn respawn(&mut self) {
        self.process = Process::spawn(&mut self.command);
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        self.revive().await;
    }

    pub fn output(&self) -> String {
        fs::read_to_string(&self.output).unwrap_or_default()
    }

    /// The log lines so far whose message contains `words`.
    pub fn logged(&self, words: &str) -> Vec<Value> {
        let output = self.output();
        let lines = output.lines().filter(|line| line.contains(words));
        let lines = lines.filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines
            .filter(|line| line["message"].as_str().is_some_and(|text| text.contains(words)))
            .collect()
    }

    pub async fn wait_for_logged(&self, words: &str, count: usize) -> Vec<Value> {
        eventually(words, async || Some(self.logged(words)).filter(|lines| lines.len() >= count))
            .await
    }
}

impl Deref for Node {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl AsRef<Client> for Node {
    fn as_ref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let output = self.output();
            let lines: Vec<_> =
                output.lines().filter(|line| !line.contains(r#""notification""#)).collect();
            eprintln!(
                "--- the node on port {}\n{}",
                self.port,
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
    }
}

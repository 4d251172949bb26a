//! What the dashboard says in a real browser, while a real fault lasts and after it.

use std::process::Stdio;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
    time::timeout,
};

use crate::support::{
    DEADLINE,
    events::*,
    node::Node,
    services::Services,
    site::{Site, alone},
    until,
};

/// The script ends when its input is closed, and takes its browser with it.
struct Page(
    Lines<BufReader<ChildStdout>>,
    #[expect(dead_code, reason = "it holds the input open")] Child,
);

impl Page {
    async fn of(node: &Node) -> Self {
        let mut command = Command::new("node");
        command
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/browser/support/watch.js"))
            .arg(node.url("/"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut page = Self(BufReader::new(child.stdout.take().unwrap()).lines(), child);
        page.shows_health().await;
        page
    }

    /// Waits until it shows what `is_wanted`.
    async fn shows(&mut self, is_wanted: impl Fn(Value) -> bool) {
        let showing = async {
            while let Some(line) = self.0.next_line().await.unwrap() {
                println!("{line}");
                if is_wanted(serde_json::from_str(&line).unwrap()) {
                    return;
                }
            }
            panic!("the browser has ended");
        };
        timeout(DEADLINE, showing).await.expect("the page to show it");
    }

    async fn shows_health(&mut self) {
        self.shows(|page| {
            page == json!({ "verdict": "Keeping up", "title": "Throughline", "red": [] })
        })
        .await;
    }
}

fn trouble(verdict: &str, red_stages: &[&str]) -> Value {
    json!({ "verdict": verdict, "title": format!("{verdict} · Throughline"), "red": red_stages })
}

async fn a_refusal(node: &Node) {
    until("a refusal", async || node.post("/events", apps(50)).await.status == 503).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs what the browser tests do: see docs/dashboard.md"]
async fn a_full_disk_and_its_end() {
    let site = Site::embedded();
    let node = Node::start(site.command_after("trap '' XFSZ"), &site).await;
    let mut page = Page::of(&node).await;
    let limit_files = |current| {
        let pid = Pid::from_raw(node.process.id() as i32);
        prlimit(pid, Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    };
    limit_files(Some(1 << 16));
    a_refusal(&node).await;
    // The queue and the log share the file, and either may be the one whose last write has failed.
    let either = [
        trouble("Store not taking writes", &["ingestion", "queue", "storage"]),
        trouble("Broker not taking events", &["ingestion", "queue"]),
    ];
    page.shows(|page| either.contains(&page)).await;
    limit_files(None);
    page.shows_health().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs what the browser tests do: see docs/dashboard.md"]
async fn a_broker_alarm_and_its_end() {
    let (_alone, services, mut site) = (alone().await, Services::start().await, Site::embedded());
    site.attach(&services).await;
    let node = site.node().await;
    let mut page = Page::of(&node).await;
    let watermark = |fraction| {
        let command = ["rabbitmqctl", "set_vm_memory_high_watermark", fraction];
        tokio::task::block_in_place(|| services.rabbit.server.run(&command));
    };
    watermark("0");
    a_refusal(&node).await;
    page.shows(|page| page == trouble("Broker not taking events", &["ingestion", "queue"])).await;
    watermark("0.6");
    page.shows_health().await;
}

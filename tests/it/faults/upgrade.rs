//! An upgrade from the released binary, which `RELEASED` names, while it is under load.

use std::{collections::HashSet, process::Command, time::Duration};

use futures_util::future::join_all;
use mongodb::bson::{Document, doc};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::load::Load;
use crate::support::{
    DEADLINE,
    events::*,
    node::Node,
    process::{Signal, free_port},
    receiver::Receiver,
    site::{Kind, Site, alone},
    until,
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs the released binary: see docs/testing.md"]
async fn upgrade_from_the_released_binary() {
    let _alone = alone().await;
    for kind in [Kind::Embedded, Kind::Services] {
        upgrade(Site::new(kind).await).await;
    }
}

async fn stored_format(site: &Site) -> u64 {
    if site.kind == Kind::Embedded {
        return site.sqlite_format();
    }
    site.mongo().await.collection::<Document>("migrations").count_documents(doc! {}).await.unwrap()
}

async fn upgrade(mut site: Site) {
    let port = free_port();
    site.configure(&Receiver::subscriber(port, "hook", ""));
    let mut released =
        Command::new(std::env::var("RELEASED").expect("RELEASED to name the binary"));
    released.env_clear().envs(&site.environment).args(site.command().get_args());
    let mut old = Node::start(released, &site).await;
    old.store(json!([app("valid"), event("undeclared", json!({})), { "type": 1 }])).await;
    let letters = old.wait_for_letters(2).await;
    for _ in 0..10 {
        old.store(apps(2000)).await;
    }
    let mut load = Load::start(vec![(*old).clone()], super::seed());
    sleep(Duration::from_secs(2)).await;
    old.stop().await;

    let mut node = Node::spawn(site.command(), &site);
    let migrating = async {
        while node.logged("migrating").is_empty() {
            sleep(Duration::from_millis(1)).await;
        }
    };
    timeout(DEADLINE, migrating).await.unwrap();
    sleep(Duration::from_millis(2)).await;
    assert_eq!(node.end(Signal::KILL).await, None, "{}", node.output());
    assert_eq!(stored_format(&site).await, 1, "the kill came too late");

    // Each kill comes later, so that some fall into the webhook's move. On RabbitMQ, that follows the
    // second which a node waits if it is the work queue's first consumer.
    let wait = if site.kind == Kind::Services { 1000 } else { 0 };
    let mut ready_at_kill = Vec::new();
    for millis in [10, 20, 30, 45, 60, 80, 110, 150, 200, 300, 450, 700] {
        let mut node = Node::spawn(site.command(), &site);
        sleep(Duration::from_millis(wait + millis)).await;
        assert_eq!(node.end(Signal::KILL).await, None, "{}", node.output());
        ready_at_kill.push(!node.logged("ready").is_empty());
    }
    let mut nodes = vec![Node::spawn_on(site.command(), &site, old.port)];
    if site.kind == Kind::Services {
        nodes.push(Node::spawn(site.command(), &site));
    }
    join_all(nodes.iter_mut().map(Node::wait_until_ready)).await;
    let (node, receiver) = (&nodes[0], Receiver::start_on(port));
    let accepted = load.finish().await.accepted;
    node.wait_for_stat("/queueDepth", 0).await;
    let head = node.store(critical()).await["seq"].as_u64().unwrap();

    let log = node.log().await;
    let name = |entry: &Value| {
        entry["raw"]["payload"]
            .get("id")
            .unwrap_or(&entry["raw"]["id"])
            .as_str()
            .unwrap()
            .to_owned()
    };
    let names: HashSet<_> = log.iter().map(name).collect();
    assert_eq!((column(&log, "/seq"), names.len()), (seqs(1..=head), 20_002 + accepted.len()));
    assert!(names.len() == log.len() && accepted.iter().all(|name| names.contains(name)));
    until("the webhook and the feed", async || {
        receiver.has_taken(head) && load.feed.lock().last() == Some(&head)
    })
    .await;
    let mut seen = HashSet::new();
    assert_eq!(
        receiver.taken("hook").into_iter().filter(|seq| seen.insert(*seq)).collect::<Value>(),
        seqs(1..=head)
    );
    assert_eq!(json!(*load.feed.lock()), seqs(1..=head));
    assert_eq!(node.wait_for_letters(2).await, letters);
    node.post("/dead-letters/replay?reason=invalid", "").await.expect(202);
    node.wait_for_stat("/eventTypeDistribution/undeclared", 1).await;
    println!("{:?}: {head} entries, no breach; ready when killed: {ready_at_kill:?}", site.kind);
}

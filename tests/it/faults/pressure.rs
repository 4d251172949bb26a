//! Running out of something: disk, oplog, a reader's attention, room in the queue.

use mongodb::bson::{Document, doc};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};

use crate::support::{
    events::*,
    node::Node,
    proxy::Proxy,
    services::{Mongo, Services},
    site::Site,
    until,
};

crate::on_both_backends!(a_client_that_stops_reading_costs_no_memory_and_catches_up_whole);
crate::on_backend!(embedded: a_full_disk_is_503_until_there_is_room);
crate::on_backend!(services:
    a_backlog_costs_no_memory_and_past_its_bound_is_503,
    a_resume_token_that_has_left_the_oplog_leaves_no_gap,
);

/// How much more a node may hold after all of a run than after its first third, in MiB.
const FLAT: f64 = 48.0;

fn batch(count: usize, padding: usize) -> String {
    Value::from(vec![with(without(app("a"), "id"), "padding", "x".repeat(padding)); count])
        .to_string()
}

async fn a_client_that_stops_reading_costs_no_memory_and_catches_up_whole(site: Site) {
    pass_a_stalled_client(site, 6000, 20_000).await;
}

pub async fn pass_a_stalled_client(site: Site, events: u64, padding: usize) {
    let node = site.node().await;
    let (mut stalled, mut lively) = (node.feed("").await, node.feed("").await);
    let per_request = if padding > 0 { 40 } else { 1000 };
    let (body, mut early) = (batch(per_request, padding), 0.0);
    for sent in (0..events).step_by(per_request) {
        node.post("/events", &body).await.expect(202);
        lively.read_whole(sent, sent + per_request as u64).await;
        if sent <= events / 3 {
            early = node.process.memory("VmHWM");
        }
    }
    let late = node.process.memory("VmHWM");
    println!(
        "{:?}: {events} events passed; peak memory {early:.0} MiB after a third, {late:.0} MiB after all",
        site.kind
    );
    assert!(late < early + FLAT);

    for wanted in 1..=events {
        let seq = match stalled.seq().await {
            Err(Some(1013)) => {
                stalled = node.feed(&format!("after={}", wanted - 1)).await;
                stalled.seq().await
            }
            seq => seq,
        };
        assert_eq!(seq, Ok(wanted));
    }
}

/// A limit on the size of files stands in for the disk, since making a small one takes root.
async fn a_full_disk_is_503_until_there_is_room(site: Site) {
    let node = Node::start(site.command_after("trap '' XFSZ"), &site).await;
    let limit = |current| {
        prlimit(
            Pid::from_raw(node.process.id() as i32),
            Resource::Fsize,
            Rlimit { current, maximum: None },
        )
        .unwrap()
    };
    let mut feed = node.feed("").await;

    limit(Some(3 << 20));
    let (mut accepted, mut refusals) = (Vec::new(), 0);
    while refusals < 20 {
        let reply = node.post("/events", batch(20, 2000)).await;
        match reply.status {
            202 => accepted.extend_from_slice(items(&reply.json["ids"])),
            _ => refusals += usize::from(reply.problem(503, "repeat").is_object()),
        }
    }
    assert!(!accepted.is_empty());
    until("the node to say so", async || !node.is_ready().await).await;
    node.get("/events").await.expect(200);

    limit(None);
    node.wait_for_stat("/queueDepth", 0).await;
    accepted.push(node.store(app("room again")).await["id"].take());
    assert_eq!(column(&feed.entries(accepted.len()).await, "/raw/id"), json!(accepted));
    assert_eq!(node.wait_for_stat("/outboxLag", 0).await["failedCount"], 0);
    until("the node to be ready", async || node.is_ready().await).await;
}

async fn a_backlog_costs_no_memory_and_past_its_bound_is_503(mut site: Site) {
    let mongo = &Services::shared().await.mongo;
    let proxy = Proxy::to(mongo.port).await;
    // Ten times the prefetch, which is the most that a node usually holds.
    let node = site
        .set("MONGO_URI", mongo.uri_through(proxy.port))
        .configure("limits.backlog = 320")
        .node()
        .await;
    proxy.cut();
    let (body, mut requests, mut early) = (batch(4, 125_000), 0, 0.0);
    let refusal = loop {
        let reply = node.post("/events", &body).await;
        if reply.status != 202 {
            break reply;
        }
        requests += 1;
        assert!(requests < 1000);
        if requests <= 100 {
            early = node.process.memory("VmHWM");
        }
    };
    refusal.problem(503, "limits.backlog");
    assert!(requests >= 320 && node.process.memory("VmHWM") < early + FLAT);
    let stats = node.stats().await;
    assert_eq!(
        json!([stats["queueDepthStatus"], stats["head"], stats["failedCount"]]),
        json!(["critical", null, null])
    );
    node.get("/readyz").await.problem(503, "down: store");

    proxy.restore();
    assert_eq!(node.wait_for_stat("/head", 4 * requests).await["failedCount"], 0);
    until("room", async || node.post("/events", app("a")).await.status == 202).await;
}

async fn a_resume_token_that_has_left_the_oplog_leaves_no_gap(mut site: Site) {
    let mongo = Mongo::start(&["--oplogSize", "1", "--syncdelay", "1"]).await;
    let proxy = Proxy::to(mongo.port).await;
    let away =
        site.set("MONGO_URI", mongo.uri_through(proxy.port)).set("LOG_LEVEL", "debug").node().await;
    let writer = site.set("MONGO_URI", mongo.uri_through(mongo.port)).node().await;
    let mut feed = away.feed("").await;
    away.wait_for_logged("the change stream is open", 1).await;
    let write = async |n: u64| {
        writer
            .put("/records/order/1", with(crate::records::order(n), "note", "x".repeat(200_000)))
            .await
            .expect(200)
    };
    write(1).await;
    feed.read_whole(0, 1).await;

    proxy.cut();
    away.wait_for_logged("will be reopened", 1).await;
    let oplog = mongo.client().await.database("local").collection::<Document>("oplog.rs");
    let end = async |direction: i32| {
        oplog
            .find_one(doc! {})
            .sort(doc! { "$natural": direction })
            .await
            .unwrap()
            .unwrap()
            .get_timestamp("ts")
            .unwrap()
    };
    let (at_the_cut, mut head) = (end(-1).await, 1);
    until("the oplog to turn over", async || {
        head += 1;
        write(head).await;
        end(1).await > at_the_cut
    })
    .await;

    proxy.restore();
    feed.read_whole(1, head).await;
    let reopened = async || {
        away.logged("the change stream is open").len() > 1
            && away.output().contains("ChangeStreamHistoryLost")
    };
    until("the stream to start afresh", reopened).await;
    write(head + 1).await;
    feed.read_whole(head, head + 1).await;
}

//! Slow and stalled clients, and large messages, stay within their bounds and hold nobody up.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
};

use crate::support::{events::*, node::Node, proxy::Proxy, services::Services, site::Site, until};

crate::on_both_backends!(
    readers_of_the_history_that_stall_share_one_budget,
    feed_clients_that_stall_on_large_events_share_one_budget_and_lose_nothing,
);
crate::on_backend!(embedded:
    slow_uploads_hold_only_what_they_have_sent,
    many_large_uploads_at_once_all_finish,
    a_small_request_gets_a_small_answer,
    the_soft_limit_on_files_is_raised_and_at_the_hard_one_connections_are_refused,
);
crate::on_backend!(services:
    the_backlog_is_bounded_in_bytes,
    large_dead_letters_are_archived_a_few_at_a_time,
);

const MAX_MEMORY: f64 = 256.0;

fn padded(bytes: usize) -> Value {
    with(without(app("a"), "id"), "padding", "x".repeat(bytes))
}

/// Sends the start of a request on a connection that has little room for an answer.
async fn begin(node: &Node, head: &str) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut stream = socket.connect(([127, 0, 0, 1], node.port).into()).await.unwrap();
    stream.write_all(format!("{head}\r\nHost: localhost\r\n\r\n").as_bytes()).await.unwrap();
    stream
}

async fn status(stream: &mut TcpStream) -> String {
    let mut start = [0; 12];
    stream.read_exact(&mut start).await.unwrap();
    String::from_utf8_lossy(&start[9..]).into()
}

fn assert_within_memory(node: &Node) {
    let peak = node.process.memory("VmHWM");
    println!("peak memory: {peak:.0} MiB");
    assert!(peak < MAX_MEMORY, "{peak} MiB");
}

async fn readers_of_the_history_that_stall_share_one_budget(site: Site) {
    let node = site.node().await;
    node.store(json!([padded(1_000_000), padded(1_000_000), padded(1_000_000)])).await;
    let stall = async |_| {
        let mut stream = begin(&node, "GET /events?limit=1000 HTTP/1.1").await;
        (status(&mut stream).await, stream)
    };
    let mut stalled = Vec::new();
    for _ in 0..5 {
        stalled.extend(join_all((0..30).map(stall)).await);
    }
    assert!(stalled.iter().all(|(status, _)| status == "200"));
    assert_eq!(node.log().await.len(), 3);
    assert_within_memory(&node);

    // One whose answer was given up is cut off, and never sent a part as if it were the whole.
    let mut rest = Vec::new();
    stalled[0].1.read_to_end(&mut rest).await.unwrap();
    assert!(rest.len() < 3_000_000);
}

async fn feed_clients_that_stall_on_large_events_share_one_budget_and_lose_nothing(site: Site) {
    let node = site.node().await;
    let mut stalled = join_all((0..50).map(|_| node.feed(""))).await;
    for _ in 0..24 {
        node.store(padded(1_000_000)).await;
    }
    stalled.extend(join_all((0..50).map(|_| node.feed("after=0"))).await);
    node.feed("after=0").await.read_whole(0, 24).await;
    assert_within_memory(&node);

    for feed in stalled.iter_mut().step_by(25) {
        let entries = feed.entries(24).await;
        assert_eq!(column(&entries, "/seq"), seqs(1..=24));
    }
}

async fn slow_uploads_hold_only_what_they_have_sent(site: Site) {
    let node = site.node().await;
    let sizes = [4_000_000, 30_000_000].into_iter().cycle().take(16);
    let upload = async |size| {
        let mut stream =
            begin(&node, &format!("POST /events HTTP/1.1\r\nContent-Length: {size}")).await;
        loop {
            stream.write_all(&[b' '; 1024]).await.unwrap();
            tokio::time::sleep(Duration::from_millis(125)).await;
        }
    };
    let others = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        for events in [1, 6] {
            node.post("/events", Value::from(vec![padded(1_000_000); events])).await.expect(202);
        }
    };
    tokio::select! { _ = join_all(sizes.map(upload)) => {}, () = others => {} }
}

/// Together they are several times the pool for bodies that are arriving.
async fn many_large_uploads_at_once_all_finish(mut site: Site) {
    let node = site.configure("limits.request_bytes = '4MiB'").node().await;
    let body = format!("{}{}", padded(0), " ".repeat(3 << 20));
    for reply in join_all((0..16).map(|_| node.post("/events", &body))).await {
        reply.expect(202);
    }
}

async fn a_small_request_gets_a_small_answer(site: Site) {
    let node = site.node().await;
    let post = async |body: String| {
        let packed = crate::inputs::gzip(body.as_bytes());
        let reply = node.post_with("/events", &[("content-encoding", "gzip")], packed).await;
        assert!(reply.bytes.len() < 500_000, "{} bytes", reply.bytes.len());
        reply
    };
    post("{}".repeat(20_000)).await.expect(422);
    let receipt = post(format!("{}{}", app("a"), "{}".repeat(20_000))).await.expect(202);
    let counts = ["ids", "rejected"].map(|name| items(&receipt[name]).len());
    assert_eq!((&receipt["accepted"], counts), (&json!(1), [20_001, 1000]));
}

async fn the_soft_limit_on_files_is_raised_and_at_the_hard_one_connections_are_refused(site: Site) {
    let node = Node::start(site.command_after("ulimit -Sn 64 && ulimit -Hn 400"), &site).await;
    let (mut served, mut refused) = (Vec::new(), 0);
    for _ in 0..450 {
        let mut stream = TcpStream::connect(("127.0.0.1", node.port)).await.unwrap();
        let _ = stream.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").await;
        let answer = tokio::time::timeout(crate::support::DEADLINE, status(&mut stream));
        match &*answer.await.expect("an answer or a refusal") {
            "200" => served.push(stream),
            other => refused += usize::from(other == "503"),
        }
    }
    assert!(served.len() > 150 && refused == 450 - served.len(), "{} and {refused}", served.len());
    // The store still has files to work with.
    node.store(app("a")).await;
    assert_eq!(node.metric("throughline_connections_refused_total").await, Some(refused as f64));
    drop(served);
    until("a new connection", async || {
        crate::support::client::Client::new(node.port, None).is_ready().await
    })
    .await;
}

/// A node whose appends fail until the function is called.
async fn unable_to_append(site: &mut Site) -> (Node, impl Fn() + use<>) {
    let mongo = &Services::shared().await.mongo;
    let proxy = Proxy::to(mongo.port).await;
    let node = site.set("MONGO_URI", mongo.uri_through(proxy.port)).node().await;
    proxy.cut();
    (node, move || proxy.restore())
}

async fn large_dead_letters_are_archived_a_few_at_a_time(site: Site) {
    use throughline::{
        broker::Properties,
        features::dead_letters::{Parking, Reason},
    };
    let backend = site.backend().await;
    let parking = Parking { reason: Reason::Invalid, error: "too large".into(), attempts: 1 };
    let body = bytes::Bytes::from(vec![b'x'; 8_000_000]);
    let letter = |length| parking.message("events.work", Properties::json(), body.slice(..length));
    let lengths = [vec![body.len(); 36], vec![10; 500]].concat();
    backend.broker.publish(&lengths.into_iter().map(letter).collect::<Vec<_>>()).await.unwrap();

    let node = site.node().await;
    node.wait_for_stat("/failedCount", 536).await;
    assert_within_memory(&node);
    assert!(node.logged("waiting for a service").is_empty());
}

async fn the_backlog_is_bounded_in_bytes(mut site: Site) {
    // A consumer that loses its lease hands its messages back, and a count in that moment misses
    // them. A competing consumer has no lease, so the count is exact throughout.
    site.configure("limits.backlog_bytes = '10MB'\nworker.competing = true");
    let (node, restore) = unable_to_append(&mut site).await;
    // Until its next count, a node may count its latest messages twice. So the last two go together.
    for _ in 0..8 {
        node.post("/events", padded(1_000_000)).await.expect(202);
    }
    node.post("/events", json!([padded(1_000_000), padded(1_000_000)])).await.expect(202);
    node.wait_until_down("backlog", "limits.backlog_bytes").await;
    node.post("/events", app("a")).await.problem(503, "limits.backlog_bytes");
    let stats = node.stats().await;
    assert_eq!(stats["queueDepthStatus"], "critical");
    assert!((10_000_000..10_100_000).contains(&stats["queueBytes"].as_u64().unwrap()));

    restore();
    node.wait_for_stat("/head", 10).await;
    until("the node to be ready", async || node.is_ready().await).await;
    assert_eq!(node.wait_for_stat("/queueBytes", 0).await["changeStreamLagMs"], 0);
}

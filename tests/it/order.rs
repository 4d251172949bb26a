//! The order between requests, on several nodes.

use futures_util::future::join_all;
use serde_json::Value;

use crate::support::{
    events::*, eventually, node::Node, process::Signal, proxy::Proxy, services::Services,
    site::Site, until,
};

crate::on_backend!(services:
    requests_keep_their_order_whichever_nodes_take_them,
    the_order_holds_when_the_consumer_freezes_with_events_in_hand,
    a_consumer_that_is_cut_off_from_the_store_gives_way,
    a_consumer_that_stays_is_a_fault_and_only_delays_the_takeover,
    a_large_request_keeps_its_order_among_competing_nodes,
);

const CONSUMING: &str = "this node consumes the work queue";

/// Sends each event after the 202 of the one before it, to the nodes in turn.
async fn send_in_turn(nodes: &[&Node], events: &[Value]) {
    for (event, node) in events.iter().zip(nodes.iter().cycle()) {
        node.post("/events", event).await.expect(202);
    }
}

async fn assert_log_is(node: &Node, events: &Value) {
    let log = node.wait_for_log(items(events).len()).await;
    assert_eq!(column(&log, "/raw/payload"), column(items(events), "/payload"));
}

async fn requests_keep_their_order_whichever_nodes_take_them(site: Site) {
    let (mut nodes, events) = (join_all([site.node(), site.node()]).await, apps(600));
    send_in_turn(&[&nodes[0], &nodes[1]], &items(&events)[..300]).await;
    let consumer = eventually("a consumer", async || {
        nodes.iter().position(|node| !node.logged(CONSUMING).is_empty())
    });
    let mut consumer = nodes.remove(consumer.await);
    let rest = [&nodes[0]];
    tokio::join!(consumer.stop(), send_in_turn(&rest, &items(&events)[300..]));
    assert_log_is(&nodes[0], &events).await;
}

/// RabbitMQ keeps its deliveries for longer than the store keeps its lease.
async fn the_order_holds_when_the_consumer_freezes_with_events_in_hand(site: Site) {
    let (first, events) = (site.node().await, apps(300));
    first.wait_for_logged(CONSUMING, 1).await;
    let second = site.node().await;
    let (before, after) = items(&events).split_at(200);
    first.process.signal(Signal::STOP);
    send_in_turn(&[&second], before).await;
    until("the takeover", async || second.stats().await["head"] != 0).await;
    first.process.signal(Signal::CONT);
    send_in_turn(&[&second], after).await;
    assert_log_is(&second, &events).await;
}

async fn a_consumer_that_is_cut_off_from_the_store_gives_way(mut site: Site) {
    let mongo = &Services::shared().await.mongo;
    let (proxy, events) = (Proxy::to(mongo.port).await, apps(100));
    let first = site.set("MONGO_URI", mongo.uri_through(proxy.port)).node().await;
    first.wait_for_logged(CONSUMING, 1).await;
    let second = site.set("MONGO_URI", mongo.uri_through(mongo.port)).node().await;
    proxy.cut();
    first.wait_until_down("store", "").await;
    first.get("/readyz?for=ingest").await.expect(200);
    send_in_turn(&[&first, &second], items(&events)).await;
    assert_log_is(&second, &events).await;
}

/// RabbitMQ counts the consumer of a dead cluster member, which takes no more messages. An empty
/// message fills the prefetch of the consumer here, so that it takes none either.
async fn a_consumer_that_stays_is_a_fault_and_only_delays_the_takeover(mut site: Site) {
    site.configure("worker.takeover_timeout = '20s'");
    let (backend, channel) = (site.backend().await, site.amqp().await);
    let (queue, tag) = ("events.work".into(), "".into());
    channel.basic_qos(1, Default::default()).await.unwrap();
    let _theirs =
        channel.basic_consume(queue, tag, Default::default(), Default::default()).await.unwrap();
    backend.broker.check_writable().await.unwrap();
    let (node, events) = (site.node().await, apps(3));
    send_in_turn(&[&node], items(&events)).await;
    node.wait_until_down("task", "events.work has another consumer").await;
    assert_log_is(&node, &events).await;
    until("the fault to end", async || node.is_ready().await).await;
}

async fn a_large_request_keeps_its_order_among_competing_nodes(mut site: Site) {
    site.configure("worker.competing = true");
    let nodes = join_all([site.node(), site.node(), site.node()]).await;
    let events: Value = (0..900).map(|_| with(app("a"), "padding", "x".repeat(10_000))).collect();
    assert_eq!(nodes[0].store(&events).await["seqs"], seqs(1..=900));
    let mut appenders = 0;
    for node in &nodes {
        appenders += usize::from(node.metric("throughline_events_stored_total").await > Some(0.0));
        node.feed("after=0").await.read_whole(0, 900).await;
    }
    assert!(appenders > 1);
}

//! The relay: facts that cross the broker.

use futures_util::StreamExt;
use lapin::{
    options::{BasicConsumeOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use serde_json::{Value, json};

use crate::{
    records::order,
    support::{
        DEADLINE, events::*, process::Signal, proxy::Proxy, receiver::Receiver, services::Services,
        site::Site, until,
    },
};

crate::on_both_backends!(
    a_placed_order_comes_back_as_a_notification_and_reaches_both_subscribers,
    relayed_entries_are_not_sent_again_after_a_clean_restart,
    writes_arrive_in_commit_order,
    a_crash_between_publish_and_mark_republishes_and_loses_nothing,
    a_binding_that_is_taken_out_no_longer_delivers,
);
crate::on_backend!(services:
    a_foreign_queue_bound_to_orders_receives_the_fact_too,
    a_full_foreign_queue_stalls_the_relay_without_flooding_the_others,
    a_record_is_written_while_the_broker_is_down_and_its_fact_follows,
    one_node_relays_and_another_takes_over_when_it_dies,
);

async fn a_placed_order_comes_back_as_a_notification_and_reaches_both_subscribers(mut site: Site) {
    let node = site
        .configure("subscribers.audit.bindings = ['*.changed', 'event.critical.#']")
        .node()
        .await;
    node.put("/records/order/o-1", order(2)).await.expect(200);
    let alarm = with(critical(), "region", "eu");
    node.store(json!([app("quiet"), alarm])).await;

    let notifications = node.wait_for_logged("notification", 2).await;
    assert_eq!(
        (column(&notifications, "/kind"), column(&notifications, "/id")),
        (json!(["order", "sensor"]), json!(["o-1", alarm["id"]]))
    );
    until("the audit", async || node.pages("/audit?limit=1&after", "0").await.len() == 2).await;
    let (page, entries) = (node.get("/audit").await.expect(200), node.log().await);
    let log = &node.feed("").await.hello["log"];
    let facts = json!([
        {
            "log": log, "seq": 3, "kind": "sensor", "id": alarm["id"], "occurredAt": entries[2]["raw"]["timestamp"], "payload": alarm["payload"],
            "source": "test", "classification": "critical", "tags": ["sensor", "temperature"], "attributes": { "region": "eu" }, "subject": "t-7",
        },
        { "log": log, "seq": 1, "kind": "order", "id": "o-1", "occurredAt": entries[0]["raw"]["timestamp"], "payload": order(2), "subject": "order/o-1" },
    ]);
    assert_eq!(page, json!({ "data": facts, "next": null }));
}

async fn relayed_entries_are_not_sent_again_after_a_clean_restart(site: Site) {
    let mut node = site.node().await;
    for quantity in 1..=3 {
        node.put("/records/order/1", order(quantity)).await.expect(200);
        node.wait_for_logged("notification", quantity as usize).await;
        node.restart().await;
    }
    node.put("/records/order/1", order(4)).await.expect(200);
    assert_eq!(column(&node.wait_for_logged("notification", 4).await, "/seq"), seqs(1..=4));
    node.wait_for_stat("/outboxLag", 0).await;
}

async fn writes_arrive_in_commit_order(mut site: Site) {
    let receiver = Receiver::start();
    let node = site.configure(&Receiver::subscriber(receiver.port, "copy", "")).node().await;
    futures_util::future::join_all((1..=20).map(async |n| {
        let path = format!("/records/order/{}", n % 3);
        tokio::join!(node.put(&path, order(n)), node.post("/events", apps(9)))
    }))
    .await;
    assert_eq!(receiver.wait_for_taken("copy", 200).await, seqs(1..=200));
}

async fn a_crash_between_publish_and_mark_republishes_and_loses_nothing(site: Site) {
    use mongodb::bson::doc;
    let mut node = site.node().await;
    node.put("/records/order/1", order(1)).await.expect(200);
    node.wait_for_stat("/outboxLag", 0).await;

    // The store is made to refuse the mark, so that the crash is sure to fall between the two.
    let hold_the_mark = async |held: bool| match site.kind {
        crate::support::site::Kind::Services => {
            let rule = if held {
                doc! { "$nor": [{ "_id": "relayed" }] }
            } else {
                doc! {}
            };
            let command = doc! { "collMod": "state", "validator": rule };
            site.mongo().await.run_command(command).await.map(drop).unwrap();
        }
        _ if held => {
            let ignore = "CREATE TRIGGER held BEFORE UPDATE ON state WHEN NEW.key = 'relayed' BEGIN SELECT RAISE(IGNORE); END";
            site.sqlite().execute_batch(ignore).unwrap();
        }
        _ => site.sqlite().execute_batch("DROP TRIGGER held").unwrap(),
    };
    hold_the_mark(true).await;
    node.put("/records/order/1", order(2)).await.expect(200);
    node.wait_for_logged("notification", 2).await;
    node.wait_for_stat("/subscribers/notifications/backlog", 0).await;
    assert_eq!(node.stats().await["outboxLag"], 1);
    node.end(Signal::KILL).await;
    hold_the_mark(false).await;

    node.revive().await;
    node.put("/records/order/1", order(3)).await.expect(200);
    let taken = || items(&column(&node.logged("notification"), "/seq")).to_vec();
    until("the last fact", async || taken().contains(&json!(3))).await;
    let mut taken = taken();
    assert!(taken.len() >= 4, "{taken:?}");
    taken.dedup();
    assert_eq!(taken, [1, 2, 3]);
    until("the audit", async || {
        column(&node.pages("/audit?after", "0").await, "/seq") == seqs(1..=3)
    })
    .await;
}

async fn a_binding_that_is_taken_out_no_longer_delivers(mut site: Site) {
    site.node().await.stop().await;
    let node =
        site.configure("subscribers.notifications.bindings = ['event.normal.app']").node().await;
    node.store(json!([critical(), app("a")])).await;
    assert_eq!(column(&node.wait_for_logged("notification", 1).await, "/seq"), json!([2]));
}

async fn bind_foreign_queue(channel: &lapin::Channel, exchange: &str, arguments: FieldTable) {
    channel
        .queue_declare("theirs".into(), QueueDeclareOptions::durable(), arguments)
        .await
        .unwrap();
    channel
        .queue_bind(
            "theirs".into(),
            exchange.into(),
            "#".into(),
            Default::default(),
            Default::default(),
        )
        .await
        .unwrap();
}

async fn consume_foreign_queue(
    channel: &lapin::Channel,
) -> impl AsyncFnMut() -> (lapin::message::Delivery, Value) {
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut consumer = channel
        .basic_consume("theirs".into(), "".into(), options, Default::default())
        .await
        .unwrap();
    async move || {
        let delivery =
            tokio::time::timeout(DEADLINE, consumer.next()).await.unwrap().unwrap().unwrap();
        let fact = serde_json::from_slice(&delivery.data).unwrap();
        (delivery, fact)
    }
}

async fn a_foreign_queue_bound_to_orders_receives_the_fact_too(site: Site) {
    let (node, channel) = (site.node().await, site.amqp().await);
    bind_foreign_queue(&channel, "orders", FieldTable::default()).await;
    node.store(critical()).await;
    node.put("/records/order/1", order(2)).await.expect(200);
    let mut next = consume_foreign_queue(&channel).await;
    let (delivery, fact) = next().await;
    assert_eq!(
        (delivery.routing_key.as_str(), *delivery.properties.delivery_mode()),
        ("order.changed", Some(2))
    );
    assert_eq!((&fact["seq"], &fact["payload"]), (&json!(2), &order(2)));
    node.wait_for_logged("notification", 2).await;
}

async fn a_full_foreign_queue_stalls_the_relay_without_flooding_the_others(mut site: Site) {
    let receiver = Receiver::start();
    site.configure(&Receiver::subscriber(receiver.port, "hook", ""));
    let (node, channel) = (site.node().await, site.amqp().await);
    let mut bounded = FieldTable::default();
    bounded.insert("x-max-length".into(), AMQPValue::LongInt(1));
    bounded.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
    bind_foreign_queue(&channel, "facts", bounded).await;
    node.store(Value::from_iter((0..50).map(|_| critical()))).await;
    assert_eq!(receiver.wait_for_taken("hook", 50).await, seqs(1..=50));

    node.wait_for_logged("the relay is stalled", 3).await;
    let stats = node.wait_for_stat("/outboxLag", 49).await;
    assert!(stats["outboxError"].as_str().unwrap().contains("stalled at seq 2"));
    // The first try sent them all. Each later one has sent one.
    let notified = node.wait_for_logged("notification", 52).await;
    assert!(notified.len() <= 50 + node.logged("the relay is stalled").len());
    assert!(notified[50..].iter().all(|line| line["seq"] == 2));

    let (mut next, mut reached) = (consume_foreign_queue(&channel).await, 0);
    while reached < 50 {
        reached += u64::from(next().await.1["seq"] == reached + 1);
    }
    node.wait_for_stat("/outboxLag", 0).await;
    node.wait_for_stat("/outboxError", Value::Null).await;
}

async fn a_record_is_written_while_the_broker_is_down_and_its_fact_follows(mut site: Site) {
    let rabbit = &Services::shared().await.rabbit;
    let proxy = Proxy::to(rabbit.port).await;
    let node =
        site.set("AMQP_URL", rabbit.url_through(proxy.port, &site.name.clone())).node().await;
    proxy.cut();
    for quantity in 1..=3 {
        node.put("/records/order/1", order(quantity)).await.expect(200);
    }
    let refused = node.post("/events", app("a")).await;
    assert_eq!(refused.header("retry-after"), "2");
    refused.problem(503, "repeat");
    node.get("/readyz").await.problem(503, "down: broker");
    let stats = node.stats().await;
    assert_eq!(
        json!([stats["outboxLag"], stats["queueDepth"], stats["subscribers"]["audit"]["backlog"]]),
        json!([3, null, null])
    );

    proxy.restore();
    assert_eq!(column(&node.wait_for_logged("notification", 3).await, "/seq"), seqs(1..=3));
}

async fn one_node_relays_and_another_takes_over_when_it_dies(site: Site) {
    let mut first = site.node().await;
    first.wait_for_logged("this node relays", 1).await;
    let second = site.node().await;
    second.put("/records/order/1", order(1)).await.expect(200);
    second.wait_for_stat("/outboxLag", 0).await;
    assert_eq!(second.metric("throughline_facts_relayed_total").await, Some(0.0));

    first.end(Signal::KILL).await;
    second.put("/records/order/1", order(2)).await.expect(200);
    assert_eq!(second.wait_for_logged("this node relays", 1).await[0]["after"], 1);
    until("the audit", async || second.pages("/audit?after", "0").await.len() == 2).await;
}

use std::time::Duration;

use throughline::broker::{
    Broker, Consumer, Delivery, Destination, Message, Properties, topology::WORK_QUEUE,
};
use tokio::time::Instant;

use crate::support::{DEADLINE, site::Site, until};

crate::on_both_backends!(
    messages_come_in_order_with_their_properties,
    what_is_left_unsettled_comes_again_first_however_often,
    a_delayed_message_joins_the_back_of_its_queue,
    a_consume_that_is_given_up_holds_nothing,
    only_a_fact_may_reach_no_queue,
    facts_reach_the_queues_that_bind_them,
);
crate::on_backend!(services: a_deleted_queue_fails_the_publish_and_is_declared_again);

fn message(destination: Destination, body: impl ToString) -> Message {
    Message { destination, properties: Properties::default(), body: body.to_string().into() }
}

async fn publish_work(broker: &dyn Broker, count: usize) {
    broker
        .publish(&(0..count).map(|n| message(Destination::Work, n)).collect::<Vec<_>>())
        .await
        .unwrap();
}

async fn next(consumer: &mut Consumer, body: impl ToString) -> Delivery {
    let delivery = tokio::time::timeout(DEADLINE, consumer.next()).await.unwrap().unwrap();
    assert_eq!(delivery.body, body.to_string());
    delivery
}

async fn messages_come_in_order_with_their_properties(site: Site) {
    let broker = site.backend().await.broker;
    let properties =
        Properties { retry_count: 2, message_id: Some("m".into()), ..Properties::json() }
            .with("x-note", Some("é\n"));
    broker
        .publish(&[Message {
            properties: properties.clone(),
            ..message(Destination::Work, "first")
        }])
        .await
        .unwrap();
    publish_work(&*broker, 3000).await;

    let mut consumer = broker.consume(WORK_QUEUE, 64).await.unwrap();
    let first = next(&mut consumer, "first").await;
    assert_eq!(first.properties, properties);
    for n in 0..3000 {
        next(&mut consumer, n).await.ack().await;
    }
    until("the one in hand to be all", async || {
        broker.depth(WORK_QUEUE).await.unwrap().messages == 1
    })
    .await;
    first.ack().await;
    until("an empty queue", async || broker.depth(WORK_QUEUE).await.unwrap().messages == 0).await;
}

async fn what_is_left_unsettled_comes_again_first_however_often(site: Site) {
    let (broker, queue) = (site.backend().await.broker, "subscriber.audit");
    broker
        .publish(&(0..6).map(|n| message(Destination::Queue(queue.into()), n)).collect::<Vec<_>>())
        .await
        .unwrap();
    // RabbitMQ's default delivery limit is 20.
    for round in 0..50 {
        let mut consumer = broker.consume(queue, 3).await.unwrap();
        if round == 0 {
            next(&mut consumer, 0).await.ack().await;
        }
        let _held = next(&mut consumer, 1).await;
        drop(next(&mut consumer, 2).await);
        assert!(consumer.next().await.is_err());
    }
    let mut consumer = broker.consume(queue, 3).await.unwrap();
    for n in 1..6 {
        next(&mut consumer, n).await.ack().await;
    }
}

async fn a_delayed_message_joins_the_back_of_its_queue(site: Site) {
    let (broker, delay) = (site.backend().await.broker, Duration::from_secs(1));
    let started = Instant::now();
    let delayed = message(Destination::Delayed(WORK_QUEUE.into(), delay), "later");
    broker.publish(&[delayed, message(Destination::Work, "now")]).await.unwrap();
    let mut consumer = broker.consume(WORK_QUEUE, 8).await.unwrap();
    next(&mut consumer, "now").await.ack().await;
    next(&mut consumer, "later").await.ack().await;
    assert!(started.elapsed() >= delay - Duration::from_millis(2));
}

async fn a_consume_that_is_given_up_holds_nothing(site: Site) {
    let (broker, queue) = (site.backend().await.broker, "subscriber.audit");
    // Each is dropped at a later one of its waits.
    for polls in (1..6).cycle().take(20) {
        let mut opening = broker.consume(queue, 1);
        for _ in 1..polls {
            if futures_util::poll!(&mut opening).is_ready() {
                opening = Box::pin(std::future::pending());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        drop(futures_util::poll!(opening));
    }
    broker.publish(&[message(Destination::Queue(queue.into()), "fact")]).await.unwrap();
    next(&mut broker.consume(queue, 1).await.unwrap(), "fact").await.ack().await;
}

async fn only_a_fact_may_reach_no_queue(site: Site) {
    let broker = site.backend().await.broker;
    broker.publish(&[message(Destination::Facts("nobody.binds.this".into()), "")]).await.unwrap();
    let lost =
        [message(Destination::Queue("no.such.queue".into()), ""), message(Destination::Work, "")];
    assert_eq!(broker.publish(&lost).await.unwrap_err().confirmed, 0);
}

async fn facts_reach_the_queues_that_bind_them(site: Site) {
    let broker = site.backend().await.broker;
    let keys = [
        "event.normal.a",
        "order.changed",
        "event.normal.x.changed",
        "event.critical.com.example.#",
    ];
    broker.publish(&keys.map(|key| message(Destination::Facts(key.into()), key))).await.unwrap();
    broker.publish(&[message(Destination::Facts("last.changed".into()), "last")]).await.unwrap();
    for (queue, bodies) in [
        ("subscriber.audit", &[keys[1], "last"][..]),
        ("subscriber.notifications", &[keys[1], keys[3], "last"]),
    ] {
        let mut consumer = broker.consume(queue, 8).await.unwrap();
        for body in bodies {
            next(&mut consumer, body).await.ack().await;
        }
    }
}

async fn a_deleted_queue_fails_the_publish_and_is_declared_again(site: Site) {
    let broker = site.backend().await.broker;
    site.amqp().await.queue_delete(WORK_QUEUE.into(), Default::default()).await.unwrap();
    assert!(broker.publish(&[message(Destination::Work, "unroutable")]).await.is_err());
    publish_work(&*broker, 1).await;
    next(&mut broker.consume(WORK_QUEUE, 1).await.unwrap(), 0).await.ack().await;
}

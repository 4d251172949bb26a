//! Metrics, traces, the drain, and retention.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use throughline::{
    runtime::memory::MemoryBudget,
    storage::{log::RetentionPolicy, state, trimming::Step},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    contract::retention,
    records::order,
    support::{events::*, eventually, process::Signal, receiver::Receiver, site::Site, until},
};

crate::on_both_backends!(
    a_traceparent_travels_into_log_lines_facts_and_webhooks,
    retention_trims_the_oldest_and_readers_are_told_of_the_gap,
    retention_keeps_what_is_young_unrelayed_unsettled_or_within_the_size,
);
crate::on_backend!(embedded:
    metrics_count_each_outcome_and_no_label_is_a_senders,
    a_drain_finishes_the_request_in_flight_and_refuses_new_ones,
);

async fn metrics_count_each_outcome_and_no_label_is_a_senders(mut site: Site) {
    let backup = format!("file://{}", site.path("bucket").display());
    let node = site
        .set("BACKUP_URL", backup)
        .configure("types.'*' = {}\nworker.retry = { max_retries = 1, initial_delay = '1ms' }")
        .node()
        .await;
    site.refuse_source(Some("poison")).await;
    let (_feed, once) = (node.feed("").await, critical());
    let many = (0..600).map(|n| event(&format!("chosen-{n}"), json!({})));
    node.post(
        "/events",
        Value::from_iter(many.chain([
            once.clone(),
            once,
            json!({}),
            with(app("a"), "source", "poison"),
        ])),
    )
    .await
    .expect(202);
    for (series, wanted) in [
        (r#"events_parked_total{reason="retries_exhausted"}"#, 1),
        (r#"events_parked_total{reason="invalid"}"#, 1),
        ("events_accepted_total", 603),
        ("events_rejected_total", 1),
        ("events_duplicate_total", 1),
        ("events_stored_total", 601),
        ("events_retried_total", 1),
        ("facts_relayed_total", 601),
        (r#"deliveries_total{subscriber="notifications",outcome="handled"}"#, 1),
        (r#"stage_seconds_count{stage="ingest"}"#, 1),
        (r#"subscriber_backlog{subscriber="audit"}"#, 0),
        ("feed_clients", 1),
        ("dead_letters", 2),
        ("outbox_lag", 0),
        ("backup_through", 601),
    ] {
        until(series, async || {
            node.metric(&format!("throughline_{series}")).await == Some(wanted.into())
        })
        .await;
    }
    let metrics = node.get("/metrics").await;
    assert!(!metrics.text().contains("chosen") && metrics.text().ends_with("# EOF\n"));
    assert_eq!(node.stats().await["eventTypeDistribution"]["(other)"], 101);

    let alerts = include_str!("../../config/alerts.yaml");
    for name in alerts
        .split(|c: char| c != '_' && !c.is_alphanumeric())
        .filter(|word| word.starts_with("throughline_"))
    {
        assert!(metrics.text().contains(name.trim_end_matches("_total")), "an alert uses {name}");
    }
}

async fn a_traceparent_travels_into_log_lines_facts_and_webhooks(mut site: Site) {
    const TRACE: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let receiver = Receiver::start();
    let node = site
        .set("LOG_LEVEL", "debug")
        .configure(&Receiver::subscriber(receiver.port, "hook", ""))
        .node()
        .await;
    for trace in [TRACE, "not a trace"] {
        node.post_with("/events?wait=true", &[("traceparent", trace)], critical().to_string())
            .await
            .expect(200);
    }
    node.call(
        reqwest::Method::PUT,
        "/records/order/1",
        &[("traceparent", TRACE)],
        order(1).to_string(),
    )
    .await
    .expect(200);

    let (calls, wanted) = (receiver.wait_for_calls("hook", 3).await, json!([TRACE, null, TRACE]));
    assert_eq!(column(calls.iter().map(|call| &call.json), "/traceparent"), wanted);
    assert_eq!(
        Value::from_iter(
            calls.iter().map(|call| call.headers.get("traceparent").map(|v| v.to_str().unwrap()))
        ),
        wanted
    );
    assert_eq!(column(&node.wait_for_logged("notification", 3).await, "/traceparent"), wanted);
    assert_eq!(column(&node.log().await, "/processed/traceparent"), wanted);
    let stored = node.wait_for_logged("stored", 2).await;
    assert_eq!(column(&stored, "/spans/1/traceparent"), json!([TRACE, null]));
    assert!(stored[0]["spans"][0]["message_id"].is_string());
}

async fn a_drain_finishes_the_request_in_flight_and_refuses_new_ones(mut site: Site) {
    site.configure(crate::inbound::CONFIG);
    let (mut node, body) = (site.node().await, app("in flight").to_string());
    let mut stream = tokio::net::TcpStream::connect(("127.0.0.1", node.port)).await.unwrap();
    let head = format!(
        "POST /events HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all(head.as_bytes()).await.unwrap();
    stream.read_exact(&mut [0; 25]).await.unwrap();

    node.process.signal(Signal::TERM);
    node.wait_for_logged("stopping", 1).await;
    node.get("/readyz").await.problem(503, "draining");
    node.get("/readyz?for=ingest").await.problem(503, "draining");
    node.get("/healthz").await.expect(200);
    node.post("/events", app("late")).await.problem(503, "stopping");
    // Neither `EventSource` nor GitHub would try again after a 503.
    let feed = node.get("/sse").await;
    assert_eq!(
        (feed.status, feed.header("content-type"), feed.text()),
        (200, "text/event-stream", ": this node is stopping\nretry: 2000\n\n")
    );
    crate::inbound::github(&node, "1", r#"{"action": "inbound"}"#).await.expect(200);
    stream.write_all(body.as_bytes()).await.unwrap();
    let mut status = [0; 12];
    stream.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 202");

    node.restart().await;
    assert_eq!(
        column(&node.wait_for_log(2).await, "/raw/payload/action"),
        json!(["inbound", "in flight"])
    );
}

async fn retention_trims_the_oldest_and_readers_are_told_of_the_gap(mut site: Site) {
    let mut node = site.configure("retention = { max_age = '5s', min_age = '5s' }").node().await;
    for (id, quantity) in [("kept", 1), ("gone", 1), ("kept", 2)] {
        node.put(&format!("/records/order/{id}"), order(quantity)).await.expect(200);
    }
    node.delete("/records/order/gone").await.expect(200);
    let events = apps(4996);
    // A wait for their seqs would race with retention.
    node.post("/events", &events).await.expect(202);

    // The last entry stays, however old.
    let gap = |from| json!({ "from": from, "to": 4999, "reason": "trimmed" });
    until("the trimming", async || node.get("/events?after=0&limit=1").await.json["gap"] == gap(1))
        .await;
    for _ in 0..2 {
        for (query, from) in [("after=10&type=app", 11), ("tag=app", 1), ("", 1)] {
            let page = node.get(&format!("/events?{query}")).await.expect(200);
            assert_eq!(
                (&page["gap"], column(items(&page["data"]), "/seq")),
                (&gap(from), json!([5000]))
            );
        }
        let mut feed = node.feed("after=2").await;
        assert_eq!(feed.news().await.unwrap(), json!({ "type": "gap", "data": gap(3) }));
        feed.read_whole(4999, 5000).await;
        assert_eq!(
            column(items(&node.get("/records/order").await.json["data"]), "/value"),
            json!([order(2)])
        );
        assert_eq!(
            node.stats().await["eventTypeDistribution"],
            json!({ "app": 4996, "record": 4 })
        );
        assert_eq!(node.pages("/audit?after", "0").await.len(), 4);
        node.restart().await;
    }
    // An id is only recognised while its entry is kept.
    let first = format!("/events/{}", events[0]["id"].as_str().unwrap());
    until("the removal", async || node.get(&first).await.status == 404).await;
    assert_eq!(node.store(&events[0]).await["seq"], 5001);
}

async fn retention_keeps_what_is_young_unrelayed_unsettled_or_within_the_size(site: Site) {
    let mut node = site.node().await;
    node.store(Value::from_iter((0..100).map(|_| with(app("a"), "padding", "x".repeat(10_000)))))
        .await;
    node.stop().await;
    let backend = site.backend().await;
    let index = Arc::new(throughline::storage::log::index::Index::new(
        backend.store.clone(),
        backend.tail.clone(),
        MemoryBudget::default().unsaved_index(),
    ));
    let _indexing = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(index.run()));
    crate::contract::append(&backend, items(&apps(20))).await;
    let relayed = state::RELAYED.load(&*backend.store).await.unwrap();
    state::RELAYED.save(&*backend.store, 100, &100).await.unwrap();
    assert!(relayed <= 100);
    eventually("the totals", async || {
        state::TOTALS.load(&*backend.store).await.ok().filter(|totals| totals.seq == 120)
    })
    .await;

    let trim = async |max_age, max_bytes, min_age| {
        let policy = RetentionPolicy { max_age, max_bytes, min_age };
        let retention = retention(&backend, policy);
        while retention.step().await.unwrap() == Step::Progressed {}
        state::TRIMMED.load(&*backend.store).await.unwrap().through
    };
    let (none, long) = (Duration::ZERO, Duration::from_hours(1));
    assert_eq!(trim(Some(none), Some(0), long).await, 0);
    assert_eq!(trim(Some(long), None, none).await, 0);
    assert_eq!(trim(Some(none), None, none).await, 0);
    state::SETTLED.save(&*backend.store, 40, &40).await.unwrap();
    assert_eq!(trim(Some(none), None, none).await, 40);
    state::SETTLED.save(&*backend.store, 120, &120).await.unwrap();
    assert_eq!(trim(None, Some(320_000), none).await, 70);
    assert_eq!(trim(Some(none), None, none).await, 100);
}

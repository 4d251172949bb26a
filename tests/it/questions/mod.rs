//! Search, counts and latest values.

mod model;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{events::*, site::Site};

crate::on_both_backends!(counts_go_by_any_key_and_are_whole_or_refused);
crate::on_backend!(embedded:
    words_select_for_the_feed_and_subscribers_too,
    large_entries_and_subjects_are_paged,
    a_question_ends_when_its_client_leaves,
    the_command_line_asks_the_same,
);

async fn counts_go_by_any_key_and_are_whole_or_refused(site: Site) {
    let node = site.node().await;
    let at = |time: &str, payload: Value| with(event("t", payload), "timestamp", time);
    node.store(json!([
        at(
            "1969-12-31T23:59:59.9995Z",
            json!({ "$where": "a'; --", "v": 9_007_199_254_740_993_u64 })
        ),
        at("1969-12-31T23:59:00Z", json!({ "$where": "a'; --", "v": 2 })),
        at("2026-01-01T01:00:30+01:00", json!({ "$where": 5, "v": 1.5 })),
        at("2026-01-01T00:00:59Z", json!({ "v": "7" })),
    ]))
    .await;
    assert_eq!(
        node.get("/counts?step=1m&by=payload.$where&value=payload.v").await.expect(200),
        json!({ "through": 4, "data": [
            { "time": "1969-12-31T23:59:00Z", "key": "a'; --", "count": 2, "min": 2, "max": 9_007_199_254_740_993_u64, "sum": 9_007_199_254_740_995_u64 },
            { "time": "2026-01-01T00:00:00Z", "key": null, "count": 1, "min": null, "max": null, "sum": null },
            { "time": "2026-01-01T00:00:00Z", "key": "5", "count": 1, "min": 1.5, "max": 1.5, "sum": 1.5 },
        ] })
    );
    for part in [0..9995, 9995..9996, 9996..10_000] {
        node.store(about(part)).await;
    }
    let by_tag = node.get("/counts?by=tag").await.expect(200);
    assert_eq!(
        [column(items(&by_tag["data"]), "/key"), column(items(&by_tag["data"]), "/count")],
        [json!(["a", "app", "t"]), json!([10_000, 10_000, 4])]
    );
    assert_eq!(
        items(&node.get("/counts?by=subject&type=app").await.expect(200)["data"]).len(),
        10_000
    );
    for (query, words) in [
        ("by=subject", "10000 rows"),
        ("by=region", "payload.region"),
        ("value=v", "a path"),
        ("step=1month", "whole days"),
        ("step=0s", "1ms"),
        ("q=--", "a word"),
    ] {
        node.get(&format!("/counts?{query}")).await.problem(400, words);
    }
    site.delete_entries(10_000..=10_000).await;
    node.get("/counts").await.problem(500, "damaged");
    assert_eq!(node.get("/counts?after=10000").await.expect(200)["data"][0]["count"], 4);
}

async fn words_select_for_the_feed_and_subscribers_too(site: Site) {
    let node = site.node().await;
    node.put("/subscribers/w", json!({ "handler": "pull", "filter": { "q": "o-4711" } }))
        .await
        .expect(201);
    let mut feed = node.feed("q=4711").await;
    node.store(json!([
        app("47110"),
        app("O_4711"),
        with(app("a"), "n", 4711),
        with(app("a"), "4711", 1)
    ]))
    .await;
    assert_eq!(column(&feed.entries(2).await, "/seq"), json!([2, 3]));
    assert_eq!(
        column(items(&node.post("/subscribers/w/pull", "").await.json["data"]), "/seq"),
        json!([2])
    );
}

async fn large_entries_and_subjects_are_paged(site: Site) {
    let node = site.node().await;
    let subject = |n| format!("{n:02}{}", "x".repeat(400_000));
    node.store(about((0..14).rev().map(subject))).await;
    node.store(apps(4096)).await;
    let page = node.get("/latest").await.expect(200);
    let count = items(&page["data"]).len();
    assert!((1..14).contains(&count) && page["next"] == subject(count - 1));
    assert_eq!(
        column(
            &node.get("/latest?after=12").await.json["data"].as_array().unwrap().clone(),
            "/seq"
        ),
        json!([2, 1])
    );
    node.get("/counts?by=subject").await.problem(400, "4 MiB");
    assert_eq!(node.get("/counts").await.json["data"][0]["count"], 4110);
}

async fn a_question_ends_when_its_client_leaves(site: Site) {
    let node = site.node().await;
    node.store(Value::from_iter((0..4000).map(|_| event("t", json!({ "l": vec![1; 95] }))))).await;
    // Each entry takes 9,000 steps, so the answer is far off.
    let costly = "event.payload.l.all(a,event.payload.l.all(b,a%3D%3Db))";
    let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", node.port)).await.unwrap();
    socket
        .write_all(
            format!("GET /counts?where={costly} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes(),
        )
        .await
        .unwrap();
    node.store(app("meanwhile")).await;
    assert_eq!(node.get("/counts").await.json["data"][0]["count"], 4001);
    socket.shutdown().await.unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).await.unwrap();
    assert!(answer.contains("the client has closed"), "{answer}");
}

async fn the_command_line_asks_the_same(mut site: Site) {
    let node = site.node().await;
    node.store(json!([
        app("card declined"),
        app("declined card"),
        critical(),
        temperature(20.0, "C"),
        app("card declined")
    ]))
    .await;
    site.set("PORT", node.port);
    let run = async |arguments: &[&str], pointer| {
        let printed = site.run(arguments).await.expect(0, &[]).stdout;
        column(
            &printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<_>>(),
            pointer,
        )
    };
    assert_eq!(run(&["search", "card", "declined"], "/seq").await, json!([5, 2, 1]));
    assert_eq!(run(&["search", "declined card", "--type", "app"], "/seq").await, json!([2]));
    assert_eq!(run(&["search", "card", "--limit", "2"], "/seq").await, json!([5, 2]));
    assert_eq!(
        run(&["counts", "--by", "type", "--value", "payload.value"], "/max").await,
        json!([null, 91.5])
    );
    assert_eq!(run(&["latest"], "/seq").await, json!([4]));
    assert_eq!(run(&["try", "rule", "event.payload.value < 50"], "/seq").await, json!([4]));
    site.run(&["try", "rule", "event.payload.value < 50"])
        .await
        .expect(0, &["1 of 5 events", "fails on 3, first at seq 1"]);
    assert_eq!(
        run(&["try", "alert", "--by", "type", "--above", "2", "--window", "1h"], "/payload/key")
            .await,
        json!(["app"])
    );
    run(
        &[
            "alerts", "put", "a", "--by", "type", "--above", "1", "--window", "1h", "--type",
            "sensor",
        ],
        "",
    )
    .await;
    assert_eq!(run(&["try", "alert", "a"], "/payload/key").await, json!(["sensor"]));
    assert_eq!(run(&["alerts"], "/firing").await, json!([[]]));
    assert_eq!(node.log().await.len(), 5);
}

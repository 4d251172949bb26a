//! The main job, from a POST to a reader.

use futures_util::SinkExt;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;

use crate::support::{events::*, site::Site, until};

crate::on_both_backends!(
    an_event_reaches_the_feed_classified_and_survives_a_restart,
    a_client_resumes_across_a_restart,
    waiting_tells_the_seq_the_original_seq_or_a_conflict,
    an_idempotency_key_makes_a_repeated_request_one,
    one_failing_event_is_retried_alone_three_times_and_then_parked,
    the_feed_filters_and_tells_of_an_unknown_cursor,
    the_history_pages_both_ways_with_every_filter,
    stats_are_exact_also_after_a_restart,
);
crate::on_backend!(embedded:
    a_silent_client_is_told_to_resume_and_one_that_answers_stays,
    server_sent_events_resume_from_their_last_id,
    a_wrong_parameter_is_never_an_unfiltered_result,
    a_write_that_cannot_honour_a_precondition_refuses_it,
);
crate::on_backend!(services:
    another_program_can_publish_an_event_over_amqp,
);

async fn an_event_reaches_the_feed_classified_and_survives_a_restart(site: Site) {
    let mut node = site.node().await;
    let mut feed = node.feed("").await;
    assert_eq!(feed.hello["head"], 0);
    let sent = with(critical(), "timestamp", "2026-12-31T09:30:00Z");
    assert_eq!(node.post("/events", &sent).await.expect(202), json!({ "id": sent["id"] }));

    let entry = feed.entries(1).await.remove(0);
    assert_eq!((&entry["seq"], &entry["raw"]), (&json!(1), &sent));
    let processed = &entry["processed"];
    assert_eq!(
        json!([processed["classification"], processed["tags"], processed["subject"]]),
        json!(["critical", ["sensor", "temperature"], "t-7"])
    );
    let time = |name: &str| processed[name].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    assert!(time("receivedAt") <= time("enrichedAt"));

    node.restart().await;
    assert_eq!(
        node.get(&format!("/events/{}", sent["id"].as_str().unwrap())).await.expect(200),
        entry
    );
    node.get(&format!("/events/{}", uuid::Uuid::new_v4())).await.problem(404, "no event");
    assert!(node.output().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
}

async fn a_client_resumes_across_a_restart(site: Site) {
    let mut node = site.node().await;
    let mut feed = node.feed("").await;
    node.store(apps(5)).await;
    feed.read_whole(0, 5).await;
    node.stop().await;
    assert_eq!(feed.news().await, Err(Some(1001)));

    node.revive().await;
    node.store(apps(5)).await;
    let mut resumed =
        node.feed(&format!("after=3&log={}", feed.hello["log"].as_str().unwrap())).await;
    assert_eq!(resumed.hello, json!({ "log": feed.hello["log"], "head": 10 }));
    node.store(apps(5)).await;
    resumed.read_whole(3, 15).await;
}

async fn waiting_tells_the_seq_the_original_seq_or_a_conflict(site: Site) {
    let node = site.node().await;
    let (first, second) = (app("first"), app("second"));
    for _ in 0..2 {
        assert_eq!(node.store(&first).await, json!({ "id": first["id"], "seq": 1 }));
    }
    let other = with(app("other"), "id", first["id"].clone());
    node.post("/events?wait=true", &other).await.problem(409, "seq 1");

    let receipt = node.store(json!([second, first, {}, other])).await;
    assert_eq!((&receipt["accepted"], &receipt["seqs"]), (&json!(2), &json!([2, 1, null, null])));
    assert_eq!(receipt["ids"], json!([second["id"], first["id"], null, null]));
    assert_eq!(column(items(&receipt["rejected"]), "/index"), json!([2, 3]));
    node.wait_for_letters(3).await;
    let conflicts = node.get("/dead-letters?reason=id_conflict").await.expect(200);
    assert_eq!(column(items(&conflicts["data"]), "/body"), json!([other, other]));
}

async fn an_idempotency_key_makes_a_repeated_request_one(site: Site) {
    let node = site.node().await;
    let body = json!([without(app("a"), "id"), without(app("a"), "id")]).to_string();
    let send = async |key| {
        node.post_with("/events?wait=true", &[("idempotency-key", key)], body.clone())
            .await
            .expect(200)
    };
    let first = send("one").await;
    assert_eq!(first["seqs"], json!([1, 2]));
    assert_eq!(send("one").await, first);
    assert_eq!(send("two").await["seqs"], json!([3, 4]));
    assert_eq!(node.store(&body).await["seqs"], json!([5, 6]));
}

async fn one_failing_event_is_retried_alone_three_times_and_then_parked(mut site: Site) {
    let node = site.configure("worker.retry.initial_delay = '20ms'").node().await;
    site.refuse_source(Some("poison")).await;
    let poison = with(app("b"), "source", "poison");
    node.post("/events", json!([app("a"), poison, app("c")])).await.expect(202);

    let letter = node.wait_for_letters(1).await.remove(0);
    let told = json!([letter["queue"], letter["reason"], letter["attempts"], letter["body"]]);
    assert_eq!(told, json!(["events.work", "retries_exhausted", 4, poison]));
    assert!(letter["error"].as_str().unwrap().contains("failed validation"));
    assert_eq!(column(&node.log().await, "/raw/payload/action"), json!(["a", "c"]));
    let retries = node.logged("will be retried");
    assert_eq!(column(&retries, "/spans/0/retry_count"), json!([0, 1, 2]));
    assert!(retries.iter().all(|line| line["spans"][1]["id"] == poison["id"]));

    site.refuse_source(None).await;
    node.post(&format!("/dead-letters/{}/replay", letter["id"].as_str().unwrap()), "")
        .await
        .expect(202);
    let log = node.wait_for_log(3).await;
    assert_eq!(
        (&log[2]["raw"]["id"], &log[2]["raw"]["timestamp"]),
        (&poison["id"], &log[0]["raw"]["timestamp"])
    );
    node.wait_for_letters(0).await;
}

async fn the_feed_filters_and_tells_of_an_unknown_cursor(site: Site) {
    let node = site.node().await;
    node.store(json!([app("a"), critical(), temperature(75.0, "C"), app("b")])).await;
    let mut feed = node.feed("after=0&classification=critical&classification=warning").await;
    node.store(json!([app("c"), critical()])).await;
    assert_eq!(column(&feed.entries(3).await, "/seq"), json!([2, 3, 6]));

    for (query, from) in
        [("after=7".into(), 7), (format!("after=2&log={}", uuid::Uuid::new_v4()), 2)]
    {
        let gap = json!({ "from": from, "to": 0, "reason": "unknown_cursor" });
        let mut feed = node.feed(&query).await;
        assert_eq!(feed.news().await.unwrap(), json!({ "type": "gap", "data": gap }));
        feed.read_whole(0, 6).await;
        let page = node.get(&format!("/events?{query}")).await.expect(200);
        assert_eq!((&page["gap"], column(items(&page["data"]), "/seq")), (&gap, seqs(1..=6)));
    }
}

async fn the_history_pages_both_ways_with_every_filter(site: Site) {
    let node = site.node().await;
    let at = |event, minute| with(event, "timestamp", format!("2026-01-01T00:0{minute}:00Z"));
    let odd = with(with(app("login"), "source", "a&b=$c'"), "subject", "door");
    node.store(json!([
        at(app("login"), 1),
        at(critical(), 2),
        at(odd, 3),
        at(critical(), 4),
        at(app("x"), 0)
    ]))
    .await;

    let page = node.get("/events?limit=2").await.expect(200);
    assert_eq!((column(items(&page["data"]), "/seq"), &page["next"]), (json!([5, 4]), &json!(4)));
    assert_eq!(node.get("/events?limit=5").await.expect(200)["next"], Value::Null);
    assert_eq!(
        column(&node.pages("/events?limit=2&before", "6").await, "/seq"),
        json!([5, 4, 3, 2, 1])
    );
    for (filter, wanted) in [
        ("type=sensor", json!([2, 4])),
        ("type=sensor&type=app", seqs(1..=5)),
        ("source=a%26b%3D%24c'", json!([3])),
        ("subject=door&subject=t-7", json!([2, 3, 4])),
        ("classification=critical&since=2026-01-01T00:03:00Z", json!([4])),
        ("tag=login&source=test", json!([1])),
        ("since=2026-01-01T01:01:00+01:00&until=2026-01-01T00:03:00Z", json!([1, 2])),
        ("type=nothing", json!([])),
    ] {
        assert_eq!(
            column(&node.pages(&format!("/events?{filter}&limit=1&after"), "0").await, "/seq"),
            wanted,
            "{filter}"
        );
    }
}

async fn stats_are_exact_also_after_a_restart(site: Site) {
    let mut node = site.node().await;
    node.store(apps(4200)).await;
    node.store(json!([critical(), {}])).await;
    node.wait_for_letters(1).await;
    for _ in 0..2 {
        node.wait_for_stat("/queueDepth", 0).await;
        node.wait_for_stat("/outboxLag", 0).await;
        let mut feed = node.feed("").await;
        let frame = feed.frame().await.unwrap();
        assert_eq!(frame["type"], "stats");
        for stats in [&frame["data"], &node.stats().await] {
            let figures = [
                "head",
                "totalProcessed",
                "failedCount",
                "queueDepthStatus",
                "eventTypeDistribution",
            ];
            let wanted = json!([4201, 4201, 1, "ok", { "app": 4200, "sensor": 1 }]);
            assert_eq!(json!(figures.map(|name| &stats[name])), wanted);
        }
        node.restart().await;
    }
}

async fn a_silent_client_is_told_to_resume_and_one_that_answers_stays(mut site: Site) {
    let node = site.configure("feed.heartbeat = '500ms'").node().await;
    let (mut lively, mut silent) = (node.feed("").await, node.feed("").await);
    lively.socket.send(Message::Ping("there?".into())).await.unwrap();
    let mut ponged = false;
    until("the silent client to be let go", async || {
        let next = futures_util::StreamExt::next(&mut lively.socket).await.unwrap().unwrap();
        ponged |= next == Message::Pong("there?".into());
        ponged && node.stats().await["feedClients"] == 1
    })
    .await;
    // Read below the library, which would answer the old pings and so meet the closed socket.
    let mut rest = Vec::new();
    tokio::io::AsyncReadExt::read_to_end(silent.socket.get_mut(), &mut rest).await.unwrap();
    let close =
        [&1013_u16.to_be_bytes()[..], b"no heartbeat came back: resume with after"].concat();
    assert!(rest.ends_with(&close));
    node.store(app("a")).await;
    lively.read_whole(0, 1).await;
}

async fn server_sent_events_resume_from_their_last_id(site: Site) {
    let mut node = site.node().await;
    node.store(json!([app("a"), critical(), app("line\nbreak"), app("d")])).await;
    let log = node.feed("").await.hello["log"].as_str().unwrap().to_owned();
    let request = node.request(reqwest::Method::GET, "/sse?after=0&type=app");
    let mut response = request.header("last-event-id", format!("{log}:1")).send().await.unwrap();
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let mut text = String::new();
    while !text.contains(r#""seq":4"#) {
        text += str::from_utf8(&response.chunk().await.unwrap().unwrap()).unwrap();
    }
    let entries = node.log().await;
    let events: Vec<_> =
        text.split("\n\n").filter_map(|event| event.split_once("\ndata: ")).collect();
    assert_eq!(
        events.iter().map(|(id, _)| *id).collect::<Vec<_>>(),
        [3, 4].map(|seq| format!("id: {log}:{seq}"))
    );
    assert_eq!(
        serde_json::from_str::<Value>(events[0].1).unwrap(),
        json!({ "type": "event", "data": entries[2] })
    );
    node.call(reqwest::Method::HEAD, "/sse", &[], "").await.expect(200);
    node.wait_for_stat("/feedClients", 1).await;
    node.stop().await;
    response.bytes().await.expect("the stream to end cleanly");
}

async fn a_wrong_parameter_is_never_an_unfiltered_result(site: Site) {
    let node = site.node().await;
    for (query, words) in [
        ("typ=app", "\"typ\" is not a parameter"),
        ("type=", "type must be"),
        ("after=", "after must be"),
        ("classification=urgent", "normal, warning or critical"),
        ("since=2026-01-01T00:00:00", "since must be"),
        ("after=-1", "after must be"),
        ("after=18446744073709551615", "after must be"),
        ("after=1&after=2", "too often"),
        ("log=mine", "log must be"),
    ] {
        for route in ["events", "sse", "ws"] {
            node.get(&format!("/{route}?{query}")).await.problem(400, words);
        }
    }
    for limit in ["0", "1001", "many"] {
        node.get(&format!("/events?limit={limit}")).await.problem(400, "1 to 1000");
    }
    node.post("/events?wiat=true", app("a")).await.problem(400, "takes wait");
    node.get("/%65vents?typ=app").await.problem(400, "not a parameter");
    node.get("/stats?type=app").await.problem(400, "takes none");
    node.get("/readyz?probe=1").await.expect(200);
    node.put("/events", "").await.problem(405, "POST, GET");
    node.get("/event").await.problem(404, "no such route");
}

async fn another_program_can_publish_an_event_over_amqp(site: Site) {
    let (node, channel) = (site.node().await, site.amqp().await);
    let (good, no_id) = (critical(), without(app("a"), "id"));
    for body in [
        no_id.to_string().as_bytes(),
        b"\xff\x00",
        format!("{good:#}").as_bytes(),
        good.to_string().as_bytes(),
    ] {
        let publish = channel.basic_publish(
            "events".into(),
            "events.mine".into(),
            Default::default(),
            body,
            Default::default(),
        );
        publish.await.unwrap().await.unwrap();
    }
    let letters = node.wait_for_letters(2).await;
    assert_eq!(column(&letters, "/reason"), json!(["invalid", "invalid"]));
    assert!(
        letters[0]["error"].as_str().unwrap().starts_with("/id is required")
            && letters[0]["body"] == no_id
    );
    until("the repeat", async || {
        node.metric("throughline_events_duplicate_total").await == Some(1.0)
    })
    .await;
    assert_eq!(column(&node.log().await, "/raw/id"), json!([good["id"]]));
}

async fn a_write_that_cannot_honour_a_precondition_refuses_it(site: Site) {
    use reqwest::Method;
    let (node, body) = (site.node().await, app("a").to_string());
    for headers in [[("if-match", "\"1\"")], [("if-none-match", "*")]] {
        for path in ["/events", "/logs", "/v1/logs"] {
            let reply = node.post_with(path, &headers, body.clone()).await;
            assert_eq!(reply.status, 400);
            assert!(String::from_utf8_lossy(&reply.bytes).contains("PUT /records/"), "{path}");
        }
        let workers = json!({ "handler": "pull", "filter": {} }).to_string();
        node.call(Method::PUT, "/subscribers/w", &headers, workers).await.problem(400, "If-Match");
        node.call(Method::GET, "/events", &headers, "").await.expect(200);
    }
    assert_eq!(node.store(app("first")).await["seq"], 1);
}

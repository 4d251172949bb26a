//! Erasure: a marker is planted everywhere, and must then be nowhere.

mod errors;
mod files;
mod marker;
mod waits;

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{
    client::Client,
    events::*,
    eventually,
    process::{Signal, free_port},
    site::{Kind, Site},
    until,
};
use marker::{MARKER, assert_nowhere, wait_until_planted};

crate::on_both_backends!(
    a_subject_leaves_every_copy_and_every_node,
    what_has_outlived_retention_is_erased_too,
    an_erasure_outlasts_kills_beside_ingestion_and_an_export,
    a_late_fact_leaves_no_line_and_a_letter_keeps_its_other_events,
);
crate::on_backend!(embedded:
    the_command_line_asks_first,
    a_damaged_version_does_not_hold_it_up,
    a_value_that_is_put_again_after_the_request_stays,
);
crate::on_backend!(services: an_event_that_still_waits_in_the_queue_is_erased);

async fn begin(node: &Client, filter: Value) -> String {
    format!(
        "/erasures/{}",
        node.post("/erasures", json!({ "filter": filter })).await.expect(202)["id"]
            .as_str()
            .unwrap()
    )
}

async fn finish(node: &Client, path: &str) -> u64 {
    let done = eventually("the erasure", async || {
        Some(node.get(path).await.expect(200)).filter(|status| status["state"] == "done")
    });
    done.await["erased"].as_u64().unwrap()
}

/// Returns how many entries it has erased.
pub async fn erase(node: &Client, filter: Value) -> u64 {
    finish(node, &begin(node, filter).await).await
}

fn config(more: &str) -> String {
    let down =
        format!("handler = 'webhook', url = 'http://127.0.0.1:{}/', filter = {{}}", free_port());
    format!(
        "records.note = {{}}
        subscribers.audit.bindings = ['#']
        subscribers.stuck = {{ {down}, ordered = 'subject' }}
        subscribers.worker = {{ handler = 'pull', filter = {{}} }}
        alerts.each = {{ by = 'subject', above = 1, window = '1h', filter.type = 'app' }}
        alerts.shared = {{ by = 'source', above = 1, window = '1h', filter.type = 'app' }}
        {more}"
    )
}

async fn a_subject_leaves_every_copy_and_every_node(mut site: Site) {
    let node = site.configure(&config("")).node().await;
    let second = if site.kind == Kind::Services { Some(site.node().await) } else { None };
    let other = second.as_ref().unwrap_or(&node);
    let theirs = with(
        event("app", json!({ "action": "a", "userId": MARKER, "text": MARKER.repeat(2000) })),
        "note",
        MARKER,
    );
    node.store(json!([
        about(["kept"])[0],
        theirs,
        event("app", json!({ "userId": MARKER })),
        event("app", json!({ "userId": "kept" }))
    ]))
    .await;
    other.post("/events?wait=true", with(theirs.clone(), "note", "changed")).await.expect(409);
    node.store(about([MARKER; 40])).await;
    node.store(Value::from_iter(
        (0..4096).map(|n| with(event("t", json!({})), "subject", format!("s{}", n % 9))),
    ))
    .await;
    node.store(about([MARKER])).await;
    node.post("/subscribers/worker/resend", json!({ "seq": 2 })).await.expect(202);
    node.post("/subscribers/worker/skip", json!({ "seq": 1 })).await.expect(204);
    node.post("/subscribers/stuck/skip", json!({ "seq": 2 })).await.expect(204);
    until("both alerts", async || {
        node.pages("/events?type=throughline.alert&after", "0").await.len() == 2
    })
    .await;
    let copies = [
        [r#"{"audit":"#, r#""kind":"app""#],
        [r#"{"deadLetter":"#, r#""reason":"id_conflict""#],
        [r#"{"deadLetter":"#, r#""queue":"subscriber.stuck""#],
        [r#"{"item":"#, r#""kind":"again""#],
        [r#"{"subscriber":"#, r#""name":"stuck""#],
        [r#"{"state":"#, "alert-progress:each"],
    ];
    wait_until_planted(&site, &copies).await;
    let before = node.log().await;

    let filter = json!({ "subject": MARKER });
    assert_eq!(
        node.post("/erasures", json!({ "filter": filter, "dryRun": true })).await.expect(200),
        json!({ "matched": 42 })
    );
    assert_eq!(finish(other, &begin(&node, filter).await).await, 43);
    assert_nowhere(&site, &[&node, other]).await;

    let (after, mut erased) = (other.log().await, Vec::new());
    for (old, new) in before.iter().zip(&after) {
        if !old.to_string().contains(MARKER) {
            assert_eq!(old, new);
            continue;
        }
        let [id, timestamp, kind] = ["id", "timestamp", "type"].map(|name| &old["raw"][name]);
        assert_eq!(
            new["raw"],
            json!({ "id": id, "timestamp": timestamp, "type": kind, "source": "erased", "payload": {} })
        );
        assert_eq!(
            json!([
                new["processed"]["erased"],
                new["processed"]["subject"],
                new["processed"]["tags"]
            ]),
            json!([true, null, []])
        );
        erased.push(old["seq"].clone());
    }
    let mut listed: Vec<_> = after[before.len()..]
        .iter()
        .flat_map(|notice| items(&notice["raw"]["payload"]["seqs"]).to_vec())
        .collect();
    listed.sort_by_key(Value::as_u64);
    assert_eq!(listed, erased);
    assert_eq!(node.get("/alerts/shared").await.json["firing"], json!(["test"]));
    assert!(node.get("/dead-letters").await.text().contains("kept"));

    // Neither a sender nor a subscriber can bring it back.
    assert_eq!(other.store(&theirs).await["seq"], 2);
    node.post("/subscribers/worker/seek", json!({ "after": 0 })).await.expect(204);
    let pulled = other.post("/subscribers/worker/pull", "").await;
    assert!(pulled.text().contains("erased") && !pulled.text().contains(MARKER));
    assert_eq!(node.store(about([MARKER])).await["seqs"][0], after.len() + 1);
}

async fn what_has_outlived_retention_is_erased_too(mut site: Site) {
    let node =
        site.configure(&config("retention = { max_age = '5s', min_age = '5s' }")).node().await;
    for (id, value) in [("theirs", "an old address"), ("theirs", MARKER), ("kept", "another")] {
        node.put(&format!("/records/note/{id}"), json!(value)).await.expect(200);
    }
    node.store(about([MARKER, "last"])).await;
    node.store(format!("{}\n{{\"cut\": \"{MARKER}\n{{\"escaped\": \"a\\n{MARKER}\"}}\n", app("a")))
        .await;
    until("retention", async || {
        node.get("/events?after=0").await.json["gap"]["to"].as_u64() >= Some(5)
    })
    .await;
    for value in [MARKER, "since then"] {
        node.put("/records/note/later", json!(value)).await.expect(200);
    }

    let copies = [
        [r#"{"entry":"#, r#""id":"theirs""#],
        [r#"{"audit":"#, r#""id":"theirs""#],
        [r#"{"entry":"#, r#""seq":4,"#],
        [r#"{"deadLetter":"#, "cut"],
        [r#"{"deadLetter":"#, "escaped"],
    ];
    wait_until_planted(&site, &copies).await;

    assert_eq!(erase(&node, json!({ "q": MARKER.to_uppercase() })).await, 3);
    assert_nowhere(&site, &[&node]).await;
    assert!(!site.run(&["export"]).await.stdout.contains("an old address"));
    assert_eq!(
        column(items(&node.get("/records/note").await.json["data"]), "/id"),
        json!(["kept"])
    );
    node.get("/records/note/later").await.expect(404);
    let pulled = node.post("/subscribers/worker/pull", "").await;
    assert!(pulled.text().contains("another") && !pulled.text().contains(MARKER));
}

async fn an_erasure_outlasts_kills_beside_ingestion_and_an_export(mut site: Site) {
    let mut node = site.configure("records.note = {}").node().await;
    let mut random = fastrand::Rng::with_seed(1);
    // Rows of many sizes, so that erasing them makes SQLite move their neighbours around.
    let mut some_event = |subject: &str| {
        with(
            event("t", json!({ "text": format!("{subject} ").repeat(random.usize(..80)) })),
            "subject",
            subject,
        )
    };
    for _ in 0..4 {
        node.store(Value::from_iter(
            (0..2400).map(|n| some_event(["kept", MARKER, MARKER, "first"][n * 7 % 11 % 4])),
        ))
        .await;
    }
    erase(&node, json!({ "subject": "first" })).await;
    let matched = node
        .post("/erasures", json!({ "filter": { "subject": MARKER }, "dryRun": true }))
        .await
        .json["matched"]
        .clone();
    let path = begin(&node, json!({ "subject": MARKER })).await;
    for at_least in [1000, 3000] {
        until("some progress", async || {
            node.get(&path).await.json["erased"].as_u64() >= Some(at_least)
        })
        .await;
        node.end(Signal::KILL).await;
        node.revive().await;
    }
    let others = async {
        loop {
            node.store(apps(200)).await;
            site.run(&["export"]).await.expect(0, &[]);
            tokio::time::sleep(Duration::from_millis(1500)).await;
        }
    };
    let erased =
        tokio::select! { erased = finish(&node, &path) => erased, never = others => never };
    assert_eq!(erased, matched);
    assert_nowhere(&site, &[&node]).await;
    let notices = node.pages("/events?type=throughline.erased&after", "0").await;
    let listed: usize =
        notices.iter().map(|notice| items(&notice["raw"]["payload"]["seqs"]).len()).sum();
    assert_eq!(node.get("/counts?source=erased").await.json["data"][0]["count"], listed);
}

async fn an_event_that_still_waits_in_the_queue_is_erased(mut site: Site) {
    let node = site.configure("records.note = {}").node().await;
    // The worker waits five seconds for the event that this claims to follow.
    let mut blocker = throughline::broker::Message::empty_pack();
    blocker.properties = blocker.properties.with("x-follows", Some(uuid::Uuid::new_v4()));
    site.backend().await.broker.publish(&[blocker]).await.unwrap();
    node.post("/events", about([MARKER])).await.expect(202);
    assert_eq!(erase(&node, json!({ "subject": MARKER })).await, 1);
    assert_nowhere(&site, &[&node]).await;
}

async fn the_command_line_asks_first(mut site: Site) {
    let node = site.node().await;
    node.store(about(["a", "a", "b"])).await;
    for body in [
        json!({}),
        json!({ "filter": {} }),
        json!({ "filter": { "subject": null } }),
        json!({ "filter": { "subject": "a" }, "dry_run": true }),
    ] {
        node.post("/erasures", body).await.expect(422);
    }
    site.set("PORT", node.port)
        .run(&["erase", "--yes"])
        .await
        .expect(1, &["must have a condition"]);
    assert_eq!(
        site.run(&["erase", "--subject", "a"])
            .await
            .expect(1, &["[y/N]", "nothing was erased"])
            .stdout,
        "Entries that match: 2\n"
    );
    let mut command = site.command();
    command
        .args(["erase", "--subject", "a"])
        .stdin(std::fs::File::open(site.write("answer", "Yes\n")).unwrap());
    let ran = tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap();
    assert_eq!(ran.stdout, b"Entries that match: 2\nEntries erased: 2\n");
}

async fn a_late_fact_leaves_no_line_and_a_letter_keeps_its_other_events(mut site: Site) {
    use throughline::{
        broker::{Destination, Message, Properties},
        features::dead_letters::{Parking, Reason},
    };
    let mut node = site.configure("subscribers.audit.bindings = ['#']").node().await;
    node.store(about([MARKER])).await;
    let audited = async || node.get("/audit").await.json["data"].get(0).cloned();
    let fact = eventually("its line", audited).await;
    node.stop().await;
    let (backend, events) = (site.backend().await, about([MARKER, "other"]));
    let parking = Parking { reason: Reason::RetriesExhausted, error: String::new(), attempts: 1 };
    let pack = format!("{}\n{}\n", events[0], events[1]).into();
    let parked = parking.message("events.work", Message::empty_pack().properties, pack);
    backend.broker.publish(&[parked]).await.unwrap();
    backend.store.close().await;
    node.revive().await;
    node.wait_for_letters(1).await;
    erase(&node, json!({ "subject": MARKER })).await;
    node.stop().await;

    // As if another node had held it all the while.
    let (backend, destination) =
        (site.backend().await, Destination::Queue("subscriber.audit".into()));
    let late =
        Message { destination, properties: Properties::json(), body: fact.to_string().into() };
    backend.broker.publish(&[late]).await.unwrap();
    backend.store.close().await;
    node.revive().await;
    node.post("/dead-letters/replay?reason=retries_exhausted", "").await.expect(202);
    until("the other event's line", async || {
        node.get("/audit").await.text().contains(r#""other""#)
    })
    .await;
    assert!(!site.run(&["export"]).await.expect(0, &[]).stdout.contains(MARKER));
}

async fn a_damaged_version_does_not_hold_it_up(mut site: Site) {
    let node = site.configure("records.note = {}").node().await;
    for value in ["oldest", "damaged", MARKER] {
        node.put("/records/note/theirs", json!(value)).await.expect(200);
    }
    site.sqlite().execute("UPDATE record_entries SET entry = '{' WHERE seq = 2", []).unwrap();
    assert_eq!(erase(&node, json!({ "q": MARKER })).await, 2);
}

async fn a_value_that_is_put_again_after_the_request_stays(mut site: Site) {
    let node = site.configure("records.note = {}").node().await;
    let put =
        async || node.put("/records/note/theirs", json!(MARKER)).await.expect(200)["seq"].clone();
    assert_eq!([put().await, put().await], [1, 1]);

    // An open snapshot keeps both erasures from ending.
    let snapshot = site.sqlite();
    snapshot.execute_batch("BEGIN; SELECT count(*) FROM blocks").unwrap();
    begin(&node, json!({ "subject": "nobody" })).await;
    let second = begin(&node, json!({ "q": MARKER })).await;
    let seq = put().await;
    drop(snapshot);

    assert_eq!(finish(&node, &second).await, 1);
    assert_eq!(node.get("/records/note/theirs").await.expect(200)["seq"], seq);
}

//! What senders really send. A value comes back exactly as it was sent, or the sender is told.

use std::io::Write;

use flate2::{
    Compression,
    write::{GzEncoder, ZlibEncoder},
};
use proptest::{collection::vec, prelude::*};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    contract::samples,
    support::{client::Headers, events::*, receiver::Receiver, site::Site},
};

crate::on_both_backends!(
    every_way_of_writing_a_batch_stores_the_same_events,
    a_chunked_body_that_expects_a_continue_is_stored_whole,
    a_broken_event_is_rejected_alone_and_kept,
    what_cannot_be_read_is_refused_with_its_cause_and_nothing_is_kept,
    any_payload_comes_back_exactly_from_the_feed_the_history_and_the_facts,
    times_ids_and_nulls_mean_what_they_say,
    an_invalid_event_is_422_with_a_pointer,
    the_built_in_types_are_classified,
);

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn deflate(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

async fn every_way_of_writing_a_batch_stores_the_same_events(site: Site) {
    let node = site.node().await;
    let (a, b) = (without(app("é 😀"), "id"), without(critical(), "id"));
    let lines = format!("{a}\n{b}\n");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{lines}").encode_utf16().flat_map(bytes).collect()
    };
    let ways: [(Headers<'_>, Vec<u8>); 17] = [
        (&[], json!([a, b]).to_string().into()),
        (
            &[("content-type", "application/json; charset=utf-8")],
            format!("{:#}", json!([a, b])).into(),
        ),
        (&[("content-type", "application/x-www-form-urlencoded")], lines.clone().into()),
        (&[("content-type", "application/x-ndjson")], format!("{a}\n{b}").into()),
        (&[], format!("\r\n{a}  \r\n\r\n\t{b} \r\n\r\n").into()),
        (&[], format!("{a}{b}").into()),
        (&[], format!("{a:#}\n{b:#}").into()),
        (&[], format!("[{a}]\n[{b}]").into()),
        (&[], format!("\u{feff}{lines}").into()),
        (&[], utf16(u16::to_le_bytes)),
        (&[], utf16(u16::to_be_bytes)),
        (&[("content-encoding", "gzip")], gzip(lines.as_bytes())),
        (
            &[("content-encoding", "GZIP")],
            [&a, &b].map(|event| gzip(event.to_string().as_bytes())).concat(),
        ),
        (&[("content-encoding", "deflate")], deflate(lines.as_bytes())),
        (&[("content-encoding", "zstd")], zstd::encode_all(lines.as_bytes(), 0).unwrap()),
        (
            &[("content-encoding", "zstd")],
            [&a, &b].map(|e| zstd::encode_all(e.to_string().as_bytes(), 0).unwrap()).concat(),
        ),
        (
            &[("content-encoding", "gzip")],
            gzip(format!("{a}{}{b}", " ".repeat(6 << 20)).as_bytes()),
        ),
    ];
    for (headers, body) in &ways {
        let receipt = node.post_with("/events", headers, body.clone()).await.expect(202);
        assert_eq!(
            (&receipt["accepted"], &receipt["rejected"]),
            (&json!(2), &json!([])),
            "{headers:?}"
        );
    }
    assert_eq!(
        node.post("/events", "[]").await.expect(202),
        json!({ "accepted": 0, "ids": [], "rejected": [] })
    );
    for pair in node.wait_for_log(2 * ways.len()).await.chunks(2) {
        assert_eq!(column(pair, "/raw/payload"), column([&a, &b], "/payload"));
    }
}

async fn a_chunked_body_that_expects_a_continue_is_stored_whole(site: Site) {
    let mut node = site.node().await;
    let mut stream = TcpStream::connect(("127.0.0.1", node.port)).await.unwrap();
    let head = "POST /events HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\nConnection: close\r\n\r\n";
    stream.write_all(head.as_bytes()).await.unwrap();
    let mut go_on = [0; 25];
    stream.read_exact(&mut go_on).await.unwrap();
    assert_eq!(&go_on, b"HTTP/1.1 100 Continue\r\n\r\n");
    for chunk in apps(2000).to_string().as_bytes().chunks(7001).chain([&[][..]]) {
        stream
            .write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat())
            .await
            .unwrap();
    }
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 202"));
    node.end(crate::support::process::Signal::KILL).await;
    node.revive().await;
    assert_eq!(node.wait_for_log(2000).await[1999]["raw"]["payload"]["action"], "a1999");
}

async fn a_broken_event_is_rejected_alone_and_kept(site: Site) {
    let node = site.node().await;
    let (a, b) = (app("a"), app("b"));
    let (cut, half) =
        (r#"{"source":"s","payload":"#, app("HALF").to_string().replace("HALF", r"\ud83d"));
    let receipt = node.store(format!("{a}\n{cut}\n{b}\n{half}\n7")).await;
    assert_eq!(receipt["ids"], json!([a["id"], null, b["id"], null, null]));
    assert_eq!(column(items(&receipt["rejected"]), "/index"), json!([1, 3, 4]));
    assert!(
        receipt["rejected"][1]["errors"][0]["detail"]
            .as_str()
            .unwrap()
            .contains("half a surrogate pair")
    );
    let letters = node.wait_for_letters(3).await;
    assert_eq!(column(&letters, "/body"), json!([cut, half, 7]));
    assert!(letters.iter().all(|letter| letter["reason"] == "invalid"));
}

async fn what_cannot_be_read_is_refused_with_its_cause_and_nothing_is_kept(site: Site) {
    let node = site.node().await;
    let good = app("a").to_string();
    let cut_gzip = gzip(good.as_bytes())[..30].to_vec();
    let cases: [(Headers<'_>, Vec<u8>, u16, &str); 9] = [
        (&[], "".into(), 400, "empty"),
        (&[], "source=test".into(), 400, "not JSON"),
        (&[], format!("[{good},{good}").into(), 400, "not JSON"),
        (&[], b"\n{\"source\":\"caf\xe9\"}".into(), 400, "not valid UTF-8, line 2"),
        (&[], b"\xff\xfe{\x00\x3d\xd8}\x00".into(), 400, "not valid UTF-16LE"),
        (&[("content-encoding", "br")], good.clone().into(), 415, "gzip, deflate or zstd"),
        (&[("content-encoding", "gzip")], good.clone().into(), 400, "Content-Encoding"),
        (&[("content-encoding", "gzip")], cut_gzip, 400, "Content-Encoding"),
        (&[], "[{}, 1]".into(), 422, "no event is valid"),
    ];
    for (headers, body, status, words) in cases {
        node.post_with("/events", headers, body).await.problem(status, words);
    }
    assert_eq!(node.store(&good).await["seq"], 1);
    assert_eq!(node.stats().await["failedCount"], 0);
}

/// JSON text, with the spellings that a tree of values would lose.
pub fn json_text() -> impl Strategy<Value = String> {
    let text = || {
        prop_oneof![
            any::<String>().prop_map(|text| json!(text).to_string()),
            r#""([a-c.$]|\\u00[0-9a-f]{2}|\\ud83d\\ude00|\\[nt/"\\]){0,4}""#,
            r#""\$(date|oid|ref|id|numberLong|binary)""#,
        ]
    };
    let leaf = prop_oneof![
        "true|false|null",
        r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,20})?([eE][-+]?[0-9]{1,3})?",
        any::<i64>().prop_map(|number| number.to_string()),
        any::<f64>().prop_map(|number| json!(number).to_string()),
        text(),
    ];
    leaf.prop_recursive(5, 24, 4, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(|items| format!("[{}]", items.join(","))),
            vec((text(), inner), 0..4).prop_map(|members| {
                format!(
                    "{{{}}}",
                    members
                        .iter()
                        .map(|(name, value)| format!("{name}:{value}"))
                        .collect::<Vec<_>>()
                        .join(",")
                )
            }),
        ]
    })
}

async fn any_payload_comes_back_exactly_from_the_feed_the_history_and_the_facts(mut site: Site) {
    let receiver = Receiver::start();
    let mut node = site
        .configure(&format!(
            "types.any = {{}}\n{}",
            Receiver::subscriber(receiver.port, "copy", "")
        ))
        .node()
        .await;
    let known = [
        "228930314431312345",
        "18446744073709551615",
        "1626175065.5934923",
        "-0",
        "1e400",
        r#"{"a.b":[],"$c":{},"":null}"#,
        r#"{"$date":{"$numberLong":"1"}}"#,
        r#"{"$ref":1,"$id":2}"#,
        r#"{"\u0000":"\u0000"}"#,
        r#"{"a":1,"a":2}"#,
    ];
    let deepest = "[".repeat(62) + &"]".repeat(62);
    let values: Vec<_> = known
        .map(String::from)
        .into_iter()
        .chain([deepest])
        .chain(samples(json_text(), 300))
        .collect();
    let events = values.iter().map(|value| {
        format!(r#"{{"source":"s","type":"any","payload":{{"v":{value}}},"extra":{value}}}"#)
    });
    assert_eq!(node.store(events.collect::<String>()).await["accepted"], values.len());
    let facts = receiver.wait_for_calls("copy", values.len()).await;

    // After a restart, everything comes from the store.
    node.restart().await;
    let (mut feed, history) =
        (node.feed("after=0").await, node.get("/events?after=0&limit=1000").await);
    for (value, fact) in values.iter().zip(facts) {
        let frame = loop {
            if let Some(text) = Some(feed.text().await.unwrap())
                .filter(|text| text.starts_with(r#"{"type":"event""#))
            {
                break text;
            }
        };
        for text in [&*frame, history.text(), &fact.body] {
            assert!(text.contains(&format!(r#""payload":{{"v":{value}}}"#)), "{value} in {frame}");
            assert!(
                text.contains(&format!(r#""attributes":{{"extra":{value}}}"#)),
                "{value} in {frame}"
            );
        }
    }
}

async fn times_ids_and_nulls_mean_what_they_say(site: Site) {
    let mut node = site.node().await;
    let times = [
        ("2026-01-01T00:00:00.123456789Z", "2026-01-01T00:00:00.123456789Z"),
        ("2026-01-01 01:00:00+01:00", "2026-01-01T00:00:00Z"),
        ("1969-12-31t23:59:59.999999999z", "1969-12-31T23:59:59.999999999Z"),
        ("0001-01-01T00:00:00Z", "0001-01-01T00:00:00Z"),
    ];
    node.store(Value::from_iter(times.map(|(sent, _)| with(app("a"), "timestamp", sent)))).await;
    let lower = app("a");
    let upper = with(lower.clone(), "id", lower["id"].as_str().unwrap().to_uppercase());
    assert_eq!(node.store(json!([upper, lower])).await["seqs"], json!([5, 5]));
    let nulls = json!({ "id": null, "timestamp": null, "attributes": null, "source": "s", "type": "app", "payload": { "action": "a", "userId": null, "meta": null } });
    node.store(&nulls).await;
    node.store(with(with(app("a"), "attributes", json!({ "a": 1 })), "subject", "door")).await;

    node.restart().await;
    let log = node.log().await;
    assert_eq!(column(&log[..4], "/raw/timestamp"), json!(times.map(|(_, stored)| stored)));
    assert_eq!(log[4]["raw"]["id"], lower["id"]);
    assert_eq!(
        (&log[5]["raw"]["timestamp"], &log[5]["raw"]["payload"]),
        (&log[5]["processed"]["receivedAt"], &nulls["payload"])
    );
    assert_eq!(
        (&log[6]["raw"]["attributes"], &log[6]["processed"]["subject"]),
        (&json!({ "a": 1, "subject": "door" }), &json!("door"))
    );
    assert_eq!(node.store(column(&log, "/raw")).await["seqs"], seqs(1..=7));
}

async fn an_invalid_event_is_422_with_a_pointer(site: Site) {
    let node = site.node().await;
    let pipeline = |more: Value| {
        event(
            "pipeline",
            with(json!({ "pipelineId": "p", "step": "s", "status": "passed" }), "durationMs", more),
        )
    };
    for (sent, pointer, words) in [
        (with(app("a"), "timestamp", "2026-01-01T00:00:00"), "/timestamp", "2026-01-31T09:30:00Z"),
        (
            with(app("a"), "timestamp", "9999-12-31T23:59:59Z"),
            "/timestamp",
            "to 9999-12-30T22:00:00Z",
        ),
        (with(app("a"), "timestamp", 1_767_225_600), "/timestamp", "with an offset"),
        (
            with(without(app("a"), "id"), "ID", uuid::Uuid::new_v4().to_string()),
            "/ID",
            "must be spelt \"id\"",
        ),
        (
            with(app("a"), "Timestamp", "2026-01-01T00:00:00Z"),
            "/Timestamp",
            "must be spelt \"timestamp\"",
        ),
        (with(app("a"), "id", "x".repeat(257)), "/id", "256 bytes"),
        (with(app("a"), "id", 1.5), "/id", "an integer"),
        (with(app("a"), "source", ""), "/source", "not empty"),
        (with(app("a"), "payload", r#"{"action":"a"}"#), "/payload", "must be an object"),
        (with(app("a"), "type", "App"), "/type", "letter case"),
        (with(app("a"), "type", "throughline.alert"), "/type", "reserved"),
        (with(app("a"), "type", "record"), "/type", "/records"),
        (with(with(app("a"), "a/b", 1), "attributes", json!({ "a/b": 2 })), "/a~1b", "twice"),
        (
            with(app("a"), "attributes", json!({ "": 1, "$serde_json::private::RawValue": 1 })),
            "/$serde_json::private::RawValue",
            "reserved",
        ),
        (event("app", json!({ "action": "a", "meta": "{}" })), "/payload/meta", "an object"),
        (temperature(20.0, "rankine"), "/payload/unit", "celsius, fahrenheit, kelvin"),
        (
            event(
                "sensor",
                json!({ "sensorId": "s", "metric": "humidity", "value": "5", "unit": "%" }),
            ),
            "/payload/value",
            "a number",
        ),
        (
            event("pipeline", json!({ "pipelineId": "p", "step": "s", "status": "done" })),
            "/payload/status",
            "started, passed, failed",
        ),
        (pipeline(json!(-1)), "/payload/durationMs", "at least 0"),
        (pipeline(json!(1.5)), "/payload/durationMs", "whole"),
    ] {
        let problem = node.post("/events", &sent).await.problem(422, words);
        assert_eq!(column(items(&problem["errors"]), "/pointer"), json!([pointer]), "{sent}");
    }
}

async fn the_built_in_types_are_classified(site: Site) {
    let node = site.node().await;
    let pipeline = |status| {
        event(
            "pipeline",
            json!({ "pipelineId": "p-1", "step": "s", "status": status, "durationMs": 0 }),
        )
    };
    let log = |severity| event("log", json!({ "body": "b", "severity": severity }));
    let temperatures = [
        (72.4, &["fahrenheit", "°F", "F"][..], "normal"),
        (360.0, &["K", "kelvin"], "critical"),
        (91.0, &["°C", "Cel", "C", "Celsius"], "critical"),
        (70.0, &["C"], "normal"),
        (70.1, &["C"], "warning"),
        (85.0, &["C"], "warning"),
        (185.0, &["F"], "warning"),
        (358.15, &["K"], "warning"),
    ];
    let mut cases = vec![
        (pipeline("failed"), "critical"),
        (event("app", json!({ "action": "login", "userId": "u-1" })), "normal"),
        (pipeline("passed"), "normal"),
        (
            event(
                "sensor",
                json!({ "sensorId": "s", "metric": "pressure", "value": 1013, "unit": "hPa" }),
            ),
            "normal",
        ),
        (log("info"), "normal"),
        (log("WARN"), "warning"),
        (log("fatal"), "critical"),
    ];
    cases.extend(temperatures.iter().flat_map(|(value, units, class)| {
        units.iter().map(|unit| (temperature(*value, unit), *class))
    }));
    let (events, classes): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    node.store(json!(events)).await;
    let entries = node.log().await;
    assert_eq!(column(&entries, "/processed/classification"), json!(classes));
    assert_eq!(
        column(&entries[..2], "/processed/tags"),
        json!([["pipeline", "failed"], ["app", "login"]])
    );
    assert_eq!(
        column(&entries[..5], "/processed/subject"),
        json!(["p-1", "u-1", "p-1", "s", null])
    );
}

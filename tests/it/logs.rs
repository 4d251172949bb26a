//! `POST /logs`, and one bad record among good ones on every route. The tables of members are
//! tested beside them.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    senders::{PROTOBUF, as_protobuf, cloudevent, otlp},
    support::{events::*, site::Site},
};

crate::on_both_backends!(
    a_record_keeps_every_member,
    only_a_request_whose_times_make_it_unique_is_a_resend,
    a_bad_record_is_parked_with_its_bytes_and_its_line_on_every_route,
    a_parked_record_of_any_format_is_replayed_once_its_limit_is_raised,
);
crate::on_backend!(embedded:
    an_answer_is_small_whatever_was_sent,
    what_could_not_be_read_is_told_and_counted,
    check_shows_how_a_log_file_would_be_read,
);

const PINO: &str = r#"{"level":50,"time":1772600767123,"msg":"boom"}"#;

async fn a_record_keeps_every_member(site: Site) {
    let node = site.node().await;
    let long = "x".repeat(530_000);
    let records = json!([
        { "date": 1_626_175_065.5, "log": "disk full", "level": "ERROR", "id": 7, "type": "x" },
        { "message": "slow", "timestamp": "2026-01-01T00:00:00Z", "time": 0.5, "severity": "warn", "body": "hidden" },
        { "time": 1_772_600_767_123_u64, "severity": 3 },
        { "ts": 1_772_600_767, "msg": long },
    ]);
    assert_eq!(
        node.post("/logs?source=fluent-bit&wait=true", &records).await.expect(200),
        json!({ "accepted": 4, "rejectedCount": 0, "rejected": [], "firstSeq": 1, "lastSeq": 4 })
    );
    let log = node.log().await;
    assert!(log.iter().all(|entry| entry["raw"]["source"] == "fluent-bit"));
    assert_eq!(
        column(&log, "/raw/timestamp"),
        json!([
            "2021-07-13T11:17:45.5Z",
            "2026-01-01T00:00:00Z",
            "2026-03-04T05:06:07.123Z",
            "2026-03-04T05:06:07Z"
        ])
    );
    assert_eq!(
        column(&log, "/processed/classification"),
        json!(["critical", "warning", "critical", "normal"])
    );
    assert_eq!(
        column(&log, "/raw/payload"),
        json!([
            with(with(records[0].clone(), "body", "disk full"), "severity", "ERROR"),
            with(records[1].clone(), "body", "slow"),
            { "body": "", "severity": "error", "time": 1_772_600_767_123_u64 },
            { "body": long, "ts": 1_772_600_767 },
        ])
    );
    assert_eq!(
        column(&log, "/raw/attributes"),
        json!([null, { "body": "hidden" }, { "severity": 3 }, null])
    );

    node.post(
        "/logs?wait=true&time=a.at&level=a.is&body=b",
        json!({ "a": { "at": 1_772_600_767, "is": "W" }, "b": "m" }),
    )
    .await
    .expect(200);
    let named = &node.log().await[4];
    assert_eq!(
        [
            &named["raw"]["timestamp"],
            &named["processed"]["classification"],
            &named["raw"]["payload"]["body"]
        ],
        ["2026-03-04T05:06:07Z", "warning", "m"]
    );
    node.post_with("/logs", &[("content-type", "application/msgpack")], "")
        .await
        .problem(415, "format json");
    node.post_with("/logs", PROTOBUF, "").await.problem(415, "/v1/logs");
    node.post("/logs", otlp(json!([{}]))).await.problem(422, "/v1/logs");
}

async fn only_a_request_whose_times_make_it_unique_is_a_resend(site: Site) {
    let node = site.node().await;
    for (records, is_resend) in [
        (json!([{ "time": 0.25, "msg": "done" }]), false),
        (json!([{ "time": 1_772_600_767_123_u64 }]), false),
        (json!([{ "time": 1_772_600_767_123_u64 }, { "time": 1_772_600_767_123_u64 }]), false),
        (r#"[{"ts":1772600767.1229997}]"#.parse().unwrap(), false),
        (json!([{ "time": 1_772_600_767 }, { "time": 1_772_600_768 }]), false),
        (json!([{ "time": 1_772_600_767, "ts": "2020-01-01T00:00:00.123456Z" }]), false),
        (json!([{}, { "time": 1_772_600_767_123_u64 }, { "time": 1_772_600_767_124_u64 }]), true),
        (json!([{ "timestamp": 1_772_600_767, "date": "2026-03-04T05:06:07.123456Z" }]), true),
    ] {
        let send = async || node.post("/logs?wait=true", &records).await.expect(200);
        let (first, second) = (send().await, send().await);
        let stored_again = second["lastSeq"].as_u64().unwrap() - first["lastSeq"].as_u64().unwrap();
        assert_eq!(
            stored_again as usize,
            if is_resend { 0 } else { items(&records).len() },
            "{records}"
        );
    }
    assert_eq!(node.stats().await["failedCount"], 0);
}

async fn a_bad_record_is_parked_with_its_bytes_and_its_line_on_every_route(site: Site) {
    let node = site.node().await;
    let (event, log) = (without(app("a"), "id").to_string(), r#"{"log":"ok"}"#);
    let in_otlp = otlp(json!("?")).to_string();
    let (before, after) = in_otlp.split_once("\"?\"").unwrap();
    let (before, after) = (format!("{before}["), format!("]{after}"));
    let layouts = [
        ("/events", &*event, ["\u{feff}", "\n", "\n\u{feff}", ""]),
        ("/events", &event, ["[", ",\n", ",", "]"]),
        ("/logs", log, ["", "\r\n", "\r\n", "\r\n"]),
        ("/logs", log, ["[", ",\n", ",", "]"]),
        ("/v1/logs", "{}", [&before, ",\n", ",", &after]),
    ];
    let records: [(&[u8], &str); 3] = [
        (br#"{"v": nan}"#, "nan is not JSON, line 2"),
        (b"{\"v\":\"a\x07\"}", "U+0007 in a string is not JSON, line 2"),
        (b"{\"v\":\"caf\xe9\"}", "0xE9 is not valid UTF-8, line 2"),
    ];
    let mut sent = 0;
    for (path, good, [open, first, second, close]) in layouts {
        for (bad, cause) in records {
            let body = [
                [open, good, first].concat().as_bytes(),
                bad,
                [second, good, close].concat().as_bytes(),
            ]
            .concat();
            let reply = node.post_with(path, &[], body).await;
            assert!(reply.status < 300 && reply.text().contains(cause), "{path}: {}", reply.text());
            sent += 1;
            let letter = node.wait_for_letters(sent).await.pop().unwrap();
            assert!(letter["error"].as_str().unwrap().ends_with(cause), "{letter}");
            let exact =
                letter["bodyBase64"].as_str().map(|text| BASE64_STANDARD.decode(text).unwrap());
            assert_eq!(exact.unwrap_or_else(|| letter["body"].as_str().unwrap().into()), bad);
        }
    }
    let cut =
        node.post_with("/logs?wait=true", &[], &b"{}\n7\n{\"log\":\"caf\xc3"[..]).await.expect(200);
    assert_eq!(
        column(items(&cut["rejected"]), "/error"),
        json!([
            "the value must be an object, not a number, line 2",
            "the value cannot be read: a value that is cut short is not JSON, line 3",
        ])
    );
    node.wait_for_log(2 * sent + 1).await;
}

async fn a_parked_record_of_any_format_is_replayed_once_its_limit_is_raised(mut site: Site) {
    let mut node = site
        .configure("types.'com.example.*' = {}")
        .set("THROUGHLINE__LIMITS__EVENT_BYTES", "1KiB")
        .set("THROUGHLINE__LIMITS__DEPTH", 8)
        .node()
        .await;
    let long = "x".repeat(2000);
    let deep = (0..10).fold(json!("m"), |inner, _| json!({ "in": inner }));
    let deep_otlp = (0..10).fold(
        json!({ "stringValue": "m" }),
        |inner, _| json!({ "kvlistValue": { "values": [{ "key": "in", "value": inner }] } }),
    );
    let records = otlp(json!([{}, { "body": { "stringValue": long } }, { "body": deep_otlp }]));
    let data = |id, body: &Value| with(cloudevent(id), "data", json!({ "body": body }));
    node.post("/v1/logs", &records).await.expect(200);
    assert_eq!(node.post_with("/v1/logs", PROTOBUF, as_protobuf(&records)).await.status, 200);
    node.post("/logs", json!([{}, { "msg": long }, { "msg": deep }])).await.expect(200);
    node.post("/events", json!([cloudevent("0"), data("1", &json!(long)), data("2", &deep)]))
        .await
        .expect(202);
    node.wait_for_letters(8).await;
    node.wait_for_log(4).await;
    node.stop().await;

    let node = site
        .set("THROUGHLINE__LIMITS__EVENT_BYTES", "1MiB")
        .set("THROUGHLINE__LIMITS__DEPTH", 64)
        .node()
        .await;
    assert_eq!(
        node.post("/dead-letters/replay?reason=invalid", "").await.expect(202)["replayed"],
        8
    );
    let replayed = node.wait_for_log(12).await.split_off(4);
    assert_eq!(
        column(&replayed, "/raw/payload/body"),
        json!([long, deep, long, deep, long, deep, long, deep])
    );
    assert_eq!(
        column(replayed.iter().step_by(2), "/raw/source"),
        json!(["checkout", "checkout", "logs", "/shop"])
    );
}

async fn an_answer_is_small_whatever_was_sent(site: Site) {
    let node = site.node().await;
    let noise = "\u{1}\"".repeat(300);
    let odd = json!({ "time": noise, "level": noise });
    for (path, body, status) in [
        ("/logs?wait=true".into(), PINO.repeat(5000), 200),
        ("/logs".into(), format!("{odd}\n{}", format!("{noise}\n").repeat(2000)), 200),
        ("/logs".into(), format!("{noise}\n").repeat(2000), 400),
        ("/logs".into(), "7\n".repeat(2000), 422),
        (format!("/logs?{}=1", "%01".repeat(500)), PINO.into(), 400),
    ] {
        let reply = node.post(&path, body).await;
        let headers: usize =
            reply.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum();
        assert_eq!(reply.status, status);
        assert!(40 + headers + reply.bytes.len() < 2048, "{}", reply.text());
    }
}

async fn what_could_not_be_read_is_told_and_counted(site: Site) {
    let node = site.node().await;
    let lines = format!(
        "{PINO}\n{}\n{}\n{{}}",
        json!({ "time": "2026-03-04 05:06:07" }),
        json!({ "time": 12.5, "level": "loud" })
    );
    assert_eq!(
        node.post("/logs", lines).await.expect(200)["warnings"],
        json!([
            "2 of 4 records got the time of arrival: \"2026-03-04 05:06:07\" has no offset, line 2",
            "1 of 4 records got no level: \"loud\" is not a known level, line 3",
        ])
    );
    for (part, cause, count) in [
        ("time", "unreadable", 2.0),
        ("time", "missing", 1.0),
        ("level", "unreadable", 1.0),
        ("level", "missing", 2.0),
    ] {
        let series =
            format!("throughline_log_records_unread_total{{part=\"{part}\",cause=\"{cause}\"}}");
        assert_eq!(node.metric(&series).await, Some(count), "{series}");
    }
}

async fn check_shows_how_a_log_file_would_be_read(site: Site) {
    let file =
        site.write("app.log", format!("{PINO}\n{{\"time\":12.5,\"text\":\"m\"}}\n{{\"v\":NaN}}\n"));
    let ran = site.run(&["check", "--logs", &file]).await.expect(1, &["1 of 3"]);
    assert_eq!(
        ran.stdout.lines().skip(1).collect::<Vec<_>>(),
        [
            r#"line 1: critical: time 2026-03-04T05:06:07.123Z from time, level error from level, body from msg: "boom", tags ["log"]"#,
            r#"line 2: normal: time of arrival, as 12.5 is no date from 2000 to 2099, no level, no body: "", tags ["log"]"#,
            "line 3: refused: NaN is not JSON",
        ]
    );
    assert!(
        site.run(&["check", "--logs", "--body", "text", &file])
            .await
            .stdout
            .contains(r#"body from text: "m""#)
    );
    site.run(&["check", &file]).await.expect(1, &["add --logs"]);
}

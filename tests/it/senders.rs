//! CloudEvents and OTLP.

use opentelemetry_proto::tonic::collector::logs::v1::{
    ExportLogsServiceRequest, ExportLogsServiceResponse,
};
use prost::Message;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    inputs::deflate,
    support::{
        client::{Headers, Reply},
        events::*,
        site::Site,
    },
};

crate::on_both_backends!(
    a_cloudevent_is_one_event_in_every_mode,
    otlp_is_read_and_answered_in_both_encodings,
);
crate::on_backend!(embedded:
    a_cloudevents_data_can_be_anything,
    otlp_has_its_own_statuses_and_partial_success,
    otlp_refuses_other_content_and_tells_every_error_as_a_status,
    a_webhook_sender_and_a_beacon_get_past_their_first_request,
);

const STRUCTURED: Headers<'static> =
    &[("content-type", "application/cloudevents+json; charset=utf-8")];
pub const PROTOBUF: Headers<'static> = &[("content-type", "application/x-protobuf")];

pub fn cloudevent(id: &str) -> Value {
    json!({
        "specversion": "1.0", "id": id, "source": "/shop", "type": "com.example.paid", "subject": "é 100%",
        "time": "2026-01-01T00:00:00.5Z", "datacontenttype": "application/json", "data": { "cents": 1250 },
    })
}

async fn a_cloudevent_is_one_event_in_every_mode(mut site: Site) {
    let node = site.configure("types.'com.example.*' = {}").node().await;
    let post = async |headers: Headers<'_>, body: Value| {
        node.post_with("/events?wait=true", headers, body.to_string()).await
    };
    let first = post(STRUCTURED, cloudevent("A-1")).await.expect(200);
    let binary = |subject| {
        [
            ("ce-specversion", "1.0"),
            ("ce-id", "A-1"),
            ("ce-source", "/shop"),
            ("ce-type", "com.example.paid"),
            ("ce-time", "2026-01-01T00:00:00.5Z"),
            ("ce-subject", subject),
            ("content-type", "application/json"),
        ]
    };
    for subject in ["%C3%A9%20100%25", "é 100%", r#""%C3%A9 \100%25""#] {
        assert_eq!(post(&binary(subject), json!({ "cents": 1250 })).await.expect(200), first);
    }
    let batch = json!([
        cloudevent("A-1"),
        with(cloudevent("A-1"), "source", "/other"),
        with(cloudevent("A-2"), "time", "noon"),
        without(cloudevent(""), "id")
    ]);
    let receipt =
        post(&[("content-type", "application/cloudevents-batch+json")], batch).await.expect(200);
    assert_eq!(receipt["seqs"], json!([1, 2, null, null]));
    assert_eq!(column(items(&receipt["rejected"]), "/errors/0/pointer"), json!(["/time", "/id"]));
    post(STRUCTURED, with(cloudevent("A-3"), "specversion", "0.3"))
        .await
        .problem(422, "/specversion");

    assert_eq!(
        post(&[("content-type", "application/json")], cloudevent("A-1")).await.expect(200),
        first
    );

    let entry = &node.log().await[0];
    let attributes = json!({ "specversion": "1.0", "id": "A-1", "subject": "é 100%", "datacontenttype": "application/json" });
    let raw = json!({ "id": first["id"], "timestamp": "2026-01-01T00:00:00.5Z", "source": "/shop", "type": "com.example.paid", "payload": { "cents": 1250 }, "attributes": attributes });
    assert_eq!((&entry["raw"], &entry["processed"]["subject"]), (&raw, &json!("é 100%")));
}

async fn a_cloudevents_data_can_be_anything(mut site: Site) {
    let node = site.configure("types.'com.example.*' = {}").node().await;
    let bodies: [(Option<&str>, &[u8], Value); 6] = [
        (None, br#"{"a": 1}"#, json!({ "a": 1 })),
        (Some("application/json"), b"[1]", json!({ "data": [1] })),
        (None, b"words", json!({ "data": "words" })),
        (Some("text/plain"), b"42", json!({ "data": "42" })),
        (Some("application/octet-stream"), b"\xff\x00", json!({ "data_base64": "/wA=" })),
        (None, b"", json!({})),
    ];
    for (index, (content_type, body, payload)) in bodies.into_iter().enumerate() {
        let id = index.to_string();
        let mut headers = vec![
            ("ce-specversion", "1.0"),
            ("ce-id", &id),
            ("ce-source", "s"),
            ("ce-type", "com.example.x"),
        ];
        headers.extend(content_type.map(|name| ("content-type", name)));
        node.post_with("/events?wait=true", &headers, body).await.expect(200);
        assert_eq!(node.log().await[index]["raw"]["payload"], payload);
    }
    let sensor = with(with(cloudevent("B"), "type", "app"), "data", json!({}));
    node.post_with("/events", STRUCTURED, sensor.to_string())
        .await
        .problem(422, "/data/action is required");
}

pub fn as_protobuf(request: &Value) -> Vec<u8> {
    serde_json::from_value::<ExportLogsServiceRequest>(request.clone()).unwrap().encode_to_vec()
}

pub fn otlp(records: Value) -> Value {
    let resource = json!({ "attributes": [{ "key": "service.name", "value": { "stringValue": "checkout" } }] });
    json!({ "resourceLogs": [{ "resource": resource, "scopeLogs": [{ "scope": { "name": "lib" }, "logRecords": records }] }] })
}

async fn otlp_is_read_and_answered_in_both_encodings(site: Site) {
    let node = site.node().await;
    let request = otlp(json!([
        {
            "timeUnixNano": "1767225600123456789", "severityNumber": 17, "severityText": "info", "body": { "stringValue": "no" },
            "traceId": "5B8EFFF798038103D269B633813FC60C", "spanId": "eee19b7ec3c1b174", "unknown": 1,
            "attributes": [
                { "key": "big", "value": { "intValue": "9007199254740993" } },
                { "key": "list", "value": { "arrayValue": { "values": [{ "intValue": 1 }, { "doubleValue": 0.5 }, { "boolValue": true }] } } },
                { "key": "bytes", "value": { "bytesValue": "/wA=" } },
                { "key": "empty", "value": {} },
            ],
        },
        { "observedTimeUnixNano": 1_767_225_601_000_000_001_u64, "severityText": "Warning" },
    ]));
    let encoded = as_protobuf(&request);
    for _ in 0..2 {
        assert_eq!(node.post("/v1/logs", &request).await.expect(200), json!({}));
        let reply = node
            .post_with(
                "/v1/logs",
                &[PROTOBUF[0], ("content-encoding", "deflate")],
                deflate(&encoded),
            )
            .await;
        assert_eq!(
            (reply.status, reply.header("content-type"), reply.bytes.len()),
            (200, PROTOBUF[0].1, 0)
        );
    }
    assert_eq!(node.store(app("last")).await["seq"], 5);

    for pair in node.log().await[..4].chunks(2) {
        assert_eq!(
            column(pair, "/raw/timestamp"),
            json!(["2026-01-01T00:00:00.123456789Z", "2026-01-01T00:00:01.000000001Z"])
        );
        assert_eq!(column(pair, "/processed/classification"), json!(["critical", "warning"]));
        let payload = json!({
            "body": "no", "severity": "error", "severityNumber": 17, "severityText": "info",
            "traceId": "5b8efff798038103d269b633813fc60c", "spanId": "eee19b7ec3c1b174",
            "attributes": { "big": 9_007_199_254_740_993_u64, "list": [1, 0.5, true], "bytes": "/wA=", "empty": null },
            "resource": { "service.name": "checkout" }, "scope": { "name": "lib", "attributes": {} },
        });
        assert_eq!(
            (&pair[0]["raw"]["source"], &pair[0]["raw"]["payload"]),
            (&json!("checkout"), &payload)
        );
    }
}

async fn otlp_has_its_own_statuses_and_partial_success(mut site: Site) {
    let node = site.configure("limits.event_bytes = '1KiB'").node().await;
    let mixed = otlp(
        json!([{ "body": { "stringValue": "x".repeat(2000) } }, { "body": { "stringValue": "fits" } }]),
    );
    assert_eq!(
        node.post("/v1/logs", &mixed).await.expect(200)["partialSuccess"]["rejectedLogRecords"],
        "1"
    );
    let encoded = as_protobuf(&mixed);
    let partial = ExportLogsServiceResponse::decode(
        node.post_with("/v1/logs", PROTOBUF, encoded.clone()).await.bytes,
    )
    .unwrap();
    assert!(partial.partial_success.is_some_and(
        |told| told.rejected_log_records == 1 && told.error_message.contains("event_bytes")
    ));
    node.wait_for_letters(2).await;

    assert_eq!(node.post_with("/v1/logs", PROTOBUF, "").await.status, 200);
    assert_eq!(node.post("/v1/logs", "{}").await.expect(200), json!({}));
    assert_eq!(node.post_with("/v1/logs", PROTOBUF, encoded[..100].to_vec()).await.status, 400);
    for wrong in [json!([]), json!({ "resourceLogs": {} }), otlp(json!([{ "traceId": "not hex" }]))]
    {
        assert!(
            node.post("/v1/logs", wrong).await.expect(400)["message"]
                .as_str()
                .unwrap()
                .contains("OTLP")
        );
    }
    assert_eq!(node.store(app("last")).await["seq"], 3);
}

async fn otlp_refuses_other_content_and_tells_every_error_as_a_status(mut site: Site) {
    let node = site
        .set("API_KEY", "a-key-with-every-scope")
        .configure("limits.body_timeout = '1s'")
        .node()
        .await;
    let status = |reply: Reply, code, words| {
        let told = reply.expect(code);
        assert!(
            told.as_object().unwrap().len() == 1
                && told["message"].as_str().unwrap().contains(words),
            "{told}"
        );
    };
    status(node.post("/v1/logs", json!({ "message": "m" })).await, 400, "to /logs");
    status(node.post("/v1/logs", json!({ "resourceSpans": [{}] })).await, 400, "logs only");
    status(node.with_key(None).post("/v1/logs", "{}").await, 401, "key");
    status(node.post("/v1/logs?a=b", "{}").await, 400, "parameter");
    status(node.get("/v1/logs").await, 405, "POST");
    status(
        node.post_with("/v1/logs", &[("origin", "https://other.example")], "{}").await,
        403,
        "Origin",
    );

    let mut stalled = TcpStream::connect(("127.0.0.1", node.port)).await.unwrap();
    let head = "POST /v1/logs HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer a-key-with-every-scope\r\nContent-Length: 9\r\n\r\n{";
    stalled.write_all(head.as_bytes()).await.unwrap();
    let mut answer = String::new();
    stalled.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 503") && answer.contains(r#"{"message":"#), "{answer}");

    node.post("/v1/logs", format!("{0}\n{0}\n", otlp(json!([{}, {}])))).await.expect(200);
    assert_eq!(node.store(app("last")).await["seq"], 5);
}

async fn a_webhook_sender_and_a_beacon_get_past_their_first_request(mut site: Site) {
    let toml = "types.'com.example.*' = {}\nhttp.allowed_origins = ['https://shop.example']";
    let node = site.set("API_KEY", "a-key-with-every-scope").configure(toml).node().await;
    let ask = async |headers: Headers<'_>| {
        node.with_key(None).call(Method::OPTIONS, "/events", headers, "").await
    };
    let agreed = ask(&[("webhook-request-origin", "events.example")]).await;
    assert_eq!((agreed.status, agreed.header("webhook-allowed-origin")), (200, "events.example"));
    let deliver = async |origin| {
        node.post_with("/events", &[("origin", origin)], cloudevent("1").to_string()).await.status
    };
    assert_eq!([deliver("events.example").await, deliver("null").await], [202, 403]);

    let preflight = |origin| {
        [
            ("origin", origin),
            ("access-control-request-method", "POST"),
            ("access-control-request-headers", "content-type"),
        ]
    };
    let allowed = ask(&preflight("https://shop.example")).await;
    assert_eq!(allowed.header("access-control-allow-credentials"), "true");
    assert_eq!(ask(&preflight("https://other.example")).await.status, 403);
}

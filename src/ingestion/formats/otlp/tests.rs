use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use serde_json::Value;

use super::*;
use crate::{
    event::{Arrival, Catalog, EventLimits},
    fuzz,
    ingestion::intake::{IntakeOptions, Keep},
};

fn take(format: Otlp, body: &[u8]) -> Result<ParsedBatch, Stop> {
    let options = IntakeOptions {
        catalog: &Catalog::new(EventLimits { bytes: 1 << 20, depth: 64 }),
        arrival: &Arrival::now(None),
        access: &Default::default(),
        idempotency_key: None,
        fingerprint: None,
        keep: Keep::Drafts,
        handover_bytes: 0,
        max_events: 1000,
        max_bytes: 1 << 24,
    };
    format.parse(body, options)
}

/// Returns the payloads of the accepted records, and the errors of the rejected ones.
fn read(format: Otlp, body: impl AsRef<[u8]>) -> (Vec<Value>, Vec<String>) {
    let Ok(batch) = take(format, body.as_ref()) else { panic!("refused whole") };
    let payloads =
        batch.drafts.iter().map(|(_, draft)| draft.entry.raw.payload.view().get().parse().unwrap());
    (payloads.collect(), batch.rejected.iter().map(ToString::to_string).collect())
}

fn request(records: &str) -> String {
    format!(r#"{{"resourceLogs":[{{"scopeLogs":[{{"logRecords":[{records}]}}]}}]}}"#)
}

const FULL: &str = r#"{"resourceLogs":[{"resource":{"attributes":[{"key":"service.name","value":{"stringValue":"s"}}]},
"scopeLogs":[{"scope":{"name":"n","version":"1"},"logRecords":[{"timeUnixNano":"1772600767123456789","severityNumber":17,
"traceId":"5b8efff798038103d269b633813fc60c","flags":1,"body":{"kvlistValue":{"values":[{"key":"a","value":{"arrayValue":
{"values":[{"intValue":"-1"},{"doubleValue":0.5},{"boolValue":true},{"bytesValue":"/wA="}]}}}]}}},{"eventName":"e"}]}]}]}"#;

fn as_protobuf(json: &str) -> Vec<u8> {
    serde_json::from_str::<ExportLogsServiceRequest>(json).unwrap().encode_to_vec()
}

#[test]
fn both_encodings_give_the_same_payloads() {
    let (payloads, rejected) = read(Otlp::Json, FULL);
    assert_eq!(
        (&payloads[0]["body"], rejected.len()),
        (&json!({ "a": [-1, 0.5, true, "/wA="] }), 0)
    );
    assert_eq!(read(Otlp::Protobuf, as_protobuf(FULL)).0, payloads);
}

#[test]
fn what_protobufs_json_writers_emit_is_read() {
    #[rustfmt::skip]
    let cases = [
        (r#""body":{"arrayValue":{}}"#, "body", json!([])),
        (r#""body":{"kvlistValue":{"values":null}}"#, "body", json!({})),
        (r#""body":{"doubleValue":"NaN"}"#, "body", json!("NaN")),
        (r#""body":{"doubleValue":"-Infinity"}"#, "body", json!("-Infinity")),
        (r#""body":{"stringValue":null,"intValue":1e3}"#, "body", json!(1000)),
        (r#""body":{"bytesValue":"_wA"}"#, "body", json!("/wA=")),
        (r#""body":null,"attributes":null,"traceId":null,"spanId":"""#, "body", json!("")),
        (r#""attributes":[{"value":{"boolValue":false},"key":"a"},{"key":"b"}]"#, "attributes", json!({ "a": false, "b": null })),
        (r#""flags":"1""#, "flags", json!(1)),
        (r#""traceId":"W47/95gDgQPSabYzgT/GDA==""#, "traceId", json!("5b8efff798038103d269b633813fc60c")),
        (r#""severityNumber":"SEVERITY_NUMBER_WARN2""#, "severityNumber", json!(14)),
        (r#""severity_text":"Error""#, "severity", json!("Error")),
    ];
    for (members, name, value) in cases {
        let (payloads, rejected) = read(Otlp::Json, request(&format!("{{{members}}}")));
        assert_eq!(rejected, [""; 0], "{members}");
        assert_eq!(payloads[0][name], value, "{members}");
    }
}

#[test]
fn what_cannot_be_read_is_rejected_alone_and_never_passed_over() {
    let good = request("{}");
    for (bad, cause) in [
        (r#"{"message":"m"}"#, "to /logs"),
        (r#"{"resourceSpans":[{}]}"#, "logs only"),
        (r#"{"resourceLogs":[{"instrumentationLibraryLogs":[{}]}]}"#, "no scopeLogs"),
        (r#"{"resourceLogs":[{}],"resourceLogs":[{}]}"#, "one array"),
        (
            r#"{"resourceLogs":[{"resource":{"attributes":{}},"scopeLogs":[{}]}]}"#,
            "attributes must be an array",
        ),
        (&good[..30], "cut short"),
    ] {
        let (payloads, rejected) = read(Otlp::Json, format!("{good}\n{bad}\n{good}"));
        assert_eq!((payloads.len(), rejected.len()), (2, 1), "{bad}");
        assert!(rejected[0].contains(cause) && rejected[0].ends_with("line 2"), "{rejected:?}");
    }
    let records: [(&[u8], &str); 7] = [
        (b"{\"body\":{\"stringValue\":\"x\n[y] z\"}}", "raw line break"),
        (br#"{"eventName":"C:\d\","flags":1}"#, "the escape"),
        (br#"{"body":{"doubleValue":NaN}}"#, "NaN is not JSON"),
        (b"{\"body\":{\"stringValue\":\"caf\xe9\"}}", "0xE9"),
        (br#"{"body":"m"}"#, "body must be an object"),
        (br#"{"message":"m"}"#, "none of the members"),
        (br#"{"traceId":"not hex"}"#, "traceId must be hex or base64"),
    ];
    for (bad, cause) in records {
        let text = request("{},\n?,\n{}").into_bytes();
        let (payloads, rejected) =
            read(Otlp::Json, text.split(|byte| *byte == b'?').collect::<Vec<_>>().join(bad));
        assert_eq!((payloads.len(), rejected.len()), (2, 1), "{cause}");
        assert!(rejected[0].contains(cause) && rejected[0].ends_with("line 2"), "{rejected:?}");
    }
    let unknown = r#"{"resourceLogs":[{"resource":{"new":1},"scopeLogs":[{"scope":{"new":1},"logRecords":[{}]}]}]}"#;
    assert_eq!(read(Otlp::Json, unknown).0.len(), 1);
    let span = b"\x0a\x07\x12\x05\x12\x03\x0a\x01\x01";
    assert!(read(Otlp::Protobuf, span).1[0].contains("logs only"));
}

fn count(request: &ExportLogsServiceRequest) -> usize {
    let scopes = request.resource_logs.iter().flat_map(|resource| &resource.scope_logs);
    scopes.map(|scope| scope.log_records.len()).sum()
}

/// OpenTelemetry's own decoder is the reference for how many records a request holds.
#[test]
fn fuzz_each_record_of_a_request_is_accepted_or_something_is_rejected() {
    let check = |format, body: &[u8], decoded: Option<ExportLogsServiceRequest>| {
        if let (Ok(batch), Some(decoded)) = (take(format, body), decoded) {
            assert!(batch.accepted() >= count(&decoded) || !batch.rejected.is_empty());
            assert!(
                batch
                    .rejected
                    .iter()
                    .all(|rejected| !rejected.to_string().contains("cannot be read"))
                    || matches!(format, Otlp::Json)
            );
        }
    };
    fuzz::mutations(&[FULL.as_bytes()], |body| {
        check(Otlp::Json, body, serde_json::from_slice(body).ok())
    });
    fuzz::mutations(&[&as_protobuf(FULL)], |body| {
        check(Otlp::Protobuf, body, Message::decode(body).ok())
    });
}

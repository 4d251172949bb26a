use serde_json::{Value, json};

use super::*;
use crate::{
    event::{Catalog, Entry, EventLimits},
    ingestion::preview,
};

const T: &str = "2026-03-04T05:06:07.123Z";
const SECOND: &str = "2026-03-04T05:06:07Z";

fn read_with(overrides: &MemberOverrides, record: &str) -> Entry {
    let catalog = Catalog::new(EventLimits { bytes: 1000, depth: 64 });
    let logs = Logs::new(None, overrides);
    preview(&catalog, Some(&logs), serde_json::from_str(record).unwrap()).unwrap().entry
}

fn payload(entry: &Entry) -> Value {
    entry.raw.payload.view().get().parse().unwrap()
}

/// The time, the classification and the body.
fn summary(entry: &Entry) -> (String, &'static str, Value) {
    let is_dated = entry.raw.timestamp != entry.processed.received_at;
    let time = if is_dated { entry.raw.timestamp.to_string() } else { "arrival".into() };
    (time, entry.processed.classification.as_str(), payload(entry)["body"].take())
}

fn dated(record: &str) -> String {
    record.replace("$T", &format!("\"{T}\""))
}

fn read(record: &str) -> (String, &'static str, Value) {
    summary(&read_with(&MemberOverrides::default(), &dated(record)))
}

#[test]
fn an_error_is_read_as_each_logger_and_shipper_writes_it() {
    #[rustfmt::skip]
    let records = [
        ("pino", r#"{"level":50,"time":1772600767123,"pid":1,"err":{"message":"no"},"msg":"m"}"#),
        ("Bunyan", r#"{"name":"a","level":50,"msg":"m","time":$T,"v":0}"#),
        ("Winston", r#"{"level":"error","message":"m","timestamp":$T}"#),
        ("Roarr", r#"{"context":{"logLevel":50},"message":"m","time":1772600767123}"#),
        ("tslog", r#"{"0":"m","_meta":{"date":$T,"logLevelId":5,"logLevelName":"ERROR"}}"#),
        ("log4js", r#"{"startTime":$T,"categoryName":"a","data":"m","level":{"level":40000,"levelStr":"ERROR"}}"#),
        ("python-json-logger", r#"{"asctime":"2026-03-04 06:06:07,123","created":1772600767.123,"levelname":"ERROR","message":"m"}"#),
        ("structlog", r#"{"event":"m","level":"error","timestamp":$T}"#),
        ("Loguru", r#"{"text":"ERROR m","record":{"level":{"name":"ERROR","no":40},"message":"m","time":{"repr":"2026-03-04 05:06:07.123000+00:00"}}}"#),
        ("Powertools", r#"{"level":"ERROR","message":"m","timestamp":"2026-03-04 05:06:07,123+0000"}"#),
        ("slog", r#"{"time":"2026-03-04T06:06:07.123+01:00","level":"ERROR+2","msg":"m"}"#),
        ("zap", r#"{"level":"dpanic","ts":1772600767.123,"msg":"m"}"#),
        ("zap in development", r#"{"L":"ERROR","T":"2026-03-04T05:06:07.123+0000","M":"m"}"#),
        ("hclog", r#"{"@level":"error","@message":"m","@timestamp":$T}"#),
        ("log15", r#"{"lvl":"eror","msg":"m","t":$T}"#),
        ("Logstash's encoder", r#"{"@timestamp":$T,"message":"m","level":"ERROR","level_value":40000}"#),
        ("Logback", r#"{"timestamp":1772600767123,"level":"ERROR","message":"{}","formattedMessage":"m"}"#),
        ("Log4j", r#"{"instant":{"epochSecond":1772600767,"nanoOfSecond":123000000},"level":"ERROR","message":"m"}"#),
        ("ECS", r#"{"@timestamp":$T,"log.level":"error","message":"m","log":{"logger":"a"},"event":{}}"#),
        ("Spring Boot", r#"{"@timestamp":$T,"log":{"level":"ERROR"},"message":"m"}"#),
        ("GELF", r#"{"version":"1.1","short_message":"m","timestamp":1772600767.123,"level":3}"#),
        ("Serilog, compact", r#"{"@t":"2026-03-04T05:06:07.1230000Z","@mt":"m","@l":"Error"}"#),
        ("Serilog", r#"{"Timestamp":$T,"Level":"Error","MessageTemplate":"m"}"#),
        (".NET's console", r#"{"Timestamp":$T,"EventId":0,"LogLevel":"Error","Message":"m"}"#),
        ("Monolog", r#"{"message":"m","level":400,"level_name":"ERROR","datetime":"2026-03-04T05:06:07.123000+00:00"}"#),
        ("Monolog 1", r#"{"message":"m","level":400,"datetime":{"date":"2026-03-04 05:06:07.123000","timezone":"UTC"}}"#),
        ("Semantic Logger", r#"{"timestamp":$T,"level":"error","level_index":4,"message":"m"}"#),
        ("tracing", r#"{"timestamp":$T,"level":"ERROR","fields":{"message":"m"},"target":"a"}"#),
        ("slog for Rust", r#"{"msg":"m","level":"ERRO","ts":$T}"#),
        ("journald", r#"{"__REALTIME_TIMESTAMP":"1772600767123000","PRIORITY":"3","MESSAGE":"m"}"#),
        ("Fluent Bit's syslog", r#"{"date":1772600767.123,"pri":"27","time":"Mar  4 05:06:07","message":"m"}"#),
        ("rsyslog", r#"{"timereported":$T,"syslogseverity":"3","msg":"m"}"#),
        ("Windows", r#"{"date":1772600767.123,"ProviderName":"a","Level":2,"Message":"m"}"#),
        ("MongoDB", r#"{"t":{"$date":"2026-03-04T05:06:07.123+00:00"},"s":"E","msg":"m"}"#),
        ("PostgreSQL", r#"{"timestamp":"2026-03-04 05:06:07.123 UTC","error_severity":"FATAL","message":"m"}"#),
        ("Google Cloud", r#"{"timestamp":{"seconds":"1772600767","nanos":123000000},"severity":500,"textPayload":"m"}"#),
    ];
    for (writer, record) in records {
        assert_eq!(read(record), (T.into(), "critical", json!("m")), "{writer}");
    }
}

#[test]
fn times() {
    #[rustfmt::skip]
    let cases = [
        (T, &[r#""time":1772600767123"#, r#""time":1772600767123000"#, r#""time":1772600767123000000"#,
              r#""time":"1772600767123""#, r#""ts":1.772600767123e+09"#, r#""ts":1772600767123.0"#,
              r#""date":"2026-03-04 05:06:07.123000""#, r#""date":20260304,"time":$T"#, r#""time":12.5,"@t":$T"#,
              r#""time":"2026-03-04 06:06:07.123 +0100 CET m=+0.1""#, r#""time":null,"ts":$T"#,
              r#""time":"0001-01-01T00:00:00Z","ts":$T"#, r#""Timestamp":1772600000,"time":$T"#, r#""time":$T,"time":12"#,
              r#""Time":1772600000,"time":$T,"TIME":1772600001"#][..]),
        (SECOND, &[r#""time":1772600767"#, r#""time":"2026-03-04 05:06:07 +0000""#, r#""time":"2026-03-04 00:06:07 -05:00""#,
                   r#""time_local":"04/Mar/2026:06:06:07 +0100""#, r#""date":"Wed, 04 Mar 2026 05:06:07 GMT""#,
                   r#""time":"2026-03-04 07:06:07 GMT +0200""#, r#""time":"Wed Mar  4 05:06:07 UTC 2026""#, r#""time":"2026/03/04 05:06:07 +0000""#,
                   r#""time":"Wed Mar 04 2026 06:06:07 GMT+0100 (Central European Standard Time)""#]),
        ("2021-07-13T11:17:45.5934923Z", &[r#""date":1626175065.5934923"#]),
        ("arrival", &[r#""time":12.5"#, r#""time":0"#, r#""time":-1772600767"#, r#""date":20260304050607"#, r#""time":1e300"#,
                      r#""time":"2026-03-04 05:06:07.123000""#, r#""date":"2026-03-04T05:06:07""#, r#""date":"2026-03-04""#,
                      r#""time":"2026-03-04 05:06:07 CST""#, r#""time":true"#, r#""created":1772600767"#]),
    ];
    for (time, members) in cases {
        for members in members {
            assert_eq!(read(&format!("{{{members}}}")).0, time, "{members}");
        }
    }
}

#[test]
fn levels() {
    #[rustfmt::skip]
    let cases = [
        ("critical", &[r#""level":60"#, r#""level":"50""#, r#""level":0"#, r#""level":"E""#, r#""levelno":40"#, r#""severity":3"#,
                       r#""severity_number":17"#, r#""level":40,"levelname":"ERROR""#, r#""level":"audit","severity":"err""#,
                       r#""LogLevel":4"#, r#""level":50,"level":"beginner""#, r#""pri":187"#][..]),
        ("warning", &[r#""level":40"#, r#""level":45"#, r#""level":4"#, r#""level":300"#, r#""levelno":30"#, r#""@l":"Warning""#,
                      r#""PRIORITY":"4""#, r#""ProviderName":"a","Level":3"#]),
        ("normal", &[r#""level":30"#, r#""level":6"#, r#""level":200"#, r#""level":3,"level_name":"info""#, r#""level":-4"#,
                     r#""level":"audit""#, r#""priority":1"#, r#""s":"E""#, r#""ProviderName":"a","Level":0"#, r#""pri":999"#]),
    ];
    for (classification, members) in cases {
        for members in members {
            assert_eq!(read(&format!("{{{members}}}")).1, classification, "{members}");
        }
    }
}

#[test]
fn a_sender_can_name_the_members() {
    let [time, level, body] = ["meta.at", "Rank", "a.b.c"].map(|path| Some(path.into()));
    let overrides = MemberOverrides { time, level, body };
    let entry = read_with(
        &overrides,
        &dated(r#"{"meta":{"at":$T},"Rank":40,"a":{"b.c":"m"},"level":50,"msg":"no"}"#),
    );
    assert_eq!(summary(&entry), (T.into(), "warning", json!("m")));
    let entry = read_with(&overrides, &dated(r#"{"time":$T,"level":3,"msg":"no"}"#));
    assert_eq!(summary(&entry), ("arrival".into(), "normal", json!("")));
}

#[test]
fn a_message_is_kept_in_its_own_member_too_unless_it_would_not_fit() {
    let (read, long) = (
        |record: Value| read_with(&MemberOverrides::default(), &record.to_string()),
        "x".repeat(600),
    );
    assert_eq!(
        payload(&read(json!({ "level": 50, "msg": "m" }))),
        json!({ "body": "m", "severity": "error", "level": 50, "msg": "m" })
    );
    assert_eq!(payload(&read(json!({ "log": long, "n": 1 }))), json!({ "body": long, "n": 1 }));
    assert_eq!(
        payload(&read(json!({ "fields": { "message": long, "n": 1 } }))),
        json!({ "body": long, "fields": { "n": 1 } })
    );
}

#[test]
fn fuzz_any_record_is_an_event() {
    let seeds: [&[u8]; 3] = [
        br#"{"time":"2026-03-04 05:06:07.1 +0000","level":"\u001b[31merror","log":{"level":3,"a":"\u00e9"}}"#,
        br#"{"ts":1.772600767123e+09,"pri":"27","fields":{"message":"m"},"severity":[],"body":1}"#,
        br#"{"datetime":{"date":"2026-03-04 05:06:07","timezone":"UTC"},"instant":{"seconds":1772600767,"nanos":1}}"#,
    ];
    crate::fuzz::mutations(&seeds, |text| {
        let raw = json::read(text).ok().and_then(|raw| json::Compact::new(raw, 20).ok());
        if let Some(record) = raw.filter(|record| record.view().is_object()) {
            assert_eq!(
                read_with(&MemberOverrides::default(), record.view().get()).raw.type_name,
                "log"
            );
        }
    });
}

//! What one rule costs for each event, in this process.

use std::time::Instant;

use serde_json::json;
use throughline::event::{
    Arrival, Catalog, Classification, Classifier, EventLimits, Expression, Rule, Variable,
};

use crate::report::Report;

const EVENTS: u32 = 100_000;
const LINE: &str =
    "GET /products/4711 from 10.1.2.3 for ana@example.com: upstream timed out after 5000 ms";

fn microseconds(condition: &str) -> f64 {
    let catalog = Catalog::new(EventLimits { bytes: 1 << 20, depth: 64 });
    let text = json!({ "source": "api", "type": "log", "payload": { "body": LINE } }).to_string();
    let (json, arrival) =
        (catalog.compact(serde_json::from_str(&text).unwrap()).unwrap(), Arrival::now(None));
    let submission = catalog.validate(json.view(), &arrival.sender).unwrap();
    let mut entry = submission.into_draft(uuid::Uuid::nil(), &arrival, arrival.at).entry;

    let when =
        Expression::checked(&format!("event.payload.body.{condition}"), &Variable::EVENT).unwrap();
    let classifier = Classifier::new(vec![Rule {
        when,
        classification: Classification::Critical,
        tags: Vec::new(),
    }]);
    let started = Instant::now();
    for _ in 0..EVENTS {
        classifier.apply(&mut entry, |_, cause| panic!("{cause}"));
    }
    assert_eq!(entry.processed.classification, Classification::Critical);
    started.elapsed().as_secs_f64() * 1e6 / f64::from(EVENTS)
}

pub fn matches_over_contains(report: &mut Report) {
    let contains = microseconds("contains('timed out')");
    report.add("contains, µs", contains);
    for pattern in ["(?i)timed? ?out|refused", r"[\w.]+@\w+\.\w{2,}", r"\b\d{1,3}(\.\d{1,3}){3}\b"]
    {
        report.add(
            format!("matches {pattern} over contains"),
            microseconds(&format!("matches(r'{pattern}')")) / contains,
        );
    }
}

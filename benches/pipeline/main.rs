//! `cargo bench --bench pipeline [-- WORD…]`: see `docs/performance.md`.
//!
//! The words choose measures by name, and `embedded` or `services` one back end. `RUNS` sets how
//! many runs each median is of, except for `retention` and `questions`, which are one long run.
#![expect(clippy::unwrap_used, clippy::expect_used, reason = "a benchmark fails by panicking")]

mod backup;
mod bare;
mod before;
mod crowds;
mod growth;
mod idle;
mod jobs;
mod latency;
mod long;
mod peers;
mod questions;
mod readers;
mod records;
mod report;
mod rules;
mod shapes;
mod streams;
mod subscribers;
#[path = "../../tests/it/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use more of it")]
mod support;
mod throughput;
mod traffic;

use report::Report;
use support::site::Kind;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// With no measure named, the first two are taken. `all` takes every one.
const MEASURES: [&str; 47] = [
    "batches",
    "singles",
    "peers",
    "shapes",
    "reads",
    "rates",
    "migration",
    "disk",
    "records",
    "tombstones",
    "declared",
    "keys",
    "logs",
    "rules",
    "nodes",
    "latency",
    "clients",
    "idle",
    "resume",
    "down",
    "many",
    "subjects",
    "backfill",
    "acks",
    "rate",
    "webhook",
    "streams",
    "quiet",
    "alerts",
    "questions",
    "history",
    "scaling",
    "retention",
    "long",
    "watchers",
    "scanners",
    "cheap",
    "hanging",
    "busy",
    "stalled",
    "sleepers",
    "dead",
    "timers",
    "workers",
    "backup",
    "requests",
    "restore",
];

const EMBEDDED_ONLY: [&str; 6] = ["peers", "shapes", "reads", "migration", "disk", "long"];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let given = |word: &str| words.iter().any(|given| given == word);
    let known = |word: &String| {
        [&MEASURES[..], &["all", "embedded", "services"]].concat().contains(&&**word)
    };
    assert!(words.iter().all(known), "the words are all, embedded, services and {MEASURES:?}");
    let mut measures: Vec<_> =
        MEASURES.into_iter().filter(|name| given(name) || given("all")).collect();
    if measures.is_empty() {
        measures = MEASURES[..2].into();
    }
    let runs = std::env::var("RUNS").map_or(5, |runs| runs.parse().expect("RUNS must be a number"));
    support::process::allow_many_files();

    for (kind, other) in [(Kind::Embedded, "services"), (Kind::Services, "embedded")] {
        if given(other) && !(given("services") && given("embedded")) {
            continue;
        }
        let left_out = if kind == Kind::Embedded { &["nodes"][..] } else { &EMBEDDED_ONLY };
        for measure in measures.iter().filter(|name| !left_out.contains(name)) {
            let runs = if ["retention", "questions"].contains(measure) { 1 } else { runs };
            let mut report = Report::default();
            for _ in 0..runs {
                take(measure, kind, &mut report).await;
            }
            report.print(&format!("{measure}, {kind:?}, {runs} runs"));
        }
    }
}

async fn take(measure: &str, kind: Kind, report: &mut Report) {
    match measure {
        "batches" => throughput::over_the_ceiling(kind, throughput::BATCHES, report).await,
        "singles" => throughput::over_the_ceiling(kind, throughput::SINGLES, report).await,
        "peers" => peers::single_events(report).await,
        "shapes" => shapes::each(report).await,
        "reads" => before::reads(report).await,
        "rates" => before::rates(kind, report).await,
        "migration" => before::migration(report).await,
        "disk" => growth::bytes_per_event(report).await,
        "records" => records::many_writers(kind, report).await,
        "tombstones" => records::behind_tombstones(kind, report).await,
        "declared" => throughput::declared(kind, report).await,
        "keys" => throughput::many_keys(kind, report).await,
        "logs" => throughput::logs(kind, report).await,
        "rules" => rules::matches_over_contains(report),
        "nodes" => throughput::three_nodes(report).await,
        "latency" => latency::against_load(kind, report).await,
        "clients" => readers::a_thousand_clients(kind, report).await,
        "idle" => readers::idle_clients(kind, report).await,
        "resume" => readers::resume(kind, report).await,
        "down" => subscribers::twenty_that_are_down(kind, report).await,
        "many" => subscribers::a_thousand_narrow_ones(kind, report).await,
        "subjects" => subscribers::by_subject(kind, report).await,
        "backfill" => subscribers::backfill(kind, report).await,
        "acks" => jobs::single_acks(kind, report).await,
        "rate" => jobs::rate_limit(kind, report).await,
        "webhook" => subscribers::latency(kind, report).await,
        "alerts" => questions::ingestion_with_alerts(kind, report).await,
        "questions" => questions::on_a_long_log(kind, report).await,
        "streams" => streams::beside_each_other(kind, report).await,
        "quiet" => streams::idle(kind, report).await,
        "history" => growth::history(kind, report).await,
        "scaling" => growth::scaling(kind, report).await,
        "retention" => growth::retention(kind, report).await,
        "watchers" => crowds::filtered_feeds(kind, report).await,
        "scanners" => crowds::feeds_that_scan(kind, report).await,
        "cheap" => crowds::cheap_question(kind, report).await,
        "hanging" => crowds::webhooks_that_hang(kind, report).await,
        "busy" => streams::all_busy(kind, report).await,
        "stalled" => crowds::workers_that_do_not_read(kind, report).await,
        "sleepers" => idle::webhooks(kind, report).await,
        "dead" => idle::dead_webhooks(kind, report).await,
        "timers" => idle::alerts(kind, report).await,
        "workers" => idle::waiting_workers(kind, report).await,
        "backup" => backup::cost_and_lag(kind, report).await,
        "requests" => backup::request_rate(kind, report).await,
        "restore" => backup::restore(kind, report).await,
        _ => long::beside_peers(report).await,
    }
}

//! Search, counts and latest values on a long log of varied text, and what their index costs.

use std::{process::Command, time::Instant};

use serde_json::json;

use crate::{
    before::earlier_node,
    report::{Report, quantile},
    support::{
        client::Client,
        node::Node,
        site::{Kind, Site},
        until,
    },
    traffic::{drive, request, time_of},
};

const ENTRIES: u64 = 5_000_000;
const PART: u64 = 250_000;
/// It is in 20 entries, spread over the log.
const RARE_WORD: &str = "zugzwang";
/// It is in one entry in five.
const COMMON_WORD: &str = "timeout";

/// A message of eight words from 20,000, of which few are common, with a request id of its own.
fn line(n: u64) -> String {
    let mut random = fastrand::Rng::with_seed(n);
    let mut words: Vec<_> =
        (0..8).map(|_| format!("w{:x}", 20_000_f64.powf(random.f64()) as u32 * 7919)).collect();
    if n % (ENTRIES / 20) == 1234 {
        words[0] = RARE_WORD.into();
    }
    if random.u8(..5) == 0 {
        words[1] = COMMON_WORD.into();
    }
    let severity = ["error", "warn", "warn"].get(random.usize(..100)).unwrap_or(&"info");
    let payload = json!({ "body": words.join(" "), "severity": severity, "request": format!("{:016x}", random.u64(..)), "ms": random.u16(..3000) });
    let (source, subject) = (random.u8(..8), random.u16(..1000));
    format!(
        r#"{{"timestamp":"{}","source":"service-{source}","type":"log","subject":"host-{subject}","payload":{payload}}}"#,
        time_of(n * 10)
    )
}

async fn fill(node: &Node, range: std::ops::Range<u64>) -> f64 {
    let requests: Vec<_> =
        range.clone().step_by(500).map(|first| request((first..first + 500).map(line))).collect();
    drive(std::slice::from_ref(node), &requests, range.end - range.start, 4).await
}

async fn median_millis(runs: usize, mut ask: impl AsyncFnMut()) -> f64 {
    let mut times = Vec::new();
    for _ in 0..runs {
        let started = Instant::now();
        ask().await;
        times.push(started.elapsed().as_secs_f64() * 1000.0);
    }
    quantile(&mut times, 0.5)
}

pub async fn time_get(node: &Client, runs: usize, path: &str) -> f64 {
    median_millis(runs, async || {
        let answer = node.request(reqwest::Method::GET, path).send().await.unwrap();
        answer.error_for_status().unwrap().bytes().await.unwrap();
    })
    .await
}

pub async fn on_a_long_log(kind: Kind, report: &mut Report) {
    let site = Site::new(kind).await;
    let mut node = site.node().await;
    for first in (0..ENTRIES).step_by(PART as usize) {
        fill(&node, first..first + PART).await;
    }
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    node.restart().await;

    // A path is the cheapest question that has to read every entry.
    let scan = time_get(&node, 1, "/counts?by=payload.severity").await;
    report.add("a scan, ms", scan);
    let search = format!("/events?q={RARE_WORD}&after");
    let mut asked = vec![(
        "all matches of a rare word",
        median_millis(5, async || assert_eq!(node.pages(&search, "0").await.len(), 20)).await,
    )];
    for (name, path) in [
        ("counts by minute and type", "/counts?step=1m&by=type"),
        ("counts by minute and source", "/counts?step=1m&by=source"),
        ("counts by minute and classification", "/counts?step=1m&by=classification"),
        ("latest values of 1,000 subjects", "/latest?limit=1000"),
    ] {
        asked.push((name, time_get(&node, 5, path).await));
    }
    for (name, millis) in asked {
        report.add(format!("{name}, ms"), millis);
        report.add(format!("{name}: the scan over it"), scan / millis);
    }
    let plain = time_get(&node, 51, "/events").await;
    report.add(
        "a common word's first page, over no filter",
        time_get(&node, 51, &format!("/events?q={COMMON_WORD}")).await / plain,
    );
    report.add("memory at its peak, MiB", node.process.memory("VmHWM"));
    let erasure = json!({ "filter": { "q": RARE_WORD } });
    let (started, begun) = (Instant::now(), node.post("/erasures", erasure).await.expect(202));
    let status = format!("/erasures/{}", begun["id"].as_str().unwrap());
    until("the erasure", async || node.get(&status).await.json["state"] == "done").await;
    report.add("erasing the rare word's entries, ms", started.elapsed().as_secs_f64() * 1000.0);
    node.stop().await;
    report.add(
        "the index's disk over the log's, %",
        100.0 * disk(&site, "segment").await
            / disk(&site, if kind == Kind::Embedded { "blocks" } else { "events" }).await,
    );
    if let (Ok(duckdb), Kind::Embedded) = (std::env::var("DUCKDB"), kind) {
        the_same_in_duckdb(&duckdb, &site, report).await;
    }
}

/// Of the tables or collections whose names begin so, with their indexes.
async fn disk(site: &Site, prefix: &str) -> f64 {
    if site.kind == Kind::Embedded {
        let sql = "SELECT total(pgsize) FROM dbstat('main', 1) JOIN sqlite_schema USING (name) WHERE tbl_name LIKE ? || '%'";
        return site.sqlite().query_row(sql, [prefix], |row| row.get(0)).unwrap();
    }
    let (mongo, mut bytes) = (site.mongo().await, 0.0);
    mongo.client().database("admin").run_command(mongodb::bson::doc! { "fsync": 1 }).await.unwrap();
    for name in
        mongo.list_collection_names().await.unwrap().iter().filter(|name| name.starts_with(prefix))
    {
        let stats = mongo.run_command(mongodb::bson::doc! { "collStats": name }).await.unwrap();
        bytes += json!(stats.get("totalSize")).as_f64().unwrap()
            - json!(stats.get("freeStorageSize")).as_f64().unwrap();
    }
    bytes
}

async fn the_same_in_duckdb(duckdb: &str, site: &Site, report: &mut Report) {
    let export = site.path("export.jsonl");
    assert!(
        site.command()
            .arg("export")
            .stdout(std::fs::File::create(&export).unwrap())
            .status()
            .unwrap()
            .success()
    );
    let run = async |runs, sql: &str| {
        let run = async || {
            assert!(
                Command::new(duckdb)
                    .arg(site.path("duck.db"))
                    .args(["-csv", "-c", sql])
                    .output()
                    .unwrap()
                    .status
                    .success(),
                "{sql}"
            )
        };
        median_millis(runs, run).await
    };
    let entry = "STRUCT(seq BIGINT, raw STRUCT(timestamp TIMESTAMP, source TEXT, type TEXT, payload JSON), processed STRUCT(subject TEXT))";
    let file = format!(
        "(SELECT entry.seq, unnest(entry.raw), unnest(entry.processed) FROM read_ndjson('{}', columns = {{entry: '{entry}'}}) WHERE entry IS NOT NULL)",
        export.display()
    );
    report.add(
        "DuckDB: loading the export into a table, ms",
        run(1, &format!("CREATE TABLE log AS {file}")).await,
    );
    for (name, select, rest) in [
        ("a rare word", "*", format!(r"WHERE regexp_matches(payload, '(?i)\b{RARE_WORD}\b')")),
        ("counts", "date_trunc('minute', timestamp), source, count(*)", "GROUP BY ALL".into()),
        ("latest values", "subject, arg_max(payload, timestamp)", "GROUP BY ALL".into()),
    ] {
        report.add(
            format!("DuckDB: {name} over the export, ms"),
            run(1, &format!("SELECT {select} FROM {file} {rest}")).await,
        );
        report.add(
            format!("DuckDB: {name} over the table, ms"),
            run(3, &format!("SELECT {select} FROM log {rest}")).await,
        );
    }
}

/// `BEFORE` names another binary to compare with. Without it, this one runs with no alerts.
pub async fn ingestion_with_alerts(kind: Kind, report: &mut Report) {
    let site = Site::new(kind).await;
    let has_earlier = std::env::var_os("BEFORE").is_some();
    let node = if has_earlier { earlier_node(&site).await } else { site.node().await };
    let before = fill(&node, 0..PART).await;
    drop(node);

    let site = Site::new(kind).await;
    let node = site.node().await;
    // None fires, so that the log holds only what was sent.
    for (n, by) in
        ["source", "subject", "classification", "tag", "payload.severity"].iter().enumerate()
    {
        let spike = json!({ "filter": { "type": "log", "classification": "critical" }, "by": by, "above": 100_000, "window": "1m" });
        let silence = json!({ "filter": { "source": format!("service-{n}") }, "by": by, "silent_for": "10m" });
        node.put(&format!("/alerts/spike-{n}"), spike).await.expect(201);
        node.put(&format!("/alerts/silence-{n}"), silence).await.expect(201);
    }
    let after = fill(&node, 0..PART).await;
    report.add("with the index and ten alerts, events/s", after);
    report.add("over before", after / before);
}

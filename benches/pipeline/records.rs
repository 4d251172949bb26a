//! Writing and listing records.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use futures_util::future::join_all;

use crate::{
    questions::time_get,
    report::Report,
    support::{
        client::Client,
        site::{Kind, Site},
        until,
    },
    traffic::Connection,
};

/// Sends one request for each number, as fast as they are answered. Returns the rate.
async fn write(
    node: &Client,
    writers: usize,
    numbers: Range<u64>,
    request: impl Fn(u64) -> String,
) -> f64 {
    let mut connections = join_all((0..writers).map(|_| Connection::open(node))).await;
    let started = Instant::now();
    join_all(connections.iter_mut().enumerate().map(async |(first, connection)| {
        for n in numbers.clone().skip(first).step_by(writers) {
            connection.post(request(n).as_bytes()).await;
        }
    }))
    .await;
    numbers.count() as f64 / started.elapsed().as_secs_f64()
}

fn request(method: &str, id: u64, body: &str) -> String {
    let length = body.len();
    format!(
        "{method} /records/order/{id:07} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}"
    )
}

fn put(id: u64, quantity: u64) -> String {
    request("PUT", id, &format!(r#"{{"quantity":{quantity}}}"#))
}

/// There are 1,024 records, so most writes replace a value.
pub async fn many_writers(kind: Kind, report: &mut Report) {
    let site = Site::new(kind).await;
    let (node, change) = (site.node().await, |n| put(n % 1024, n + 1));
    write(&node, 64, 0..1024, change).await;
    let one = write(&node, 1, 1024..3072, change).await;
    let many = write(&node, 64, 3072..23_072, change).await;
    report.add("one writer, records/s", one);
    report.add("64 writers, records/s", many);
    report.add("64 over one", many / one);
}

/// MongoDB steps over the keys that have left an index until its next checkpoint, which it makes
/// every minute. So this makes one.
async fn wait_for_marks(site: &Site, versions: u64) {
    until("the marks", async || {
        tokio::time::sleep(Duration::from_secs(1)).await;
        site.marked_record_versions().await == versions
    })
    .await;
    if site.kind == Kind::Services {
        let admin = site.mongo().await.client().database("admin");
        admin.run_command(mongodb::bson::doc! { "fsync": 1 }).await.unwrap();
    }
}

/// The live records come after all the deleted ones, by id.
pub async fn behind_tombstones(kind: Kind, report: &mut Report) {
    let site = Site::new(kind).await;
    let (node, mut times, mut marking) = (site.node().await, Vec::new(), 0.0);
    write(&node, 64, 9_000_000..9_000_200, |n| put(n, 1)).await;
    for ids in [0..20_000, 20_000..200_000] {
        let end = ids.end;
        write(&node, 256, ids.clone(), |n| put(n, 1)).await;
        write(&node, 256, ids, |n| request("DELETE", n, "")).await;
        let deleted_at = Instant::now();
        wait_for_marks(&site, 2 * end).await;
        marking = deleted_at.elapsed().as_secs_f64();
        times.push(time_get(&node, 31, "/records/order").await);
    }
    report.add("from the last delete until all are marked, s", marking);
    report.add("the first page behind 200,000 tombstones, ms", times[1]);
    report.add("over behind 20,000", times[1] / times[0]);
}

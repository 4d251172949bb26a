//! From a POST to its frame.

use tokio::time::Instant;

use crate::{
    bare,
    report::{Report, quantile},
    support::{
        client::Client,
        feed::Feed,
        site::{Kind, Site},
    },
    traffic::{steadily, time_of},
};

const SECONDS: u64 = 3;

/// Reads `count` events, and returns when each came, by its number.
pub async fn arrivals(feed: &mut Feed, count: u64) -> Vec<Instant> {
    let (mut arrivals, mut left) = (vec![Instant::now(); count as usize], count);
    while left > 0 {
        let (text, now) = (feed.text().await.unwrap(), Instant::now());
        if let Some((_, rest)) = text.split_once(r#""timestamp":""#) {
            let time: jiff::Timestamp = rest[..rest.find('"').unwrap()].parse().unwrap();
            arrivals[time.duration_since(time_of(0)).as_millis() as usize] = now;
            left -= 1;
        }
    }
    arrivals
}

/// The milliseconds that each event took to reach a feed client.
pub async fn at(node: &Client, rate: u64, seconds: u64) -> Vec<f64> {
    let mut feed = node.feed("").await;
    let (sent, arrived) =
        tokio::join!(steadily(node, rate, rate * seconds), arrivals(&mut feed, rate * seconds));
    sent.into_iter()
        .zip(arrived)
        .map(|(sent, arrived)| (arrived - sent).as_secs_f64() * 1000.0)
        .collect()
}

pub async fn against_load(kind: Kind, report: &mut Report) {
    let bare = bare::publish_and_insert(kind).await;
    report.add("one durable publish plus one durable insert, ms", bare);
    let site = Site::new(kind).await;
    let node = site.node().await;
    let mut quiet = 0.0;
    for rate in [200, 1000, 2000, 5000, 10_000] {
        let mut times = at(&node, rate, SECONDS).await;
        if rate == 200 {
            quiet = quantile(&mut times, 0.5);
            report.add("median at 200 events/s over that", quiet / bare);
        } else if rate == 10_000 {
            report.add("median at 10,000 events/s over at 200", quantile(&mut times, 0.5) / quiet);
        }
        report.add(format!("{rate} events/s: median, ms"), quantile(&mut times, 0.5));
        report.add(format!("{rate} events/s: 99th percentile, ms"), quantile(&mut times, 0.99));
    }
}

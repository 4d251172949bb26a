//! Search, counts and latest values, held to a plain model.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::{
    keys::ADMIN,
    support::{
        client::Client,
        events::*,
        site::{Kind, Site},
        until,
    },
};

crate::on_both_backends!(every_answer_is_the_models);

const SEGMENT: usize = 4096;
const START: i64 = 1_767_225_600_000;

struct Sent {
    seq: u64,
    millis: i64,
    /// Its type, source, subject and classification.
    values: [Option<String>; 4],
    words: [String; 2],
    number: i64,
}

const FIELDS: [&str; 4] = ["type", "source", "subject", "classification"];

/// Low numbers are common, and high ones rare.
fn skewed(random: &mut Rng) -> u32 {
    random.u32(1..).trailing_zeros()
}

fn time(millis: i64) -> String {
    jiff::Timestamp::from_millisecond(millis).unwrap().to_string()
}

async fn send(node: &Client, all: &mut Vec<Sent>, random: &mut Rng, count: usize) {
    for _ in 0..count.div_ceil(2000) {
        let mut events = Vec::new();
        for seq in all.len() as i64 + 1..=all.len() as i64 + 2000 {
            // One in fifty is late, or early.
            let millis =
                START + if random.u8(..50) == 0 { random.i64(0..1_500_000) } else { seq / 3 * 30 };
            let kind = ["a.x", "log", "a.y", "b"][skewed(random).min(3) as usize];
            let class = if kind == "log" && random.u8(..4) == 0 { "critical" } else { "normal" };
            let (source, subject) = (
                format!("s{}", skewed(random)),
                (random.u8(..9) > 0)
                    .then(|| format!("u{}", random.u8(..30) + skewed(random) as u8)),
            );
            let (words, number) = (
                [format!("w{}", skewed(random)), format!("r{}", random.u16(..30_000))],
                random.i64(-50..50),
            );
            let payload =
                json!({ "body": words.join("_").to_uppercase(), "severity": class, "n": number });
            events.push(json!({ "timestamp": time(millis), "type": kind, "source": source, "subject": subject, "payload": payload }));
            all.push(Sent {
                seq: seq as u64,
                millis,
                values: [Some(kind.into()), Some(source), subject, Some(class.into())],
                words,
                number,
            });
        }
        node.store(json!(events)).await;
    }
}

/// A filter as a query, with the events that it matches.
fn some_filter<'a>(
    random: &mut Rng,
    all: &[&'a Sent],
    reads_content: bool,
) -> (String, Vec<&'a Sent>) {
    let with_content: Vec<_> = all.iter().filter(|sent| !sent.words[0].is_empty()).collect();
    let (like, mut query, mut matches) =
        (random.choice(with_content).unwrap(), String::new(), all.to_vec());
    for (index, field) in FIELDS.iter().enumerate() {
        if let Some(value) = like.values[index].as_ref().filter(|_| random.u8(..4) == 0) {
            let prefix = (value.starts_with("a.") && random.bool()).then_some("a.");
            query += &format!(
                "&{field}={}",
                prefix.map_or(value.clone(), |prefix| format!("{prefix}*"))
            );
            matches.retain(|sent| {
                sent.values[index].as_ref().is_some_and(|own| {
                    prefix.map_or(own == value, |prefix| own.starts_with(prefix))
                })
            });
        }
    }
    let is_rare = reads_content && random.bool();
    if random.bool() || (reads_content && !is_rare) {
        let range = like.millis - random.i64(0..40_000)
            ..like.millis + random.i64(1..if reads_content { 40_000 } else { 900_000 });
        query += &format!("&since={}&until={}", time(range.start), time(range.end));
        matches.retain(|sent| range.contains(&sent.millis));
    }
    // An erasure's notices are of the present, and not in the model.
    if !query.contains("until") {
        query += &format!("&until={}", time(START + 9_000_000));
    }
    if reads_content {
        let wanted = if is_rare { &like.words[random.usize(..2)..] } else { &like.words[..1] };
        query += &format!("&q={}", wanted.join("-"));
        matches.retain(|sent| wanted.iter().all(|word| sent.words.contains(word)));
    }
    (query, matches)
}

async fn check_search(client: &Client, query: &str, matches: &[&Sent], random: &mut Rng) {
    let mut wanted: Vec<_> = matches.iter().map(|sent| sent.seq).collect();
    let (cursor, first) = if random.bool() { ("after", "0") } else { ("before", "9999999") };
    if cursor == "before" {
        wanted.reverse();
    }
    let found = client
        .pages(&format!("/events?limit={}{query}&{cursor}", wanted.len().clamp(6, 3000) / 3), first)
        .await;
    assert_eq!(column(&found, "/seq"), json!(wanted), "{query}");
}

async fn check_counts(
    client: &Client,
    query: &str,
    matches: &[&Sent],
    has_value: bool,
    random: &mut Rng,
) {
    let (by, step) = (random.usize(..4), random.choice([60_000, 7000 * 9, 86_400_000]).unwrap());
    let mut cells = BTreeMap::<_, Vec<i64>>::new();
    for sent in matches {
        cells.entry((sent.millis / step * step, &sent.values[by])).or_default().push(sent.number);
    }
    let rows = cells.into_iter().map(|((start, key), numbers)| {
        let (min, max, sum) =
            (numbers.iter().min(), numbers.iter().max(), numbers.iter().sum::<i64>());
        let row = json!({ "time": time(start), "key": key, "count": numbers.len() });
        if has_value {
            with(with(with(row, "min", json!(min)), "max", json!(max)), "sum", sum)
        } else {
            row
        }
    });
    let path = format!(
        "/counts?step={step}ms&by={}{query}{}",
        FIELDS[by],
        if has_value { "&value=payload.n" } else { "" }
    );
    assert_eq!(client.get(&path).await.expect(200)["data"], rows.collect::<Value>(), "{path}");
}

async fn check_latest(client: &Client, query: &str, matches: &[&Sent]) {
    let mut latest = BTreeMap::new();
    for sent in matches.iter().filter(|sent| sent.values[2].is_some()) {
        let best = latest.entry(&sent.values[2]).or_insert((sent.millis, sent.seq));
        *best = (sent.millis, sent.seq).max(*best);
    }
    let found = client.pages(&format!("/latest?limit=17{query}&after"), "a").await;
    assert_eq!(
        column(&found, "/seq"),
        latest.values().map(|(_, seq)| *seq).collect::<Value>(),
        "{query}"
    );
}

/// `restricted` has a key that sees only the source `s1`.
async fn check(admin: &Client, restricted: &Client, all: &[Sent], random: &mut Rng, rounds: usize) {
    for round in 0..rounds {
        let (is_restricted, reads_content) = (round % 3 == 2, round % 2 == 1);
        let client = if is_restricted { restricted } else { admin };
        let (query, mut matches) = some_filter(random, &Vec::from_iter(all), reads_content);
        matches.retain(|sent| !is_restricted || sent.values[1].as_deref() == Some("s1"));
        if reads_content {
            check_search(client, &query, &matches, random).await;
        }
        check_counts(client, &query, &matches, reads_content, random).await;
        check_latest(client, &query, &matches).await;
    }
}

/// As if a release with another version of the index had written the oldest summaries.
async fn outdate_summaries(site: &Site, count: i64) {
    use mongodb::bson::{Document, doc};
    for table in ["segment_words", "segment_columns"] {
        if site.kind == Kind::Services {
            let (mongo, old) = (site.mongo().await, doc! { "_id": { "$lt": count } });
            mongo
                .collection::<Document>(table)
                .update_many(old, doc! { "$set": { "version": 0 } })
                .await
                .unwrap();
        } else {
            site.sqlite()
                .execute(
                    &format!("UPDATE {table} SET version = 0, bytes = x'' WHERE number < ?"),
                    [count],
                )
                .unwrap();
        }
    }
}

async fn every_answer_is_the_models(mut site: Site) {
    let mut node = site.set("API_KEY", ADMIN).node().await;
    let (restricted, _) = node
        .new_key(json!({ "name": "k", "scopes": ["read"], "filter": { "source": "s1" } }))
        .await;
    let (mut all, mut random) = (Vec::new(), Rng::with_seed(1));
    send(&node, &mut all, &mut random, 34 * SEGMENT).await;
    check(&node, &restricted, &all, &mut random, 18).await;

    node.end(crate::support::process::Signal::KILL).await;
    outdate_summaries(&site, 4).await;
    node.revive().await;
    check(&node, &restricted, &all, &mut random, 2).await;
    assert_eq!(node.wait_for_logged("rebuilt the index", 1).await[0]["segments"], 4);
    send(&node, &mut all, &mut random, SEGMENT).await;
    check(&node, &restricted, &all, &mut random, 12).await;

    let erased =
        crate::erasure::erase(&node, json!({ "subject": "u7", "source": ["s1", "s2"] })).await;
    let mut count = 0;
    for sent in &mut all {
        if sent.values[2].as_deref() == Some("u7")
            && matches!(sent.values[1].as_deref(), Some("s1" | "s2"))
        {
            (sent.values[1], sent.values[2], sent.words) =
                (Some("erased".into()), None, Default::default());
            count += 1;
        }
    }
    assert_eq!(erased, count);
    check(&node, &restricted, &all, &mut random, 12).await;

    site.configure("retention = { max_bytes = '45MB', min_age = '5s' }");
    node.restart().await;
    let mut trimmed = 0;
    until("retention to finish", async || {
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        let mark =
            node.get("/events?after=0&limit=1").await.json["gap"]["to"].as_u64().unwrap_or(0);
        std::mem::replace(&mut trimmed, mark) == mark && mark > 0
    })
    .await;
    // From here on the mark stays where it is.
    site.configure("");
    node.restart().await;
    let trimmed =
        node.get("/events?after=0&limit=1").await.json["gap"]["to"].as_u64().unwrap() as usize;
    check(&node, &restricted, &all[trimmed..], &mut random, 12).await;
    assert_eq!(
        node.get("/counts?type=log&type=b&type=a.*").await.json,
        json!({ "data": [{ "time": null, "key": null, "count": all.len() - trimmed }], "through": node.stats().await["head"] })
    );
}

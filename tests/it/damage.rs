//! Damage is no outage: readers get what is intact, and a gap for the rest.

use std::{fs, ops::RangeInclusive};

use mongodb::bson::{Document, doc};
use serde_json::{Value, json};

use crate::{
    records::order,
    support::{
        client::Client,
        events::*,
        receiver::Receiver,
        site::{Kind, Site},
        until,
    },
};

crate::on_both_backends!(
    readers_and_an_export_get_all_that_is_intact,
    the_relay_the_index_and_retention_pass_over_damage,
    a_missing_entry_is_a_gap_and_a_damaged_record_can_be_replaced,
);
crate::on_backend!(embedded:
    a_damaged_last_page_stops_the_start_and_is_exported_around,
    a_damaged_page_costs_only_the_blocks_that_have_a_part_on_it,
    a_lost_page_of_the_index_of_ids_lets_no_repeat_in,
    a_damaged_message_does_not_hold_up_its_queue,
    a_damaged_page_of_a_queue_costs_only_its_own_messages,
    a_damaged_search_index_leaves_answers_whole_and_the_node_ready,
    an_export_saves_the_log_when_its_state_is_damaged,
);

const MARKER: &str = "the one to be damaged";

const LEAVES_OF_BLOCKS: &str =
    "SELECT pageno, ncell FROM dbstat WHERE name = 'blocks' AND pagetype = 'leaf'";
/// The most entries of these tests that fit into one block.
const BLOCK_ENTRIES: usize = 300;

/// Rewrites each document that holds the marker. In a file, it zeroes most of each such block, and
/// zeroes each other page that holds the marker.
async fn damage(site: &Site) {
    if site.kind == Kind::Services {
        let (marked, unset) =
            (doc! { "raw.payload.note": MARKER }, doc! { "$unset": { "processed": 1 } });
        let marked = doc! { "$or": [marked, { "raw.payload.value.note": MARKER }] };
        site.mongo()
            .await
            .collection::<Document>("events")
            .update_many(marked, unset)
            .await
            .unwrap();
        return;
    }
    for (seqs, ..) in site.blocks().iter().filter(|(.., text)| text.contains(MARKER)) {
        let sql = "UPDATE blocks SET bytes = unhex(hex(substr(bytes, 1, 99)) || hex(zeroblob(length(bytes) - 99)))
                   WHERE last_seq = ?";
        site.sqlite().execute(sql, [seqs.end()]).unwrap();
    }
    // That leaves no stale copy of it on a free page.
    site.sqlite().execute_batch("VACUUM").unwrap();
    let mut file = fs::read(site.path("data/throughline.db")).unwrap();
    for page in file.chunks_mut(4096) {
        if memchr::memmem::find(page, MARKER.as_bytes()).is_some() {
            page.fill(0);
        }
    }
    fs::write(site.path("data/throughline.db"), file).unwrap();
}

pub fn zero_the_root_of(site: &Site, table: &str) {
    zero_a_page(site, &format!("SELECT rootpage FROM sqlite_schema WHERE name = '{table}'"));
}

/// `sql` gives the page's number.
fn zero_a_page(site: &Site, sql: &str) {
    let page: usize = site.sqlite().query_row(sql, [], |row| row.get(0)).unwrap();
    let mut file = fs::read(site.path("data/throughline.db")).unwrap();
    file[(page - 1) * 4096..][..4096].fill(0);
    fs::write(site.path("data/throughline.db"), file).unwrap();
}

async fn enqueue_and_close(site: &Site, events: &Value) {
    use throughline::broker::{Destination, Message, Properties};
    let message = |event: &Value| Message {
        destination: Destination::Work,
        properties: Properties::json(),
        body: event.to_string().into(),
    };
    let backend = site.backend().await;
    backend.broker.publish(&items(events).iter().map(message).collect::<Vec<_>>()).await.unwrap();
    backend.store.close().await;
}

fn marked(count: usize, index: usize) -> Value {
    let mut events = apps(count);
    events[index]["payload"]["note"] = MARKER.into();
    events
}

fn range_of(gap: &Value) -> RangeInclusive<u64> {
    assert_eq!(gap["reason"], "damaged", "{gap}");
    gap["from"].as_u64().unwrap()..=gap["to"].as_u64().unwrap()
}

/// The seqs that paging gives, and those that it reports as damaged, both in rising order.
async fn history(node: &Client, query: &str, first_cursor: u64) -> [Vec<u64>; 2] {
    let (mut cursor, [mut given, mut damaged]) = (json!(first_cursor), [vec![], vec![]]);
    while !cursor.is_null() {
        let mut page = node.get(&format!("/events?{query}={cursor}")).await.expect(200);
        given.extend(items(&page["data"]).iter().map(|entry| entry["seq"].as_u64().unwrap()));
        damaged.extend(page.get("gap").into_iter().flat_map(range_of));
        cursor = page["next"].take();
    }
    [given, damaged].map(|mut seqs| {
        seqs.sort_unstable();
        seqs
    })
}

/// Reads the log in every way, and returns the one range that each reports as damaged.
async fn read_around(node: &Client, head: u64) -> RangeInclusive<u64> {
    let (mut feed, mut reached, mut gaps) = (node.feed("after=0").await, 0, Vec::new());
    while reached < head {
        let frame = feed.news().await.unwrap();
        let seqs = match frame["data"]["seq"].as_u64() {
            Some(seq) => seq..=seq,
            None => gaps.push_mut(range_of(&frame["data"])).clone(),
        };
        assert_eq!(*seqs.start(), reached + 1);
        reached = *seqs.end();
    }
    let [gap] = gaps.try_into().unwrap();
    let (damaged, intact): (Vec<_>, Vec<_>) = (1..=head).partition(|seq| gap.contains(seq));
    for filter in ["", "type=app&"] {
        for (cursor, first) in [("after", 0), ("before", head + 1)] {
            let query = format!("{filter}limit=700&{cursor}");
            assert_eq!(
                history(node, &query, first).await,
                [intact.clone(), damaged.clone()],
                "{query}"
            );
        }
    }
    gap
}

async fn readers_and_an_export_get_all_that_is_intact(site: Site) {
    let (mut node, events) = (site.node().await, marked(5000, 1999));
    node.store(&events).await;
    // The entries are then in a stored segment of the index.
    let backup = async || site.run(&["export"]).await;
    until("the totals", async || backup().await.stdout.contains(r#""totals":{"seq":5000"#)).await;
    node.stop().await;
    damage(&site).await;
    node.revive().await;

    let gap = read_around(&node, 5000).await;
    let max_lost = if site.kind == Kind::Embedded { BLOCK_ENTRIES } else { 1 };
    assert!(gap.contains(&2000) && gap.clone().count() <= max_lost, "{gap:?}");
    assert_eq!(node.logged("entries are damaged")[0]["from"], *gap.start());
    assert_eq!(node.metric("throughline_damaged_entries").await, Some(gap.clone().count() as f64));
    let id = events[1999]["id"].as_str().unwrap();
    node.get(&format!("/events/{id}")).await.problem(500, "damaged");

    node.post("/events", json!([events[1999], events[0], app("new")])).await.expect(202);
    let letter = node.wait_for_letters(1).await.remove(0);
    assert_eq!((&letter["reason"], &letter["body"]), (&json!("damaged"), &events[1999]));
    node.wait_for_stat("/head", 5001).await;
    assert!(node.is_ready().await && node.logged("waiting for a service").is_empty());

    let lacks = format!("the entries {} to {}", gap.start(), gap.end());
    let (backup, target) = (backup().await.expect(1, &[&lacks]).stdout, Site::new(site.kind).await);
    target.run(&["import", &target.write("backup.jsonl", backup)]).await.expect(0, &[]);
    let restored = target.node().await;
    assert_eq!(read_around(&restored, 5001).await, gap);
    restored.post("/dead-letters/replay?reason=damaged", "").await.expect(202);
    restored.wait_for_stat("/head", 5002).await;
}

async fn the_relay_the_index_and_retention_pass_over_damage(mut site: Site) {
    let (backend, events) = (site.backend().await, marked(4500, 4095));
    crate::contract::append(&backend, items(&events)).await;
    backend.store.close().await;
    damage(&site).await;

    let receiver = Receiver::start();
    let hook = Receiver::subscriber(receiver.port, "hook", "").replace("'#'", "'*.changed'");
    let mut node = site.configure(&hook).node().await;
    node.wait_for_stat("/outboxLag", 0).await;
    let gap = read_around(&node, 4500).await;
    assert_eq!(node.stats().await["eventTypeDistribution"]["app"], 4500 - gap.count());
    node.put("/records/order/1", order(1)).await.expect(200);
    assert_eq!(receiver.wait_for_taken("hook", 1).await, json!([4501]));

    site.configure("retention = { max_age = '5s', min_age = '5s' }");
    node.restart().await;
    until("the trimming", async || node.get("/events").await.json["gap"]["to"] == 4500).await;

    // The damaged entries, and those beside them, must no longer hold their ids.
    node.post("/events", json!(items(&events)[4060..4130])).await.expect(202);
    node.store(app("after them")).await;
    assert!(node.is_ready().await);
}

async fn a_missing_entry_is_a_gap_and_a_damaged_record_can_be_replaced(site: Site) {
    let mut node = site.node().await;
    node.store(apps(7)).await;
    node.store(apps(93)).await;
    node.stop().await;
    site.delete_entries(1..=7).await;
    node.revive().await;
    assert_eq!(read_around(&node, 100).await, 1..=7);

    // On SQLite the marker lies on the last page of a long value, whose loss SQLite does not notice.
    let long = json!({ "quantity": 1, "a": "x".repeat(9000), "note": MARKER });
    node.put("/records/order/1", long).await.expect(200);
    node.store(apps(100)).await;
    node.wait_for_stat("/subscribers/audit/backlog", 0).await;
    node.stop().await;
    damage(&site).await;
    node.revive().await;
    let gap = json!({ "from": 101, "to": 101, "reason": "damaged" });
    assert_eq!(node.feed("after=100").await.news().await.unwrap()["data"], gap);
    node.get("/records/order/1").await.problem(500, "damaged");
    node.put("/records/order/1", order(2)).await.expect(200);
    assert_eq!(node.get("/records/order/1").await.expect(200)["value"], order(2));
}

async fn a_damaged_last_page_stops_the_start_and_is_exported_around(site: Site) {
    let mut node = site.node().await;
    for _ in 0..100 {
        node.store(app("a")).await;
    }
    node.stop().await;
    zero_a_page(&site, &format!("{LEAVES_OF_BLOCKS} ORDER BY path DESC"));
    site.run(&[]).await.expect(78, &["damaged", "throughline export"]);

    let (backup, target) =
        (site.run(&["export"]).await.expect(1, &["the entries after"]), Site::embedded());
    target.run(&["import", &target.write("backup.jsonl", backup.stdout)]).await.expect(0, &[]);
    assert!((85..100).contains(&target.node().await.log().await.len()));
}

async fn a_damaged_page_costs_only_the_blocks_that_have_a_part_on_it(site: Site) {
    let mut node = site.node().await;
    node.store(apps(9000)).await;
    node.stop().await;
    let sql = format!("{LEAVES_OF_BLOCKS} ORDER BY path LIMIT 1 OFFSET 3");
    let blocks: usize = site.sqlite().query_row(&sql, [], |row| row.get("ncell")).unwrap();
    zero_a_page(&site, &sql);
    node.revive().await;
    assert!(read_around(&node, 9000).await.count() <= blocks * BLOCK_ENTRIES);
    assert_eq!(node.store(app("new")).await["seq"], 9001);
}

async fn a_lost_page_of_the_index_of_ids_lets_no_repeat_in(site: Site) {
    let (mut node, events) = (site.node().await, apps(300));
    node.store(&events).await;
    for (table, rebuilds) in [("id_buckets", 1), ("id_runs", 2)] {
        node.stop().await;
        zero_the_root_of(&site, table);
        node.revive().await;
        assert_eq!(node.store(&events).await["seqs"], seqs(1..=300));
        assert_eq!(node.logged("the index of ids is damaged").len(), rebuilds);
    }
}

async fn a_damaged_message_does_not_hold_up_its_queue(site: Site) {
    let mut events = marked(3, 1);
    events[1]["payload"]["a"] = "x".repeat(6000).into();
    events[1]["payload"]["z"] = "x".repeat(9000).into();
    enqueue_and_close(&site, &events).await;
    damage(&site).await;
    site.run(&["export"]).await.expect(1, &["the queued messages 2 to 2"]);

    let node = site.node().await;
    assert_eq!(
        column(&node.wait_for_log(2).await, "/raw/id"),
        json!([events[0]["id"], events[2]["id"]])
    );
    node.wait_for_logged("a damaged message is passed over", 1).await;
    node.wait_for_stat("/queueDepth", 0).await;
}

async fn a_damaged_page_of_a_queue_costs_only_its_own_messages(site: Site) {
    enqueue_and_close(&site, &marked(1000, 500)).await;
    damage(&site).await;
    let node = site.node().await;
    node.wait_for_stat("/queueDepth", 0).await;
    let lost = node.logged("a damaged message is passed over").len();
    assert!((1..30).contains(&lost));
    assert_eq!(node.store(app("new")).await["seq"], 1001 - lost);
    assert_eq!(node.metric("throughline_events_duplicate_total").await, Some(0.0));
}

async fn a_damaged_search_index_leaves_answers_whole_and_the_node_ready(site: Site) {
    site.node().await.stop().await;
    zero_the_root_of(&site, "segment_keys");
    let node = site.node().await;
    node.store(critical()).await;
    node.store(apps(4200)).await;
    node.wait_for_logged("the search index is damaged", 1).await;
    assert_eq!(column(&node.pages("/events?type=sensor&after", "0").await, "/seq"), json!([1]));
    assert!(node.is_ready().await);
}

async fn an_export_saves_the_log_when_its_state_is_damaged(site: Site) {
    let mut node = site.node().await;
    node.store(apps(100)).await;
    node.stop().await;
    zero_the_root_of(&site, "state");
    site.run(&[]).await.expect(78, &["damaged", "throughline export"]);
    let (backup, target) =
        (site.run(&["export"]).await.expect(1, &["the log's id"]), Site::embedded());
    target.run(&["import", &target.write("backup.jsonl", backup.stdout)]).await.expect(0, &[]);
    assert_eq!(target.node().await.log().await.len(), 100);
}

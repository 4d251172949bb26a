//! Embedded stores of each format open whole, whatever interrupts their migration.
//!
//! `throughline.db.zst` of a fixture was written by a node of that format, and `export.jsonl.zst` is
//! that node's export of it. Event n has the id n. In format 2, the last two events still wait in
//! the queue, beside a repeat of an earlier one.

use std::{fs, time::Duration};

use serde_json::{Value, json};
use uuid::Uuid;

use crate::{
    backup::{fixture, restore_format_1},
    support::{events::*, node::Node, process::Signal, site::Site},
};

crate::on_backend!(embedded:
    a_store_of_format_2_opens_whole_with_its_waiting_events,
    a_store_of_format_3_opens_whole,
    events_that_wait_in_a_store_of_format_1_come_before_new_ones,
    a_store_of_format_2_is_exported_as_it_is,
    a_migration_survives_kills_and_an_open_export,
    damage_in_an_older_store_costs_what_it_did_before,
    a_damaged_head_and_a_lost_table_do_not_stop_a_migration,
    damage_that_sqlite_does_not_notice_neither_stops_a_migration_nor_lists_a_deleted_record,
);

/// Of the fixtures' 4,205 events and four record changes.
const HEAD: u64 = 4209;

fn unpacked(format: u8, name: &str) -> Vec<u8> {
    zstd::decode_all(fs::File::open(fixture(format, name)).unwrap()).unwrap()
}

fn restore(site: &Site, format: u8) {
    fs::create_dir(site.path("data")).unwrap();
    site.write("data/throughline.db", unpacked(format, "throughline.db.zst"));
}

/// The lines of this kind in a fixture's export.
fn exported(format: u8, kind: &str) -> Vec<Value> {
    let export = String::from_utf8(unpacked(format, "export.jsonl.zst")).unwrap();
    let lines = export.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter_map(|mut line| line.get_mut(kind).map(Value::take)).collect()
}

fn id(n: u128) -> String {
    Uuid::from_u128(n).into()
}

async fn assert_is_the_fixture(node: &Node, format: u8) {
    assert_eq!(node.store(app("new")).await["seq"], HEAD + 1);
    let (log, entries) = (node.log().await, exported(format, "entry"));
    assert_eq!(log[..entries.len()], entries);
    assert_eq!(column(&log[4207..4209], "/raw/id"), json!([id(4204), id(4205)]));

    let repeats = json!([log[0]["raw"], log[4100]["raw"]]);
    assert_eq!(node.store(repeats).await["seqs"], json!([1, 4101]));
    assert_eq!(node.get(&format!("/events/{}", id(3001))).await.expect(200)["seq"], 3005);
    assert_eq!(column(&node.pages("/events?q=zyzzyva&after", "0").await, "/seq"), json!([77]));
    assert_eq!(node.pages("/events?subject=user-7&after", "0").await.len(), 84);
    assert_eq!(node.get("/counts?source=web").await.json["data"][0]["count"], 4205);
    let records = node.get("/records/order").await.expect(200);
    assert_eq!(column(items(&records["data"]), "/value"), json!([{ "quantity": 2 }]));
    assert_eq!(node.pages("/audit?after", "0").await.len(), exported(format, "audit").len());
    assert_eq!(node.wait_for_letters(1).await[0]["id"], exported(format, "deadLetter")[0]["id"]);
    assert_eq!(node.feed("").await.hello["log"], exported(format, "header")[0]["log"]);
}

async fn a_store_of_format_2_opens_whole_with_its_waiting_events(site: Site) {
    restore(&site, 2);
    let size = || site.path("data/throughline.db").metadata().unwrap().len();
    let before = size();
    let mut node = site.node().await;
    assert_is_the_fixture(&node, 2).await;
    node.stop().await;
    assert!(size() < before / 4, "{} of {before}", size());
}

async fn a_store_of_format_3_opens_whole(site: Site) {
    restore(&site, 3);
    let node = site.node().await;
    assert_is_the_fixture(&node, 3).await;
    assert!(node.logged("rebuilt").is_empty());
}

async fn events_that_wait_in_a_store_of_format_1_come_before_new_ones(site: Site) {
    restore_format_1(&site).await;
    let (waiting, file) = (app("waiting"), site.sqlite());
    let sql = "INSERT INTO messages VALUES (NULL, 'events.work', 0, '{}', CAST(? AS BLOB))";
    file.execute(sql, [waiting.to_string()]).unwrap();
    drop(file);
    let node = site.node().await;
    let seq = node.store(app("new")).await["seq"].as_u64().unwrap();
    assert_eq!(node.store(waiting).await["seq"], seq - 1);
}

async fn a_store_of_format_2_is_exported_as_it_is(site: Site) {
    restore(&site, 2);
    let export = site.run(&["export"]).await.expect(0, &[]).stdout;
    let earlier = String::from_utf8(unpacked(2, "export.jsonl.zst")).unwrap();
    // The first line has the time of the export.
    assert!(export.lines().skip(1).eq(earlier.lines().skip(1)));
    assert_eq!(site.sqlite_format(), 2);
}

async fn a_migration_survives_kills_and_an_open_export(site: Site) {
    restore(&site, 2);
    let export = site.sqlite();
    export.execute_batch("BEGIN; SELECT count(*) FROM events").unwrap();
    site.run(&[]).await.expect(78, &["left the store as it was", "no other process"]);
    drop(export);

    // Each kill comes later after the copy has begun, until one is too late.
    let (copy, mut cut_short) = (site.path("data/throughline.db-copy"), 0);
    while site.sqlite_format() == 2 {
        let _ = fs::remove_file(&copy);
        let mut node = Node::spawn(site.command(), &site);
        while !copy.exists() && node.logged("ready").is_empty() {
            assert_eq!(node.process.status(), None);
            tokio::task::yield_now().await;
        }
        tokio::time::sleep(Duration::from_micros(cut_short * cut_short * 500)).await;
        node.end(Signal::KILL).await;
        cut_short += 1;
    }
    fs::write(&copy, "left by a kill").unwrap();
    assert_is_the_fixture(&site.node().await, 2).await;
    assert!(!copy.exists());
}

async fn damage_in_an_older_store_costs_what_it_did_before(site: Site) {
    restore(&site, 2);
    site.sqlite().execute("UPDATE events SET entry = '{' WHERE seq IN (9, 3003)", []).unwrap();
    let mut file = fs::read(site.path("data/throughline.db")).unwrap();
    let mut pages = file.chunks_mut(4096);
    let has_entry_77 = |page: &&mut [u8]| {
        memchr::memmem::find(page, br#"zyzzyva","userId":"user-27"}},"processed"#).is_some()
    };
    pages.find(has_entry_77).unwrap().fill(0);
    site.write("data/throughline.db", file);

    let node = site.node().await;
    node.wait_for_stat("/head", HEAD).await;
    let mut missing: Vec<_> = (1..=HEAD).collect();
    for entry in node.pages("/events?limit=1000&after", "0").await {
        missing.retain(|seq| entry["seq"] != *seq);
    }
    assert!(
        [9, 77, 3003].iter().all(|seq| missing.contains(seq)) && missing.len() < 20,
        "{missing:?}"
    );
    // The record does not fall back to its earlier value.
    node.get("/records/order/1").await.problem(500, "damaged");
    node.get("/records/order").await.problem(500, "damaged");
}

async fn a_damaged_head_and_a_lost_table_do_not_stop_a_migration(site: Site) {
    restore(&site, 2);
    site.sqlite().execute("UPDATE events SET entry = '' WHERE seq = 4207", []).unwrap();
    for table in ["messages", "segments"] {
        crate::damage::zero_the_root_of(&site, table);
    }
    let node = site.node().await;
    assert_eq!(node.store(app("new")).await["seq"], 4208);
    let gap = json!({ "from": 4207, "to": 4207, "reason": "damaged" });
    assert_eq!(node.feed("after=4206").await.news().await.unwrap()["data"], gap);
    assert_eq!(node.pages("/events?subject=user-7&after", "0").await.len(), 84);
    assert_eq!(
        column(&node.logged("left out"), "/table"),
        json!(["messages", "events", "segments"])
    );
}

async fn damage_that_sqlite_does_not_notice_neither_stops_a_migration_nor_lists_a_deleted_record(
    site: Site,
) {
    restore(&site, 2);
    let file = site.sqlite();
    file.execute("UPDATE segments SET postings = zeroblob(length(postings))", []).unwrap();
    let sql = "UPDATE events SET entry = '{', record_deleted = true WHERE record_id = '2'";
    assert_eq!(file.execute(sql, []).unwrap(), 2);
    drop(file);

    let node = site.node().await;
    assert_eq!(node.pages("/events?subject=user-7&after", "0").await.len(), 84);
    let records = node.get("/records/order").await.expect(200);
    assert_eq!(column(items(&records["data"]), "/id"), json!(["1"]));
}

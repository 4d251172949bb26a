//! Export and import, and the stored formats.

use std::{fs, path::Path};

use mongodb::bson::{Document, RawDocumentBuf};
use serde_json::{Value, json};
use throughline::broker::{Destination, Message, Properties};

use crate::{
    records::order,
    support::{
        client::Client,
        events::*,
        node::Node,
        process::free_port,
        receiver::Receiver,
        site::{Kind, Site},
        until,
    },
};

crate::on_both_backends!(
    a_backup_moves_everything_to_the_other_back_end,
    a_backup_that_is_cut_short_never_leaves_a_store_that_serves,
    a_store_of_format_1_opens_whole,
    one_file_holds_all_streams,
    an_id_that_came_again_after_retention_and_an_old_receipt_do_no_harm,
);
crate::on_backend!(embedded:
    waiting_messages_move_too_and_a_new_log_id_tells_readers,
    a_trimmed_log_moves_with_its_gap_totals_and_records,
    a_backup_of_format_1_is_imported_whole,
);
crate::on_backend!(services: export_says_that_rabbitmq_holds_accepted_events, import_refuses_a_store_that_a_node_serves);

/// Everything that a reader can see of a store.
pub async fn everything(node: &Client) -> Value {
    let stats = node.stats().await;
    json!({
        "history": node.get("/events?after=0&limit=1000").await.text(),
        "search": column(&node.pages("/events?classification=critical&after", "0").await, "/seq"),
        "orders": node.get("/records/order").await.json,
        "audit": node.get("/audit?limit=1000").await.text(),
        "letters": node.get("/dead-letters").await.text(),
        "totals": [stats["totalProcessed"], stats["eventTypeDistribution"], stats["outboxLag"]],
    })
}

pub async fn log_id(node: &Client) -> String {
    node.feed("").await.hello["log"].as_str().unwrap().into()
}

/// Asserts that `node` shows `expected`, which was taken of the log `parent`, under a new log id.
pub async fn assert_is_branch(node: &Client, expected: &Value, parent: &str) {
    let log = log_id(node).await;
    assert_ne!(log, parent);
    let seen = everything(node).await.to_string().replace(&log, parent);
    assert_eq!(serde_json::from_str::<Value>(&seen).unwrap(), *expected);
}

async fn assert_branch_has_everything(branch: &Client, parent: &Client) {
    assert_is_branch(branch, &everything(parent).await, &log_id(parent).await).await;
}

pub async fn filled(site: &Site) -> Node {
    let node = site.node().await;
    node.store(apps(4200)).await;
    let exact = r#"{"source":"s","type":"log","timestamp":"2026-01-01T00:00:00.000000001Z","payload":{"body":1.50},"n":18446744073709551616}"#;
    node.store(format!("{}\n{exact}\nnot json\n", critical())).await;
    node.put("/records/order/1", order(1)).await.expect(200);
    node.wait_for_letters(1).await;
    node.wait_for_stat("/outboxLag", 0).await;
    for subscriber in ["audit", "notifications"] {
        node.wait_for_stat(&format!("/subscribers/{subscriber}/backlog"), 0).await;
    }
    until("the audit", async || node.pages("/audit?after", "0").await.len() == 1).await;
    node
}

pub async fn import(site: &Site, backup: &str, options: &[&str]) -> crate::support::site::Ran {
    site.run(&[&["import", &site.write("backup.jsonl", backup)], options].concat()).await
}

async fn a_backup_moves_everything_to_the_other_back_end(site: Site) {
    let old = filled(&site).await;
    let backup = site.run(&["export"]).await.expect(0, &["up to seq 4203"]).stdout;
    let target =
        Site::new(if site.kind == Kind::Embedded { Kind::Services } else { Kind::Embedded }).await;
    import(&target, &backup, &[]).await.expect(0, &["up to seq 4203"]);
    import(&target, &backup, &[]).await.expect(1, &["has data"]);

    let new = target.node().await;
    assert_branch_has_everything(&new, &old).await;
    assert_eq!(new.log().await, old.log().await);
    let mut reader = new
        .feed(&format!("after=4202&log={}", old.feed("").await.hello["log"].as_str().unwrap()))
        .await;
    assert_eq!(
        new.store(json!([old.log().await[7]["raw"], critical()])).await["seqs"],
        json!([8, 4204])
    );
    reader.read_whole(4202, 4204).await;
    assert_eq!(column(&new.wait_for_logged("notification", 1).await, "/seq"), json!([4204]));
}

async fn a_backup_that_is_cut_short_never_leaves_a_store_that_serves(site: Site) {
    let backup = fs::read_to_string(fixture(1, "backup.jsonl")).unwrap();
    import(&site, "{\"seq\":1}", &[]).await.expect(1, &["not a backup"]);
    import(&site, &backup.replacen("\"format\":1", "\"format\":99", 1), &[])
        .await
        .expect(1, &["format 99", "newer release"]);

    let lines: Vec<_> = backup.split_inclusive('\n').collect();
    let damaged = [
        lines[..lines.len() - 1].concat(),
        backup[..lines[..3].concat().len() + 10].into(),
        [&lines[..2], &lines[3..]].concat().concat(),
        [&lines[..lines.len() - 2], &lines[lines.len() - 1..]].concat().concat(),
    ];
    for backup in damaged {
        let target = Site::new(site.kind).await;
        import(&target, &backup, &[]).await.expect(1, &["will not serve"]);
        target.run(&[]).await.expect(78, &["import", "has not finished"]);
    }
}

async fn waiting_messages_move_too_and_a_new_log_id_tells_readers(mut site: Site) {
    let port = free_port();
    let config = Receiver::subscriber(port, "hook", "");
    let mut old = site.configure(&config).node().await;
    old.store(apps(2)).await;
    old.wait_for_stat("/subscribers/hook/backlog", 2).await;
    let old_log = old.feed("").await.hello["log"].take();
    old.stop().await;
    let (backend, waiting) = (site.backend().await, app("accepted, not yet stored"));
    let message = Message {
        destination: Destination::Work,
        properties: Properties::json(),
        body: waiting.to_string().into(),
    };
    backend.broker.publish(&[message]).await.unwrap();

    let (backup, mut target) =
        (site.run(&["export"]).await.stdout, Site::new(Kind::Services).await);
    import(target.configure(&config), &backup, &["--new-log-id"]).await.expect(0, &[]);
    let (receiver, new) = (Receiver::start_on(port), target.node().await);
    assert_eq!(new.wait_for_log(3).await[2]["raw"]["id"], waiting["id"]);
    let mut reader = new.feed(&format!("after=2&log={}", old_log.as_str().unwrap())).await;
    assert_eq!(reader.news().await.unwrap()["data"]["reason"], "unknown_cursor");
    assert_eq!(receiver.wait_for_taken("hook", 3).await, seqs(1..=3));
    assert!(receiver.calls("hook").iter().all(|call| call.json["log"] == reader.hello["log"]));
}

async fn a_trimmed_log_moves_with_its_gap_totals_and_records(mut site: Site) {
    site.configure("retention = { max_age = '5s', min_age = '5s' }");
    let old = filled(&site).await;
    old.store(app("last")).await;
    old.wait_for_stat("/outboxLag", 0).await;
    until("the trimming", async || old.get("/events").await.json["gap"]["to"] == 4203).await;
    let target = Site::new(Kind::Services).await;
    import(&target, &site.run(&["export"]).await.stdout, &[]).await.expect(0, &[]);
    let moved = target.node().await;
    assert_eq!(everything(&moved).await["orders"]["data"][0]["value"], order(1));
    assert_branch_has_everything(&moved, &old).await;

    let back = Site::embedded();
    import(&back, &target.run(&["export"]).await.stdout, &[]).await.expect(0, &[]);
    assert_branch_has_everything(&*back.node().await, &old).await;
}

async fn export_says_that_rabbitmq_holds_accepted_events(site: Site) {
    let backend = site.backend().await;
    assert!(!site.run(&["export"]).await.expect(0, &[]).stderr.contains("Warning"));
    let message = Message {
        destination: Destination::Work,
        properties: Properties::json(),
        body: app("a").to_string().into(),
    };
    backend.broker.publish(&[message]).await.unwrap();
    until("the count", async || backend.broker.depth("events.work").await.unwrap().messages == 1)
        .await;
    site.run(&["export"])
        .await
        .expect(0, &["RabbitMQ still holds accepted events that the log lacks"]);
}

async fn import_refuses_a_store_that_a_node_serves(site: Site) {
    let node = site.node().await;
    node.wait_for_logged("this node relays", 1).await;
    import(&site, &fs::read_to_string(fixture(1, "backup.jsonl")).unwrap(), &[])
        .await
        .expect(1, &["Stop every node"]);
}

pub fn fixture(format: u8, name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/format-{format}/{name}"))
}

/// The fixtures were written by a node of format 1, and are never written again.
async fn assert_is_the_fixture(site: &Site, is_imported: bool) {
    let node = site.node().await;
    let expected: Value =
        serde_json::from_slice(&fs::read(fixture(1, "expected.json")).unwrap()).unwrap();
    if is_imported {
        let history: Value = serde_json::from_str(expected["history"].as_str().unwrap()).unwrap();
        assert_is_branch(&node, &expected, history["log"].as_str().unwrap()).await;
    } else {
        assert_eq!(everything(&node).await, expected);
    }
    let log = node.log().await;
    assert_eq!(
        node.store(json!([log[0]["raw"], app("new")])).await["seqs"],
        json!([log[0]["seq"], log.last().unwrap()["seq"].as_u64().unwrap() + 1])
    );
}

async fn a_store_of_format_1_opens_whole(site: Site) {
    restore_format_1(&site).await;
    assert_is_the_fixture(&site, false).await;
}

pub async fn restore_format_1(site: &Site) {
    if site.kind == Kind::Embedded {
        fs::create_dir(site.path("data")).unwrap();
        site.sqlite()
            .execute_batch(&fs::read_to_string(fixture(1, "sqlite.sql")).unwrap())
            .unwrap();
    } else {
        // The commands that make each collection, with its indexes and its documents.
        let (database, bytes) = (site.mongo().await, fs::read(fixture(1, "mongodb.bson")).unwrap());
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let reply: Document = database
                .run_raw_command(RawDocumentBuf::from_reader(&mut rest).unwrap())
                .await
                .unwrap();
            assert!(!reply.contains_key("writeErrors"), "{reply}");
        }
    }
}

async fn a_backup_of_format_1_is_imported_whole(site: Site) {
    import(&site, &fs::read_to_string(fixture(1, "backup.jsonl")).unwrap(), &[])
        .await
        .expect(0, &[]);
    assert_is_the_fixture(&site, true).await;
}

async fn one_file_holds_all_streams(mut site: Site) {
    let node = site.configure("streams.logs = {}").node().await;
    node.store(apps(3)).await;
    node.stream("logs").store(apps(1500)).await;
    let file = site.run(&["export", "--stream", "all"]).await.expect(0, &["of logs"]).stdout;

    let mut target = Site::new(site.kind).await;
    import(&target, &file, &[]).await.expect(0, &["Imported logs", "Revoke and erase them again"]);
    let copy = target.configure("streams.logs = {}").node().await;
    assert_eq!(copy.log().await, node.log().await);
    let url = copy.url("");
    let tail = target.run(&["tail", "--no-follow", "--stream", "logs", "--url", &url]).await;
    let printed = tail.expect(0, &[]).stdout;
    let printed: Vec<Value> = printed.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(printed, node.stream("logs").log().await);

    let first_stream = &file[..file.rfind("{\"header\"").unwrap()];
    import(&Site::embedded(), first_stream, &[]).await.expect(1, &["lacks the streams logs"]);
}

async fn an_id_that_came_again_after_retention_and_an_old_receipt_do_no_harm(site: Site) {
    let (old, events) = (site.node().await, apps(3));
    old.put("/subscribers/w", json!({ "handler": "pull", "filter": {} })).await.expect(201);
    old.store(&events).await;
    let id = |place: usize| events[place]["id"].as_str().unwrap();
    let export = site.run(&["export"]).await.stdout.replace(id(2), id(0));
    let receipt = old.post("/subscribers/w/pull", "").await.expect(200)["receipt"].take();

    let target = Site::new(site.kind).await;
    import(&target, &export, &[]).await.expect(0, &["up to seq 3"]);
    let new = target.node().await;
    assert_eq!(column(&new.log().await, "/raw/payload"), column(items(&events), "/payload"));
    assert_eq!(new.get(&format!("/events/{}", id(0))).await.expect(200)["seq"], 3);
    assert_eq!(items(&new.post("/subscribers/w/pull", "").await.expect(200)["data"]).len(), 3);
    new.post("/subscribers/w/ack", json!({ "receipt": receipt })).await.problem(409, "receipt");
}

//! What retention must not take, and what must not stop it.

use std::{process::Stdio, time::Duration};

use futures_util::{StreamExt, future::join_all};
use serde_json::{Value, json};
use throughline::storage::log::{Appender, Batch};

use crate::{
    records::order,
    support::{
        events::*,
        node::Node,
        site::{Site, alone},
        until,
    },
};

crate::on_both_backends!(
    an_entry_from_a_clock_that_was_ahead_does_not_stop_max_age,
    the_audit_takes_only_record_changes_and_it_and_the_letters_can_expire,
);
crate::on_backend!(services: an_entry_is_kept_while_its_delivery_can_come_again);
crate::on_backend!(embedded: retention_goes_on_while_the_worker_cannot_append, a_trimmed_file_gives_its_space_back_and_keeps_its_records, an_export_that_is_not_read_does_not_grow_the_write_ahead_log);

const QUICK: &str = "retention = { max_age = '5s', min_age = '5s' }";

async fn trimmed(node: &Node) -> Value {
    node.get("/events?after=0&limit=1").await.json["gap"]["to"].take()
}

/// The test plays a node that has stored an event, and whose ack then never arrives.
async fn an_entry_is_kept_while_its_delivery_can_come_again(mut site: Site) {
    let (backend, channel, event) = (site.backend().await, site.amqp().await, app("unacked"));
    let (body, key) = (event.to_string(), "events.a".into());
    let sent = channel.basic_publish(
        "events".into(),
        key,
        Default::default(),
        body.as_bytes(),
        Default::default(),
    );
    sent.await.unwrap().await.unwrap();
    channel.basic_qos(1, Default::default()).await.unwrap();
    let consume = channel.basic_consume(
        "events.work".into(),
        "".into(),
        Default::default(),
        Default::default(),
    );
    let mut consumer = consume.await.unwrap();
    consumer.next().await.unwrap().unwrap();
    crate::contract::append(&backend, std::slice::from_ref(&event)).await;

    let node = site.configure(&format!("{QUICK}\nworker.competing = true")).node().await;
    node.store(apps(2)).await;
    // Time enough for retention to have taken it. Nothing tells that it has decided not to.
    tokio::time::sleep(Duration::from_secs(9)).await;
    assert_eq!(trimmed(&node).await, Value::Null);

    channel.close(200, "".into()).await.unwrap();
    until("the trimming", async || trimmed(&node).await == 2).await;
    assert_eq!(node.metric("throughline_events_duplicate_total").await, Some(1.0));
    assert_eq!(node.stats().await["head"], 3);
}

/// As on a full disk, where only retention can give the worker room.
async fn retention_goes_on_while_the_worker_cannot_append(mut site: Site) {
    let node = site.configure(QUICK).node().await;
    node.store(apps(9)).await;
    node.store(app("last")).await;
    let (make_room, new) = (site.fail_appends(), app("new"));
    until("all but the last entry to be trimmed", async || {
        node.post("/events", &new).await.problem(503, "repeat");
        trimmed(&node).await == 9
    })
    .await;
    assert!(node.logged("senders are refused")[0]["cause"].as_str().unwrap().contains("too big"));
    make_room();
    assert_eq!(node.store(new).await["seq"], 11);
    until("the node to be ready", async || node.is_ready().await).await;
}

async fn a_trimmed_file_gives_its_space_back_and_keeps_its_records(mut site: Site) {
    let (mut node, mut random) = (site.node().await, fastrand::Rng::with_seed(1));
    for n in 0..12 {
        let noise: String = (0..900_000).map(|_| random.alphanumeric()).collect();
        node.store(with(app("a"), "noise", noise)).await;
        node.put(&format!("/records/order/{n}"), order(1)).await.expect(200);
    }
    node.stop().await;
    let file = site.path("data/throughline.db");
    assert!(file.metadata().unwrap().len() > 7 << 20);

    site.configure(QUICK);
    node.revive().await;
    until("the file to shrink", async || file.metadata().unwrap().len() < 2 << 20).await;
    assert_eq!(items(&node.get("/records/order").await.expect(200)["data"]).len(), 12);
}

async fn an_entry_from_a_clock_that_was_ahead_does_not_stop_max_age(mut site: Site) {
    let backend = site.backend().await;
    let drafts = (0..20).map(|index| {
        let mut draft = crate::contract::draft(app("a"));
        if index == 0 || (5..12).contains(&index) {
            draft.entry.processed.enriched_at += Duration::from_hours(24 * 365);
        }
        draft
    });
    let appender = Appender::new(backend.store.clone(), backend.tail.clone());
    appender.append(&mut Batch::new(drafts)).await.unwrap();
    backend.store.close().await;
    let node = site.configure(QUICK).node().await;
    until("the trimming", async || trimmed(&node).await == 19).await;
}

async fn the_audit_takes_only_record_changes_and_it_and_the_letters_can_expire(mut site: Site) {
    let ages =
        |age| format!("retention = {{ audit_max_age = '{age}', dead_letters_max_age = '{age}' }}");
    let mut node = site.configure(&ages("1h")).node().await;
    node.store(json!([critical(), "no event"])).await;
    node.put("/records/order/1", order(1)).await.expect(200);
    let audit = async |node: &Node| column(&node.pages("/audit?after", "0").await, "/seq");
    until("the audit", async || audit(&node).await == json!([2])).await;
    node.wait_for_letters(1).await;
    node.restart().await;
    assert_eq!(
        (audit(&node).await, node.stats().await["failedCount"].take()),
        (json!([2]), json!(1))
    );

    site.configure(&ages("1s"));
    node.restart().await;
    until("the audit to expire", async || audit(&node).await == json!([])).await;
    node.wait_for_stat("/failedCount", 0).await;
    assert_eq!(node.log().await.len(), 2);
}

fn megabyte() -> Value {
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(100_000).collect();
    (0..10).map(|_| with(without(app("a"), "id"), "padding", noise.clone())).collect()
}

async fn an_export_that_is_not_read_does_not_grow_the_write_ahead_log(site: Site) {
    use tokio::io::AsyncReadExt;
    let node = site.node().await;
    for _ in 0..5 {
        node.store(megabyte()).await;
    }
    let mut export = tokio::process::Command::from(site.command());
    let mut export =
        export.arg("export").stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let (mut pipe, mut backup) = (export.stdout.take().unwrap(), vec![0]);
    pipe.read_exact(&mut backup).await.unwrap();

    // Compressed, that is 45 MB.
    for _ in 0..60 {
        node.store(megabyte()).await;
    }
    let log_bytes = site.path("data/throughline.db-wal").metadata().unwrap().len();
    assert!(log_bytes < 25 << 20, "{log_bytes}");

    pipe.read_to_end(&mut backup).await.unwrap();
    assert!(export.wait().await.unwrap().success());
    let target = Site::embedded();
    target
        .run(&["import", &target.write("backup.jsonl", backup)])
        .await
        .expect(0, &["up to seq 50."]);
}

/// On a real file system of that size, which takes a namespace in which it can be mounted.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "part of the soak: see docs/testing.md"]
async fn soak_retention_frees_a_disk_that_a_burst_has_filled() {
    let _alone = alone().await;
    for (megabytes, padding) in [(60, 100), (60, 2000), (300, 2000)] {
        let mut site = Site::embedded();
        site.configure("retention = { max_bytes = '20MB', min_age = '10s' }");
        let mount = format!("mkdir data && mount -t tmpfs -o size={megabytes}m tmpfs data");
        let (inner, mut command) =
            (site.command_after(&mount), std::process::Command::new("unshare"));
        command
            .args(["--map-root-user", "--mount"])
            .arg(inner.get_program())
            .args(inner.get_args());
        command.envs(&site.environment).current_dir(site.path(""));
        let node = Node::start(command, &site).await;

        // Random text is hardly compressed, so the disk fills.
        let noise =
            || String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(padding));
        let event = |n| with(with(app("a"), "id", format!("BATCH-{n}")), "padding", noise());
        let count = 1_000_000 / event(0).to_string().len();
        // The disk must be full before `min_age` has passed, so a batch has to be quick to make.
        let template = Value::from_iter((0..count).map(event)).to_string();
        let batch = || template.replace("BATCH-", &format!("{}-", fastrand::u64(..)));
        let (mut bursts, mut accepted) = (0, 0);
        // More than the disk holds, in at least two bursts.
        while bursts < 2 || accepted * (30 + padding * 3 / 4) < megabytes << 20 {
            bursts += 1;
            let mut refused = Vec::new();
            until("a refusal", async || {
                let bodies = Vec::from_iter((0..8).map(|_| batch()));
                let replies = join_all(bodies.iter().map(|body| node.post("/events", body))).await;
                assert!(replies.iter().all(|reply| [202, 503].contains(&reply.status)));
                let sent = bodies.into_iter().zip(replies);
                refused.extend(sent.filter(|(_, reply)| reply.status != 202).map(|(body, _)| body));
                accepted += 8 * count;
                !refused.is_empty()
            })
            .await;
            // Later, retention may have made room before anyone looks.
            if bursts == 1 {
                node.wait_until_down("store", "nearly full").await;
            }
            // A part of a refused request may be stored, so it is sent again, as a sender would.
            for body in refused {
                until("room", async || node.post("/events", &body).await.status == 202).await;
            }
            assert_eq!(node.stats().await["head"], accepted);
            until("readiness", async || node.is_ready().await).await;
        }
        until("the trimming", async || !trimmed(&node).await.is_null()).await;
        until("a batch", async || node.post("/events", &batch()).await.status == 202).await;
        assert!(!node.output().contains("disk is full"));
        println!("{megabytes} MB: {accepted} events were accepted and stored");
    }
}

//! A bucket that is down, missing or closed to the node.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::{hurry, successor, wait_for_backup};
use crate::support::{
    client::Reply,
    events::*,
    node::Node,
    process::Signal,
    proxy::Proxy,
    services::{Minio, SECRET_KEY},
    site::{Kind, Site},
    until,
};

crate::on_both_backends!(
    an_outage_stops_only_a_synchronous_node,
    a_restore_that_is_killed_begins_again
);
crate::on_backend!(embedded:
    an_empty_node_names_why_it_cannot_read_the_bucket,
    a_bad_url_is_refused_and_never_repeated,
    a_synchronous_node_whose_commit_hangs_is_not_ready,
    a_restore_waits_out_an_outage,
);

async fn an_outage_stops_only_a_synchronous_node(mut site: Site) {
    let minio = Minio::start().await;
    let proxy = Proxy::to(minio.port).await;
    minio.attach(hurry(&mut site), "p", proxy.port);
    let mut node = site.node().await;
    wait_for_backup(&node).await;
    proxy.cut();
    node.store(apps(5)).await;
    until("the error", async || node.stats().await["backup"]["error"].is_string()).await;
    assert!(node.stats().await["backup"]["lagSeconds"].as_f64() > Some(0.0));
    assert_eq!(node.metric("throughline_backup_failing").await, Some(1.0));
    node.restart().await;
    node.store(apps(5)).await;
    proxy.restore();
    assert_eq!(wait_for_backup(&node).await, 12);
    node.stop().await;

    let node = site.set("THROUGHLINE__BACKUP__SYNCHRONOUS", true).node().await;
    node.post("/events", app("kept")).await.expect(202);
    proxy.cut();
    node.post("/events", app("in doubt")).await.problem(503, "backup");
    node.wait_until_down("backup", "cannot reach").await;
    proxy.restore();
    until("the node to be ready", async || node.is_ready().await).await;
    node.post("/events", app("kept")).await.expect(202);
}

async fn a_synchronous_node_whose_commit_hangs_is_not_ready(mut site: Site) {
    let minio = Minio::start().await;
    let proxy = Proxy::to(minio.port).await;
    minio.attach(site.set("THROUGHLINE__BACKUP__SYNCHRONOUS", true), "p", proxy.port);
    let node = site.node().await;
    wait_for_backup(&node).await;
    proxy.hold_next(b"/commits/");
    node.post("/events", app("in doubt")).await.problem(503, "lacks it so far");
    node.wait_until_down("backup", "no commit").await;
    proxy.let_go();
    until("the node to be ready", async || node.is_ready().await).await;
}

async fn a_restore_waits_out_an_outage(mut site: Site) {
    let minio = Minio::start().await;
    let proxy = Proxy::to(minio.port).await;
    minio.attach(hurry(&mut site), "p", proxy.port);
    let mut old = site.node().await;
    old.store(apps(5)).await;
    old.stop().await;

    proxy.hold_next(b"/entries/0");
    let next = successor(&site, Kind::Embedded).await;
    let mut new = Node::spawn(next.command(), &next);
    until("the restore to be held", async || proxy.is_holding()).await;
    proxy.cut();
    // This outlasts the client's own retries, and a renewal of the lease.
    sleep(Duration::from_secs(3)).await;
    proxy.restore();
    new.wait_until_ready().await;
    assert_eq!(wait_for_backup(&new).await, 6);
}

async fn an_empty_node_names_why_it_cannot_read_the_bucket(mut site: Site) {
    let minio = Minio::start().await;
    site.set("THROUGHLINE__LIFECYCLE__START_WAIT", "0s");
    let faults = [
        ("AWS_SECRET_ACCESS_KEY", "a-wrong-secret", "the credentials are refused"),
        ("AWS_ACCESS_KEY_ID", "a-wrong-key-id", "the credentials are refused"),
        ("BACKUP_URL", "s3://no-such-bucket/p", "the bucket does not exist"),
        ("BACKUP_URL", "file:///no/such/folder", "/no/such does not exist"),
    ];
    for (name, value, told) in faults {
        minio.attach(&mut site, "p", minio.port);
        let mut node = Node::spawn(site.set(name, value).command(), &site);
        assert_eq!(node.exit_code().await, Some(1));
        let output = node.output();
        assert!(output.contains(told), "{output}");
        assert!(!output.contains("a-wrong") && !output.contains(SECRET_KEY), "{output}");
    }
    minio.attach(&mut site, "p", minio.port);
    minio.server.kill();
    site.run(&["restore"]).await.expect(1, &["cannot reach"]);
}

async fn a_bad_url_is_refused_and_never_repeated(mut site: Site) {
    for url in
        ["s3://id:hunter2@bucket/p", "https://hunter2.example/p", "hunter2", "file://hunter2/p"]
    {
        let ran = site.set("BACKUP_URL", url).run(&["check"]).await.expect(78, &["BACKUP_URL"]);
        assert!(!ran.stderr.contains("hunter2"), "{ran:?}");
    }
}

async fn a_restore_that_is_killed_begins_again(mut site: Site) {
    let minio = Minio::start().await;
    let proxy = Proxy::to(minio.port).await;
    minio.attach(hurry(&mut site), "p", proxy.port);
    let mut old = site.node().await;
    for _ in 0..2 {
        old.store(apps(5000)).await;
        old.restart().await;
    }
    let log = old.log().await;
    old.stop().await;

    // The first file has been stored in part when the request for the second is held.
    proxy.hold_next(b"entries/00000000000000005001-");
    let next = successor(&site, site.kind).await;
    let mut new = Node::spawn(next.command(), &next);
    until("the restore to be held", async || proxy.is_holding()).await;
    let status =
        async |path| Reply::try_of(new.request(reqwest::Method::GET, path)).await.unwrap().status;
    assert_eq!([status("/healthz").await, status("/readyz").await], [200, 503]);
    until("a part of the log", async || match site.kind {
        Kind::Embedded => !next.blocks().is_empty(),
        Kind::Services => {
            let events = next.mongo().await.collection::<mongodb::bson::Document>("events");
            events.estimated_document_count().await.unwrap() > 0
        }
    })
    .await;
    new.end(Signal::KILL).await;
    proxy.let_go();
    new.revive().await;
    assert_eq!(json!(new.log().await), json!(log));
    wait_for_backup(&new).await;
}

//! A backup has one owner.

use std::{fs, process::Command};

use serde_json::json;

use super::{files_in, successor, to_folder, wait_for_backup, warehouse};
use crate::support::{
    events::*,
    node::Node,
    process::Signal,
    site::{Kind, Site},
    until,
};

crate::on_both_backends!(a_second_node_is_refused_and_an_owner_that_wakes_overwrites_nothing);
crate::on_backend!(embedded:
    an_older_copy_of_the_disk_is_refused,
    an_owner_that_has_slept_through_all_kept_claims_deletes_nothing,
);
crate::on_backend!(services: any_node_of_the_store_carries_on_and_answers_synchronously);

async fn a_second_node_is_refused_and_an_owner_that_wakes_overwrites_nothing(mut site: Site) {
    let folder = to_folder(&mut site);
    // The owner must renew its lease in time, even on a busy machine.
    site.set("THROUGHLINE__BACKUP__LEASE", "12s");
    let mut old = site.node().await;
    wait_for_backup(&old).await;
    let next = successor(&site, Kind::Embedded).await;
    let mut second = Node::spawn(next.command(), &next);
    assert_eq!(second.exit_code().await, Some(78));
    assert!(second.output().contains("another node is alive"), "{}", second.output());

    old.process.signal(Signal::STOP);
    second.revive().await;
    second.store(apps(2)).await;
    let log = second.log().await;
    second.stop().await;
    let before = files_in(&folder);
    old.process.signal(Signal::CONT);
    assert_eq!(old.exit_code().await, Some(78));
    old.respawn();
    assert_eq!(old.exit_code().await, Some(78));
    assert_eq!((files_in(&folder), warehouse(&folder.join("main"))), (before, log));
}

async fn an_owner_that_has_slept_through_all_kept_claims_deletes_nothing(mut site: Site) {
    let folder = to_folder(&mut site);
    let old = site.node().await;
    wait_for_backup(&old).await;
    old.process.signal(Signal::STOP);
    let next = successor(&site, Kind::Embedded).await;
    let mut second = next.node().await;
    second.store(apps(2)).await;
    second.stop().await;

    // A hundred later claims would have left only the last checkpoint and the commit after it.
    let mut commits = files_in(&folder.join("main/commits"));
    let far_ahead = folder.join("main/commits").join(format!("{:020}", 1_000_000));
    fs::rename(commits.pop().unwrap(), far_ahead).unwrap();
    commits.into_iter().for_each(|commit| fs::remove_file(commit).unwrap());
    let entries = files_in(&folder.join("main/entries"));
    old.process.signal(Signal::CONT);
    old.post("/erasures", json!({ "filter": { "q": "marker" } })).await.expect(202);
    until("the error", async || old.stats().await["backup"]["error"].is_string()).await;
    assert_eq!(files_in(&folder.join("main/entries")), entries);
}

async fn an_older_copy_of_the_disk_is_refused(mut site: Site) {
    to_folder(&mut site);
    let mut node = site.node().await;
    wait_for_backup(&node).await;
    node.stop().await;
    let copy = successor(&site, Kind::Embedded).await;
    assert!(
        Command::new("cp")
            .arg("-r")
            .args([site.path("data"), copy.path("data")])
            .status()
            .unwrap()
            .success()
    );
    node.revive().await;
    wait_for_backup(&node).await;
    copy.run(&[]).await.expect(78, &["the backup at file://"]);
    node.stop().await;
    copy.run(&[]).await.expect(78, &["is newer than this store"]);
    assert!(fs::exists(copy.path("data/throughline.db")).unwrap());
}

async fn any_node_of_the_store_carries_on_and_answers_synchronously(mut site: Site) {
    to_folder(site.set("THROUGHLINE__BACKUP__SYNCHRONOUS", true));
    let mut first = site.node().await;
    wait_for_backup(&first).await;
    let mut second = site.node().await;
    second.post("/events", apps(2)).await.expect(202);
    second.wait_for_stat("/backup/through", 3).await;
    first.stop().await;
    second.put("/subscribers/w", json!({ "handler": "pull", "filter": {} })).await.expect(201);
    second.post("/subscribers/w/seek", json!({ "after": 1 })).await.expect(204);
    second.post("/events", format!("{}\n{}\nnot json", app("a"), app("b"))).await.expect(202);
    second.end(Signal::KILL).await;

    let next = successor(&site, Kind::Embedded).await;
    next.run(&["restore"]).await.expect(0, &["up to seq 5"]);
    let node = next.node().await;
    assert_eq!(node.get("/subscribers/w").await.json["cursor"], 1);
    assert_eq!(node.stats().await["failedCount"], 1);
}

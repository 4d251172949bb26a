//! The continuous backup, on a folder and on MinIO.

mod branches;
mod damage;
mod forgetting;
mod outages;
mod owners;

use std::{fs, path::PathBuf};

use serde_json::{Value, json};

use crate::{
    backup::{assert_is_branch, everything, filled, fixture, log_id},
    support::{
        client::Client,
        events::*,
        process::{Signal, free_port},
        services::Minio,
        site::{Kind, Site},
        until,
    },
};

crate::on_both_backends!(
    a_node_that_is_killed_comes_back_from_minio_on_an_empty_store,
    the_fixture_is_restored_whole,
    a_synchronous_backup_has_the_events_that_were_parked,
);
crate::on_backend!(embedded: every_stream_is_restored_and_entries_has_each_entry_once);

/// Has the site back up often, and be replaced soon.
pub fn hurry(site: &mut Site) -> &mut Site {
    site.set("THROUGHLINE__BACKUP__INTERVAL", "200ms").set("THROUGHLINE__BACKUP__LEASE", "4s")
}

/// Has the site back up to a folder, which is returned.
fn to_folder(site: &mut Site) -> PathBuf {
    let folder = site.path("bucket");
    hurry(site).set("BACKUP_URL", format!("file://{}", folder.display()));
    folder
}

/// Makes an empty site that has the same backup and the same configuration file as `site`.
pub async fn successor(site: &Site, kind: Kind) -> Site {
    let mut next = Site::new(kind).await;
    let is_shared =
        |name: &str| name.contains("BACKUP") || name.starts_with("AWS_") || name == "API_KEY";
    let shared = site.environment.iter().filter(|(name, _)| is_shared(name));
    next.environment.extend(shared.map(|(name, value)| (name.clone(), value.clone())));
    next.set("PORT", free_port())
        .configure(&fs::read_to_string(site.path("throughline.toml")).unwrap());
    next
}

fn other(kind: Kind) -> Kind {
    if kind == Kind::Embedded { Kind::Services } else { Kind::Embedded }
}

/// Waits until the backup has all that has happened so far, by way of one more entry.
async fn wait_for_backup(node: &Client) -> u64 {
    let head = node.store(json!([app("marker")])).await["seqs"][0].as_u64().unwrap();
    until("the backup", async || node.stats().await["backup"]["through"].as_u64() >= Some(head))
        .await;
    head
}

fn files_in(folder: &std::path::Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for child in folder.read_dir().into_iter().flatten().map(|child| child.unwrap().path()) {
        files.extend(if child.is_dir() { files_in(&child) } else { vec![child] });
    }
    files.sort();
    files
}

fn warehouse(stream: &std::path::Path) -> Vec<Value> {
    let text = |file| zstd::decode_all(&*fs::read(file).unwrap()).unwrap();
    let text =
        String::from_utf8(files_in(&stream.join("entries")).into_iter().flat_map(text).collect());
    text.unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

async fn a_node_that_is_killed_comes_back_from_minio_on_an_empty_store(mut site: Site) {
    let minio = Minio::start().await;
    minio.attach(hurry(site.set("API_KEY", "a-key-of-the-operator")), "a/b", minio.port);
    let mut old = filled(&site).await;
    let (kept, _) = old.new_key(json!({ "name": "kept", "scopes": ["read"] })).await;
    let (revoked, path) = old.new_key(json!({ "name": "revoked", "scopes": ["read"] })).await;
    wait_for_backup(&old).await;
    old.delete(&path).await.expect(204);
    old.put("/subscribers/w", json!({ "handler": "pull", "filter": {}, "after": 4200 }))
        .await
        .expect(201);
    // A round that began before these changes may still take the first of the two entries.
    wait_for_backup(&old).await;
    let head = wait_for_backup(&old).await;
    let stats = old.wait_for_stat("/outboxLag", 0).await;
    assert_eq!(stats["backup"], json!({ "through": head, "lagSeconds": 0.0, "error": null }));
    assert_eq!(old.metric("throughline_backup_through").await, Some(head as f64));
    let (expected, log) = (everything(&old).await, log_id(&old).await);
    site.run(&["backup", "verify"]).await.expect(0, &[]);
    old.end(Signal::KILL).await;

    let next = successor(&site, other(site.kind)).await;
    let new = next.node().await;
    new.wait_for_stat("/outboxLag", 0).await;
    assert_is_branch(&new, &expected, &log).await;
    new.with_key(kept.key.as_deref()).get("/events").await.expect(200);
    assert_eq!(new.with_key(revoked.key.as_deref()).get("/events").await.status, 401);
    let pulled = new.post("/subscribers/w/pull", "").await.expect(200);
    assert_eq!(column(items(&pulled["data"]), "/seq"), seqs(4201..=head));
    let resent = new.log().await[7]["raw"].clone();
    assert_eq!(new.store(json!([resent, app("new")])).await["seqs"], json!([8, head + 1]));
}

async fn a_synchronous_backup_has_the_events_that_were_parked(mut site: Site) {
    to_folder(site.set("THROUGHLINE__BACKUP__SYNCHRONOUS", true));
    let (mut node, events) = (site.node().await, apps(3000));
    node.store(&events).await;
    let conflicts =
        items(&events).iter().map(|event| with(event.clone(), "source", json!("other")));
    node.post("/events", Value::from_iter(conflicts)).await.expect(202);
    node.end(Signal::KILL).await;

    let next = successor(&site, Kind::Embedded).await;
    next.run(&["restore"]).await.expect(0, &["up to seq 3000"]);
    next.node().await.wait_for_stat("/failedCount", 3000).await;
}

async fn every_stream_is_restored_and_entries_has_each_entry_once(mut site: Site) {
    let folder = to_folder(site.configure("streams.logs = {}"));
    let mut node = site.node().await;
    // Each stop ends a file, so the small files are merged on the way.
    for _ in 0..18 {
        node.store(apps(3)).await;
        node.restart().await;
    }
    node.stream("logs").store(apps(5)).await;
    let logs = [node.log().await, node.stream("logs").log().await];
    node.stop().await;
    assert_eq!(["main", "logs"].map(|name| warehouse(&folder.join(name))), logs);
    assert!(files_in(&folder.join("main/entries")).len() < 16);

    let (next, before) = (successor(&site, Kind::Services).await, files_in(&folder));
    next.run(&["restore"]).await.expect(0, &["Restored logs", "Restored main"]);
    next.run(&["restore"]).await.expect(1, &["has data"]);
    assert_eq!(files_in(&folder), before);
    let node = next.node().await;
    assert_eq!([node.log().await, node.stream("logs").log().await], logs);
    wait_for_backup(&node).await;
}

/// The node that wrote the fixture was killed, so the fixture has commits after its checkpoint.
async fn the_fixture_is_restored_whole(mut site: Site) {
    site.set("BACKUP_URL", format!("file://{}", fixture(3, "bucket").display()));
    site.run(&["backup", "verify"]).await.expect(0, &[]);
    site.run(&["restore"]).await.expect(0, &[]);
    site.environment.remove("BACKUP_URL");
    let node = site.node().await;
    let expected: Value = fs::read_to_string(fixture(3, "bucket.json")).unwrap().parse().unwrap();
    assert_eq!(json!(node.log().await), expected["log"]);
    assert_eq!(node.get("/dead-letters").await.json, expected["letters"]);
    assert_eq!(node.get("/subscribers/worker").await.json["cursor"], expected["cursor"]);
}

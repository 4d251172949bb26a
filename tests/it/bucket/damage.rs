//! Objects that are missing, cut short or altered, and damage to the store that is backed up.

use std::{fs, time::Duration};

use serde_json::json;
use tokio::time::timeout;

use super::{files_in, hurry, successor, to_folder, wait_for_backup, warehouse};
use crate::{
    erasure::erase,
    support::{
        events::*,
        process::Signal,
        proxy::Proxy,
        services::Minio,
        site::{Kind, Site},
        until,
    },
};

crate::on_backend!(embedded:
    damage_is_named_and_the_rest_can_be_restored,
    an_object_that_the_owner_replaces_during_a_restore_is_not_skipped,
    entries_that_only_commits_have_outlast_their_loss_in_the_store,
    a_store_that_has_lost_entries_at_its_end_does_not_write_to_the_backup,
    commits_go_on_after_a_start_while_damage_to_the_store_prevents_a_checkpoint,
);

async fn damage_is_named_and_the_rest_can_be_restored(mut site: Site) {
    let folder = to_folder(&mut site);
    let mut node = site.node().await;
    for _ in 0..2 {
        node.store(apps(10)).await;
        node.restart().await;
    }
    node.store(apps(10)).await;
    node.stop().await;

    let (files, commits) =
        (files_in(&folder.join("main/entries")), files_in(&folder.join("main/commits")));
    let checkpoint = &commits[commits.len() - 2];
    for object in [&files[1], checkpoint] {
        let (name, whole) =
            (object.file_name().unwrap().to_str().unwrap(), fs::read(object).unwrap());
        let mut altered = whole.clone();
        altered[whole.len() / 2] ^= 1;
        for damaged in [Some(&whole[..whole.len() - 1]), Some(&altered), None] {
            damaged
                .map_or_else(|| fs::remove_file(object), |bytes| fs::write(object, bytes))
                .unwrap();
            site.run(&["backup", "verify"]).await.expect(1, &[name]);
            let next = successor(&site, Kind::Embedded).await;
            next.run(&["restore"]).await.expect(1, &[name, "--skip-damaged"]);
        }

        let mut next = successor(&site, Kind::Embedded).await;
        next.run(&["restore"]).await.expect(1, &[name]);
        next.run(&["restore", "--skip-damaged"]).await.expect(0, &[name, "up to seq 30"]);
        next.run(&[]).await.expect(78, &["new prefix"]);
        next.environment.remove("BACKUP_URL");
        let restored = next.node().await;
        let mut reader = restored.feed("after=0").await;
        reader.read_whole(0, 10).await;
        if object == checkpoint {
            reader.read_whole(10, 30).await;
        } else {
            let gap = json!({ "from": 11, "to": 20, "reason": "damaged" });
            assert_eq!(reader.news().await.unwrap()["data"], gap);
            reader.read_whole(20, 30).await;
        }
        fs::write(object, whole).unwrap();
    }

    // The owner still has the entries, and writes them again.
    fs::remove_file(&files[1]).unwrap();
    node.revive().await;
    wait_for_backup(&node).await;
    node.stop().await;
    assert!(site.run(&["backup", "verify"]).await.expect(0, &[]).stdout.contains("up to seq 31"));
}

async fn an_object_that_the_owner_replaces_during_a_restore_is_not_skipped(mut site: Site) {
    let minio = Minio::start().await;
    minio.attach(hurry(&mut site), "p", minio.port);
    let mut node = site.node().await;
    node.store(about(["ann", "bob"])).await;
    node.restart().await;

    let (proxy, mut drill) = (Proxy::to(minio.port).await, Site::embedded());
    minio.attach(&mut drill, "p", proxy.port);
    proxy.hold_next(b"/entries/0");
    let replace = async {
        until("the restore to be held", async || proxy.is_holding()).await;
        assert_eq!(erase(&node, json!({ "q": "ann" })).await, 1);
        proxy.let_go();
    };
    let (ran, ()) = tokio::join!(drill.run(&["restore", "--skip-damaged"]), replace);
    ran.expect(1, &["has replaced an object", "intact"]);
    drill.run(&["restore"]).await.expect(0, &["Restored main"]);
}

async fn commits_go_on_after_a_start_while_damage_to_the_store_prevents_a_checkpoint(
    mut site: Site,
) {
    to_folder(site.set("API_KEY", "a-key-of-the-operator"));
    let mut node = site.node().await;
    let (revoked, path) = node.new_key(json!({ "name": "revoked", "scopes": ["read"] })).await;
    node.post("/events", format!("{}\nnot json", app("a"))).await.expect(202);
    let letters = node.wait_for_letters(1).await;
    node.stop().await;

    // The backup is off while the key is revoked, so only a comparison at the next start shows that.
    let url = site.environment.remove("BACKUP_URL").unwrap();
    let mut node = site.node().await;
    node.delete(&path).await.expect(204);
    node.stop().await;
    site.sqlite().execute("UPDATE dead_letters SET headers = 'not json'", []).unwrap();
    site.environment.insert("BACKUP_URL".into(), url);
    let mut node = site.set("THROUGHLINE__BACKUP__SYNCHRONOUS", true).node().await;
    until("the warning", async || {
        node.stats().await["backup"]["error"].to_string().contains("writes no checkpoint")
    })
    .await;
    // A discard waits for a checkpoint, which must not cost the backup its good copy.
    let discard = node.delete("/dead-letters?reason=id_conflict");
    assert!(timeout(Duration::from_secs(2), discard).await.is_err());
    let head = wait_for_backup(&node).await;
    node.end(Signal::KILL).await;

    let next = successor(&site, Kind::Embedded).await;
    let restored = next.node().await;
    assert_eq!(restored.stats().await["head"], head);
    assert_eq!(restored.wait_for_letters(1).await, letters);
    assert_eq!(restored.with_key(revoked.key.as_deref()).get("/events").await.status, 401);
}

async fn entries_that_only_commits_have_outlast_their_loss_in_the_store(mut site: Site) {
    let folder = to_folder(&mut site);
    let mut node = site.node().await;
    wait_for_backup(&node).await;
    node.store(apps(3)).await;
    wait_for_backup(&node).await;
    let log = node.log().await;
    node.end(Signal::KILL).await;
    site.delete_entries(2..=4).await;
    node.revive().await;
    node.stop().await;
    assert_eq!(warehouse(&folder.join("main")), log);
}

async fn a_store_that_has_lost_entries_at_its_end_does_not_write_to_the_backup(mut site: Site) {
    to_folder(&mut site);
    let mut node = site.node().await;
    wait_for_backup(&node).await;
    wait_for_backup(&node).await;
    node.end(Signal::KILL).await;
    site.delete_entries(2..=2).await;
    // Nothing in the store itself shows that the log was longer.
    site.sqlite().execute("DELETE FROM state WHERE key IN ('relayed', 'totals')", []).unwrap();
    node.respawn();
    assert_eq!(node.exit_code().await, Some(78));
    assert!(node.output().contains("reaches to seq 2"), "{}", node.output());
}

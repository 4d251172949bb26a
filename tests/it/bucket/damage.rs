//! Objects that are missing, cut short or altered.

use std::fs;

use serde_json::json;

use super::{files_in, successor, to_folder, wait_for_backup};
use crate::support::{
    events::*,
    site::{Kind, Site},
};

crate::on_backend!(embedded: damage_is_named_and_the_rest_can_be_restored);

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

//! The backup forgets what erasure and retention take from the log.

use serde_json::json;

use super::{hurry, successor, to_folder, wait_for_backup, warehouse};
use crate::{
    erasure::erase,
    records::order,
    support::{
        events::*,
        process::Signal,
        services::Minio,
        site::{Kind, Site},
        until,
    },
};

crate::on_both_backends!(
    an_erasure_is_done_only_when_no_object_has_the_content,
    retention_trims_the_backup_but_for_records_and_owed_entries,
);

const PERSON: &str = "ann@example.com";

/// Decompresses every zstd frame that lies anywhere in an object.
fn text_of(object: &[u8]) -> String {
    let starts = memchr::memmem::find_iter(object, &[0x28, 0xb5, 0x2f, 0xfd]);
    let frames = starts.filter_map(|start| {
        let length = zstd::zstd_safe::find_frame_compressed_size(&object[start..]).ok()?;
        zstd::decode_all(&object[start..start + length]).ok()
    });
    String::from_utf8_lossy(&frames.flatten().collect::<Vec<_>>()).into()
}

async fn an_erasure_is_done_only_when_no_object_has_the_content(mut site: Site) {
    let minio = Minio::start().await;
    minio.attach(hurry(site.configure("subscribers.audit.bindings = ['#']")), "p", minio.port);
    let holders = async || {
        let objects = minio.objects("p").await.into_iter();
        Vec::from_iter(
            objects.filter(|(_, bytes)| text_of(bytes).contains(PERSON)).map(|(name, _)| name),
        )
    };
    let mut node = site.node().await;
    node.store(about([PERSON, "bob"])).await;
    node.restart().await;
    let invalid = with(app("a"), "payload", json!({ "userId": PERSON }));
    node.store(json!([invalid, about([PERSON])[0]])).await;
    node.wait_for_letters(1).await;
    wait_for_backup(&node).await;
    let before = holders().await;
    assert!(
        ["entries", "commits"].iter().all(|folder| before.iter().any(|name| name.contains(folder)))
    );

    assert_eq!(erase(&node, json!({ "q": PERSON })).await, 2);
    assert_eq!(holders().await, [""; 0]);
    let log = node.log().await;
    node.end(Signal::KILL).await;
    let next = successor(&site, Kind::Embedded).await;
    assert_eq!(next.node().await.log().await, log);
}

async fn retention_trims_the_backup_but_for_records_and_owed_entries(mut site: Site) {
    let config = "retention = { max_age = '5s', min_age = '5s' }
        subscribers.late = { handler = 'pull', filter.subject = 'owed' }";
    let folder = to_folder(site.configure(config));
    let mut node = site.node().await;
    node.store(about(["owed", "other"])).await;
    node.put("/records/order/1", order(1)).await.expect(200);
    node.store(apps(2)).await;
    node.restart().await;
    until("the trimming", async || node.get("/events").await.json["gap"]["to"] == 4).await;
    node.stop().await;
    assert_eq!(column(&warehouse(&folder.join("main")), "/seq"), json!([5]));

    let next = successor(&site, Kind::Embedded).await;
    let node = next.node().await;
    assert_eq!(node.get("/events").await.json["gap"]["to"], 4);
    assert_eq!(node.get("/records/order").await.json["data"][0]["value"], order(1));
    let pulled = node.post("/subscribers/late/pull", "").await.expect(200);
    assert_eq!(column(items(&pulled["data"]), "/seq"), json!([1]));
}

//! What an erasure leaves in the files of the embedded back end.

use serde_json::{Value, json};

use super::{
    erase,
    marker::{MARKER, assert_not_in_files, assert_nowhere, files_in},
};
use crate::{
    backup::restore_format_1,
    support::{events::*, site::Site, until},
};

crate::on_backend!(embedded:
    a_file_of_format_1_is_cleared_of_what_it_had_deleted,
    nothing_is_left_of_a_compressed_block_and_a_resend_does_not_touch_the_disk,
);

async fn a_file_of_format_1_is_cleared_of_what_it_had_deleted(site: Site) {
    restore_format_1(&site).await;
    let deleted = format!(
        "INSERT INTO audit VALUES (9999, '{}'); DELETE FROM audit WHERE seq = 9999",
        MARKER.repeat(20_000)
    );
    site.sqlite().execute_batch(&deleted).unwrap();
    let file = std::fs::read(site.path("data/throughline.db")).unwrap();
    assert!(memchr::memmem::find(&file, MARKER.as_bytes()).is_some());
    let node = site.node().await;
    assert_eq!(erase(&node, json!({ "source": "boiler-room" })).await, 1);
    for marker in [MARKER, "boiler-room"] {
        assert_not_in_files(&site.path("data"), marker);
    }
}

async fn nothing_is_left_of_a_compressed_block_and_a_resend_does_not_touch_the_disk(
    mut site: Site,
) {
    let node = site.configure("records.note = {}").node().await;
    let mut random = fastrand::Rng::with_seed(1);
    let mut events = |count| -> Value {
        let event = |n| {
            let text: String = (0..40).map(|_| random.alphanumeric()).collect();
            let subject = if n % 10 == 3 { MARKER } else { "kept" };
            with(event("t", json!({ "text": text })), "subject", subject)
        };
        (0..count).map(event).collect()
    };
    // One large commit is compressed at once, and the small ones later.
    let first = events(1000);
    node.store(&first).await;
    for _ in 0..60 {
        node.store(events(10)).await;
    }
    let compressed =
        || site.blocks().into_iter().filter(|(_, stored, text)| stored != text.as_bytes());
    until("the sealing", async || compressed().any(|(seqs, ..)| seqs.contains(&1004))).await;
    let planted: Vec<_> = compressed().filter(|(.., text)| text.contains(MARKER)).collect();
    assert!(planted.len() > 4);

    assert_eq!(erase(&node, json!({ "subject": MARKER })).await, 160);
    assert_nowhere(&site, &[&node]).await;
    // A search for the marker would not find it in a stale piece of a compressed block.
    let files: Vec<u8> = files_in(&site.path("data")).concat();
    let live: Vec<u8> = site.blocks().into_iter().flat_map(|(_, stored, _)| stored).collect();
    for piece in planted.iter().flat_map(|(_, stored, _)| stored.as_chunks::<256>().0) {
        let has_it = |bytes| memchr::memmem::find(bytes, piece).is_some();
        assert!(!has_it(&files) || has_it(&live));
    }

    assert_eq!(node.store(&first[3]).await["seq"], 4);
    assert_nowhere(&site, &[&node]).await;
}

//! A text that stands for a person's data, and the places where tests look for it.

use std::path::Path;

use crate::support::{
    client::Client,
    site::{Kind, Site},
    until,
};

pub const MARKER: &str = "zqmarker";

pub fn files_in(folder: &Path) -> Vec<Vec<u8>> {
    let files = std::fs::read_dir(folder).unwrap();
    files.map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect()
}

pub fn assert_not_in_files(folder: &Path, marker: &str) {
    for bytes in files_in(folder) {
        let found = memchr::memmem::find(&bytes, marker.as_bytes());
        let around = found.map(|at| {
            String::from_utf8_lossy(&bytes[at.saturating_sub(150)..at + 50]).into_owned()
        });
        assert_eq!(around, None);
    }
}

/// The log's blocks and the index's columns are compressed, which hides a text from a search.
fn assert_not_in_compressed_values(site: &Site) {
    for (seqs, _, text) in site.blocks() {
        assert!(!text.contains(MARKER), "{seqs:?}");
    }
    let file = site.sqlite();
    let mut select = file.prepare("SELECT bytes FROM segment_columns").unwrap();
    for columns in select.query_map([], |row| row.get::<_, Vec<u8>>(0)).unwrap() {
        let columns = zstd::decode_all(&columns.unwrap()[8..]).unwrap();
        assert_eq!(memchr::memmem::find(&columns, MARKER.as_bytes()), None);
    }
}

/// Waits until an export has the marker in a line with each pair of texts.
pub async fn wait_until_planted(site: &Site, copies: &[[&str; 2]]) {
    for texts in copies {
        until(&format!("the marker in {texts:?}"), async || {
            let export = site.run(&["export"]).await.expect(0, &[]).stdout;
            let mut marked = export.lines().filter(|line| line.contains(MARKER));
            marked.any(|line| texts.iter().all(|text| line.contains(text)))
        })
        .await;
    }
}

pub async fn assert_nowhere(site: &Site, nodes: &[&Client]) {
    if site.kind == Kind::Embedded {
        assert_not_in_files(&site.path("data"), MARKER);
        assert_not_in_compressed_values(site);
    }
    let export = site.run(&["export"]).await.expect(0, &[]).stdout;
    assert_eq!(export.lines().find(|line| line.contains(MARKER)), None);
    for node in nodes {
        for path in [
            "/events?limit=1000",
            "/latest?limit=1000",
            "/counts?by=subject",
            "/counts?by=source",
            "/audit?limit=1000",
            "/dead-letters",
            "/records/note",
            "/alerts",
            "/subscribers",
            "/stats",
        ] {
            assert!(!node.get(path).await.expect(200).to_string().contains(MARKER), "{path}");
        }
        let mut feed = node.feed("after=0").await;
        let head = feed.hello["head"].clone();
        loop {
            let frame = feed.news().await.unwrap();
            assert!(!frame.to_string().contains(MARKER), "{frame}");
            if frame["data"]["seq"] == head {
                break;
            }
        }
    }
}

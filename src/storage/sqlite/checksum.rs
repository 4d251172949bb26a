//! SQLite does not notice a changed byte within a value, so our own blobs begin with a checksum.
//! It is the XXH3 of the rest, little-endian, seeded with the row's key.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::storage::sqlite::database::damaged;

pub(super) fn prepend(key: u64, content: &[u8]) -> Vec<u8> {
    [&xxh3_64_with_seed(content, key).to_le_bytes(), content].concat()
}

/// Returns the content.
pub(super) fn verify(key: u64, bytes: &[u8]) -> rusqlite::Result<&[u8]> {
    match bytes.split_first_chunk() {
        Some((sum, content)) if u64::from_le_bytes(*sum) == xxh3_64_with_seed(content, key) => {
            Ok(content)
        }
        _ => Err(damaged(std::io::Error::other("a checksum does not match"))),
    }
}

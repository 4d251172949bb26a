//! Reads a whole backup, and checks every object against the journal.

use std::pin::pin;

use futures_util::StreamExt;

use super::{Bucket, Manifest, error::Result, format::Commit, pieces::read_pieces};
use crate::features::backup::line::{Header, Line};

/// Returns the manifest, with every damaged object in its `damage`. `progress` is called with how
/// many entries have been read, and how many there are. The backup's owner may be writing meanwhile.
pub async fn verify(bucket: &Bucket, progress: &dyn Fn(u64, u64)) -> Result<Manifest> {
    let mut manifest = Manifest::read(bucket).await?;
    let count = |header: &Header| header.head.saturating_sub(header.marks.trimmed.through);
    let (total, mut damage) = (manifest.header().map_or(0, count), Vec::new());
    let (mut batches, mut entries) = (pin!(read_pieces(bucket, manifest.pieces())), 0);
    while let Some(batch) = batches.next().await {
        match batch {
            Ok(lines) => {
                entries += lines.iter().filter(|(line, _)| matches!(line, Line::Entry(_))).count();
                progress(total.min(entries as u64), total);
            }
            Err(error) if error.is_damage() => damage.push(error),
            Err(error) => return Err(error),
        }
    }
    if !damage.is_empty() {
        let newest = Manifest::read(bucket).await?;
        damage.retain(|error| newest.is_damaged_by(error));
    }
    let claims = manifest.tip.iter().flat_map(|tip| &tip.claims);
    for number in claims.filter(|number| Some(**number) < manifest.checkpoint()) {
        match Commit::read(bucket, *number).await {
            Err(error) if error.is_damage() => damage.push(error),
            read => _ = read?,
        }
    }
    manifest.damage.extend(damage);
    Ok(manifest)
}

//! Reads the journal, to find out what a backup consists of.

use futures_util::{StreamExt, stream};

use super::{
    Bucket,
    error::{BucketError, Result},
    format::{COMMITS, Change, Commit, Copied, ENTRIES, EXTENSION, EntryFile, Lines, PARTS, Stamp},
};
use crate::{
    event::Seq,
    features::backup::line::{Contents, Header, Marks},
    storage::state::Trimmed,
};

const CONCURRENT_READS: usize = 16;
pub(super) const NO_CHECKPOINT: &str = "has no checkpoint that lists the files in entries/";

#[derive(Default)]
pub struct Manifest {
    /// The stamp of the newest commit that can be read.
    pub(super) tip: Option<Stamp>,
    /// There is no header until the first checkpoint.
    pub(super) header: Option<Header>,
    pub(super) erased_through: Seq,
    /// What the last change says has been copied, and the owner whose store that is about.
    pub(super) copied: (String, Copied),
    pub(super) files: Vec<EntryFile>,
    /// The entries that follow the files, each with the number of its commit.
    pub(super) newest_entries: Vec<(u64, bytes::Bytes)>,
    /// The lines of each commit, with its number.
    pub(super) lines: Vec<(u64, Lines)>,
    /// The commits that cannot be read. The other members describe what is left without them.
    pub damage: Vec<BucketError>,
}

/// Returns the numbers of the commits, in rising order.
async fn commit_numbers(bucket: &Bucket) -> Result<Vec<u64>> {
    Ok(bucket.list(COMMITS).await?.keys().filter_map(|name| Commit::number_of(name)).collect())
}

/// Reads the newest commit's stamp, if there is any commit.
pub(super) async fn read_tip(bucket: &Bucket) -> Result<Option<Stamp>> {
    loop {
        let Some(number) = commit_numbers(bucket).await?.pop() else { return Ok(None) };
        match Commit::read(bucket, number).await {
            // A living owner may have deleted the commit since the listing.
            Err(error)
                if error.is_damage() && commit_numbers(bucket).await?.pop() > Some(number) => {}
            commit => return Ok(Some(commit?.stamp)),
        }
    }
}

impl Manifest {
    pub async fn read(bucket: &Bucket) -> Result<Self> {
        let mut manifest = Self::read_once(bucket).await?;
        // A living owner deletes the commits before each new checkpoint.
        while !manifest.damage.is_empty() {
            let checkpoint = manifest.checkpoint();
            manifest = Self::read_once(bucket).await?;
            if manifest.checkpoint() == checkpoint {
                break;
            }
        }
        Ok(manifest)
    }

    /// Whether the bucket has no log of this stream.
    pub fn is_empty(&self) -> bool {
        self.header.is_none() && self.damage.is_empty()
    }

    pub fn header(&self) -> Option<&Header> {
        self.header.as_ref()
    }

    pub(super) fn checkpoint(&self) -> Option<u64> {
        self.tip.as_ref()?.checkpoint
    }

    async fn read_once(bucket: &Bucket) -> Result<Self> {
        let mut manifest = Self::default();
        for number in commit_numbers(bucket).await?.into_iter().rev() {
            manifest.tip = manifest
                .unless_damaged(Commit::read(bucket, number).await)?
                .map(|commit| commit.stamp);
            if manifest.tip.is_some() {
                break;
            }
        }
        let mut has_checkpoint = false;
        if let Some(Stamp { checkpoint: Some(first), number: last, .. }) = manifest.tip {
            let read = |number| Commit::read(bucket, number);
            let mut commits = stream::iter(first..=last).map(read).buffered(CONCURRENT_READS);
            while let Some(commit) = commits.next().await {
                if let Some(Commit { stamp, change: Some(change) }) =
                    manifest.unless_damaged(commit)?
                {
                    has_checkpoint |= stamp.number == first;
                    manifest.apply(stamp, change);
                }
            }
        }
        if !has_checkpoint || !manifest.damage.is_empty() {
            manifest.add_unlisted_files(bucket).await?;
        }
        if manifest.is_empty() && manifest.tip.is_none() {
            let has_parts = bucket.list(PARTS).await?.keys().any(|name| name.ends_with(EXTENSION));
            manifest.damage.extend(has_parts.then(|| bucket.damaged(COMMITS, "is missing")));
        }
        Ok(manifest)
    }

    fn unless_damaged(&mut self, read: Result<Commit>) -> Result<Option<Commit>> {
        match read {
            Err(error) if error.is_damage() => self.damage.push(error),
            read => return read.map(Some),
        }
        Ok(None)
    }

    fn apply(&mut self, Stamp { number, owner, .. }: Stamp, change: Change) {
        self.copied = (owner, change.copied);
        if !change.files.is_empty() {
            self.newest_entries.clear();
        }
        self.files.extend(change.files);
        self.newest_entries.push((number, change.entries));
        let lines = change.snapshot.into_iter().chain([change.lines]);
        self.lines.extend(lines.map(|lines| (number, lines)));
        (self.header, self.erased_through) = (Some(change.header), change.erased_through);
    }

    /// The names of the files say which entries they have, even if the commits that list them are lost.
    async fn add_unlisted_files(&mut self, bucket: &Bucket) -> Result<()> {
        let listed = bucket.list(ENTRIES).await?.into_iter();
        let is_unknown = |file: &EntryFile| {
            let next = self.files.get(self.files.partition_point(|known| known.last < file.first));
            next.is_none_or(|known| known.first > file.last)
        };
        let found = listed.filter_map(|(name, bytes)| EntryFile::of_name(name, bytes));
        let unknown: Vec<_> = found.filter(is_unknown).collect();
        self.files.extend(unknown);
        self.files.sort_by_key(|file| file.first);
        let Some((first, last)) = self.files.first().zip(self.files.last()) else { return Ok(()) };
        if self.damage.is_empty() {
            self.damage.push(bucket.damaged(COMMITS, NO_CHECKPOINT));
        }
        let (mut marks, through) = (Marks::default(), first.first.saturating_sub(1));
        marks.trimmed = Trimmed { through, removed: through, bytes: 0 };
        (marks.relayed, marks.totals.seq) = (through, through);
        let unknown = Header::new(Contents::of(""), Default::default(), last.last, marks);
        self.header.get_or_insert(unknown);
        Ok(())
    }
}

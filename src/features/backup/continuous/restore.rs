//! Loads a backup into an empty store.

use std::{pin::pin, sync::Arc};

use bytes::Bytes;
use futures_util::StreamExt;
use uuid::Uuid;

use super::{
    Bucket, Identity, Manifest,
    error::{BucketError, Result},
    format::{Change, Copied},
    journal::{CommitKind, Journal, OutagePolicy},
    ownership::{REVISIONS, Revisions},
    pieces::{Content, read_pieces},
};
use crate::{
    event::Seq,
    features::{
        backup::{
            BackupError,
            import::{Import, Relation, Target},
            line::{Header, Line},
        },
        erasure,
    },
    storage::state,
};

#[derive(Clone, Copy, PartialEq)]
pub enum OnDamage {
    Fail,
    /// Readers get a `damaged` gap for the entries that are lost.
    Skip,
}

pub struct Restore<'a> {
    pub bucket: &'a Bucket,
    pub manifest: Manifest,
    pub on_damage: OnDamage,
    /// This is called with how many entries have been restored, and how many there are.
    pub progress: &'a (dyn Fn(u64, u64) + Send + Sync),
}

pub struct Restored {
    /// The header of the new log.
    pub header: Header,
    /// The objects that were skipped.
    pub damage: Vec<BucketError>,
}

/// If an outage lasts, the restore's downloads give up and end it.
struct AlwaysRetry;

impl OutagePolicy for AlwaysRetry {
    fn should_retry(&self, _: &BucketError) -> bool {
        true
    }
}

impl Restore<'_> {
    /// Fails if there is nothing to restore, or if the journal has damage that may not be skipped.
    pub fn header(&self) -> Result<&Header, BackupError> {
        match (&self.manifest.header, self.manifest.damage.first()) {
            (Some(header), None) => Ok(header),
            (Some(header), Some(_)) if self.on_damage == OnDamage::Skip => Ok(header),
            (_, Some(first)) => Err(first.clone().into()),
            (None, None) => Err(format!("there is no backup at {}", self.bucket.url()).into()),
        }
    }

    /// Waits until the backup's owner is known to be dead, and fails if that owner lives.
    pub async fn wait_for_turn(&self, identity: &Identity) -> Result<()> {
        identity.wait_for_turn(self.bucket, self.manifest.tip.as_ref()).await
    }

    /// Restores the backup as its new owner, and tells it of the branch before any reader sees that.
    pub async fn run_as(
        self,
        identity: &Identity,
        target: Target<'_>,
    ) -> Result<Restored, BackupError> {
        let journal =
            Journal::claim(self.bucket, self.manifest.tip.clone(), identity, Arc::new(AlwaysRetry))
                .await?;
        let (store, erased_through) = (&**target.store, self.manifest.erased_through);
        // A restore keeps the audit's seqs, but numbers the queued messages anew.
        let copied = Copied { messages: 0, ..self.manifest.copied.1 };
        let restore = async {
            let restored = self.run(target).await?;
            let change = Change {
                header: restored.header.clone(),
                erased_through,
                copied,
                files: Vec::new(),
                entries: Bytes::new(),
                snapshot: None,
                lines: Default::default(),
            };
            let revision = REVISIONS.load(store).await?.attempted;
            journal.commit(CommitKind::Addition, revision, change).await?;
            Ok(restored)
        };
        tokio::select! {
            biased;
            restored = restore => restored,
            Err(error) = journal.keep_alive() => Err(error.into()),
        }
    }

    /// Restores the backup, and writes nothing to the bucket.
    pub async fn run(self, target: Target<'_>) -> Result<Restored, BackupError> {
        let header = self.header()?.clone();
        let Self { bucket, manifest, on_damage, progress } = self;
        let (store, mut damage) = (&**target.store, manifest.damage.clone());
        let (trimmed, head) = (header.marks.trimmed.through, header.head);
        state::RESTORING.save(store, 1, &true).await?;
        let mut import = Import::begin(target, header, Relation::Branch).await?;

        let (entries, lines) = manifest
            .pieces()
            .into_iter()
            .partition(|(content, _)| matches!(content, Content::Entries));
        let (mut reached, mut notices) = (trimmed, Vec::<Vec<Seq>>::new());
        for (content, pieces) in [(Content::Entries, entries), (Content::Lines, lines)] {
            let mut batches = pin!(read_pieces(bucket, pieces));
            while let Some(batch) = batches.next().await {
                let batch = match batch {
                    Err(error) if error.is_damage() => {
                        check_not_replaced(bucket, &error).await?;
                        if on_damage == OnDamage::Fail {
                            return Err(error.into());
                        }
                        damage.push(error);
                        continue;
                    }
                    batch => batch?,
                };
                for (line, bytes) in batch {
                    if let (Content::Entries, Line::Entry(entry)) = (content, &line) {
                        // A file may begin below the retention mark, or overlap the commits.
                        if entry.seq() <= reached {
                            continue;
                        }
                        reached = entry.seq();
                        let seqs = erasure::announced_seqs(entry);
                        if reached > manifest.erased_through && !seqs.is_empty() {
                            notices.push(seqs);
                        }
                    }
                    import.add(line, bytes).await?;
                }
                progress(reached - trimmed, head.saturating_sub(trimmed));
            }
        }
        let header = import.finish().await?;
        erasure::resume_after_restore(store, &notices).await?;
        // A store that lacks a part of the backup must not go on to overwrite the rest of it.
        if let Some(tip) = manifest.tip.filter(|_| damage.is_empty()) {
            let revisions = Revisions { confirmed: tip.revision, attempted: Uuid::new_v4() };
            REVISIONS.save(store, 0, &revisions).await?;
        }
        state::IMPORTING.save(store, 2, &false).await?;
        Ok(Restored { header, damage })
    }
}

/// An object that a living owner has replaced is intact in its successor, and must not be skipped.
async fn check_not_replaced(bucket: &Bucket, damage: &BucketError) -> Result<(), BackupError> {
    if Manifest::read(bucket).await?.is_damaged_by(damage) {
        return Ok(());
    }
    Err(format!(
        "the node that owns the backup at {} has replaced an object during the restore. The backup \
         is intact. Run the restore again, or stop that node first",
        bucket.url()
    )
    .into())
}

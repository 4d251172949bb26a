//! Keeps a backup up to date for as long as this node owns it: a commit in each interval in which
//! something has changed, and a checkpoint now and then.

use std::{sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;
use uuid::Uuid;

use super::{
    Backup, Manifest,
    changes::Changes,
    error::{BucketError, Result},
    format::{Change, Copied, Lines, Object},
    journal::{CommitKind, Journal},
    log_copy::{Followed, LogCopy},
    ownership::Revisions,
    parts::PartWriter,
    schedule::Schedule,
    snapshot::{Basis, Snapshot},
};
use crate::{
    event::Seq,
    features::{
        backup::{
            line::{Contents, Header},
            sections::Sections,
        },
        erasure::Erasures,
    },
    storage::{SaveOutcome, StoreError},
};

/// Under load, the log is read this many entries at a time, while they are still in memory.
const FOLLOW_ENTRIES: Seq = 2000;
/// A clean stop waits this long for a last checkpoint, and otherwise ends with an addition.
const FINAL_SNAPSHOT_TIME: Duration = Duration::from_secs(4);
/// After a clean stop, the other nodes of a shared store have this long to carry on, before another
/// store may take over.
const HANDOVER_LEASE: Duration = Duration::from_secs(5);

pub(super) struct Uploader<'a> {
    backup: &'a Backup,
    journal: Arc<Journal>,
    log: LogCopy,
    /// This is `None` while the journal has no checkpoint that new commits could add to.
    changes: Option<Changes>,
    /// The lines of the last checkpoint's snapshot.
    lines: Lines,
    /// The parts that have been uploaded since that checkpoint.
    newer_parts: Vec<Object>,
    erased_through: Seq,
    committed: Reached,
    /// Why the last snapshot was given up, if the store is damaged.
    store_damage: Option<String>,
    schedule: Schedule,
    snapshot: Option<RunningSnapshot>,
}

/// The seqs in a commit's header.
#[derive(Clone, Copy, Default, PartialEq)]
struct Reached {
    head: Seq,
    relayed: Seq,
    totalled: Seq,
}

struct RunningSnapshot {
    task: AbortOnDropHandle<Result<Option<Snapshot>>>,
    give_up: CancellationToken,
    purge_ticket: u64,
}

impl<'a> Uploader<'a> {
    /// Adds to the journal at once, without waiting for a new checkpoint.
    pub async fn resume(backup: &'a Backup, journal: Arc<Journal>) -> Result<Self> {
        let mut this = Self {
            backup,
            journal,
            log: LogCopy::default(),
            changes: None,
            lines: Lines::default(),
            newer_parts: Vec::new(),
            erased_through: 0,
            committed: Reached::default(),
            store_damage: None,
            schedule: Schedule::default(),
            snapshot: None,
        };
        if this.journal.stamp().await.checkpoint.is_none() {
            this.start_over().await?;
            return Ok(this);
        }
        let mut manifest = Manifest::read(&this.journal.bucket).await?;
        match (manifest.header, manifest.damage.pop()) {
            (_, Some(damage)) => this.start_over_if_damage(damage).await?,
            (None, None) => this.start_over().await?,
            // The store would use the seqs of its lost entries again, and the backup would miss that.
            (Some(header), None)
                if backup.source.readers.tail.fresh_head().await? < header.head =>
            {
                return Err(BucketError::NotOurs(format!(
                    "the backup at {} reaches to seq {}, and this store has lost its newest \
                     entries. To restore the backup, start with an empty store",
                    this.journal.bucket.url(),
                    header.head
                )));
            }
            (Some(header), None) => {
                let frames = manifest.newest_entries.into_iter().flat_map(|(_, frames)| frames);
                let file_bytes = backup.source.file_bytes;
                this.log =
                    LogCopy::resume(manifest.files, frames.collect(), header.head, file_bytes)?;
                // Another store has numbered its messages differently.
                let (owner, copied) = manifest.copied;
                let is_ours = owner == backup.destination.identity.name;
                let copied = if is_ours { copied } else { Copied { messages: 0, ..copied } };
                this.changes = Some(Changes::after(&header, copied));
                this.erased_through = manifest.erased_through;
                let mut lines = manifest.lines.into_iter().map(|(_, lines)| lines);
                this.lines = lines.next().unwrap_or_default();
                this.newer_parts = lines.flat_map(|lines| lines.parts).collect();
                this.schedule.has_additions = true;
            }
        }
        Ok(this)
    }

    /// The store has all that the backup should have, so damage is mended by writing it anew.
    async fn start_over_if_damage(&mut self, error: BucketError) -> Result<()> {
        if !error.is_damage() {
            return Err(error);
        }
        tracing::error!(cause = error.to_string(), "the backup is damaged, and is written anew");
        self.start_over().await
    }

    async fn start_over(&mut self) -> Result<()> {
        let source = &self.backup.source;
        // The entries that are read from now on already show every erasure that is done.
        let head = source.readers.tail.fresh_head().await?;
        self.erased_through = if Erasures::are_running(&*source.store).await? { 0 } else { head };
        self.log = LogCopy::starting_after(0, source.file_bytes);
        (self.changes, self.lines, self.newer_parts) = Default::default();
        Ok(())
    }

    pub async fn run(mut self, stop: &CancellationToken) -> Result<()> {
        let Backup { source, commits, purges, destination, .. } = self.backup;
        // The rest of the interval is for the upload.
        let mut ticks = interval(destination.spec.interval * 9 / 10);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if self.snapshot.is_none() && self.needs_checkpoint().await? {
                self.start_snapshot().await?;
            }
            let (has_checkpoint, is_idle) = (self.changes.is_some(), self.snapshot.is_none());
            let snapshot =
                OptionFuture::from(self.snapshot.as_mut().map(|running| &mut running.task));
            tokio::select! {
                biased;
                () = stop.cancelled() => return self.finish().await,
                Some(taken) = snapshot => self.end_snapshot(taken?).await?,
                _ = ticks.tick() => self.tick().await?,
                () = commits.wait_for_caller(), if has_checkpoint => {
                    self.commit(CommitKind::Addition).await?;
                }
                () = purges.wait_for_caller(), if is_idle && self.store_damage.is_none() => {}
                head = source.readers.tail.wait_past(self.log.cursor + FOLLOW_ENTRIES) => {
                    self.follow(head).await?;
                }
            }
        }
    }

    /// Sends the rest, and then completes `entries/`.
    async fn finish(mut self) -> Result<()> {
        self.schedule.want_cursors();
        self.commit(CommitKind::Addition).await?;
        // A snapshot that is running has begun too early to cover everything.
        self.wait_for_snapshot(Duration::ZERO).await?;
        self.start_snapshot().await?;
        if !self.wait_for_snapshot(FINAL_SNAPSHOT_TIME).await? {
            tracing::warn!("the backup has no last checkpoint, since the store is slow to read");
        }
        // Without a new checkpoint, this commit lists the last file.
        self.commit(CommitKind::Addition).await?;

        let Backup { source, destination, .. } = self.backup;
        let lease = if source.store.is_shared() { HANDOVER_LEASE } else { Duration::ZERO };
        self.journal.close(lease.min(destination.spec.lease)).await?;
        self.delete_garbage().await
    }

    /// Gives the snapshot up after `limit`, unless nothing can be committed without it. Returns
    /// whether it has ended by itself.
    async fn wait_for_snapshot(&mut self, limit: Duration) -> Result<bool> {
        let Some(running) = &mut self.snapshot else { return Ok(true) };
        let taken = tokio::select! {
            taken = &mut running.task => taken?,
            () = sleep(limit), if self.changes.is_some() => {
                running.give_up.cancel();
                (&mut running.task).await?
            }
        };
        let has_ended = !matches!(taken, Ok(None));
        self.end_snapshot(taken).await?;
        Ok(has_ended)
    }

    async fn needs_checkpoint(&self) -> Result<bool> {
        let (stamp, source) = (self.journal.stamp().await, &self.backup.source);
        Ok(match self.store_damage {
            _ if self.changes.is_none() => true,
            Some(_) => self.schedule.is_retry_due(self.is_erasure_waiting().await?),
            None => {
                self.backup.purges.is_waited_for()
                    || self.schedule.is_checkpoint_due(&stamp, source.store.write_count())
            }
        })
    }

    /// Synchronous writes wait for checkpoints too, but only an erasure is worth the loss of what the
    /// store can no longer read.
    async fn is_erasure_waiting(&self) -> Result<bool> {
        let Backup { source, purges, .. } = self.backup;
        Ok(purges.is_waited_for() && Erasures::are_running(&*source.store).await?)
    }

    async fn follow(&mut self, head: Seq) -> Result<()> {
        let tail = &self.backup.source.readers.tail;
        // What retention has kept of the lost entries is only in a snapshot that begins after this.
        if self.log.follow(tail, &self.journal, head).await? == Followed::Overtaken {
            (self.changes, self.snapshot) = (None, None);
        }
        Ok(())
    }

    async fn start_snapshot(&mut self) -> Result<()> {
        let Backup { source, purges, .. } = self.backup;
        let purge_ticket = purges.last_ticket();
        if purges.is_waited_for() || self.schedule.is_listing_due() {
            self.journal.list_objects().await?;
            self.schedule.note_listing();
            let lost = self.objects().find(|object| !self.journal.has(object));
            if let Some(name) = lost.map(|object| object.name.clone()) {
                let damage = self.journal.bucket.damaged(&name, "is missing or cut short");
                self.start_over_if_damage(damage).await?;
            }
        }
        self.schedule.note_snapshot_start(source.store.write_count());
        self.follow(source.readers.tail.fresh_head().await?).await?;
        self.log.end_file(&self.journal).await?;
        let basis = Basis {
            files: self.log.files.clone(),
            parts: [&*self.lines.parts, &self.newer_parts].concat(),
            erased_through: self.erased_through,
            head: self.log.cursor,
            may_lose: self.is_erasure_waiting().await?
                || self.journal.stamp().await.checkpoint.is_none(),
        };
        let give_up = CancellationToken::new();
        let snapshot = Snapshot::take(source.clone(), self.journal.clone(), basis, give_up.clone());
        let task = AbortOnDropHandle::new(tokio::spawn(snapshot.in_current_span()));
        self.snapshot = Some(RunningSnapshot { task, give_up, purge_ticket });
        Ok(())
    }

    async fn end_snapshot(&mut self, taken: Result<Option<Snapshot>>) -> Result<()> {
        let purge_ticket = self.snapshot.take().map_or(0, |running| running.purge_ticket);
        let snapshot = match taken {
            Ok(Some(snapshot)) => snapshot,
            Ok(None) => return self.delete_garbage().await,
            Err(BucketError::Store(error @ StoreError::Damaged(_))) if self.changes.is_some() => {
                self.store_damage = Some(error.to_string());
                self.backup.report_success(self.committed.head, self.store_damage.clone());
                return self.delete_garbage().await;
            }
            Err(error) => return self.start_over_if_damage(error).await,
        };
        self.store_damage = None;
        self.schedule.snapshot_duration = snapshot.duration;
        let is_unchanged = self.changes.is_some()
            && snapshot.files == self.log.files
            && snapshot.lines == self.lines
            && !self.schedule.has_additions
            && !self.schedule.is_journal_long(&self.journal.stamp().await);
        if is_unchanged && !self.backup.purges.is_waited_for() {
            return Ok(());
        }

        self.log.replace_files(snapshot.replaced_files, snapshot.files);
        (self.changes, self.erased_through) = (Some(snapshot.changes), snapshot.erased_through);
        (self.lines, self.newer_parts) = (snapshot.lines, Vec::new());
        // The snapshot may be older than the last commit, so the checkpoint adds all that is newer.
        self.schedule.want_cursors();
        self.commit(CommitKind::Checkpoint).await?;
        self.delete_garbage().await?;
        if self.changes.is_some() {
            self.backup.purges.serve(purge_ticket);
        }
        Ok(())
    }

    /// Does nothing while the backup is being written anew, since the last checkpoint may still need
    /// objects that are no longer in `objects`.
    async fn delete_garbage(&self) -> Result<()> {
        if self.changes.is_none() {
            return Ok(());
        }
        self.journal.delete_all_but(self.objects().map(|object| &*object.name).collect()).await
    }

    fn objects(&self) -> impl Iterator<Item = &Object> + Send {
        let files = self.log.files.iter().map(|file| &file.object);
        files.chain(&self.lines.parts).chain(&self.newer_parts)
    }

    async fn tick(&mut self) -> Result<()> {
        if self.log.is_file_overdue() {
            self.log.end_file(&self.journal).await?;
        }
        if self.schedule.is_commit_due(self.backup.source.store.write_count()) {
            self.commit(CommitKind::Addition).await?;
        }
        Ok(())
    }

    /// Commits what is new. An addition that would add nothing is left out.
    async fn commit(&mut self, kind: CommitKind) -> Result<()> {
        let Backup { source, commits, .. } = self.backup;
        let (ticket, tail) = (commits.last_ticket(), &source.readers.tail);
        let Some(changes) = &mut self.changes else { return Ok(()) };
        let scope = self.schedule.next_scope(source.store.write_count());
        let mut writer = Sections::new(&*source.store, PartWriter::new(self.journal.clone(), &[]));
        changes.write_new(&mut writer, source.queues.as_deref(), scope).await?;
        let (lines, marks, copied) =
            (writer.sink.finish().await?, changes.marks.clone(), changes.copied);
        self.newer_parts.extend_from_slice(&lines.parts);
        // The head is read last, so that no cursor is past it.
        self.follow(tail.fresh_head().await?).await?;
        if self.changes.is_none() {
            return Ok(());
        }

        let (files, entries) = self.log.take_uncommitted().await?;
        let reached =
            Reached { head: self.log.cursor, relayed: marks.relayed, totalled: marks.totals.seq };
        let is_new = reached != self.committed || !files.is_empty() || lines != Lines::default();
        if is_new || kind == CommitKind::Checkpoint {
            let snapshot = (kind == CommitKind::Checkpoint).then(|| self.lines.clone());
            let (contents, lineage) = (Contents::of(&source.stream), (**tail.lineage()).clone());
            let header = Header::new(contents, lineage, self.log.cursor, marks);
            let change = Change {
                header,
                erased_through: self.erased_through,
                copied,
                files,
                entries,
                snapshot,
                lines,
            };
            self.journal.commit(kind, self.save_next_revision().await?, change).await?;
            (self.committed, self.schedule.has_additions) = (reached, kind == CommitKind::Addition);
        }
        self.backup.report_success(self.log.cursor, self.store_damage.clone());
        commits.serve(ticket);
        Ok(())
    }

    async fn save_next_revision(&self) -> Result<Uuid> {
        let (confirmed, attempted) = (self.journal.stamp().await.revision, Uuid::new_v4());
        self.backup.follower.update_quietly(|known| *known = Revisions { confirmed, attempted });
        match self.backup.follower.save_now().await? {
            SaveOutcome::Saved => Ok(attempted),
            SaveOutcome::Conflict => Err(BucketError::Conflict),
        }
    }
}

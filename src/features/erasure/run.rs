//! Carries erasures out, one at a time, on the node that holds the lease.

use std::{collections::HashSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    Erasures,
    backup::erase_entries,
    copies::Copies,
    job::Job,
    names::Names,
    target::{PAGE_ENTRIES, Target, hash},
};
use crate::{
    event::{Draft, ERASED_TYPE, Seq, time},
    runtime::outage::{Outage, TaskError},
    storage::{
        SaveOutcome, StoreError,
        log::{
            Batch, Follower, FollowerJob, Lease,
            index::{Rewrite, Segment},
        },
        state,
    },
};

const LEASE: &str = "erasure";
pub(super) const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// An erasure that waits for longer than this reports that it is held up.
pub(super) const HELD_UP_AFTER: Duration = Duration::from_secs(2);
/// This limit bounds the size of the stored job. When `Job::erased_records` reaches it, the erasure
/// removes the copies of those records and empties the set.
const MAX_ERASED_RECORDS: usize = 20_000;

impl Erasures {
    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        let lease = Lease::new(self.store.clone(), LEASE);
        while !stop.is_cancelled() {
            self.memory.obey().await?;
            let Some(id) = Job::running(&*self.store).await?.pop_first() else {
                stop.run_until_cancelled(timeout(POLL_INTERVAL, self.has_news.notified())).await;
                continue;
            };
            let run = Run::new(&self, &lease, id, Goal::Finish, stop.child_token());
            run.follower.run(&run, &run.ended).await?;
        }
        Ok(())
    }
}

/// A `Run` holds the in-memory state of one erasure while this node works on it.
pub(super) struct Run<'a> {
    pub erasures: &'a Erasures,
    pub lease: &'a Arc<Lease>,
    pub id: Uuid,
    pub follower: Follower<Job>,
    pub ended: CancellationToken,
    /// The later erasures that have already erased ahead while this erasure was held up.
    pub erased_ahead: Mutex<HashSet<Uuid>>,
    goal: Goal,
}

#[derive(Clone, Copy)]
pub(super) enum Goal {
    Finish,
    /// An earlier erasure is held up, so this erasure does only the steps that need no waiting.
    EraseAhead,
}

#[async_trait]
impl FollowerJob<Job> for Run<'_> {
    async fn check_ready(&self) -> Result<(), TaskError> {
        self.erasures.memory.obey().await?;
        // Another node may have finished this erasure, and may now hold the lease for the next.
        if self.erasures.store.state_value(&Job::key(self.id)).await?.is_none() {
            return Err(TaskError::Restart);
        }
        Ok(())
    }

    async fn follow(&self, _: &Follower<Job>, stop: &CancellationToken) -> Result<(), TaskError> {
        let work = async {
            let Goal::Finish = self.goal else { return self.erase_ahead().await };
            let outcome = self.carry_out().await;
            // Returning the error releases the lease, so that a node without this fault can take
            // over. The cause is recorded first, while this node still holds the lease.
            if let Err(TaskError::Outage(cause) | TaskError::Blocked(cause)) = &outcome {
                let _ = self.hold_up(cause).await;
            }
            outcome
        };
        stop.run_until_cancelled(work).await.transpose()?;
        self.ended.cancel();
        Ok(())
    }
}

impl<'a> Run<'a> {
    pub fn new(
        erasures: &'a Erasures,
        lease: &'a Arc<Lease>,
        id: Uuid,
        goal: Goal,
        ended: CancellationToken,
    ) -> Self {
        let follower = Follower::new(erasures.store.clone(), lease.clone(), &Job::key(id));
        Self { erasures, lease, id, follower, ended, erased_ahead: Mutex::default(), goal }
    }

    async fn carry_out(&self) -> Result<(), TaskError> {
        let (exists, request) = self.follower.read(|job| (job.exists, job.request.clone()));
        if !exists {
            return Ok(());
        }
        if let Some(request) = request {
            let target = Target::new(request)?;
            self.erasures.memory.subscribers.cut_quoting_errors().await?;
            // A replay, a retry or retention may move a copy to a place that the round has already
            // checked. So at least two rounds run, and the last round must find nothing.
            self.round(&target).await?;
            while self.round(&target).await? > 0 {}
            // Workers and receivers may have quoted the entries while the rounds ran.
            self.erasures.memory.subscribers.cut_quoting_errors().await?;
            // Until the backup has dropped the content, a restore needs the request to go on.
            self.wait_for_backup().await?;
            self.save(|job| *job = Job { exists, erased: job.erased, ..Job::default() }).await?;
        }
        // The backup has the request too, whose filter may name the person.
        self.wait_for_backup().await?;
        let (store, mut outage, started) =
            (&self.erasures.store, Outage::new("erasure"), Instant::now());
        while let Err(error) = store.scrub().await {
            let StoreError::Unavailable(cause) = error else { return Err(error.into()) };
            if started.elapsed() > HELD_UP_AFTER {
                self.hold_up(&cause).await?;
            }
            outage.pause(&cause).await;
        }
        let erased = self.follower.read(|job| job.erased);
        Job::finish(&**store, self.id, erased).await?;
        tracing::info!(id = %self.id, erased, "an erasure is done");
        Ok(())
    }

    async fn wait_for_backup(&self) -> Result<(), TaskError> {
        let Some(backup) = &self.erasures.backup else { return Ok(()) };
        self.wait_for("the backup", backup.purge().map(Ok)).await
    }

    pub async fn save(&self, change: impl FnOnce(&mut Job)) -> Result<(), TaskError> {
        self.follower.update_quietly(change);
        match self.follower.save_now().await? {
            SaveOutcome::Saved => Ok(()),
            SaveOutcome::Conflict => Err(TaskError::Restart),
        }
    }

    /// Runs the steps of a round that need no waiting, once per erasure. The full rounds still run
    /// later. They find the events that were in the queues, and any content that another node wrote
    /// into the index before it dropped the erased entries from memory.
    pub async fn erase_ahead(&self) -> Result<(), TaskError> {
        let request =
            self.follower.read(|job| job.request.clone().filter(|_| !job.has_erased_ahead));
        let Some(request) = request else { return Ok(()) };
        let (Erasures { tail, memory, index, .. }, target) = (self.erasures, Target::new(request)?);
        self.erase_pending().await?;
        self.erase_log(&target, tail.fresh_head().await?).await?;
        let removed = self.remove_copies(&target).await;
        memory.order_to_forget(tail.fresh_head().await?).await?;
        memory.obey().await?;
        for number in self.follower.read(|job| job.segments.clone()) {
            index.rewrite(number).await?;
        }
        self.save(|job| job.has_erased_ahead = true).await?;
        removed.map(drop)
    }

    /// Makes one pass over the queues, the log, the copies, the index and the names. Returns how
    /// many entries, copies and names the pass has erased or removed.
    async fn round(&self, target: &Target) -> Result<u64, TaskError> {
        let (erasures, erased_before) = (self.erasures, self.follower.read(|job| job.erased));
        self.erase_pending().await?;
        let through = self.wait_for_queues().await?;
        let mut removed = self.erase_log(target, through).await?;

        let (mut names, mut next) = (Names::new(erasures, target), Some(0));
        while let Some(after) = next {
            let seqs;
            (seqs, next) = names.alert_events(after).await?;
            self.erase(seqs, |_| {}).await?;
        }
        removed += self.remove_copies(target).await?;
        erasures.memory.order_to_forget(erasures.tail.fresh_head().await?).await?;
        self.wait_for_all_nodes().await?;
        self.rewrite_index().await?;
        removed += names.forget().await?;
        self.go_on_if(|_| true).await?;
        Ok(self.follower.read(|job| job.erased) - erased_before + removed as u64)
    }

    /// Erases the matching entries from `Job::searched_through` up to `through`. Returns how many
    /// copies and held entries it has removed, which excludes the entries erased in place.
    async fn erase_log(&self, target: &Target, through: Seq) -> Result<usize, TaskError> {
        let mut removed = 0;
        loop {
            self.erase_records(target).await?;
            if self.follower.read(|job| job.erased_records.len()) >= MAX_ERASED_RECORDS {
                removed += self.remove_copies(target).await?;
                self.save(|job| job.erased_records.clear()).await?;
            }
            let after = self.follower.read(|job| job.searched_through);
            if after >= through {
                return Ok(removed);
            }
            let page = self.erasures.next_page(target, after, through).await?;
            if !page.held.is_empty() {
                removed += page.held.len();
                self.erasures.store.remove_entries(page.held).await?;
            }
            self.erase(page.events, |job| {
                job.erased_records.extend(page.records.iter().map(hash));
                (job.searched_through, job.records) = (page.through, page.records);
            })
            .await?;
        }
    }

    async fn erase_records(&self, target: &Target) -> Result<(), TaskError> {
        let (mut seqs, mut held) = (Vec::new(), Vec::new());
        for record in self.follower.read(|job| job.records.clone()) {
            let versions = self.erasures.versions(target, &record).await?;
            seqs.extend(versions.visible);
            held.extend(versions.held_through.map(|through| (record, through)));
        }
        if !held.is_empty() {
            self.erasures.store.remove_record_versions(held).await?;
        }
        for part in seqs.chunks(PAGE_ENTRIES) {
            self.erase(part.into(), |_| {}).await?;
        }
        self.follower.update_quietly(|job| job.records.clear());
        Ok(())
    }

    /// Erases the entries at `seqs`. `change` updates the job in the same save that records the
    /// seqs, before any entry is erased, so that a crash cannot make the search skip them.
    async fn erase(&self, seqs: Vec<Seq>, change: impl FnOnce(&mut Job)) -> Result<(), TaskError> {
        self.follower.update_quietly(change);
        if seqs.is_empty() {
            return Ok(());
        }
        let started = Instant::now();
        self.save(|job| {
            job.segments.extend(seqs.iter().copied().map(Segment::holding));
            job.pending = seqs;
            job.pending.sort_unstable();
        })
        .await?;
        self.erase_pending().await?;
        // Sleeping for as long as the work took leaves half of the store's time to ingestion.
        sleep(started.elapsed()).await;
        Ok(())
    }

    async fn erase_pending(&self) -> Result<(), TaskError> {
        let (Erasures { store, appender, .. }, seqs) =
            (self.erasures, self.follower.read(|job| job.pending.clone()));
        let Some(first) = seqs.first() else { return Ok(()) };
        erase_entries(&**store, &seqs).await?;
        // Readers get a gap below the retention mark, so an erased entry there is removed outright.
        let trimmed = state::trimmed_through(&**store).await?;
        for seq in seqs.iter().filter(|seq| **seq <= trimmed) {
            store.remove_events(*seq..=*seq).await?;
        }

        let (id, payload) = (
            Uuid::new_v5(&self.id, &first.to_be_bytes()),
            json!({ "erasure": self.id, "seqs": seqs }),
        );
        let notice =
            Draft::own(id, time::now(), ERASED_TYPE, &payload).map_err(StoreError::from)?;
        appender.append(&mut Batch::new([notice])).await?;
        self.follower.update(|job| job.erased += std::mem::take(&mut job.pending).len() as u64);
        Ok(())
    }

    async fn remove_copies(&self, target: &Target) -> Result<usize, TaskError> {
        let erased_records = self.follower.read(|job| job.erased_records.clone());
        Ok(Copies { erasures: self.erasures, target, erased_records }.remove().await?)
    }

    async fn rewrite_index(&self) -> Result<(), TaskError> {
        let Erasures { store, index, .. } = self.erasures;
        let mut numbers = self.follower.read(|job| job.segments.clone());
        // The oldest segment still contains values from the entries that retention has removed. The
        // search cannot find those entries, so that segment is always rebuilt.
        let trimmed = state::trimmed_through(&**store).await?;
        numbers.extend((trimmed > 0).then(|| Segment::holding(trimmed + 1)));
        for number in numbers {
            if index.rewrite(number).await? == Rewrite::Done {
                self.follower.update(|job| job.segments.remove(&number));
            }
        }
        Ok(())
    }
}

//! Carries erasures out, one at a time, on the node that holds the lease.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    Erasures,
    copies::Copies,
    job::Job,
    names::Names,
    target::{PAGE_ENTRIES, Target, hash},
};
use crate::{
    event::{Draft, ERASED_TYPE, Entry, Seq, time},
    outage::{Outage, TaskError},
    storage::{
        Order, Select, StoreError,
        log::{Batch, Follower, FollowerJob, Lease, index::Segment},
        state,
    },
};

const LEASE: &str = "erasure";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Bounds the job's size: with this many, their copies are looked for before it goes on.
const MAX_ERASED_RECORDS: usize = 20_000;

impl Erasures {
    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        let lease = Lease::new(self.store.clone(), LEASE);
        while !stop.is_cancelled() {
            self.memory.obey().await?;
            let Some(id) = Job::oldest(&*self.store).await? else {
                stop.run_until_cancelled(timeout(POLL_INTERVAL, self.has_news.notified())).await;
                continue;
            };
            let follower = Follower::new(self.store.clone(), lease.clone(), &Job::key(id));
            let run = Run { erasures: &self, id, follower, ended: stop.child_token() };
            run.follower.run(&run, &run.ended).await?;
        }
        Ok(())
    }
}

struct Run<'a> {
    erasures: &'a Erasures,
    id: Uuid,
    follower: Follower<Job>,
    ended: CancellationToken,
}

#[async_trait]
impl FollowerJob<Job> for Run<'_> {
    async fn check_ready(&self) -> Result<(), TaskError> {
        self.erasures.memory.obey().await?;
        // Another node may have finished it, and hold the lease for the next.
        if self.erasures.store.state_value(&Job::key(self.id)).await?.is_none() {
            return Err(TaskError::Restart);
        }
        Ok(self.erasures.broker.ready().await?)
    }

    async fn follow(&self, _: &Follower<Job>, stop: &CancellationToken) -> Result<(), TaskError> {
        stop.run_until_cancelled(self.carry_out()).await.transpose()?;
        self.ended.cancel();
        Ok(())
    }
}

impl Run<'_> {
    async fn carry_out(&self) -> Result<(), TaskError> {
        let (exists, request) = self.follower.read(|job| (job.exists, job.request.clone()));
        if !exists {
            return Ok(());
        }
        if let Some(request) = request {
            let target = Target::new(request)?;
            // A replay, a retry or retention may move a copy past a round, so the last must find nothing.
            self.round(&target).await?;
            while self.round(&target).await? > 0 {}
            self.save(|job| *job = Job { exists, erased: job.erased, ..Job::default() }).await?;
        }
        let (store, mut outage) = (&self.erasures.store, Outage::new("erasure"));
        while let Err(error) = store.scrub().await {
            let StoreError::Unavailable(_) = error else { return Err(error.into()) };
            outage.pause(&error).await;
        }
        let erased = self.follower.read(|job| job.erased);
        Job::finish(&**store, self.id, erased).await?;
        tracing::info!(id = %self.id, erased, "an erasure is done");
        Ok(())
    }

    async fn save(&self, change: impl FnOnce(&mut Job)) -> Result<(), TaskError> {
        self.follower.update_quietly(change);
        if self.follower.save_now().await? { Ok(()) } else { Err(TaskError::Restart) }
    }

    /// Returns how much it has found.
    async fn round(&self, target: &Target) -> Result<u64, TaskError> {
        let (erasures, erased_before) = (self.erasures, self.follower.read(|job| job.erased));
        self.erase_pending().await?;
        let through = erasures.wait_for_queues().await?;
        let mut removed = self.erase_log(target, through).await?;

        let (mut names, mut next) = (Names::new(erasures, target), Some(0));
        while let Some(after) = next {
            let seqs;
            (seqs, next) = names.alert_events(after).await?;
            self.erase(seqs, |_| {}).await?;
        }
        removed += self.remove_copies(target).await?;
        erasures.memory.order_to_forget(erasures.tail.fresh_head().await?).await?;
        erasures.call_the_roll().await?;
        self.rewrite_index().await?;
        removed += names.forget().await?;
        Ok(self.follower.read(|job| job.erased) - erased_before + removed as u64)
    }

    /// Returns how many copies it has removed on the way.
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
            self.erase(page.events, |job| {
                job.erased_records.extend(page.records.iter().map(hash));
                (job.searched_through, job.records) = (page.through, page.records);
            })
            .await?;
        }
    }

    async fn erase_records(&self, target: &Target) -> Result<(), TaskError> {
        let mut seqs = Vec::new();
        for record in self.follower.read(|job| job.records.clone()) {
            seqs.extend(self.erasures.versions(target, &record).await?);
        }
        for part in seqs.chunks(PAGE_ENTRIES) {
            self.erase(part.into(), |_| {}).await?;
        }
        self.follower.update_quietly(|job| job.records.clear());
        Ok(())
    }

    /// `change` is saved together with the seqs, before any is erased.
    async fn erase(&self, seqs: Vec<Seq>, change: impl FnOnce(&mut Job)) -> Result<(), TaskError> {
        self.follower.update_quietly(change);
        if seqs.is_empty() {
            return Ok(());
        }
        let started = tokio::time::Instant::now();
        self.save(|job| {
            job.segments.extend(seqs.iter().copied().map(Segment::holding));
            job.pending = seqs;
            job.pending.sort_unstable();
        })
        .await?;
        self.erase_pending().await?;
        // That leaves half of the time to ingestion.
        sleep(started.elapsed()).await;
        Ok(())
    }

    async fn erase_pending(&self) -> Result<(), TaskError> {
        let (Erasures { store, appender, .. }, seqs) =
            (self.erasures, self.follower.read(|job| job.pending.clone()));
        let Some(first) = seqs.first() else { return Ok(()) };
        let mut rest = &seqs[..];
        while !rest.is_empty() {
            let entries =
                store.read(Select::Seqs(rest.into()), Order::OldestFirst, rest.len()).await?;
            let Some(last) = entries.last().map(Entry::seq) else { break };
            store.replace(entries.iter().map(Entry::erased).collect()).await?;
            rest = &rest[rest.partition_point(|seq| *seq <= last)..];
        }
        store.remove_audit_lines(seqs.clone()).await?;
        // Retention has passed these, and kept them only because they were records' values.
        let trimmed = state::TRIMMED.load(&**store).await?.through;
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
        // The oldest segment still tells of the entries that retention has taken from it.
        let trimmed = state::TRIMMED.load(&**store).await?.through;
        numbers.extend((trimmed > 0).then(|| Segment::holding(trimmed + 1)));
        for number in numbers {
            if index.rewrite(number).await? {
                self.follower.update(|job| job.segments.remove(&number));
            }
        }
        Ok(())
    }
}

//! Builds stored segments again from the log: those that lack a summary, and those of erased entries.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::{Index, Segment, Summary, SummaryBuilder, Unstored};
use crate::{
    runtime::outage::TaskError,
    storage::{
        Order, Result,
        log::damage::{Salvaged, read_consecutive},
        state,
    },
};

const REBUILD_LEASE: &str = "index";
const REBUILD_TERM: Duration = Duration::from_secs(5);
/// How many segments are checked for a summary at once.
const REBUILD_WINDOW: u64 = 1024;

#[derive(PartialEq)]
pub enum Rewrite {
    Done,
    /// The segment is still in memory, and will be built from the log anyway.
    NotStoredYet,
}

impl Index {
    /// Writes the summaries that stored segments lack, newest first, and then has nothing more to do.
    pub async fn rebuild(self: Arc<Self>) -> Result<(), TaskError> {
        self.unless_damaged(self.rebuild_missing().await)?;
        std::future::pending().await
    }

    async fn rebuild_missing(&self) -> Result<()> {
        let (holder, mut rebuilt) = (Uuid::new_v4(), 0);
        let mut end = self.store.last_segment().await?.map_or(0, |last| last + 1);
        loop {
            let oldest = Segment::holding(state::trimmed_through(&*self.store).await? + 1);
            let window = oldest.max(end.saturating_sub(REBUILD_WINDOW))..end;
            if window.is_empty() {
                break;
            }
            let present = self.store.summarised(window.start..=end - 1).await?;
            let missing =
                window.clone().rev().filter(|number| present.binary_search(number).is_err());
            for number in missing {
                // Another node may be at it. What it has done by then is not done again.
                while !self.store.lease(REBUILD_LEASE, holder, REBUILD_TERM).await? {
                    sleep(REBUILD_TERM / 5).await;
                }
                if self.store.summarised(number..=number).await?.is_empty() {
                    let started = Instant::now();
                    self.store.put_summaries(Vec::from_iter(self.build(number).await?.1)).await?;
                    rebuilt += 1;
                    // It takes at most half of one core.
                    sleep(started.elapsed()).await;
                }
            }
            end = window.start;
        }
        if rebuilt > 0 {
            tracing::info!(segments = rebuilt, "rebuilt the index of words and counts");
        }
        Ok(())
    }

    /// Builds a stored segment and its summary again, from the log as it is now.
    pub async fn rewrite(&self, number: u64) -> Result<Rewrite> {
        let rewrite = async {
            if self.store.last_segment().await? < Some(number) {
                return Ok(Rewrite::NotStoredYet);
            }
            let (segment, summary) = self.build(number).await?;
            if let Some(segment) = segment {
                self.store.replace_segment(segment).await?;
            }
            self.store.put_summaries(Vec::from_iter(summary)).await.map(|()| Rewrite::Done)
        };
        Ok(self.unless_damaged(rewrite.await)?.unwrap_or(Rewrite::Done))
    }

    /// There is no summary if an entry cannot be read, and neither if all are trimmed.
    async fn build(&self, number: u64) -> Result<(Option<Segment>, Option<Arc<Summary>>)> {
        let (seqs, trimmed) = (Segment::seqs(number), state::trimmed_through(&*self.store).await?);
        let start = trimmed.max(seqs.start() - 1);
        let (mut postings, mut builder, mut summary) =
            (Unstored::after(start), SummaryBuilder::after(start), None);
        while postings.through() < *seqs.end() {
            match read_consecutive(
                &*self.store,
                postings.through() + 1..=*seqs.end(),
                Order::OldestFirst,
                1024,
            )
            .await?
            {
                Salvaged::Intact(page) => page.iter().for_each(|entry| {
                    postings.add(entry);
                    summary = builder.add(entry);
                }),
                Salvaged::Damaged(damaged) => postings.skip_through(*damaged.end()),
            }
        }
        Ok((postings.full.pop(), summary))
    }
}

//! Goes through every match of a filter, for a question about all of them.

use std::{ops::RangeInclusive, sync::atomic::Ordering::Relaxed};

use super::{Index, Keys, Rows, Segment, SummaryPart};
use crate::{
    event::{Entry, Filter, Seq},
    runtime::read_scheduler::Turn,
    storage::{Order, Result, StoreError},
};

/// How many segments the postings are asked about at once.
const WINDOW_SEGMENTS: u64 = 4096;
/// The work of one step, after which the question may have to give up its turn.
const STEP_SEGMENTS: usize = 32;
const STEP_ENTRIES: usize = 4096;

/// It is given each match once, in either form, and in no particular order.
pub trait Tally: Send {
    type Error: From<StoreError> + Send;

    /// If so, it is only given entries.
    fn reads_content(&self) -> bool;

    fn add_entry(&mut self, entry: &Entry) -> Result<(), Self::Error>;

    fn add_rows(&mut self, rows: &Rows<'_>) -> Result<(), Self::Error>;
}

impl Index {
    /// It goes from the newest entry back, so what retention takes meanwhile leaves no hole. It
    /// fails if it could have missed an entry.
    pub async fn tally<T: Tally>(
        &self,
        filter: &Filter,
        range: RangeInclusive<Seq>,
        tally: &mut T,
        turn: &mut Turn,
    ) -> Result<(), T::Error> {
        let range = self.untrimmed(range).await?;
        if let Some(damaged) = self.totals.borrow().damaged.first_within(&range, Order::NewestFirst)
        {
            return Err(damage(&damaged).into());
        }
        let uses_columns = !filter.reads_content() && !tally.reads_content();
        let sealed = if uses_columns { self.unstored.borrow().sealed_segments() } else { 0 };
        let first_unsealed = *Segment::seqs(sealed).start();
        self.tally_entries(filter, first_unsealed.max(*range.start())..=*range.end(), tally, turn)
            .await?;

        let mut range = *range.start()..=(first_unsealed - 1).min(*range.end());
        while !range.is_empty() {
            let last = Segment::holding(*range.end());
            let first =
                Segment::holding(*range.start()).max(last.saturating_sub(WINDOW_SEGMENTS - 1));
            for numbers in self.likely_segments(filter, first..=last).await?.rchunks(STEP_SEGMENTS)
            {
                range = self.untrimmed(range).await?;
                self.tally_segments(filter, numbers, &range, tally, turn).await?;
            }
            range = *range.start()..=Segment::seqs(first).start() - 1;
        }
        Ok(())
    }

    /// Those of `window` that the postings do not rule out, in rising order.
    async fn likely_segments(
        &self,
        filter: &Filter,
        window: RangeInclusive<u64>,
    ) -> Result<Vec<u64>> {
        let first_unstored = Segment::holding(self.unstored.borrow().stored_through() + 1);
        let conditions = Keys::of(filter, self.totals.borrow().all_types().as_deref());
        let mut numbers: Vec<u64> = window.clone().collect();
        for keys in conditions.iter().filter(|_| !self.is_damaged.load(Relaxed)) {
            let found = self.store.segments_with(
                keys,
                window.clone(),
                Order::OldestFirst,
                WINDOW_SEGMENTS as usize,
            );
            if let Some(found) = self.unless_damaged(found.await)? {
                numbers.retain(|number| {
                    *number >= first_unstored || found.binary_search(number).is_ok()
                });
            }
        }
        Ok(numbers)
    }

    async fn tally_segments<T: Tally>(
        &self,
        filter: &Filter,
        numbers: &[u64],
        range: &RangeInclusive<Seq>,
        tally: &mut T,
        turn: &mut Turn,
    ) -> Result<(), T::Error> {
        let mut unread = numbers.to_vec();
        turn.yield_if_over().await;
        let visit = |number, columns: &[u8]| match Rows::matching(columns, filter, range) {
            Some(rows) => {
                unread.retain(|other| *other != number);
                tally.add_rows(&rows)
            }
            None => Ok(()),
        };
        self.each_summary(SummaryPart::Columns, numbers, visit).await?;
        for seqs in unread.into_iter().rev().map(Segment::seqs) {
            self.tally_entries(
                filter,
                *seqs.start().max(range.start())..=*seqs.end().min(range.end()),
                tally,
                turn,
            )
            .await?;
        }
        Ok(())
    }

    async fn tally_entries<T: Tally>(
        &self,
        filter: &Filter,
        mut range: RangeInclusive<Seq>,
        tally: &mut T,
        turn: &mut Turn,
    ) -> Result<(), T::Error> {
        while !range.is_empty() {
            turn.yield_if_over().await;
            let found =
                self.search(filter, range.clone(), Order::NewestFirst, STEP_ENTRIES).await?;
            if let Some(damaged) = &found.damaged {
                return Err(damage(damaged).into());
            }
            found.entries.iter().try_for_each(|entry| tally.add_entry(entry))?;
            range = Order::NewestFirst.rest(&range, found.reached().unwrap_or(0));
        }
        Ok(())
    }
}

fn damage(seqs: &RangeInclusive<Seq>) -> StoreError {
    StoreError::Damaged(format!("the entries {} to {}", seqs.start(), seqs.end()))
}

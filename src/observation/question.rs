//! Runs a question about the whole log, which may take long.

use std::{ops::RangeInclusive, time::Duration};

use tokio::{sync::Semaphore, time::timeout};

use super::Observation;
use crate::{
    event::{Filter, Seq},
    http::Problem,
    storage::log::index::Tally,
};

const MAX_QUESTIONS: usize = 16;
const MAX_TRIALS: usize = 4;
const TRIAL_TIME: Duration = Duration::from_secs(1);

/// Limits the counts and latest values that are being worked out, each of which takes a few MiB.
pub(super) struct QuestionLimits {
    running: Semaphore,
    /// While the limit is reached, a new question still gets a short trial, in case it is cheap.
    on_trial: Semaphore,
}

impl Default for QuestionLimits {
    fn default() -> Self {
        Self { running: Semaphore::new(MAX_QUESTIONS), on_trial: Semaphore::new(MAX_TRIALS) }
    }
}

impl Observation {
    /// Returns the filled tally, and the last seq that it covers. Dropping the future stops the work.
    pub(super) async fn ask<T: Tally<Error = Problem> + Clone + 'static>(
        &self,
        filter: Filter,
        range: RangeInclusive<Seq>,
        empty_tally: T,
    ) -> Result<(T, Seq), Problem> {
        let limits = &self.shared.questions;
        let answer = || self.answer(filter.clone(), range.clone(), empty_tally.clone());
        if let Ok(_permit) = limits.running.try_acquire() {
            return answer().await;
        }
        if let Ok(_permit) = limits.on_trial.acquire().await
            && let Ok(answered) = timeout(TRIAL_TIME, answer()).await
        {
            return answered;
        }
        let _permit = limits.running.acquire().await;
        answer().await
    }

    async fn answer<T: Tally<Error = Problem> + 'static>(
        &self,
        filter: Filter,
        range: RangeInclusive<Seq>,
        mut tally: T,
    ) -> Result<(T, Seq), Problem> {
        let through = self.tail.fresh_head().await?.min(*range.end());
        let (index, client) = (self.readers.index.clone(), self.readers.scheduler.client());
        let answering = client.run_in_turns(move |mut turn| async move {
            index.tally(&filter, *range.start()..=through, &mut tally, &mut turn).await?;
            Ok((tally, through))
        });
        answering.await
    }
}

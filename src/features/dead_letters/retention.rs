//! Removes old dead letters, if `retention.dead_letters_max_age` is set.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use uuid::Builder;

use crate::{
    runtime::outage::TaskError,
    storage::{
        DeadLetterStore, LetterQuery, Result,
        trimming::{Step, Trimming},
    },
};

pub struct LetterRetention {
    pub store: Arc<dyn DeadLetterStore>,
    pub max_age: Duration,
}

impl LetterRetention {
    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        let mut trimming = Trimming::of("dead letters");
        loop {
            trimming.run_step(self.step()).await?;
        }
    }

    async fn step(&self) -> Result<Step> {
        let now = Timestamp::now().duration_since(Timestamp::UNIX_EPOCH).unsigned_abs();
        let oldest_kept = now.saturating_sub(self.max_age).as_millis() as u64;
        // A letter's id begins with the time at which it was parked.
        let before = Some(Builder::from_unix_timestamp_millis(oldest_kept, &[0; 10]).into_uuid());
        let query = LetterQuery { before, ..LetterQuery::default() };
        Ok(self.store.remove_letter_page(&query).await?.map_or(Step::Idle, |_| Step::Progressed))
    }
}

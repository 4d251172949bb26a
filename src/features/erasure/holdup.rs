//! What an erasure does while it cannot go on: it says why, and has every running erasure, itself
//! included, erase what can be reached already.
//!
//! Erasures still finish one at a time. Two that worked at once could write each other's erased
//! entries back into a segment of the index.

use std::pin::pin;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{
    job::Job,
    run::{Goal, HELD_UP_AFTER, POLL_INTERVAL, Run},
};
use crate::runtime::outage::TaskError;

impl Run<'_> {
    /// Awaits `waiting`. If that is slow or fails, the erasure is held up by `what`.
    pub(super) async fn wait_for(
        &self,
        what: &str,
        waiting: impl Future<Output = Result<(), TaskError>>,
    ) -> Result<(), TaskError> {
        let mut waiting = pin!(waiting);
        let outcome = match timeout(HELD_UP_AFTER, &mut waiting).await {
            Ok(outcome) => outcome,
            Err(_) => {
                let is_over = CancellationToken::new();
                let waiting = async {
                    let _when_over = is_over.drop_guard_ref();
                    waiting.await
                };
                let (outcome, meanwhile) = tokio::join!(waiting, self.stay_held_up(what, &is_over));
                meanwhile.and(outcome)
            }
        };
        match outcome {
            Ok(()) => self.go_on_if(|cause| cause.starts_with(what)).await,
            Err(TaskError::Outage(cause)) => Err(TaskError::Outage(format!("{what}: {cause}"))),
            Err(error) => Err(error),
        }
    }

    async fn stay_held_up(
        &self,
        cause: &str,
        is_over: &CancellationToken,
    ) -> Result<(), TaskError> {
        while !is_over.is_cancelled() {
            self.hold_up(cause).await?;
            let news = timeout(POLL_INTERVAL, self.erasures.has_news.notified());
            is_over.run_until_cancelled(news).await;
        }
        Ok(())
    }

    /// Call it again and again for as long as the cause lasts.
    pub(super) async fn hold_up(&self, cause: &str) -> Result<(), TaskError> {
        if self.follower.read(|job| job.held_up_by.as_deref() != Some(cause)) {
            if self.follower.read(|job| job.held_up_by.is_none()) {
                tracing::warn!(id = %self.id, cause, "an erasure is held up");
            }
            self.save(|job| job.held_up_by = Some(cause.into())).await?;
        }
        // An erasure that fails here meets the same error in its own turn, and reports it then.
        let _ = self.erase_ahead().await;
        for id in Job::running(&*self.erasures.store).await? {
            if id != self.id && !self.erased_ahead.lock().contains(&id) {
                let later = Run::new(
                    self.erasures,
                    self.lease,
                    id,
                    Goal::EraseAhead,
                    self.ended.child_token(),
                );
                if later.follower.run(&later, &later.ended).await.is_ok() {
                    self.erased_ahead.lock().insert(id);
                }
            }
        }
        Ok(())
    }

    /// Says that the erasure is no longer held up, if it was by a cause that `is_over` accepts.
    pub(super) async fn go_on_if(&self, is_over: impl Fn(&str) -> bool) -> Result<(), TaskError> {
        if self.follower.read(|job| job.held_up_by.as_deref().is_some_and(is_over)) {
            self.save(|job| job.held_up_by = None).await?;
        }
        Ok(())
    }
}

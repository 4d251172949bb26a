//! Handles an erasure that is held up, for example by a queue that does not drain. The erasure
//! records the cause in its status. It then has every running erasure, itself included, "erase
//! ahead": erase what is already in the log and the store, without waiting for the queues.
//!
//! Erasures still work one at a time. If two worked at once, each could write the content that the
//! other has erased back into a segment of the index.

use std::pin::pin;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{
    job::Job,
    run::{Goal, HELD_UP_AFTER, POLL_INTERVAL, Run},
};
use crate::runtime::outage::TaskError;

impl Run<'_> {
    /// Awaits `waiting`. If that takes longer than `HELD_UP_AFTER`, the erasure is reported as held
    /// up by `what`. An outage error is returned with `what` as a prefix.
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

    /// Records `cause` in the erasure's status, and lets every running erasure erase ahead. Call
    /// this repeatedly while the cause lasts, so that newly requested erasures also erase ahead.
    pub(super) async fn hold_up(&self, cause: &str) -> Result<(), TaskError> {
        if self.follower.read(|job| job.held_up_by.as_deref() != Some(cause)) {
            if self.follower.read(|job| job.held_up_by.is_none()) {
                tracing::warn!(id = %self.id, cause, "an erasure is held up");
            }
            self.save(|job| job.held_up_by = Some(cause.into())).await?;
        }
        // Errors from erasing ahead are ignored, here and in the loop. Each erasure repeats the
        // work in its own rounds, and reports a lasting error then.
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

    /// Clears the erasure's `held_up_by`, if `is_over` returns true for the recorded cause.
    pub(super) async fn go_on_if(&self, is_over: impl Fn(&str) -> bool) -> Result<(), TaskError> {
        if self.follower.read(|job| job.held_up_by.as_deref().is_some_and(is_over)) {
            self.save(|job| job.held_up_by = None).await?;
        }
        Ok(())
    }
}

//! The answer that senders wait for while their events are in memory only.

use tokio::sync::watch;

use super::BrokerError;

/// The messages of one publish share it. Once one of them has failed, none of the others is stored,
/// so that the log never has a later part of a request without the earlier ones.
pub struct Confirmation(watch::Sender<Result<usize, BrokerError>>);

impl Confirmation {
    pub(super) fn of(messages: usize) -> Self {
        Self(watch::Sender::new(Ok(messages)))
    }

    pub(super) fn ack_one(&self) {
        self.0.send_if_modified(|state| {
            state.as_mut().is_ok_and(|unacked| {
                *unacked -= 1;
                *unacked == 0
            })
        });
    }

    /// Does nothing if the senders have their answer already.
    pub fn fail(&self, error: impl FnOnce() -> BrokerError) {
        self.0.send_if_modified(|state| {
            let is_open = matches!(state, Ok(1..));
            if is_open {
                *state = Err(error());
            }
            is_open
        });
    }

    pub fn has_failed(&self) -> bool {
        self.0.borrow().is_err()
    }

    /// Waits until every message is acked, or one has failed.
    pub(super) async fn outcome(&self) -> Result<(), BrokerError> {
        let _ = self.0.subscribe().wait_for(|state| !matches!(state, Ok(1..))).await;
        self.0.borrow().clone().map(drop)
    }
}

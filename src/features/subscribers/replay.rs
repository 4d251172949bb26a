//! Replays the dead letters of a webhook or of a pull subscriber.

use super::{
    Subscribers,
    again::send_again,
    fact::{Content, ReadyFact},
    subscriber::{Origin, Subscriber},
};
use crate::{
    broker::topology::subscriber_queue,
    features::dead_letters::ReplayOutcome,
    storage::{DeadLetter, Result, lists::Positions},
};

impl Subscribers {
    /// Adds the facts of these dead letters, which all come from `queue`, to the subscriber's
    /// resend list. Returns an outcome for each letter.
    pub async fn replay(&self, queue: &str, letters: &[DeadLetter]) -> Result<Vec<ReplayOutcome>> {
        let subscriber = match queue.strip_prefix(&subscriber_queue("")) {
            Some(name) => self.refresh_one(name).await?,
            None => None,
        };
        let Some(subscriber) = subscriber.filter(|found| found.origin != Origin::Orphaned) else {
            return Ok(vec![ReplayOutcome::WithoutQueue; letters.len()]);
        };
        let outcomes: Vec<_> = letters.iter().map(|letter| subscriber.judge(letter)).collect();
        let taken = letters.iter().zip(&outcomes);
        let taken = taken.filter(|(_, outcome)| **outcome == ReplayOutcome::Replayed);
        let bodies: Vec<_> = taken.map(|(letter, _)| letter.body.clone()).collect();
        if !bodies.is_empty() {
            let positions = Positions::default();
            let owner = (&*subscriber.spec.name, subscriber.id());
            send_again(&*self.context.store, owner, bodies, |_| Some(positions.next())).await?;
            self.announce(&subscriber.spec.name).await?;
        }
        Ok(outcomes)
    }
}

impl Subscriber {
    /// A fact that the subscriber no longer wants stays a dead letter, since a replay would drop it
    /// unsent. A letter that is not a valid fact counts as replayed, and is parked again.
    fn judge(&self, letter: &DeadLetter) -> ReplayOutcome {
        let is_unwanted = |fact| !self.spec.selection.wants(&Content::Fact(fact).entry());
        if !self.has_parked(letter) {
            ReplayOutcome::WithoutQueue
        } else if ReadyFact::parse(&letter.body).is_ok_and(is_unwanted) {
            ReplayOutcome::OutsideFilter
        } else {
            ReplayOutcome::Replayed
        }
    }

    /// Returns whether this subscriber parked the letter, and not an earlier subscriber of the same
    /// name. A letter without a subscriber id belongs to this subscriber if the letter is newer,
    /// which the ids show because both begin with a time. A subscriber from the configuration file
    /// owns all such letters, because it takes over the queue that had its name.
    fn has_parked(&self, letter: &DeadLetter) -> bool {
        match letter.subscriber_id() {
            Some(id) => id == self.id(),
            None => self.id() < letter.id || self.definition.is_from_file,
        }
    }
}

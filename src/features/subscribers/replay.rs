//! Takes back the dead letters of a webhook or of workers.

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
    /// Has the facts of these letters of one queue sent again, ahead of the log's. Returns an outcome
    /// for each letter.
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
    /// A fact that would be dropped unsent stays a letter. One that is no fact is parked again.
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

    /// A letter that names no subscriber is this one's if it is the younger of the two, since both
    /// ids begin with their time. A subscriber from the file also takes over the letters of the queue
    /// that had its name.
    fn has_parked(&self, letter: &DeadLetter) -> bool {
        match letter.subscriber_id() {
            Some(id) => id == self.id(),
            None => self.id() < letter.id || self.definition.is_from_file,
        }
    }
}

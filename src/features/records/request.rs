//! One requested change of a record, and whether it is to be written.

use tokio::{sync::oneshot, time::Instant};

use super::preconditions::Preconditions;
use crate::{
    event::{Arrival, Entry, RecordChange, RecordKey, Seq, json::Json},
    features::keys::Access,
    storage::{Result, StoreError},
};

#[derive(Clone, Debug)]
pub(super) enum RecordWrite {
    Written(Seq),
    /// The record has had this value since this seq.
    Unchanged(Seq),
    /// There was nothing to delete.
    Absent,
    PreconditionFailed,
    /// It would replace a value that the caller may not see.
    Forbidden,
    Refused(String),
}

pub(super) struct Request {
    pub key: RecordKey,
    /// `None` deletes the record.
    pub value: Option<Json>,
    pub preconditions: Preconditions,
    pub arrival: Arrival,
    pub access: Access,
}

/// A request that has no answer yet.
pub(super) struct Pending {
    pub request: Request,
    pub since: Instant,
    /// It holds for as long as the record's newest entry stays the same.
    pub decision: Option<Decision>,
    /// Whether every write that was under way when it arrived has since landed or failed.
    pub is_settled: bool,
    /// Whether an erasure was running after it had arrived, once that has been looked up. The value
    /// is then written even if it is unchanged, since the erasure may take the present version.
    pub meets_erasure: Option<bool>,
    /// Where an earlier attempt has put it, out of every reader's sight.
    pub written_below_retention: Option<Seq>,
    reply: Option<oneshot::Sender<Result<RecordWrite>>>,
}

pub(super) struct Decision {
    pub newest: Option<Seq>,
    /// The answer, if nothing is to be written.
    pub skip: Option<RecordWrite>,
}

impl RecordWrite {
    fn is_unchanged(&self) -> bool {
        matches!(self, Self::Unchanged(_))
    }
}

impl Request {
    pub fn to_entry(&self) -> Entry {
        let value = self.value.as_ref().map(Json::view);
        RecordChange { key: self.key.clone(), value }.to_entry(&self.arrival)
    }

    pub fn size(&self) -> usize {
        self.value.as_ref().map_or(0, |value| value.view().get().len())
    }

    fn reason_to_skip(&self, newest: Option<&Entry>) -> Option<RecordWrite> {
        let mut current =
            newest.and_then(|entry| Some((entry.seq(), entry.record_change()?.value?)));
        if newest.is_some_and(|entry| !self.access.may_see(entry))
            && current.take().is_some()
            && self.value.is_some()
        {
            return Some(RecordWrite::Forbidden);
        }
        let seq = current.map(|(seq, _)| seq);
        if !(self.preconditions.if_match(seq) && self.preconditions.if_none_match(seq)) {
            return Some(RecordWrite::PreconditionFailed);
        }
        match (current, &self.value) {
            (None, None) => Some(RecordWrite::Absent),
            (Some((seq, old)), Some(new)) if old == new.view() => Some(RecordWrite::Unchanged(seq)),
            _ => None,
        }
    }
}

impl Pending {
    pub fn new(request: Request, reply: oneshot::Sender<Result<RecordWrite>>) -> Self {
        Self {
            request,
            since: Instant::now(),
            decision: None,
            is_settled: false,
            meets_erasure: None,
            written_below_retention: None,
            reply: Some(reply),
        }
    }

    /// False once it is answered, or its client has left.
    pub fn is_awaited(&self) -> bool {
        self.reply.as_ref().is_some_and(|reply| !reply.is_closed())
    }

    /// Whether an answer that writes nothing can be given yet.
    pub fn may_skip_with(&self, answer: &RecordWrite) -> bool {
        self.is_settled && (self.meets_erasure.is_some() || !answer.is_unchanged())
    }

    pub fn answer(&mut self, answer: Result<RecordWrite>) {
        self.decision = None;
        if let Some(reply) = self.reply.take() {
            let _ = reply.send(answer);
        }
    }

    pub fn decide(&mut self, newest: Option<&Entry>) {
        let seq = newest.map(Entry::seq);
        // Its own earlier attempt does not make it "unchanged": no reader of the log has seen that.
        let is_own = seq.is_some() && seq == self.written_below_retention;
        let must_write = |skip: &RecordWrite| {
            is_own || (skip.is_unchanged() && self.meets_erasure == Some(true))
        };
        let skip = self.request.reason_to_skip(newest).filter(|skip| !must_write(skip));
        self.decision = Some(Decision { newest: seq, skip });
    }

    /// A value that cannot be read can still be replaced, if nothing depends on it.
    pub fn decide_on_damage(&mut self, damage: StoreError) {
        if self.request.preconditions.any() || self.request.access.is_restricted() {
            return self.answer(Err(damage));
        }
        self.decision = Some(Decision { newest: None, skip: None });
    }
}

//! Writes one change of a record.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{Appender, PATIENCE, Turn, check_patience};
use crate::{
    event::{Arrival, Entry, RecordChange, Seq},
    storage::{Clash, Result, StoreError},
};

/// By then the connection that carried an unanswered write has been closed.
const IN_DOUBT_LIFETIME: Duration = Duration::from_secs(75);

#[derive(Debug)]
pub enum RecordWrite {
    Written(Seq),
    /// The record has had this value since this seq.
    Unchanged(Seq),
    /// There was nothing to delete.
    Absent,
    PreconditionFailed,
    Refused(String),
}

impl Appender {
    /// Changes a record if `precondition`, where there is one, accepts the seq of its present
    /// value. The check is exact, because the append at head + 1 only succeeds if nothing came
    /// between.
    pub async fn write_record(
        &self,
        change: &RecordChange<'_>,
        arrival: &Arrival,
        precondition: Option<impl Fn(Option<Seq>) -> bool>,
    ) -> Result<RecordWrite> {
        let started = Instant::now();
        let mut turn = timeout(PATIENCE, self.turn.lock())
            .await
            .map_err(|_| StoreError::Unavailable("an earlier write has not finished".into()))?;
        turn.head = None;
        let (mut stray, mut is_settled) = (None, false);
        loop {
            let (read_at, head) = (Instant::now(), self.read_head().await?);
            let skipped = match self.store.record(&change.key, head).await {
                // A value that cannot be read can still be replaced.
                Err(StoreError::Damaged(_)) if precondition.is_none() => None,
                Ok(Some(newest)) if Some(newest.seq()) == stray => None,
                newest => reason_to_skip(change, newest?.as_ref(), precondition.as_ref()),
            };
            match skipped {
                Some(answer) if is_settled => return Ok(answer),
                Some(_) => {
                    self.settle_pending_writes(&mut turn, head).await?;
                    is_settled = true;
                    continue;
                }
                None => {}
            }

            let mut entry = change.to_entry(arrival);
            entry.renumber(head + 1);
            let earlier = turn.in_doubt.replace((entry.clone(), Instant::now()));
            let inserted = self.store.insert(&[&entry]).await?;
            // The seq is now taken, by this write or by another, unless this one was refused.
            turn.in_doubt =
                earlier.filter(|_| matches!(inserted.stopped_by, Some(Clash::Refused(_))));
            match inserted.stopped_by {
                None if self.may_be_trimmed(head + 1, read_at).await? => stray = Some(head + 1),
                None => {
                    self.tail.extend([entry]);
                    return Ok(RecordWrite::Written(head + 1));
                }
                Some(Clash::Refused(cause)) => return Ok(RecordWrite::Refused(cause)),
                Some(Clash::Seq | Clash::Id) => check_patience(started)?,
            }
        }
    }

    /// An answer that writes nothing takes no seq, so nothing stops an earlier write that timed out
    /// from committing after it. PUT 1 succeeds, PUT 2 times out, PUT 1 is "unchanged", and then the
    /// value becomes 2. So such a write is brought to its end before the record is read again.
    async fn settle_pending_writes(&self, turn: &mut Turn, head: Seq) -> Result<()> {
        // It may not even have reached the store yet. Sent again, it takes its seq or finds it
        // taken, and either way the first copy can no longer do so.
        if let Some((entry, sent_at)) = &turn.in_doubt
            && entry.seq() == head + 1
            && sent_at.elapsed() < IN_DOUBT_LIFETIME
        {
            self.store.insert(&[entry]).await?;
        }
        self.store.settle().await?;
        turn.in_doubt = None;
        Ok(())
    }
}

fn reason_to_skip(
    change: &RecordChange<'_>,
    newest: Option<&Entry>,
    precondition: Option<impl Fn(Option<Seq>) -> bool>,
) -> Option<RecordWrite> {
    let present = newest.and_then(|entry| Some((entry.seq(), entry.record_change()?.value?)));
    if precondition.is_some_and(|holds| !holds(present.map(|(seq, _)| seq))) {
        return Some(RecordWrite::PreconditionFailed);
    }
    match (present, change.value) {
        (None, None) => Some(RecordWrite::Absent),
        (Some((seq, old)), Some(new)) if old == new => Some(RecordWrite::Unchanged(seq)),
        _ => None,
    }
}

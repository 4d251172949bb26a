//! Writes one change of a record.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::RecordChange;
use crate::{
    event::{Arrival, Entry, Seq},
    keys::Access,
    storage::{
        Result, Store, StoreError,
        log::{AppendLock, Appender, Head, SingleAppend},
    },
};

/// After this long, the connection that carried an unanswered write has been closed.
const UNANSWERED_LIFETIME: Duration = Duration::from_secs(75);

#[derive(Debug)]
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

pub struct RecordWriter {
    store: Arc<dyn Store>,
    appender: Arc<Appender>,
    /// A change that was sent to the store and never answered, and when it was sent. Only the
    /// holder of the append lock uses it.
    unanswered: Mutex<Option<(Entry, Instant)>>,
}

impl RecordWriter {
    pub fn new(store: Arc<dyn Store>, appender: Arc<Appender>) -> Self {
        Self { store, appender, unanswered: Mutex::default() }
    }

    /// Changes a record if `precondition`, when given, accepts the seq of its current value. The
    /// check is atomic, because the append at head + 1 only succeeds if nothing was appended in
    /// between.
    pub(super) async fn write(
        &self,
        change: &RecordChange<'_>,
        arrival: &Arrival,
        access: &Access,
        precondition: Option<impl Fn(Option<Seq>) -> bool>,
    ) -> Result<RecordWrite> {
        let started = Instant::now();
        let mut lock = timeout(Appender::TIMEOUT, self.appender.lock())
            .await
            .map_err(|_| StoreError::Unavailable("an earlier write has not finished".into()))?;
        let (mut written_below_retention, mut is_settled) = (None, false);
        loop {
            let head = lock.read_head().await?;
            let skip = match self.store.record(&change.key, head.seq).await {
                // A value that cannot be read can still be replaced.
                Err(StoreError::Damaged(_))
                    if precondition.is_none() && !access.is_restricted() =>
                {
                    None
                }
                // The newest entry is this same write, from the previous iteration. It is not
                // "unchanged": no reader of the log has seen it, so it has to be appended again.
                Ok(Some(newest)) if Some(newest.seq()) == written_below_retention => None,
                newest => reason_to_skip(change, newest?.as_ref(), access, precondition.as_ref()),
            };
            if let Some(answer) = skip {
                if is_settled {
                    return Ok(answer);
                }
                self.settle_pending_writes(head).await?;
                is_settled = true;
                continue;
            }

            match self.append(&mut lock, head, change.to_entry(arrival)).await? {
                SingleAppend::Stored => return Ok(RecordWrite::Written(head.seq + 1)),
                SingleAppend::Refused(cause) => return Ok(RecordWrite::Refused(cause)),
                SingleAppend::BelowRetention => written_below_retention = Some(head.seq + 1),
                SingleAppend::SeqTaken => Appender::check_timeout(started)?,
            }
        }
    }

    /// Remembers the entry for as long as its outcome is unknown.
    async fn append(
        &self,
        lock: &mut AppendLock<'_>,
        head: Head,
        mut entry: Entry,
    ) -> Result<SingleAppend> {
        entry.renumber(head.seq + 1);
        let earlier = self.unanswered.lock().replace((entry.clone(), Instant::now()));
        let outcome = lock.append_one(head, entry).await?;
        // An earlier write can only still land if this one has left the seq free.
        let is_seq_free = matches!(outcome, SingleAppend::Refused(_));
        *self.unanswered.lock() = earlier.filter(|_| is_seq_free);
        Ok(outcome)
    }

    /// A response that writes nothing takes no seq, so nothing stops an earlier write that timed
    /// out from committing after it. PUT 1 succeeds, PUT 2 times out, PUT 1 is "unchanged", and
    /// then the value becomes 2. So any such write is resolved before the record is read again.
    async fn settle_pending_writes(&self, head: Head) -> Result<()> {
        // The write may not even have reached the store yet. A resend either takes its seq or finds
        // it taken, and either way the first copy can no longer commit.
        let unanswered = self.unanswered.lock().clone();
        if let Some((entry, sent_at)) = unanswered
            && entry.seq() == head.seq + 1
            && sent_at.elapsed() < UNANSWERED_LIFETIME
        {
            self.store.insert(&[&entry]).await?;
        }
        self.store.settle().await?;
        *self.unanswered.lock() = None;
        Ok(())
    }
}

fn reason_to_skip(
    change: &RecordChange<'_>,
    newest: Option<&Entry>,
    access: &Access,
    precondition: Option<impl Fn(Option<Seq>) -> bool>,
) -> Option<RecordWrite> {
    let mut current = newest.and_then(|entry| Some((entry.seq(), entry.record_change()?.value?)));
    if newest.is_some_and(|entry| !access.may_see(entry))
        && current.take().is_some()
        && change.value.is_some()
    {
        return Some(RecordWrite::Forbidden);
    }
    if precondition.is_some_and(|holds| !holds(current.map(|(seq, _)| seq))) {
        return Some(RecordWrite::PreconditionFailed);
    }
    match (current, change.value) {
        (None, None) => Some(RecordWrite::Absent),
        (Some((seq, old)), Some(new)) if old == new => Some(RecordWrite::Unchanged(seq)),
        _ => None,
    }
}

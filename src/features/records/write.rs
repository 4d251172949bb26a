//! Writes records. The requests that arrive during one commit share the next.
//!
//! Each round reads the head and the records as of it, and appends directly after that head. The
//! append only succeeds if nothing came in between, so preconditions are exact on any number of nodes.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use tokio::{
    sync::{Mutex, mpsc, oneshot},
    time::timeout_at,
};

use super::{
    request::{Pending, RecordWrite, Request},
    unanswered::Unanswered,
};
use crate::{
    event::{Entry, Seq},
    features::erasure::Erasures,
    runtime::outage::TaskError,
    storage::{
        Clash, Inserted, Order, Result, Select, Store, StoreError,
        log::{AppendLock, Appender, Head, Landed},
    },
};

const MAX_GROUP: usize = 256;
/// A group ends with the value that takes it past this.
const GROUP_BYTES: usize = 2 << 20;

pub struct RecordWriter {
    store: Arc<dyn Store>,
    appender: Arc<Appender>,
    /// Each request in it holds its share of the node's budget for requests.
    requests: mpsc::UnboundedSender<Pending>,
    inbox: Mutex<mpsc::UnboundedReceiver<Pending>>,
    unanswered: Mutex<Unanswered>,
}

fn unavailable(cause: &str) -> StoreError {
    StoreError::Unavailable(cause.into())
}

impl RecordWriter {
    pub fn new(store: Arc<dyn Store>, appender: Arc<Appender>) -> Self {
        let (requests, inbox) = mpsc::unbounded_channel();
        Self { store, appender, requests, inbox: inbox.into(), unanswered: Default::default() }
    }

    pub(super) async fn write(&self, request: Request) -> Result<RecordWrite> {
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.send(Pending::new(request, reply));
        answer.await.map_err(|_| unavailable("the write was interrupted"))?
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        let (mut inbox, mut waiting) = (self.inbox.lock().await, Vec::<Pending>::new());
        loop {
            let Some(oldest) = waiting.first() else {
                inbox.recv_many(&mut waiting, usize::MAX).await;
                continue;
            };
            let lock = timeout_at(oldest.since + Appender::TIMEOUT, self.appender.lock()).await;
            waiting.extend(std::iter::from_fn(|| inbox.try_recv().ok()));
            for late in waiting.iter_mut().filter(|one| one.since.elapsed() >= Appender::TIMEOUT) {
                late.answer(Err(unavailable("other writes have not let this one through in time")));
            }
            let limit = if self.unanswered.lock().await.has_group() { 1 } else { MAX_GROUP };
            let mut group = next_group(&mut waiting, limit);
            if let Ok(mut lock) = lock
                && !group.is_empty()
                && let Err(error) = self.run_round(&mut lock, &mut group).await
            {
                group.into_iter().for_each(|one| one.answer(Err(error.clone())));
            }
            waiting.retain(Pending::is_awaited);
        }
    }

    /// The requests that it does not answer take part in the next round.
    async fn run_round(&self, lock: &mut AppendLock<'_>, group: &mut [&mut Pending]) -> Result<()> {
        let head = lock.read_head().await?;
        self.decide(group, head.seq).await?;
        let (mut writes, mut skips) = (Vec::new(), Vec::new());
        for one in group {
            match one.decision.as_ref().map(|decision| decision.skip.clone()) {
                Some(Some(answer)) => skips.push((&mut **one, answer)),
                Some(None) => writes.push(&mut **one),
                None => {}
            }
        }
        // Once the next seq is ours, no earlier write can land any more.
        let has_appended = !writes.is_empty() && self.append(lock, head, writes).await?;
        skips.iter_mut().for_each(|(one, _)| one.is_settled |= has_appended);
        for (one, answer) in skips.extract_if(.., |(one, answer)| one.may_skip_with(answer)) {
            one.answer(Ok(answer));
        }
        if skips.iter().any(|(one, _)| !one.is_settled) {
            self.unanswered.lock().await.settle(&*self.store).await?;
        }
        if !skips.is_empty() {
            let meets_erasure = Some(Erasures::are_running(&*self.store).await?);
            for (one, _) in skips {
                (one.is_settled, one.meets_erasure, one.decision) = (true, meets_erasure, None);
            }
        }
        Ok(())
    }

    /// Leaves undecided the requests whose records do not fit into one read.
    async fn decide(&self, group: &mut [&mut Pending], head: Seq) -> Result<()> {
        if group.len() > 1 {
            match self.decide_together(group, head).await {
                Err(StoreError::Damaged(_)) => {}
                decided => return decided,
            }
        }
        for one in group {
            match self.store.record(&one.request.key, head).await {
                Err(damage @ StoreError::Damaged(_)) => one.decide_on_damage(damage),
                newest => one.decide(newest?.as_ref()),
            }
        }
        Ok(())
    }

    async fn decide_together(&self, group: &mut [&mut Pending], head: Seq) -> Result<()> {
        let keys = group.iter().map(|one| one.request.key.clone()).collect();
        let (seqs, mut unread) = (self.store.newest_seqs(keys, head).await?, HashMap::new());
        for one in group {
            match seqs.get(&one.request.key) {
                None => one.decide(None),
                // Reading less after a lost race gives the next try a better chance.
                Some(seq) if one.decision.as_ref().is_some_and(|d| d.newest == Some(*seq)) => {}
                Some(seq) => {
                    one.decision = None;
                    unread.insert(*seq, one);
                }
            }
        }
        if !unread.is_empty() {
            let select = Select::Seqs(unread.keys().copied().collect());
            for entry in self.store.read(select, Order::OldestFirst, unread.len()).await? {
                unread.remove(&entry.seq()).into_iter().for_each(|one| one.decide(Some(&entry)));
            }
        }
        Ok(())
    }

    /// Returns whether any entry was stored. It remembers them for as long as that is unknown.
    async fn append(
        &self,
        lock: &mut AppendLock<'_>,
        head: Head,
        writes: Vec<&mut Pending>,
    ) -> Result<bool> {
        let numbered = writes.iter().zip(head.seq + 1..).map(|(one, seq)| {
            let mut entry = one.request.to_entry();
            entry.renumber(seq);
            entry
        });
        let entries: Arc<[Entry]> = numbered.collect();
        let mut unanswered = self.unanswered.lock().await;
        let earlier = unanswered.clone();
        unanswered.add(entries.clone());
        let (Inserted { count, stopped_by }, landed) = lock.append_after(head, &entries).await?;
        let is_visible = landed == Landed::InLog;
        // An earlier write can only still land if this one has taken no seq.
        *unanswered = if count == 0 { earlier } else { Unanswered::default() };

        let mut writes = writes.into_iter().zip(head.seq + 1..);
        for (one, seq) in writes.by_ref().take(count) {
            if is_visible {
                one.answer(Ok(RecordWrite::Written(seq)));
            } else {
                one.written_below_retention = Some(seq);
            }
        }
        if let (Some(Clash::Refused(cause)), Some((one, _))) = (stopped_by, writes.next()) {
            one.answer(Ok(RecordWrite::Refused(cause)));
        }
        Ok(count > 0 && is_visible)
    }
}

/// The oldest request for each record, since a later one depends on its outcome.
fn next_group(waiting: &mut [Pending], limit: usize) -> Vec<&mut Pending> {
    let (mut keys, mut bytes) = (HashSet::new(), 0);
    let firsts =
        waiting.iter_mut().filter(|one| one.is_awaited() && keys.insert(one.request.key.clone()));
    let fitting = firsts.take(limit).take_while(|one| {
        let has_room = bytes < GROUP_BYTES;
        bytes += one.request.size();
        has_room
    });
    fitting.collect()
}

//! Migrates the facts that older formats kept outside the log. The migration runs when a node
//! starts, before any subscriber runs, and every step can be repeated after a kill.
//!
//! In format 2, retention copied each subscriber's owed entries to that subscriber's `Kept` list.
//! The copies go back into the log under a hold, and an entry that several subscribers are owed is
//! stored once.
//!
//! In format 1, a webhook had a queue. A queued fact is not a whole entry and cannot go back into
//! the log, so it moves to the subscriber's resend list (`ListKind::Again`), which is delivered
//! ahead of the log.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use serde::Deserialize;
use uuid::Uuid;

use super::{
    DeliveryProgress,
    again::send_again,
    definition::{DEFINITION_PREFIX, Definition, change_progress, load_progress, progress_key},
    fact::Content,
};
use crate::{
    broker::{Broker, Keeper, topology::Queue},
    config::{Config, SubscriberSpec},
    event::{Entry, FactHeader, RecordChange, Seq},
    runtime::outage::{LogThrottle, TaskError},
    storage::{
        Order, Result, Store, StoreError,
        lists::{ALL_POSITIONS, Admission, ListKind, ListStore, Positions},
        log::retention::Hold,
        state,
    },
};

/// A migrated fact's position in the resend list is this number plus the fact's seq. Such positions
/// keep the log's order. They lie above all positions that are made from a time, so a resend or a
/// replay still goes first.
const FIRST_POSITION: u64 = 1 << 62;
const PAGE_ITEMS: usize = 2000;

/// The member of a subscriber's progress that only format 2 has.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OldProgress {
    /// Up to this seq, the owed facts came from a format 1 queue. They are in the `Kept` list, and
    /// must not be read from the log.
    #[serde(default)]
    queued_through: Seq,
}

pub async fn run(
    store: &Arc<dyn Store>,
    broker: &dyn Broker,
    config: &Config,
    log: Uuid,
) -> Result<(), TaskError> {
    // The node must start despite a damaged subscriber, because only a running node can delete that
    // subscriber.
    match move_all_copies(store).await {
        Err(StoreError::Damaged(cause)) => {
            tracing::error!(cause, "the copies of format 2 cannot all be migrated")
        }
        moved => moved?,
    }
    let mut queues = state::BINDINGS.load(&**store).await?;
    for spec in config.subscribers.iter().filter(|spec| !spec.has_queue()) {
        if queues.remove(&spec.name).is_none() {
            continue;
        }
        let relayed = state::RELAYED.load(&**store).await?;
        let takeover = QueueTakeover::new(store.clone(), spec, log, relayed).await?;
        let retry_delays = spec.retry().delays();
        let queue = Queue { retry_delays, ..Queue::subscriber(&spec.name, Vec::new()) };
        broker.retire_queue(&queue, &takeover).await?;
        state::BINDINGS.save(&**store, state::latest(), &queues).await?;
        tracing::info!(
            subscriber = spec.name,
            "took over the facts of its queue, and removed that"
        );
    }
    Ok(())
}

/// Drops the migrated facts up to `seq` from a subscriber's resend list, so that a seek passes them
/// as it passes the log's facts. Ordinary resends and replays stay.
pub(super) async fn drop_through(lists: &dyn ListStore, id: Uuid, seq: Seq) -> Result<()> {
    lists.remove_range(ListKind::Again.of(id), FIRST_POSITION..=FIRST_POSITION + seq).await
}

async fn queued_through(store: &dyn Store, id: Uuid) -> Result<Seq> {
    let Some(stored) = store.state_value(&progress_key(id)).await? else { return Ok(0) };
    Ok(serde_json::from_str::<OldProgress>(&stored.value)?.queued_through)
}

/// Migrates the copies of every subscriber. If a subscriber is damaged, the error is returned only
/// after all other subscribers are migrated.
async fn move_all_copies(store: &Arc<dyn Store>) -> Result<()> {
    let with_copies = store.list_owners(ListKind::Kept).await?;
    let mut outcome = Ok(());
    for stored in store.state(DEFINITION_PREFIX).await? {
        let migrate = async {
            let definition: Definition = serde_json::from_str(&stored.value)?;
            if with_copies.contains(&definition.id) {
                move_copies(&**store, &stored.key[DEFINITION_PREFIX.len()..], definition.id)
                    .await?;
            }
            // Only a subscriber from the configuration file can have had a queue.
            if definition.is_from_file || with_copies.contains(&definition.id) {
                pass_queued_facts(store, definition.id).await?;
            }
            Ok(())
        };
        match migrate.await {
            Err(error @ StoreError::Damaged(_)) => outcome = Err(error),
            other => other?,
        }
    }
    outcome
}

/// Moves the cursor past the seqs whose facts came from a queue. Those facts are now in the resend
/// list, and the log must not repeat them.
async fn pass_queued_facts(store: &Arc<dyn Store>, id: Uuid) -> Result<()> {
    let through = queued_through(&**store, id).await?.min(store.head().await?);
    let pass = |progress: &mut DeliveryProgress| {
        let is_behind = progress.cursor() < through;
        if is_behind {
            progress.seek(through);
        }
        is_behind
    };
    change_progress(store.clone(), id, pass).await
}

/// Empties one subscriber's `Kept` list. An owed entry goes back into the log, unless it is above
/// the retention mark and so is still there. An owed copy that cannot go into the log moves to the
/// resend list. Copies that are no longer owed are dropped.
///
/// The newest page is moved first, so that a record's tombstone is back in the log before the older
/// values of that record.
async fn move_copies(store: &dyn Store, name: &str, id: Uuid) -> Result<()> {
    let (copies, mut throttle) = (ListKind::Kept.of(id), LogThrottle::default());
    let (progress, trimmed) =
        (load_progress(store, id).await?, state::trimmed_through(store).await?);
    loop {
        let items = store.items(copies, ALL_POSITIONS, Order::NewestFirst, PAGE_ITEMS).await?;
        let Some(seq) = items.first().map(|item| item.position) else { return Ok(()) };
        if throttle.is_due() {
            tracing::info!(
                subscriber = name,
                seq,
                "migrating the facts that retention had copied, newest first"
            );
        }
        let (mut entries, mut others) = (Vec::new(), Vec::new());
        for item in items.iter().rev() {
            let Ok(content) = serde_json::from_str::<Content>(&item.body) else {
                tracing::error!(
                    subscriber = name,
                    seq = item.position,
                    "the copy of a fact is damaged, and is dropped"
                );
                continue;
            };
            match content {
                content if !progress.owes(item.position, content.subject()) => {}
                Content::Entry(entry) if entry.seq() > trimmed => {}
                Content::Entry(entry) => entries.push(Arc::unwrap_or_clone(entry)),
                fact => others.push(fact),
            }
        }
        let deleted = take_deleted_values(store, &mut entries, trimmed).await?;
        others.extend(deleted.into_iter().map(|entry| Content::Entry(Arc::new(entry))));

        if let Some((first, last)) =
            entries.first().map(Entry::seq).zip(entries.last().map(Entry::seq))
        {
            let bytes = entries.iter().map(|entry| entry.size() as u64).sum();
            store.put_back(entries).await?;
            Hold::extend(store, id, Hold { name: name.into(), first, last, bytes }).await?;
        }
        let to_item = |content: &Content| {
            content.to_item(ListKind::Again.of(id), FIRST_POSITION + content.seq())
        };
        store.add_items(others.iter().map(to_item).collect(), Admission::Always).await?;
        store.remove_items(copies, items.iter().map(|item| item.position).collect()).await?;
    }
}

/// Removes from `entries`, and returns, each record value that neither a stored entry up to
/// `trimmed` nor a tombstone in `entries` matches or supersedes. Retention keeps a live record's
/// newest value, so such a record was deleted and its tombstone is gone. Putting the value back
/// into the log would bring the record back.
async fn take_deleted_values(
    store: &dyn Store,
    entries: &mut Vec<Entry>,
    trimmed: Seq,
) -> Result<Vec<Entry>> {
    let keys = entries.iter().filter_map(|entry| Some(entry.record_change()?.key));
    let mut newest = store.newest_seqs(keys.collect(), trimmed).await?;
    for entry in entries.iter() {
        if let Some(RecordChange { key, value: None }) = entry.record_change() {
            let seq = newest.entry(key).or_default();
            *seq = entry.seq().max(*seq);
        }
    }
    let is_deleted = |entry: &mut Entry| {
        entry.record_change().is_some_and(|change| newest.get(&change.key) < Some(&entry.seq()))
    };
    Ok(entries.extract_if(.., is_deleted).collect())
}

/// Moves the facts that wait in the queue of one format 1 webhook to the webhook's resend list.
pub struct QueueTakeover {
    store: Arc<dyn Store>,
    name: String,
    id: Uuid,
    log: Uuid,
    /// The subscriber reads the facts after this seq from the log.
    cursor: Seq,
}

impl QueueTakeover {
    /// Creates the subscriber if the store has no definition for it. The queue has every owed fact
    /// up to `relayed`, which is the relay's cursor, so a new subscriber starts after that seq.
    pub async fn new(
        store: Arc<dyn Store>,
        spec: &SubscriberSpec,
        log: Uuid,
        relayed: Seq,
    ) -> Result<Self> {
        let id = loop {
            if let Some((definition, _)) = Definition::load(&*store, &spec.name).await? {
                break definition.id;
            }
            let progress = DeliveryProgress::starting_after(relayed);
            let _ = Definition::of_file(spec).create(&*store, &spec.name, &progress).await?;
        };
        let cursor =
            load_progress(&*store, id).await?.cursor().max(queued_through(&*store, id).await?);
        Ok(Self { store, name: spec.name.clone(), id, log, cursor })
    }

    /// Adds queued messages to the resend list. A fact after `self.cursor` is dropped, because the
    /// subscriber will read it from the log. A fact with no seq, or from another log, has no place
    /// in this log's order and gets a position from the current time.
    pub async fn take(&self, messages: Vec<Bytes>) -> Result<()> {
        let positions = Positions::default();
        let position_of = |fact: &FactHeader| match fact.seq {
            seq @ 1.. if fact.log == self.log => {
                (seq <= self.cursor).then_some(FIRST_POSITION + seq)
            }
            _ => Some(positions.next()),
        };
        send_again(&*self.store, (&self.name, self.id), messages, position_of).await
    }
}

#[async_trait]
impl Keeper for QueueTakeover {
    async fn keep(&self, bodies: Vec<Bytes>) -> Result<(), TaskError> {
        Ok(self.take(bodies).await?)
    }
}

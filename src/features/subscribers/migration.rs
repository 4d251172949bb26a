//! Migrates the facts that older formats kept outside the log. It runs when a node starts, before any
//! subscriber does, and every step of it can be repeated after a kill.
//!
//! In format 1 a webhook had a queue, and in format 2 retention copied the owed facts for each
//! subscriber. Both kinds move to the subscriber's list of facts to send again, which goes ahead of
//! the log. They cannot go back into the log: a queued fact is not a whole entry, an event's id may
//! have been used again, and an old value would bring a deleted record back.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use serde::Deserialize;
use uuid::Uuid;

use super::{
    DeliveryProgress,
    again::send_again,
    definition::{Definition, PROGRESS_PREFIX, change_progress, load_progress, progress_key},
    fact::Content,
};
use crate::{
    broker::{Broker, Keeper, topology::Queue},
    config::{Config, SubscriberSpec},
    event::{FactHeader, Seq},
    runtime::outage::{LogThrottle, TaskError},
    storage::{
        Order, Result, Store,
        lists::{ALL_POSITIONS, Admission, ListItem, ListKind, ListStore, Positions},
        state,
    },
};

/// A migrated fact's position is this plus its seq. Those positions keep the log's order, and lie
/// above the positions that are made from a time, so a resend still goes first.
const FIRST_POSITION: u64 = 1 << 62;
const PAGE_ITEMS: usize = 2000;

/// The member of a subscriber's progress that only format 2 has.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OldProgress {
    /// Up to this seq, the owed facts are the copies, and not the log's entries.
    #[serde(default)]
    queued_through: Seq,
}

pub async fn run(
    store: &Arc<dyn Store>,
    broker: &dyn Broker,
    config: &Config,
    log: Uuid,
) -> Result<(), TaskError> {
    move_copies(store).await?;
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

/// Drops a subscriber's migrated facts up to `seq`, for a seek past them.
pub(super) async fn drop_through(lists: &dyn ListStore, id: Uuid, seq: Seq) -> Result<()> {
    lists.remove_range(ListKind::Again.of(id), FIRST_POSITION..=FIRST_POSITION + seq).await
}

async fn move_copies(store: &Arc<dyn Store>) -> Result<()> {
    let with_copies = store.list_owners(ListKind::Kept).await?;
    let trimmed = state::trimmed_through(&**store).await?;
    for stored in store.state(PROGRESS_PREFIX).await? {
        // A subscriber whose progress is damaged is reported once the node runs.
        let (Ok(id), Ok(OldProgress { queued_through }), Ok(progress)) = (
            stored.key[PROGRESS_PREFIX.len()..].parse::<Uuid>(),
            serde_json::from_str(&stored.value),
            serde_json::from_str(&stored.value),
        ) else {
            continue;
        };
        let has_copies = with_copies.contains(&id);
        if has_copies || queued_through > 0 {
            move_copies_of(&**store, id, &progress, queued_through.max(trimmed)).await?;
            let skip = |progress: &mut DeliveryProgress| {
                progress.skip_through(queued_through.max(trimmed));
                true
            };
            change_progress(store.clone(), id, skip).await?;
        }
    }
    Ok(())
}

/// Moves the copies up to `through` that are still owed, and drops the others.
async fn move_copies_of(
    store: &dyn Store,
    id: Uuid,
    progress: &DeliveryProgress,
    through: Seq,
) -> Result<()> {
    let (copies, mut throttle) = (ListKind::Kept.of(id), LogThrottle::default());
    loop {
        let items = store.items(copies, ALL_POSITIONS, Order::OldestFirst, PAGE_ITEMS).await?;
        let positions: Vec<Seq> = items.iter().map(|item| item.position).collect();
        let Some(seq) = positions.first() else { return Ok(()) };
        if throttle.is_due() {
            tracing::info!(subscriber = %id, seq, through, "migrating the facts that retention had copied");
        }
        let is_owed = |item: &ListItem| {
            let is_owed = |content: Content| progress.owes(item.position, content.subject());
            item.position <= through && serde_json::from_str(&item.body).map_or(true, is_owed)
        };
        let moved = items.into_iter().filter(is_owed).map(|item| ListItem {
            list: ListKind::Again.of(id),
            position: FIRST_POSITION + item.position,
            body: item.body,
        });
        store.add_items(moved.collect(), Admission::Always).await?;
        store.remove_items(copies, positions).await?;
    }
}

/// Takes the facts that wait in the queue of one webhook of format 1.
pub struct QueueTakeover {
    store: Arc<dyn Store>,
    name: String,
    id: Uuid,
    log: Uuid,
    /// The subscriber reads the facts after this seq from the log.
    cursor: Seq,
}

impl QueueTakeover {
    /// The queue has every owed fact up to `relayed`, so a new subscriber goes on from there.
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
        let stored = store.state_value(&progress_key(id)).await?.map(|stored| stored.value);
        let old: OldProgress = serde_json::from_str(stored.as_deref().unwrap_or("{}"))?;
        let cursor = load_progress(&*store, id).await?.cursor().max(old.queued_through);
        Ok(Self { store, name: spec.name.clone(), id, log, cursor })
    }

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

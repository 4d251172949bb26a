//! Loads lines into an empty store, which refuses to serve until the import is complete.

use std::{collections::BTreeMap, io::BufRead, mem::take, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use uuid::Uuid;

use super::{
    BackupError,
    line::{Body, FORMAT, Header, Line},
};
use crate::{
    broker::{
        Broker, Destination, Message, Properties, QueueContents, roll_call,
        topology::{Topology, WORK_QUEUE, subscriber_queue},
    },
    config::SubscriberSpec,
    event::{Entry, MAX_SEQ, Seq},
    features::{
        dead_letters::{Parking, Reason},
        subscribers::{definition, migration::QueueTakeover},
    },
    runtime::outage::OpenError,
    storage::{
        AuditLine, Clash, DeadLetter, Inserted, LogStore, Order, StateValue, Store,
        lists::{Admission, ListItem},
        log::Lineage,
        state,
    },
};

const BATCH_BYTES: usize = 1 << 20;
/// State values are written this many at a time, so that they share the store's syncs.
const CONCURRENT_WRITES: usize = 64;

/// Reads the first line, so that input that is not a backup is rejected before a store is touched.
pub fn read_header(input: &mut dyn BufRead) -> Result<Header, BackupError> {
    #[derive(Deserialize)]
    struct First<T> {
        header: T,
    }
    #[derive(Deserialize)]
    struct Versioned {
        format: usize,
    }
    let mut line = String::new();
    std::io::Read::take(input, 1 << 20)
        .read_line(&mut line)
        .map_err(|e| format!("this is not a backup: {e}"))?;
    let not_a_backup =
        |error| format!("this is not a backup that `throughline export` wrote: {error}");
    let format =
        serde_json::from_str::<First<Versioned>>(&line).map_err(not_a_backup)?.header.format;
    if format > FORMAT {
        return Err(OpenError::newer_format("the backup", format, FORMAT).into());
    }
    Ok(serde_json::from_str::<First<Header>>(&line).map_err(not_a_backup)?.header)
}

pub async fn check_not_served(store: &dyn Store) -> Result<(), BackupError> {
    if !store.lease(state::RELAY_LEASE, Uuid::new_v4(), Duration::ZERO).await? {
        return Err("a node is serving from this store. Stop every node, and try again".into());
    }
    Ok(())
}

pub async fn check_empty(
    store: &dyn Store,
    queues: Option<&dyn QueueContents>,
) -> Result<(), BackupError> {
    check_not_served(store).await?;
    let has_messages = match queues {
        Some(queues) => !queues.message_ids().await?.is_empty(),
        None => false,
    };
    let has_data = has_messages
        || store.head().await? > 0
        || store.count_letters(&Default::default()).await? > 0
        || !store.audit(0..=i64::MAX as u64, Order::OldestFirst, 1).await?.is_empty()
        || store.state_value(state::IMPORTING.key).await?.is_some();
    if has_data {
        return Err("the store has data, and was left as it is. Use an empty one".into());
    }
    Ok(())
}

/// What an import writes to.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub store: &'a Arc<dyn Store>,
    pub broker: &'a dyn Broker,
    pub topology: &'a Topology,
    /// The subscribers of the configuration file.
    pub subscribers: &'a [Arc<SubscriberSpec>],
}

/// How the imported log is related to the log that was copied.
#[derive(Clone, Copy, PartialEq)]
pub enum Relation {
    Branch,
    Unrelated,
}

pub struct Import<'a> {
    target: Target<'a>,
    header: Header,
    /// The lineage of an unrelated log. That of a branch is known only once the head is.
    unrelated: Option<Lineage>,
    batch: Batch,
    /// The state is written last, since later lines may replace or delete a value.
    state: BTreeMap<String, StateValue>,
}

#[derive(Default)]
struct Batch {
    entries: Vec<Entry>,
    audit: Vec<AuditLine>,
    letters: Vec<DeadLetter>,
    messages: Vec<Message>,
    items: Vec<ListItem>,
    /// The facts of the queues that webhooks had in format 1, by queue.
    webhook_facts: BTreeMap<String, Vec<Bytes>>,
    bytes: usize,
}

impl<'a> Import<'a> {
    /// Call [`check_empty`] first.
    pub async fn begin(
        target: Target<'a>,
        header: Header,
        relation: Relation,
    ) -> Result<Self, BackupError> {
        state::IMPORTING.save(&**target.store, 1, &true).await?;
        let is_unrelated = relation == Relation::Unrelated || header.log.is_nil();
        let unrelated = is_unrelated.then(Lineage::unrelated);
        Ok(Self { target, header, unrelated, batch: Batch::default(), state: BTreeMap::new() })
    }

    /// Reads the lines of an export that follow its header, up to and including its last.
    pub async fn read_export(mut self, input: &mut dyn BufRead) -> Result<Header, BackupError> {
        self.add_export(input).await.map_err(|error| {
            format!(
                "{error}. The store is not whole and will not serve: remove it, and import again"
            )
        })?;
        let (store, header) = (self.target.store, self.finish().await?);
        state::IMPORTING.save(&**store, 2, &false).await?;
        Ok(header)
    }

    async fn add_export(&mut self, input: &mut dyn BufRead) -> Result<(), BackupError> {
        let trimmed = self.header.marks.trimmed.through;
        let (mut reached, mut lines) = (trimmed, input.lines().zip(2_u64..));
        while let Some((text, number)) = lines.next() {
            let text = text?;
            let at_line = |cause: &dyn std::fmt::Display| format!("line {number} {cause}");
            let line = serde_json::from_str(&text)
                .map_err(|e| at_line(&format!("is cut short or damaged: {e}")))?;
            match &line {
                Line::Entry(entry) if entry.seq() <= trimmed => {}
                Line::Entry(entry) if entry.seq() == reached + 1 => reached += 1,
                Line::Damaged { from, to } if *from == reached + 1 && to >= from => reached = *to,
                Line::Entry(_) | Line::Damaged { .. } => {
                    return Err(at_line(&format!("should be entry {}", reached + 1)).into());
                }
                Line::End { lines: counted }
                    if counted + 1 == number && reached == self.header.head =>
                {
                    if self.header.contents.followed_by.is_empty()
                        && lines.any(|(rest, _)| !rest.is_ok_and(|rest| rest.trim().is_empty()))
                    {
                        return Err(at_line(&"ends the backup, but more follows").into());
                    }
                    return Ok(());
                }
                Line::End { .. } => return Err("lines of the backup are missing".into()),
                Line::Header(_) => return Err(at_line(&"begins another backup").into()),
                _ => {}
            }
            self.add(line, text.len()).await?;
        }
        Err("the backup is cut short".into())
    }

    /// Takes a line whose text has `bytes`. The entries above the retention mark must come in order.
    pub(super) async fn add(&mut self, line: Line, bytes: usize) -> Result<(), BackupError> {
        let store = &**self.target.store;
        match line {
            Line::Entry(entry) => self.batch.entries.push(entry),
            Line::Subscriber(saved) => saved.restore(store, self.header.head).await?,
            Line::State(value) => _ = self.state.insert(value.key.clone(), value),
            Line::Deleted(key) => _ = self.state.remove(&key),
            Line::Cleared(prefix) => self.state.retain(|key, _| !key.starts_with(&prefix)),
            Line::Key(key) => key.save(store).await?,
            // A kept entry names no log, and its payload must stay as it is.
            Line::Item(item) if item.is_ready_fact() => {
                let body = self.with_new_log_id(&item.body);
                self.batch.items.push(ListItem { body, ..item });
            }
            Line::Item(item) => self.batch.items.push(item),
            Line::Audit(line) => self.batch.audit.push(line),
            Line::DeadLetter(letter) => {
                let body = self.body(&letter.queue, &letter.body)?;
                self.batch.letters.push(letter.with_body(body));
            }
            Line::Message { queue, properties, body } => {
                let body = self.body(&queue, &body)?;
                self.add_message(queue, properties, body);
            }
            Line::Header(_) | Line::Damaged { .. } | Line::End { .. } => {}
        }
        self.batch.bytes += bytes;
        if self.batch.bytes > BATCH_BYTES { self.write_batch().await } else { Ok(()) }
    }

    fn add_message(&mut self, queue: String, properties: Properties, body: Bytes) {
        if roll_call::is_call(&properties, &body) {
            return;
        }
        if self.webhook_of(&queue).is_some() {
            self.batch.webhook_facts.entry(queue).or_default().push(body);
        } else if self.target.topology.queues.iter().any(|known| known.name == queue) {
            let destination = Destination::Queue(queue);
            self.batch.messages.push(Message { destination, properties, body });
        } else {
            let error = "its subscriber was not configured when the backup was imported".into();
            let parking = Parking { reason: Reason::Invalid, error, attempts: 0 };
            self.batch.messages.push(parking.message(&queue, properties, body));
        }
    }

    /// Writes the rest, and returns the header of the new log. The store stays marked as importing.
    pub(super) async fn finish(mut self) -> Result<Header, BackupError> {
        self.write_batch().await?;
        self.add_missing_webhooks().await?;
        // The log ends before the header's head if a restore has had to skip its last entries.
        let (store, head) = (&**self.target.store, self.target.store.head().await?);
        store.remove_audit(head + 1..=MAX_SEQ).await?;
        let save = |value| save_state(store, value, head);
        let saves = stream::iter(self.state.into_values()).map(save);
        saves.buffer_unordered(CONCURRENT_WRITES).try_collect::<()>().await?;

        let lineage = self.unrelated.unwrap_or_else(|| self.header.lineage().branch_at(head));
        lineage.save(store).await?;
        let header = Header::new(self.header.contents, lineage, head, self.header.marks);
        let marks = &header.marks;
        state::RELAYED.save(store, marks.relayed, &marks.relayed).await?;
        state::TOTALS.save(store, marks.totals.seq, &marks.totals).await?;
        marks.trimmed.save(store).await?;
        Ok(header)
    }

    /// Decodes a message body. In an undelivered fact, an unrelated log puts its own id.
    fn body(&self, queue: &str, body: &Body) -> Result<Bytes, BackupError> {
        match body {
            Body::Text(fact) if queue != WORK_QUEUE => Ok(self.with_new_log_id(fact).into()),
            body => body.to_bytes(),
        }
    }

    fn with_new_log_id(&self, fact: &str) -> String {
        let Some(new) = &self.unrelated else { return fact.into() };
        let member = |log: Uuid| format!(r#""log":"{log}""#);
        let old =
            self.header.ancestors.iter().map(|ancestor| ancestor.log).chain([self.header.log]);
        let first = old.map(member).min_by_key(|old| fact.find(old).unwrap_or(usize::MAX));
        first.map_or_else(|| fact.into(), |old| fact.replacen(&old, &member(new.id), 1))
    }

    fn webhooks(&self) -> impl Iterator<Item = &'a SubscriberSpec> + use<'a> {
        let all = self.target.subscribers.iter().map(|spec| &**spec);
        all.filter(|spec| spec.is_webhook() && spec.is_enabled())
    }

    fn webhook_of(&self, queue: &str) -> Option<&'a SubscriberSpec> {
        self.webhooks().find(|spec| subscriber_queue(&spec.name) == queue)
    }

    async fn takeover(&self, webhook: &SubscriberSpec) -> Result<QueueTakeover, BackupError> {
        let log = self.unrelated.as_ref().map_or(self.header.log, |new| new.id);
        let (store, relayed) = (self.target.store.clone(), self.header.marks.relayed);
        Ok(QueueTakeover::new(store, webhook, log, relayed).await?)
    }

    /// A backup of format 1 has no subscribers. Its webhooks were owed all that was not relayed yet.
    async fn add_missing_webhooks(&self) -> Result<(), BackupError> {
        if self.header.format == 1 {
            for webhook in self.webhooks().collect::<Vec<_>>() {
                self.takeover(webhook).await?;
            }
        }
        Ok(())
    }

    async fn write_entries(&self, entries: Vec<Entry>) -> Result<(), BackupError> {
        let (store, trimmed) = (self.target.store, self.header.marks.trimmed.through);
        let (mut kept, entries): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| entry.seq() <= trimmed);
        let mut rest = &*Vec::from_iter(&entries);
        while !rest.is_empty() {
            let Inserted { count, stopped_by } = store.insert(rest).await?;
            rest = &rest[count..];
            let Some((clash, entry)) = stopped_by.zip(rest.first()) else { break };
            if clash != Clash::Id || !free_id(&**store, entry).await? {
                return Err(format!("entry {} was not taken: {clash:?}", entry.seq()).into());
            }
        }
        if !kept.is_empty() {
            kept.sort_by_key(Entry::seq);
            store.put_back(kept).await?;
        }
        Ok(store.compact().await?)
    }

    async fn write_batch(&mut self) -> Result<(), BackupError> {
        let (store, batch) = (self.target.store, take(&mut self.batch));
        self.write_entries(batch.entries).await?;
        if !batch.audit.is_empty() {
            store.add_audit(batch.audit).await?;
        }
        if !batch.letters.is_empty() {
            store.add_letters(batch.letters).await?;
        }
        if !batch.items.is_empty() {
            store.add_items(batch.items, Admission::IfRoom).await?;
        }
        for (queue, facts) in batch.webhook_facts {
            if let Some(webhook) = self.webhook_of(&queue) {
                self.takeover(webhook).await?.take(facts).await?;
            }
        }
        Ok(self.target.broker.publish(&batch.messages).await?)
    }
}

/// A backup may still have an entry that retention had taken, beside a later entry with the same id.
/// The older entry then gets a derived id. Returns false if there is no such entry.
async fn free_id(log: &dyn LogStore, later: &Entry) -> Result<bool, BackupError> {
    let is_older_event =
        |found: &Entry| found.seq() < later.seq() && found.record_change().is_none();
    let Some(mut older) = log.find(later.raw.id).await?.filter(is_older_event) else {
        return Ok(false);
    };
    older.raw.id = Uuid::new_v5(&older.raw.id, &older.seq().to_be_bytes());
    older.renumber(older.seq());
    log.replace(vec![older]).await?;
    Ok(true)
}

/// Progress that cannot be parsed is stored as it is, and shows as a damaged subscriber.
async fn save_state(
    store: &dyn Store,
    mut value: StateValue,
    head: Seq,
) -> Result<(), BackupError> {
    if value.key.starts_with(definition::PROGRESS_PREFIX) {
        value.value = definition::restored_progress(&value.value, head).unwrap_or(value.value);
    }
    store.delete_state(&value.key).await?;
    Ok(store.advance_state(value).await?)
}

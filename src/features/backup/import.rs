//! Reads a backup into an empty store, which refuses to serve until the import is complete.

use std::{collections::BTreeMap, io::BufRead, mem::take, sync::Arc, time::Duration};

use bytes::Bytes;
use serde::Deserialize;
use uuid::Uuid;

use super::{BackupError, Body, FORMAT, Header, Line};
use crate::{
    broker::{
        Broker, Destination, Message, QueueContents, roll_call,
        topology::{Topology, WORK_QUEUE, subscriber_queue},
    },
    config::SubscriberSpec,
    event::Entry,
    features::{
        dead_letters::{Parking, Reason},
        subscribers::migration::QueueTakeover,
    },
    runtime::outage::OpenError,
    storage::{
        AuditLine, DeadLetter, Inserted, Order, Store,
        lists::{Admission, ListItem},
        state,
    },
};

const BATCH_BYTES: usize = 1 << 20;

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

pub async fn check_empty(
    store: &dyn Store,
    queues: Option<&dyn QueueContents>,
) -> Result<(), BackupError> {
    if !store.lease(state::RELAY_LEASE, Uuid::new_v4(), Duration::ZERO).await? {
        return Err("a node is serving from this store. Stop every node, and import again".into());
    }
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
        return Err("the store has data, and was left as it is. Import into an empty one".into());
    }
    Ok(())
}

pub struct Import<'a> {
    pub store: &'a Arc<dyn Store>,
    pub broker: &'a dyn Broker,
    pub topology: &'a Topology,
    /// Those of the file.
    pub subscribers: &'a [Arc<SubscriberSpec>],
    pub header: Header,
    /// The id of the imported log: the header's, or a new one.
    pub log: Uuid,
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

impl Import<'_> {
    /// Call [`check_empty`] first.
    pub async fn run(&self, input: &mut dyn BufRead) -> Result<(), BackupError> {
        let (store, header) = (&**self.store, &self.header);
        state::IMPORTING.save(store, 1, &true).await?;
        self.copy(input).await.map_err(|error| {
            format!(
                "{error}. The store is not whole and will not serve: remove it, and import again"
            )
        })?;
        state::LOG_ID.save(store, 1, &self.log).await?;
        state::RELAYED.save(store, header.relayed, &header.relayed).await?;
        state::TOTALS.save(store, header.totals.seq, &header.totals).await?;
        header.trimmed.save(store).await?;
        Ok(state::IMPORTING.save(store, 2, &false).await?)
    }

    async fn copy(&self, input: &mut dyn BufRead) -> Result<(), BackupError> {
        let (mut batch, mut reached) = (Batch::default(), self.header.trimmed.through);
        let mut lines = input.lines().zip(2_u64..);
        while let Some((text, number)) = lines.next() {
            let text = text?;
            let at_line = |cause: &dyn std::fmt::Display| format!("line {number} {cause}");
            let line = serde_json::from_str(&text)
                .map_err(|e| at_line(&format!("is cut short or damaged: {e}")))?;
            match line {
                Line::Entry(entry) => {
                    if entry.seq() > self.header.trimmed.through {
                        reached += 1;
                        if entry.seq() != reached {
                            return Err(at_line(&format!("should be entry {reached}")).into());
                        }
                    }
                    batch.entries.push(entry);
                }
                Line::Damaged { from, to } if from == reached + 1 && to >= from => reached = to,
                Line::Damaged { .. } => {
                    return Err(at_line(&format!("should be entry {}", reached + 1)).into());
                }
                Line::Subscriber(saved) => saved.restore(&**self.store, self.header.head).await?,
                Line::State(value) => {
                    self.store.delete_state(&value.key).await?;
                    self.store.advance_state(value).await?;
                }
                Line::Key(key) => key.save(&**self.store).await?,
                // A kept entry names no log, and its payload must stay as it is.
                Line::Item(item) if item.is_ready_fact() => {
                    batch.items.push(ListItem { body: self.with_new_log_id(&item.body), ..item });
                }
                Line::Item(item) => batch.items.push(item),
                Line::Audit(line) => batch.audit.push(line),
                Line::DeadLetter(letter) => {
                    let body = self.body(&letter.queue, &letter.body)?;
                    batch.letters.push(letter.with_body(body));
                }
                Line::Message { properties, body: Body::Text(text), .. }
                    if roll_call::is_call(&properties, text.as_bytes()) => {}
                Line::Message { queue, body, .. } if self.webhook_of(&queue).is_some() => {
                    let body = self.body(&queue, &body)?;
                    batch.webhook_facts.entry(queue).or_default().push(body);
                }
                Line::Message { queue, properties, body } => {
                    let body = self.body(&queue, &body)?;
                    let error =
                        "its subscriber was not configured when the backup was imported".into();
                    let is_known = self.topology.queues.iter().any(|known| known.name == queue);
                    batch.messages.push(if is_known {
                        Message { destination: Destination::Queue(queue), properties, body }
                    } else {
                        Parking { reason: Reason::Invalid, error, attempts: 0 }
                            .message(&queue, properties, body)
                    });
                }
                Line::End { lines: counted }
                    if counted + 1 == number && reached == self.header.head =>
                {
                    if lines.any(|(rest, _)| !rest.is_ok_and(|rest| rest.trim().is_empty())) {
                        return Err(at_line(&"ends the backup, but more follows").into());
                    }
                    self.write(batch).await?;
                    return self.add_missing_webhooks().await;
                }
                Line::End { .. } => return Err("lines of the backup are missing".into()),
                Line::Header(_) => return Err(at_line(&"begins another backup").into()),
            }
            batch.bytes += text.len();
            if batch.bytes > BATCH_BYTES {
                self.write(take(&mut batch)).await?;
            }
        }
        Err("the backup is cut short".into())
    }

    /// Decodes a message body. In an undelivered fact, the old log id is replaced by the new one.
    fn body(&self, queue: &str, body: &Body) -> Result<Bytes, BackupError> {
        match body {
            Body::Text(fact) if queue != WORK_QUEUE => Ok(self.with_new_log_id(fact).into()),
            body => body.to_bytes(),
        }
    }

    fn with_new_log_id(&self, fact: &str) -> String {
        let log_member = |log: Uuid| format!(r#""log":"{log}""#);
        fact.replacen(&log_member(self.header.log), &log_member(self.log), 1)
    }

    fn webhooks(&self) -> impl Iterator<Item = &SubscriberSpec> {
        self.subscribers
            .iter()
            .map(|spec| &**spec)
            .filter(|spec| spec.is_webhook() && spec.is_enabled())
    }

    fn webhook_of(&self, queue: &str) -> Option<&SubscriberSpec> {
        self.webhooks().find(|spec| subscriber_queue(&spec.name) == queue)
    }

    async fn takeover(&self, webhook: &SubscriberSpec) -> Result<QueueTakeover, BackupError> {
        Ok(QueueTakeover::new(self.store.clone(), webhook, self.log, self.header.relayed).await?)
    }

    /// A backup of format 1 has no subscribers. Its webhooks were owed all that was not relayed yet.
    async fn add_missing_webhooks(&self) -> Result<(), BackupError> {
        for webhook in self.webhooks().filter(|_| self.header.format == 1) {
            self.takeover(webhook).await?;
        }
        Ok(())
    }

    async fn write_entries(&self, entries: Vec<Entry>) -> Result<(), BackupError> {
        let (mut kept, entries): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| entry.seq() <= self.header.trimmed.through);
        if !entries.is_empty() {
            let Inserted { count, stopped_by } =
                self.store.insert(&Vec::from_iter(&entries)).await?;
            if let Some(clash) = stopped_by {
                return Err(
                    format!("entry {} was not taken: {clash:?}", entries[count].seq()).into()
                );
            }
        }
        if !kept.is_empty() {
            kept.sort_by_key(Entry::seq);
            self.store.put_back(kept).await?;
        }
        Ok(self.store.compact().await?)
    }

    async fn write(&self, batch: Batch) -> Result<(), BackupError> {
        self.write_entries(batch.entries).await?;
        self.store.add_audit(batch.audit).await?;
        self.store.add_letters(batch.letters).await?;
        self.store.add_items(batch.items, Admission::IfRoom).await?;
        for (queue, facts) in batch.webhook_facts {
            if let Some(webhook) = self.webhook_of(&queue) {
                self.takeover(webhook).await?.take(facts).await?;
            }
        }
        Ok(self.broker.publish(&batch.messages).await?)
    }
}

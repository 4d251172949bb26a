//! Finds what a store has beside its log that the backup lacks.
//!
//! Between checkpoints, only additions and changes of the state are looked for. Whatever else has
//! been removed stays in the backup until the next checkpoint, and a restore then brings it back.
//! Things are read in the order in which they flow, so a cursor is never ahead of a message or a
//! dead letter that it has left behind.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use jiff::Timestamp;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{error::Result, parts::PartWriter};
use crate::{
    broker::{
        QueueContents, QueuedMessage, roll_call,
        topology::{DEAD_QUEUE, WORK_QUEUE},
    },
    event::{MAX_SEQ, Seq, json},
    features::{
        alerts,
        backup::{
            line::{Line, Marks},
            sections::{PAGE, Sections, Sink},
        },
        erasure, keys,
        subscribers::definition::{self, Definition},
    },
    storage::{
        LetterQuery, Order, StateValue, Store, StoreError, lists::ListKind,
        log::retention::HOLD_PREFIX, state,
    },
};

const DEFINITIONS: [&str; 5] = [
    definition::DEFINITION_PREFIX,
    alerts::SETTINGS_PREFIX,
    keys::STATE_PREFIX,
    erasure::STATE_PREFIXES[0],
    erasure::STATE_PREFIXES[1],
];
const CURSORS: [&str; 2] = [definition::PROGRESS_PREFIX, alerts::PROGRESS_PREFIX];
/// The holds belong to the retention mark, which moves only at a checkpoint. An alert's uptime
/// changes every few seconds on an idle node, and is not worth a commit.
const ONLY_IN_CHECKPOINTS: [&str; 2] = [HOLD_PREFIX, alerts::UPTIME_PREFIX];
/// If more values than this have changed, all of them are read in one query.
const MAX_SINGLE_READS: usize = 32;
/// A letter's id has the time when it was parked, and the letter is stored about this much later at
/// most. A letter that takes longer waits for the next checkpoint.
const LETTER_DELAY: Duration = Duration::from_secs(10);
/// Between checkpoints, only this many of the newest messages are looked at.
const MESSAGE_PAGE: u64 = 1000;
const MAX_MESSAGE_BYTES: usize = 4 << 20;

type Writer<'a> = Sections<'a, PartWriter>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    WithoutCursors,
    WithCursors,
}

/// Remembers what the backup has.
#[derive(Default)]
pub(super) struct Changes {
    pub marks: Marks,
    /// The versions of the state values, by prefix and key.
    versions: HashMap<&'static str, HashMap<String, u64>>,
    audited_through: Seq,
    /// The backup has the dead letters up to this id, and those in `recent_letters`.
    letters_through: Option<Uuid>,
    recent_letters: HashSet<Uuid>,
    /// The hashes of the newest messages.
    messages: HashSet<u64>,
}

impl Changes {
    /// Writes everything but the log above the retention mark, for a checkpoint.
    pub async fn write_all(
        writer: &mut Writer<'_>,
        queues: Option<&dyn QueueContents>,
    ) -> Result<Self> {
        let (store, mut this) = (writer.store, Self::default());
        this.marks.trimmed = state::TRIMMED.load(store).await?;
        this.marks.totals = state::TOTALS.load(store).await?;
        this.marks.relayed = state::RELAYED.load(store).await?;
        for prefix in [&DEFINITIONS[..], &CURSORS, &ONLY_IN_CHECKPOINTS].concat() {
            this.write_state(writer, prefix).await?;
        }
        if let Some(queues) = queues {
            this.new_messages(queues, Scope::WithCursors).await?;
            writer.messages(queues).await?;
        }
        this.write_audit(writer).await?;
        this.letters_through = Some(letter_id_before(LETTER_DELAY));
        this.new_letters(store).await?;
        writer.dead_letters().await?;
        for kind in ListKind::ALL {
            let mut owners = store.list_owners(kind).await?;
            owners.sort_unstable();
            for owner in owners {
                writer.list(kind.of(owner)).await?;
            }
        }
        writer.kept_entries(this.marks.trimmed.through).await?;
        Ok(this)
    }

    /// Writes what has been added or changed since the last call.
    pub async fn write_new(
        &mut self,
        writer: &mut Writer<'_>,
        queues: Option<&dyn QueueContents>,
        mut scope: Scope,
    ) -> Result<()> {
        let store = writer.store;
        for prefix in DEFINITIONS {
            // A new subscriber or alert is of no use without its progress.
            if self.write_state(writer, prefix).await? > 0 && prefix != keys::STATE_PREFIX {
                scope = Scope::WithCursors;
            }
        }
        let mut relayed = self.marks.relayed;
        if scope == Scope::WithCursors {
            self.marks.totals = state::TOTALS.load(store).await?;
            relayed = state::RELAYED.load(store).await?;
            for prefix in CURSORS {
                self.write_state(writer, prefix).await?;
            }
        }
        if let Some(queues) = queues {
            let NewMessages { messages, is_whole_queue } = self.new_messages(queues, scope).await?;
            for message in messages {
                writer.sink.put(Line::of_message(message)).await?;
            }
            // The facts of a longer backlog are relayed again after a restore.
            if !is_whole_queue {
                relayed = self.marks.relayed;
            }
        }
        self.marks.relayed = relayed;
        if scope == Scope::WithCursors {
            self.write_audit(writer).await?;
        }
        self.write_letters(writer).await
    }

    /// Returns how many values have changed.
    async fn write_state(
        &mut self,
        writer: &mut Writer<'_>,
        prefix: &'static str,
    ) -> Result<usize> {
        let (store, known) = (writer.store, self.versions.entry(prefix).or_default());
        let mut current: HashMap<_, _> = store.state_versions(prefix).await?.into_iter().collect();
        let changed = current.iter().filter(|(key, version)| known.get(*key) != Some(version));
        let mut changed: Vec<String> = changed.map(|(key, _)| key.clone()).collect();
        changed.sort_unstable();

        let mut loaded = HashMap::new();
        if changed.len() > MAX_SINGLE_READS {
            loaded.extend(
                store.state(prefix).await?.into_iter().map(|value| (value.key.clone(), value)),
            );
        }
        for key in &changed {
            let value = match loaded.remove(key) {
                Some(value) => Some(value),
                None => store.state_value(key).await?,
            };
            match value {
                Some(value) => writer.sink.put(Line::State(without_file_secrets(value))).await?,
                None => _ = current.remove(key),
            }
        }
        let deleted = std::mem::take(known).into_keys().filter(|key| !current.contains_key(key));
        let deleted: Vec<_> = deleted.collect();
        for key in &deleted {
            writer.sink.put(Line::Deleted(key.clone())).await?;
        }
        *known = current;
        Ok(changed.len() + deleted.len())
    }

    async fn write_audit(&mut self, writer: &mut Writer<'_>) -> Result<()> {
        let new = self.audited_through + 1..=MAX_SEQ;
        let last = match writer.store.audit(new, Order::NewestFirst, 1).await {
            Err(StoreError::Damaged(_)) => Some(writer.store.head().await?),
            newest => newest?.first().map(|line| line.seq),
        };
        if let Some(last) = last {
            writer.audit(std::mem::replace(&mut self.audited_through, last) + 1..=last).await?;
        }
        Ok(())
    }

    async fn write_letters(&mut self, writer: &mut Writer<'_>) -> Result<()> {
        let mut new = self.new_letters(writer.store).await?;
        let just_before = |id: &Uuid| Uuid::from_u128(id.as_u128().saturating_sub(1));
        let mut query =
            LetterQuery { after: new.iter().min().map(just_before), ..Default::default() };
        while !new.is_empty() {
            let page = match writer.store.letters(&query, Order::OldestFirst, PAGE).await {
                // The next checkpoint reads around the damage.
                Err(StoreError::Damaged(_)) => break,
                page => page?,
            };
            let Some(last) = page.last() else { break };
            query.after = Some(last.id);
            for letter in page {
                if new.remove(&letter.id) {
                    writer.sink.put(Line::of_letter(letter)).await?;
                }
            }
        }
        Ok(())
    }

    /// Returns the ids of the letters that the last call did not see.
    async fn new_letters(&mut self, store: &dyn Store) -> Result<HashSet<Uuid>> {
        let after = self.letters_through.replace(letter_id_before(LETTER_DELAY));
        let (mut query, mut recent) = (LetterQuery { after, ..Default::default() }, HashSet::new());
        while let page @ [.., last] = &*store.letter_ids(&query, PAGE).await? {
            recent.extend(page);
            query.after = Some(*last);
        }
        let known = std::mem::replace(&mut self.recent_letters, recent);
        Ok(&self.recent_letters - &known)
    }

    /// Looks at the newest page of the embedded queues. Without the relay's cursor, facts are left
    /// out, since a restore would relay them again.
    async fn new_messages(
        &mut self,
        queues: &dyn QueueContents,
        scope: Scope,
    ) -> Result<NewMessages> {
        let ids = queues.message_ids().await?;
        let newest = ids.end().saturating_sub(MESSAGE_PAGE - 1).max(*ids.start())..=*ids.end();
        let (mut rest, mut messages) = (newest.clone(), Vec::new());
        let mut is_whole_queue = newest == ids;
        let known = std::mem::take(&mut self.messages);
        while !rest.is_empty() {
            let page = match queues.messages(rest.clone(), PAGE).await {
                Err(StoreError::Damaged(_)) => Vec::new(),
                page => page?,
            };
            let Some(last) = page.last() else { break };
            rest = Order::OldestFirst.rest(&rest, last.id);
            for message in page {
                let hash = xxh3_64_with_seed(&message.body, message.id);
                let is_fact = ![WORK_QUEUE, DEAD_QUEUE].contains(&&*message.queue);
                let is_wanted = !roll_call::is_call(&message.properties, &message.body)
                    && (scope == Scope::WithCursors || !is_fact);
                if known.contains(&hash) || is_wanted {
                    self.messages.insert(hash);
                }
                if is_wanted && !known.contains(&hash) {
                    messages.push(message);
                }
            }
            if messages.iter().map(|message| message.body.len()).sum::<usize>() > MAX_MESSAGE_BYTES
            {
                is_whole_queue = false;
                break;
            }
        }
        Ok(NewMessages { messages, is_whole_queue })
    }
}

struct NewMessages {
    messages: Vec<QueuedMessage>,
    is_whole_queue: bool,
}

/// Returns the lowest id that a letter could have which was parked `age` ago.
fn letter_id_before(age: Duration) -> Uuid {
    let millis =
        Timestamp::now().as_millisecond().unsigned_abs().saturating_sub(age.as_millis() as u64);
    uuid::Builder::from_unix_timestamp_millis(millis, &[0; 10]).into_uuid()
}

/// A definition that cannot be parsed is kept as it is.
fn without_file_secrets(mut value: StateValue) -> StateValue {
    if value.key.starts_with(definition::DEFINITION_PREFIX)
        && let Ok(definition) = Definition::for_backup(&value.value)
    {
        value.value = json::to_string(&definition);
    }
    value
}

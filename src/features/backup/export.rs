//! Writes a backup, a page at a time. Nodes may keep serving meanwhile. Damaged data is skipped and
//! reported, so that the rest can be saved.

use std::{io::Write, ops::RangeInclusive};

use indicatif::ProgressBar;
use uuid::Uuid;

use super::{BackupError, Body, Contents, FORMAT, Header, Line};
use crate::{
    broker::{QueueContents, QueuedMessage},
    event::{Seq, time},
    features::{alerts, erasure, keys::StoredKey, subscribers::definition::Saved},
    storage::{
        LetterQuery, Order, Result, Select, StateValue, Store, StoreError,
        lists::{ALL_POSITIONS, ListItem, ListKind},
        log::{
            damage::{Salvaged, read_consecutive, salvage},
            retention::{HOLD_PREFIX, Hold},
        },
        state::{self, Totals, Trimmed},
    },
};

const PAGE: usize = 2000;
const MAX_LISTED_LOSSES: usize = 20;

pub struct Exported {
    /// The last seq in the backup.
    pub head: Seq,
    /// Describes what could not be read. Only the first few losses are listed.
    pub losses: Vec<String>,
}

pub async fn export(
    store: &dyn Store,
    queues: Option<&dyn QueueContents>,
    contents: Contents,
    out: &mut dyn Write,
    progress: &ProgressBar,
) -> Result<Exported, BackupError> {
    let stored = match StoredState::load(store).await {
        Err(StoreError::Damaged(_)) => None,
        stored => Some(stored?),
    };
    let has_state = stored.is_some();
    // Before the head, so that no cursor is past it.
    let subscribers = match Saved::load_all(store).await {
        Err(StoreError::Damaged(_)) => None,
        saved => Some(saved?),
    };
    let values = match saved_state(store).await {
        Err(StoreError::Damaged(_)) => None,
        saved => Some(saved?),
    };
    let header = header(store, stored, contents).await?;
    let (trimmed, head) = (header.trimmed.through, header.head);
    progress.set_length(head - trimmed);

    let mut writer = Writer { store, out, progress, lines: 0, losses: Vec::new() };
    if !has_state {
        writer.record_loss(
            "the log's id and the relay's cursor, so every fact will be sent again".into(),
        );
    } else if header.needs_new_log_id {
        writer.record_loss(format!("the entries after {head}"));
    }
    writer.write(&Line::Header(header))?;
    if subscribers.is_none() {
        writer.record_loss("the subscribers and their cursors".into());
    }
    // They are read after the retention mark, so that they cover all that is owed up to it.
    let holds = match store.state(HOLD_PREFIX).await {
        Err(StoreError::Damaged(_)) => {
            let widest = |saved: &Saved| Hold::up_to(trimmed).to_state(saved.definition.id, 0);
            subscribers.iter().flatten().map(widest).collect()
        }
        holds => holds?,
    };
    let mut lists = Vec::new();
    for saved in subscribers.into_iter().flatten() {
        lists.extend(ListKind::ALL.map(|kind| kind.of(saved.definition.id)));
        writer.write(&Line::Subscriber(saved))?;
    }
    holds.into_iter().try_for_each(|hold| writer.write(&Line::State(hold)))?;
    match values {
        Some(values) => {
            values.into_iter().try_for_each(|value| writer.write(&Line::State(value)))?
        }
        None => writer.record_loss("the alerts and erasures".into()),
    }
    match StoredKey::load_all(store).await {
        Err(StoreError::Damaged(_)) => writer.record_loss("the keys".into()),
        keys => keys?.into_iter().try_for_each(|key| writer.write(&Line::Key(key)))?,
    }
    // The log goes first, oldest entries first, to stay ahead of retention.
    writer.log(trimmed + 1..=head).await?;
    // Newest first, since retention may remove a record's old value and then its tombstone meanwhile.
    // In the other order, the backup could have the value alone.
    let kept = |range, limit| store.read(Select::Range(range), Order::NewestFirst, limit);
    writer
        .write_range("the records of seqs", (1..=trimmed, Order::NewestFirst), kept, |e| {
            Ok((e.seq(), Line::Entry(e)))
        })
        .await?;
    // If retention has passed our head, it may have removed a record's value because of a newer one
    // that is not in the backup.
    if writer.losses.is_empty() && trimmed_through(store).await? > head {
        return Err(OVERTAKEN.into());
    }
    let audit = |range, limit| store.audit(range, Order::OldestFirst, limit);
    writer
        .write_range("the audit of seqs", (1..=head, Order::OldestFirst), audit, |line| {
            Ok((line.seq, Line::Audit(line)))
        })
        .await?;
    for list in lists {
        let items = |positions, limit| store.items(list, positions, Order::OldestFirst, limit);
        let line = |item: ListItem| Ok((item.position, Line::Item(item)));
        writer
            .write_range("a subscriber's items", (ALL_POSITIONS, Order::OldestFirst), items, line)
            .await?;
    }
    writer.dead_letters().await?;
    if let Some(queues) = queues {
        writer.messages(queues).await?;
    }
    writer.write(&Line::End { lines: writer.lines })?;
    writer.out.flush()?;
    Ok(Exported { head, losses: writer.losses })
}

async fn saved_state(store: &dyn Store) -> Result<Vec<StateValue>> {
    let mut values = Vec::new();
    for prefix in alerts::STATE_PREFIXES.into_iter().chain(erasure::STATE_PREFIXES) {
        values.extend(store.state(prefix).await?);
    }
    Ok(values)
}

const OVERTAKEN: &str = "retention trimmed entries before they were exported: export again";

#[derive(Default)]
struct StoredState {
    is_importing: bool,
    log: Uuid,
    trimmed: Trimmed,
    totals: Totals,
    relayed: Seq,
}

impl StoredState {
    /// The order matters on a live store: each value is read before any that must not be behind it,
    /// and the caller reads the head last.
    async fn load(store: &dyn Store) -> Result<Self> {
        Ok(Self {
            is_importing: state::IMPORTING.load(store).await?,
            log: state::LOG_ID.load(store).await?,
            trimmed: state::TRIMMED.load(store).await?,
            totals: state::TOTALS.load(store).await?,
            relayed: state::RELAYED.load(store).await?,
        })
    }
}

/// Returns 0 if the trim mark is damaged, so the entries that retention removed count as damaged.
async fn trimmed_through(store: &dyn Store) -> Result<Seq> {
    match state::TRIMMED.load(store).await {
        Err(StoreError::Damaged(_)) => Ok(0),
        mark => Ok(mark?.through),
    }
}

async fn header(
    store: &dyn Store,
    stored: Option<StoredState>,
    contents: Contents,
) -> Result<Header, BackupError> {
    let has_state = stored.is_some();
    let StoredState { is_importing, log, mut trimmed, mut totals, relayed } =
        stored.unwrap_or_default();
    if is_importing {
        return Err("an import into this store has not finished, so it is not whole".into());
    }
    if has_state && log.is_nil() {
        return Err(
            "no Throughline has served from this store. Are its settings the node's?".into()
        );
    }
    let reached = relayed.max(totals.seq);
    let stored_head = match store.head().await {
        Err(StoreError::Damaged(_)) => None,
        head => Some(head?),
    };
    let head = last_intact(store, stored_head, reached, trimmed.through).await?;

    if head < trimmed.through {
        trimmed = Trimmed { through: head, removed: head, ..trimmed };
    }
    if head < totals.seq {
        // If nothing was trimmed, reset the totals so that they are recounted from the log.
        totals =
            if trimmed.through == 0 { Totals::default() } else { Totals { seq: head, ..totals } };
    }
    Ok(Header {
        format: FORMAT,
        exported_at: time::now(),
        contents,
        log,
        head,
        needs_new_log_id: !has_state || stored_head != Some(head) || head < reached,
        relayed: relayed.min(head),
        trimmed,
        totals,
    })
}

/// Finds the seq of the last readable entry. A log must end with an entry, because the next seq is
/// derived from it.
async fn last_intact(
    store: &dyn Store,
    head: Option<Seq>,
    reached: Seq,
    trimmed: Seq,
) -> Result<Seq> {
    let is_intact =
        async |seq| match store.read(Select::Seqs(vec![seq]), Order::OldestFirst, 1).await {
            Err(StoreError::Damaged(_)) => Ok(false),
            page => page.map(|page| !page.is_empty()),
        };
    let mut last = head.unwrap_or(reached);
    while head.is_none() && is_intact(last + 1).await? {
        last += 1;
    }
    while last > 0 && !is_intact(last).await? {
        // Retention has trimmed this entry meanwhile. The export detects and reports that later.
        if trimmed_through(store).await? > trimmed.max(last - 1) {
            break;
        }
        last -= 1;
    }
    Ok(last)
}

struct Writer<'a> {
    store: &'a dyn Store,
    out: &'a mut dyn Write,
    progress: &'a ProgressBar,
    lines: u64,
    losses: Vec<String>,
}

impl Writer<'_> {
    fn write(&mut self, line: &Line) -> Result<(), BackupError> {
        serde_json::to_writer(&mut *self.out, line)?;
        self.lines += 1;
        Ok(self.out.write_all(b"\n")?)
    }

    fn record_loss(&mut self, what: String) {
        match self.losses.len() {
            ..MAX_LISTED_LOSSES => self.losses.push(what),
            MAX_LISTED_LOSSES => self.losses.push("and more".into()),
            _ => {}
        }
    }

    async fn log(&mut self, mut range: RangeInclusive<Seq>) -> Result<(), BackupError> {
        while !range.is_empty() {
            let first = *range.start();
            let count = match read_consecutive(self.store, range.clone(), Order::OldestFirst, PAGE)
                .await?
            {
                Salvaged::Intact(page) => {
                    let count = page.len() as u64;
                    page.into_iter().try_for_each(|entry| self.write(&Line::Entry(entry)))?;
                    count
                }
                Salvaged::Damaged(damaged) => {
                    if trimmed_through(self.store).await? >= first {
                        return Err(OVERTAKEN.into());
                    }
                    let to = *damaged.end();
                    self.write(&Line::Damaged { from: first, to })?;
                    self.record_loss(format!("the entries {first} to {to}"));
                    to + 1 - first
                }
            };
            self.progress.inc(count);
            range = first + count..=*range.end();
        }
        Ok(())
    }

    /// Writes the items whose numbers are in `range`. The numbers need not be consecutive.
    async fn write_range<T, F: Future<Output = Result<Vec<T>>>>(
        &mut self,
        what: &str,
        (mut range, order): (RangeInclusive<u64>, Order),
        read: impl Fn(RangeInclusive<u64>, usize) -> F,
        numbered_line: impl Fn(T) -> Result<(u64, Line), BackupError>,
    ) -> Result<(), BackupError> {
        while !range.is_empty() {
            let mut last = order.last(&range);
            match salvage(range.clone(), order, PAGE, &read).await? {
                Salvaged::Intact(page) => {
                    for item in page {
                        let line;
                        (last, line) = numbered_line(item)?;
                        self.write(&line)?;
                    }
                }
                Salvaged::Damaged(damaged) => {
                    last = order.last(&damaged);
                    self.record_loss(format!("{what} {} to {}", damaged.start(), damaged.end()));
                }
            }
            range = order.rest(&range, last);
        }
        Ok(())
    }

    async fn dead_letters(&mut self) -> Result<(), BackupError> {
        let (mut query, mut limit) = (LetterQuery::default(), PAGE);
        loop {
            match self.store.letters(&query, Order::OldestFirst, limit).await {
                Err(StoreError::Damaged(_)) if limit > 1 => limit /= 2,
                Err(StoreError::Damaged(_)) => {
                    query.after = self.store.letter_ids(&query, 1).await.unwrap_or_default().pop();
                    let Some(id) = query.after else {
                        self.record_loss("the rest of the dead letters".into());
                        return Ok(());
                    };
                    self.record_loss(format!("the dead letter {id}"));
                }
                page => {
                    let page = page?;
                    let Some(last) = page.last() else { return Ok(()) };
                    (query.after, limit) = (Some(last.id), PAGE);
                    for letter in page {
                        let body = Body::new(&letter.body);
                        self.write(&Line::DeadLetter(letter.with_body(body)))?;
                    }
                }
            }
        }
    }

    async fn messages(&mut self, queues: &dyn QueueContents) -> Result<(), BackupError> {
        let ids = match queues.message_ids().await {
            Err(StoreError::Damaged(_)) => {
                self.record_loss("the queued messages".into());
                return Ok(());
            }
            ids => ids?,
        };
        let read = |ids, limit| queues.messages(ids, limit);
        self.write_range("the queued messages", (ids, Order::OldestFirst), read, |message| {
            let QueuedMessage { id, queue, properties, body } = message;
            Ok((id, Line::Message { queue, properties, body: Body::new(&body) }))
        })
        .await
    }
}

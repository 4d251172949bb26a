//! Writes what a store has beside its log, a page at a time, for an export or for a checkpoint of the
//! continuous backup. Damaged data is skipped and reported, so that the rest can be saved.

use std::ops::RangeInclusive;

use uuid::Uuid;

use super::line::Line;
use crate::{
    broker::{QueueContents, QueuedMessage},
    event::{Entry, Seq},
    storage::{
        AuditLine, LetterQuery, Order, Result, Select, Store, StoreError,
        lists::{ALL_POSITIONS, List, ListItem},
        log::damage::{Salvaged, salvage, unless_damaged},
    },
};

pub(super) const PAGE: usize = 2000;
const MAX_LISTED_LOSSES: usize = 20;

/// Where the lines go.
pub(super) trait Sink: Send {
    type Error: From<StoreError> + Send;

    fn put(&mut self, line: Line) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

pub(super) struct Sections<'a, S> {
    pub store: &'a dyn Store,
    pub sink: S,
    /// Describes what could not be read. Only the first few losses are listed.
    pub losses: Vec<String>,
}

impl<'a, S: Sink> Sections<'a, S> {
    pub fn new(store: &'a dyn Store, sink: S) -> Self {
        Self { store, sink, losses: Vec::new() }
    }

    pub fn record_loss(&mut self, what: String) {
        match self.losses.len() {
            ..MAX_LISTED_LOSSES => self.losses.push(what),
            MAX_LISTED_LOSSES => self.losses.push("and more".into()),
            _ => {}
        }
    }

    /// Writes the entries that have stayed up to the retention mark. The newest go first, since
    /// retention may remove a record's old value and then its tombstone meanwhile. In the other
    /// order, the backup could have the value alone.
    pub async fn kept_entries(&mut self, trimmed: Seq) -> Result<(), S::Error> {
        let (store, order) = (self.store, Order::NewestFirst);
        let read = |range, limit| store.read(Select::Range(range), order, limit);
        let line = |entry: Entry| (entry.seq(), Line::Entry(entry));
        self.write_range("the records of seqs", (1..=trimmed, order), read, line).await
    }

    pub async fn audit(&mut self, seqs: RangeInclusive<Seq>) -> Result<(), S::Error> {
        let (store, order) = (self.store, Order::OldestFirst);
        let read = |range, limit| store.audit(range, order, limit);
        let line = |line: AuditLine| (line.seq, Line::Audit(line));
        self.write_range("the audit of seqs", (seqs, order), read, line).await
    }

    pub async fn list(&mut self, list: List) -> Result<(), S::Error> {
        let (store, order) = (self.store, Order::OldestFirst);
        let read = |positions, limit| store.items(list, positions, order, limit);
        let line = |item: ListItem| (item.position, Line::Item(item));
        self.write_range("a subscriber's items", (ALL_POSITIONS, order), read, line).await
    }

    pub async fn dead_letters(&mut self) -> Result<(), S::Error> {
        self.dead_letters_among(Uuid::nil()..=Uuid::max(), |_| true).await
    }

    pub async fn dead_letters_among(
        &mut self,
        ids: RangeInclusive<Uuid>,
        is_wanted: impl Fn(&Uuid) -> bool,
    ) -> Result<(), S::Error> {
        let after = ids.start().as_u128().checked_sub(1).map(Uuid::from_u128);
        let (mut query, mut limit) = (LetterQuery { after, ..Default::default() }, PAGE);
        while query.after < Some(*ids.end()) {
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
                    for letter in page.into_iter().filter(|letter| is_wanted(&letter.id)) {
                        self.sink.put(Line::of_letter(letter)).await?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Writes the messages whose ids are above `after`, and returns the highest id so far.
    pub async fn messages(
        &mut self,
        queues: &dyn QueueContents,
        after: u64,
    ) -> Result<u64, S::Error> {
        let Some(ids) = unless_damaged(queues.message_ids().await)? else {
            self.record_loss("the queued messages".into());
            return Ok(after);
        };
        let (first, last) = ((after + 1).max(*ids.start()), *ids.end());
        let read = |ids, limit| queues.messages(ids, limit);
        let line = |message: QueuedMessage| (message.id, Line::of_message(message));
        self.write_range("the queued messages", (first..=last, Order::OldestFirst), read, line)
            .await?;
        Ok(after.max(last))
    }

    /// Writes the items whose numbers are in `range`. The numbers need not be consecutive.
    async fn write_range<T, F: Future<Output = Result<Vec<T>>>>(
        &mut self,
        what: &str,
        (mut range, order): (RangeInclusive<u64>, Order),
        read: impl Fn(RangeInclusive<u64>, usize) -> F,
        numbered_line: impl Fn(T) -> (u64, Line),
    ) -> Result<(), S::Error> {
        while !range.is_empty() {
            let mut last = order.last(&range);
            match salvage(range.clone(), order, PAGE, &read).await? {
                Salvaged::Intact(page) => {
                    for item in page {
                        let line;
                        (last, line) = numbered_line(item);
                        self.sink.put(line).await?;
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
}

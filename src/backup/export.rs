//! Writes a backup, a page at a time. Nodes may go on serving meanwhile.

use std::{io::Write, ops::RangeInclusive};

use indicatif::ProgressBar;

use super::{BackupError, Body, FORMAT, Header, Line};
use crate::{
    broker::embedded::EmbeddedBroker,
    event::{Seq, json::Json, time},
    storage::{LetterQuery, Order, Select, Store, state},
};

const PAGE: usize = 2000;

/// Returns the head that the backup reaches to.
pub async fn export(
    store: &dyn Store,
    queues: Option<&EmbeddedBroker>,
    out: &mut dyn Write,
    progress: &ProgressBar,
) -> Result<Seq, BackupError> {
    if state::IMPORTING.load(store).await? {
        return Err("an import into this store has not finished, so it is not whole".into());
    }
    let log = Some(state::LOG_ID.load(store).await?).filter(|log| !log.is_nil());
    // Each of these is read before the one that must not be behind it.
    let header = Header {
        format: FORMAT,
        exported_at: time::now(),
        log: log
            .ok_or("no Throughline has served from this store. Are its settings the node's?")?,
        trimmed: state::TRIMMED.load(store).await?,
        totals: state::TOTALS.load(store).await?,
        relayed: state::RELAYED.load(store).await?,
        head: store.head().await?,
    };
    let (trimmed, head) = (header.trimmed.through, header.head);
    progress.set_length(head - trimmed);

    let mut writer = Writer { store, out, progress, lines: 0 };
    writer.write(&Line::Header(header))?;
    // These come first, to get ahead of retention at once.
    let whole = writer.entries(trimmed + 1..=head).await? == head - trimmed;
    writer.entries(1..=trimmed).await?;
    // Past the head, retention may have taken a record's value for one that the backup lacks.
    if !whole || state::TRIMMED.load(store).await?.through > head {
        return Err("retention trimmed entries before they were exported: export again".into());
    }
    writer.audit(1..=head).await?;
    writer.dead_letters().await?;
    if let Some(queues) = queues {
        writer.messages(queues).await?;
    }
    writer.write(&Line::End { lines: writer.lines })?;
    writer.out.flush()?;
    Ok(head)
}

struct Writer<'a> {
    store: &'a dyn Store,
    out: &'a mut dyn Write,
    progress: &'a ProgressBar,
    lines: u64,
}

impl Writer<'_> {
    fn write(&mut self, line: &Line) -> Result<(), BackupError> {
        serde_json::to_writer(&mut *self.out, line)?;
        self.lines += 1;
        Ok(self.out.write_all(b"\n")?)
    }

    async fn entries(&mut self, mut range: RangeInclusive<Seq>) -> Result<u64, BackupError> {
        let before = self.lines;
        loop {
            let page =
                self.store.read(Select::Range(range.clone()), Order::OldestFirst, PAGE).await?;
            let Some(last) = page.last() else { return Ok(self.lines - before) };
            range = Order::OldestFirst.rest(&range, last.seq());
            self.progress.inc(page.len() as u64);
            page.into_iter().try_for_each(|entry| self.write(&Line::Entry(entry)))?;
        }
    }

    async fn audit(&mut self, mut range: RangeInclusive<Seq>) -> Result<(), BackupError> {
        loop {
            let page = self.store.audit(range.clone(), Order::OldestFirst, PAGE).await?;
            let Some(last) = page.last() else { return Ok(()) };
            range = Order::OldestFirst.rest(&range, last.seq);
            for line in page {
                self.write(&Line::Audit { seq: line.seq, fact: Json::parse(line.fact)? })?;
            }
        }
    }

    async fn dead_letters(&mut self) -> Result<(), BackupError> {
        let mut query = LetterQuery::default();
        loop {
            let page = self.store.letters(&query, Order::OldestFirst, PAGE).await?;
            let Some(last) = page.last() else { return Ok(()) };
            query.after = Some(last.id);
            for letter in page {
                let body = Body::new(&letter.body);
                self.write(&Line::DeadLetter(letter.with_body(body)))?;
            }
        }
    }

    async fn messages(&mut self, queues: &EmbeddedBroker) -> Result<(), BackupError> {
        let mut after = 0;
        loop {
            let page = queues.waiting(after).await?;
            let Some((last, _)) = page.last() else { return Ok(()) };
            after = *last;
            for (_, message) in page {
                let (properties, body) =
                    (serde_json::from_str(&message.properties)?, Body::new(&message.body));
                self.write(&Line::Message { queue: message.queue, properties, body })?;
            }
        }
    }
}

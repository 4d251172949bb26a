//! Writes an export, a page at a time. Nodes may keep serving meanwhile. Damaged data is skipped and
//! reported, so that the rest can be saved.

use std::{io::Write, ops::RangeInclusive};

use indicatif::ProgressBar;

use super::{
    BackupError,
    line::{Contents, Header, Line, Marks},
    sections::{PAGE, Sections, Sink},
};
use crate::{
    broker::QueueContents,
    event::Seq,
    features::{alerts, erasure, keys::StoredKey, subscribers::definition::Saved},
    storage::{
        Order, Result, Select, StateValue, Store, StoreError,
        lists::ListKind,
        log::{
            Lineage,
            damage::{Salvaged, read_consecutive, unless_damaged},
            retention::{HOLD_PREFIX, Hold},
        },
        state,
    },
};

const OVERTAKEN: &str = "retention trimmed entries before they were exported: export again";

pub struct Exported {
    /// The last seq in the export.
    pub head: Seq,
    /// Describes what could not be read. Only the first few losses are listed.
    pub losses: Vec<String>,
}

struct Output<'a> {
    out: &'a mut (dyn Write + Send),
    lines: u64,
}

impl Sink for Output<'_> {
    type Error = BackupError;

    async fn put(&mut self, line: Line) -> Result<(), BackupError> {
        serde_json::to_writer(&mut *self.out, &line)?;
        self.lines += 1;
        Ok(self.out.write_all(b"\n")?)
    }
}

pub async fn export(
    store: &dyn Store,
    queues: Option<&dyn QueueContents>,
    contents: Contents,
    out: &mut (dyn Write + Send),
    progress: &ProgressBar,
) -> Result<Exported, BackupError> {
    let mut writer = Sections::new(store, Output { out, lines: 0 });
    // The cursors are read before the head, so that none is past it.
    let stored = unless_damaged(StoredState::load(store).await)?;
    let subscribers = unless_damaged(Saved::load_all(store).await)?;
    let values = unless_damaged(saved_state(store).await)?;
    let header = writer.header(stored, contents).await?;
    let (trimmed, head) = (header.marks.trimmed.through, header.head);
    progress.set_length(head - trimmed);
    writer.sink.put(Line::Header(header)).await?;

    // The holds are read after the retention mark, so that they cover all that is owed up to it.
    let holds = unless_damaged(store.state(HOLD_PREFIX).await)?.unwrap_or_else(|| {
        let widest = |saved: &Saved| Hold::up_to(trimmed).to_state(saved.definition.id, 0);
        subscribers.iter().flatten().map(widest).collect()
    });
    let owners: Vec<_> = subscribers.iter().flatten().map(|saved| saved.definition.id).collect();
    writer.write_all("the subscribers and their cursors", subscribers, Line::Subscriber).await?;
    writer.write_all("the holds", Some(holds), Line::State).await?;
    writer.write_all("the alerts and erasures", values, Line::State).await?;
    let keys = unless_damaged(StoredKey::load_all(store).await)?;
    writer.write_all("the keys", keys, Line::Key).await?;

    // The log goes first, oldest entries first, to stay ahead of retention.
    writer.log(trimmed + 1..=head, progress).await?;
    writer.kept_entries(trimmed).await?;
    // If retention has passed our head, it may have removed a record's value because of a newer one
    // that is not in the export.
    if writer.losses.is_empty() && trimmed_through(store).await? > head {
        return Err(OVERTAKEN.into());
    }
    writer.audit(1..=head).await?;
    for owner in owners {
        for kind in ListKind::ALL {
            writer.list(kind.of(owner)).await?;
        }
    }
    writer.dead_letters().await?;
    if let Some(queues) = queues {
        writer.messages(queues, 0).await?;
    }
    writer.sink.put(Line::End { lines: writer.sink.lines }).await?;
    writer.sink.out.flush()?;
    Ok(Exported { head, losses: writer.losses })
}

async fn saved_state(store: &dyn Store) -> Result<Vec<StateValue>> {
    let mut values = Vec::new();
    for prefix in alerts::STATE_PREFIXES.into_iter().chain(erasure::STATE_PREFIXES) {
        values.extend(store.state(prefix).await?);
    }
    Ok(values)
}

#[derive(Default)]
struct StoredState {
    is_importing: bool,
    lineage: Lineage,
    marks: Marks,
}

impl StoredState {
    async fn load(store: &dyn Store) -> Result<Self> {
        Ok(Self {
            is_importing: state::IMPORTING.load(store).await?,
            lineage: Lineage::load(store).await?,
            marks: Marks::load(store).await?,
        })
    }
}

/// Returns 0 if the trim mark is damaged, so the entries that retention removed count as damaged.
async fn trimmed_through(store: &dyn Store) -> Result<Seq> {
    Ok(unless_damaged(state::trimmed_through(store).await)?.unwrap_or(0))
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

impl Sections<'_, Output<'_>> {
    async fn header(
        &mut self,
        stored: Option<StoredState>,
        contents: Contents,
    ) -> Result<Header, BackupError> {
        let has_state = stored.is_some();
        let StoredState { is_importing, lineage, marks } = stored.unwrap_or_default();
        if is_importing {
            return Err("an import into this store has not finished, so it is not whole".into());
        }
        if has_state && lineage.id.is_nil() {
            return Err(
                "no Throughline has served from this store. Are its settings the node's?".into()
            );
        }
        let reached = marks.relayed.max(marks.totals.seq);
        let stored_head = unless_damaged(self.store.head().await)?;
        let head = last_intact(self.store, stored_head, reached, marks.trimmed.through).await?;
        if !has_state {
            self.record_loss(
                "the log's id and the relay's cursor, so every fact will be sent again".into(),
            );
        } else if stored_head != Some(head) || head < reached {
            self.record_loss(format!("the entries after {head}"));
        }
        Ok(Header::new(contents, lineage, head, marks))
    }

    /// `items` is `None` if they could not be read.
    async fn write_all<T>(
        &mut self,
        what: &str,
        items: Option<Vec<T>>,
        line: fn(T) -> Line,
    ) -> Result<(), BackupError> {
        if items.is_none() {
            self.record_loss(what.into());
        }
        for item in items.into_iter().flatten() {
            self.sink.put(line(item)).await?;
        }
        Ok(())
    }

    async fn log(
        &mut self,
        mut range: RangeInclusive<Seq>,
        progress: &ProgressBar,
    ) -> Result<(), BackupError> {
        while !range.is_empty() {
            let first = *range.start();
            let count = match read_consecutive(self.store, range.clone(), Order::OldestFirst, PAGE)
                .await?
            {
                Salvaged::Intact(page) => {
                    let count = page.len() as u64;
                    self.write_all("entries", Some(page), Line::Entry).await?;
                    count
                }
                Salvaged::Damaged(damaged) => {
                    if trimmed_through(self.store).await? >= first {
                        return Err(OVERTAKEN.into());
                    }
                    let to = *damaged.end();
                    self.sink.put(Line::Damaged { from: first, to }).await?;
                    self.record_loss(format!("the entries {first} to {to}"));
                    to + 1 - first
                }
            };
            progress.inc(count);
            range = first + count..=*range.end();
        }
        Ok(())
    }
}

//! Finds what a store has beside its log that the backup lacks.
//!
//! Between checkpoints, only additions and changes of the state are looked for. Whatever else has
//! been removed stays in the backup until the next checkpoint, and a restore then brings it back.
//! Things are read in the order in which they flow, so a cursor is never ahead of a message or a
//! dead letter that it has left behind.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use uuid::Uuid;

use super::{
    error::Result,
    format::Copied,
    parts::PartWriter,
    state_copy::{DEFINITIONS, StateCopy},
};
use crate::{
    broker::QueueContents,
    event::MAX_SEQ,
    features::{
        alerts,
        backup::{
            line::{Header, Marks},
            sections::{PAGE, Sections},
        },
        erasure, keys,
        subscribers::definition,
    },
    storage::{
        LetterQuery, Order, Store, StoreError, lists::ListKind, log::retention::HOLD_PREFIX, state,
    },
};

const CURSORS: [&str; 3] =
    [definition::PROGRESS_PREFIX, alerts::PROGRESS_PREFIX, erasure::DONE_PREFIX];
/// The holds belong to the retention mark, which moves only at a checkpoint. An alert's uptime
/// changes every few seconds on an idle node, and is not worth a commit.
const ONLY_IN_CHECKPOINTS: [&str; 2] = [HOLD_PREFIX, alerts::UPTIME_PREFIX];
/// A letter's id has the time when it was parked, and the letter is stored about this much later at
/// most. A letter that takes longer waits for the next checkpoint.
const LETTER_DELAY: Duration = Duration::from_secs(10);

pub(super) type Writer<'a> = Sections<'a, PartWriter>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    WithoutCursors,
    WithCursors,
}

/// Remembers what the backup has.
#[derive(Default)]
pub(super) struct Changes {
    pub marks: Marks,
    pub copied: Copied,
    state: StateCopy,
    /// The backup has the dead letters up to this id, and those in `recent_letters`.
    letters_through: Option<Uuid>,
    recent_letters: BTreeSet<Uuid>,
}

impl Changes {
    /// Goes on after a commit of an earlier process. The journal does not say which versions of the
    /// state and which letters it has, so the next commit repeats the state and the newest letters.
    pub fn after(header: &Header, copied: Copied) -> Self {
        Self {
            marks: header.marks.clone(),
            copied,
            letters_through: Some(letter_id_before(header.exported_at)),
            ..Self::default()
        }
    }

    /// Writes everything but the log above the retention mark, for a checkpoint.
    pub async fn write_all(
        writer: &mut Writer<'_>,
        queues: Option<&dyn QueueContents>,
    ) -> Result<Self> {
        let store = writer.store;
        let mut this = Self { marks: Marks::load(store).await?, ..Self::default() };
        for prefix in always_read().chain(CURSORS).chain(ONLY_IN_CHECKPOINTS) {
            this.state.write(writer, prefix).await?;
        }
        this.write_messages(writer, queues).await?;
        this.write_audit(writer).await?;
        this.letters_through = Some(letter_id_before(Timestamp::now()));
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
        for prefix in always_read() {
            // A new subscriber or alert is of no use without its progress.
            if self.state.write(writer, prefix).await? && prefix != keys::STATE_PREFIX {
                scope = Scope::WithCursors;
            }
        }
        if scope == Scope::WithCursors {
            self.marks.totals = state::TOTALS.load(writer.store).await?;
            self.marks.relayed = state::RELAYED.load(writer.store).await?;
            for prefix in CURSORS {
                self.state.write(writer, prefix).await?;
            }
        }
        self.write_messages(writer, queues).await?;
        if scope == Scope::WithCursors {
            self.write_audit(writer).await?;
        }
        self.write_letters(writer).await
    }

    async fn write_messages(
        &mut self,
        writer: &mut Writer<'_>,
        queues: Option<&dyn QueueContents>,
    ) -> Result<()> {
        if let Some(queues) = queues {
            self.copied.messages = writer.messages(queues, self.copied.messages).await?;
        }
        Ok(())
    }

    async fn write_audit(&mut self, writer: &mut Writer<'_>) -> Result<()> {
        let new = self.copied.audit + 1..=MAX_SEQ;
        let last = match writer.store.audit(new, Order::NewestFirst, 1).await {
            Err(StoreError::Damaged(_)) => Some(writer.store.head().await?),
            newest => newest?.first().map(|line| line.seq),
        };
        if let Some(last) = last {
            writer.audit(std::mem::replace(&mut self.copied.audit, last) + 1..=last).await?;
        }
        Ok(())
    }

    async fn write_letters(&mut self, writer: &mut Writer<'_>) -> Result<()> {
        let new = self.new_letters(writer.store).await?;
        let Some((first, last)) = new.first().zip(new.last()) else { return Ok(()) };
        writer.dead_letters_among(*first..=*last, |id| new.contains(id)).await
    }

    /// Returns the ids of the letters that the last call did not see.
    async fn new_letters(&mut self, store: &dyn Store) -> Result<BTreeSet<Uuid>> {
        let after = self.letters_through.replace(letter_id_before(Timestamp::now()));
        let (mut query, mut recent) =
            (LetterQuery { after, ..Default::default() }, BTreeSet::new());
        while let page @ [.., last] = &*store.letter_ids(&query, PAGE).await? {
            recent.extend(page);
            query.after = Some(*last);
        }
        let known = std::mem::replace(&mut self.recent_letters, recent);
        Ok(&self.recent_letters - &known)
    }
}

/// The prefixes of the state that every commit looks at.
fn always_read() -> impl Iterator<Item = &'static str> {
    DEFINITIONS.into_iter().chain([erasure::RUNNING_PREFIX])
}

/// Returns the lowest id that a letter could have which was not stored yet at `time`.
fn letter_id_before(time: Timestamp) -> Uuid {
    let delay = LETTER_DELAY.as_millis() as u64;
    let millis = time.as_millisecond().unsigned_abs().saturating_sub(delay);
    uuid::Builder::from_unix_timestamp_millis(millis, &[0; 10]).into_uuid()
}

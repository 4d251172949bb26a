//! Pages for a feed client that is behind the entries in memory, or whose filter is costly.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};

use super::{Observation, feed::Gap};
use crate::{
    event::{EntryJson, Seq},
    http::{Held, ResponseBudget},
    storage::{
        Result,
        log::{LogRead, Reader},
    },
};

const STORE_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Page {
    /// The matching entries that are not sent yet.
    pub entries: Held<VecDeque<EntryJson>>,
    /// The cursor after all of them.
    pub through: Seq,
}

pub(super) enum Loaded {
    Page(Page),
    Gap(Gap),
}

/// A page that is being loaded. Dropping it stops the load.
pub(super) type Loading = BoxFuture<'static, Loaded>;

enum Attempt {
    Loaded(Loaded),
    /// The response budget has no room for a page of this size, so the page has been dropped.
    NoRoom {
        entries: usize,
        bytes: usize,
    },
}

impl Observation {
    /// Starts to load a page at once, and tries again until the store is available.
    pub(super) fn load_page(&self, reader: &Arc<Reader>, cursor: Seq, limit: usize) -> Loading {
        let (reader, budget) = (reader.clone(), self.responses.clone());
        let read = {
            let budget = budget.clone();
            move |limit, room| {
                reader.client().run(read_page(reader.clone(), budget.clone(), cursor, limit, room))
            }
        };
        let mut reading = read(limit, None);
        Box::pin(async move {
            loop {
                reading = match reading.await {
                    Ok(Attempt::Loaded(loaded)) => return loaded,
                    // Waiting within the read's turn would hold up every other costly read.
                    Ok(Attempt::NoRoom { entries, bytes }) => {
                        read(entries, Some(budget.hold(VecDeque::new(), bytes).await))
                    }
                    Err(error) => {
                        tracing::debug!(
                            cause = error.to_string(),
                            "a feed client waits for the store"
                        );
                        tokio::time::sleep(STORE_PAUSE).await;
                        read(limit, None)
                    }
                };
            }
        })
    }
}

/// The page enters the budget within the read's turn, so the turns bound the pages outside it.
/// `room` is a place in the budget that has been set aside for the page.
async fn read_page(
    reader: Arc<Reader>,
    budget: Arc<ResponseBudget>,
    cursor: Seq,
    limit: usize,
    room: Option<Held<VecDeque<EntryJson>>>,
) -> Result<Attempt> {
    let (entries, through) = match reader.read_json_in_turn(cursor, limit).await? {
        LogRead::Entries { entries, through } => (VecDeque::from(entries), through),
        LogRead::Trimmed(through) => {
            return Ok(Attempt::Loaded(Loaded::Gap(Gap::trimmed(cursor, through))));
        }
        LogRead::Damaged(through) => {
            return Ok(Attempt::Loaded(Loaded::Gap(Gap::damaged(cursor + 1..=through))));
        }
    };
    let (count, bytes) = (entries.len(), entries.iter().map(|entry| entry.text.len()).sum());
    let held = match room {
        Some(room) => room.with(|place| *place = entries).map(|()| room),
        None => budget.hold(entries, bytes).now_or_never(),
    };
    Ok(match held {
        Some(entries) => Attempt::Loaded(Loaded::Page(Page { entries, through })),
        None => Attempt::NoRoom { entries: count.max(1), bytes },
    })
}

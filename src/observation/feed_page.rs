//! Pages for a feed client that is behind the entries in memory, or whose filter is costly.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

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

impl Observation {
    /// Starts to load a page at once, and tries again until the store is available.
    pub(super) fn load_page(&self, reader: &Arc<Reader>, cursor: Seq, limit: usize) -> Loading {
        let (reader, budget) = (reader.clone(), self.responses.clone());
        let read =
            move || reader.client().run(read_page(reader.clone(), budget.clone(), cursor, limit));
        let mut reading = read();
        Box::pin(async move {
            loop {
                match reading.await {
                    Ok(loaded) => return loaded,
                    Err(error) => {
                        tracing::debug!(
                            cause = error.to_string(),
                            "a feed client waits for the store"
                        );
                    }
                }
                tokio::time::sleep(STORE_PAUSE).await;
                reading = read();
            }
        })
    }
}

/// The page enters the budget within the read's turn, so the turns bound the pages outside it.
async fn read_page(
    reader: Arc<Reader>,
    budget: Arc<ResponseBudget>,
    cursor: Seq,
    limit: usize,
) -> Result<Loaded> {
    Ok(match reader.read_json_in_turn(cursor, limit).await? {
        LogRead::Trimmed(through) => Loaded::Gap(Gap::trimmed(cursor, through)),
        LogRead::Damaged(through) => Loaded::Gap(Gap::damaged(cursor + 1..=through)),
        LogRead::Entries { entries, through } => {
            let bytes = entries.iter().map(|entry| entry.text.len()).sum();
            Loaded::Page(Page {
                entries: budget.hold(VecDeque::from(entries), bytes).await,
                through,
            })
        }
    })
}

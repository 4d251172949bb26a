//! Pages from the store, for a feed client that is behind the entries in memory.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio_util::task::AbortOnDropHandle;

use super::{Observation, feed::Gap};
use crate::{
    event::{EntryJson, Filter, Seq},
    http::Held,
    storage::{Result, log::index::Matches},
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

impl Observation {
    /// Loads a page in its own task, because a stalled client's connection is not polled, and would
    /// otherwise keep its permit. Retries until the store is available.
    pub(super) fn load_page(
        self: &Arc<Self>,
        filter: &Arc<Filter>,
        cursor: Seq,
        limit: usize,
    ) -> AbortOnDropHandle<Loaded> {
        let (this, filter) = (self.clone(), filter.clone());
        AbortOnDropHandle::new(self.shared.runtime.spawn(async move {
            loop {
                match this.read_page(&filter, cursor, limit).await {
                    Ok(loaded) => return loaded,
                    Err(error) => {
                        tracing::debug!(
                            cause = error.to_string(),
                            "a feed client waits for the store"
                        );
                        tokio::time::sleep(STORE_PAUSE).await;
                    }
                }
            }
        }))
    }

    async fn read_page(&self, filter: &Filter, cursor: Seq, limit: usize) -> Result<Loaded> {
        let _permit = self.shared.page_permits.acquire().await;
        let page = if filter.is_empty() {
            Matches::all_of(self.tail.next_json(cursor, limit).await?, cursor)
        } else {
            let range = cursor + 1..=self.tail.wait_past(cursor).await;
            self.index.read_matches(filter, range, limit).await?.map(|entry| entry.to_json())
        };
        Ok(match page {
            Matches::Trimmed(through) => Loaded::Gap(Gap::trimmed(cursor, through)),
            Matches::Damaged(through) => Loaded::Gap(Gap::damaged(cursor + 1..=through)),
            Matches::Entries { entries, through } => {
                let bytes = entries.iter().map(|entry| entry.text.len()).sum();
                let entries = self.responses.hold(VecDeque::from(entries), bytes).await;
                Loaded::Page(Page { entries, through })
            }
        })
    }
}

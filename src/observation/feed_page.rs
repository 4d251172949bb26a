//! Pages from the store, for a feed client that is behind the entries in memory.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio_util::task::AbortOnDropHandle;

use super::{Observation, feed::Gap};
use crate::{
    event::{EntryJson, Filter, Seq},
    http::Held,
    storage::{Result, log::TailRead},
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
        let read = if filter.is_empty() {
            self.tail.next_json(cursor, limit).await?.map(Some)
        } else {
            let entries = self.tail.next(cursor, limit).await?;
            entries.map(|entry| filter.matches(&entry).then(|| entry.to_json()))
        };
        Ok(match read {
            TailRead::Trimmed(through) => Loaded::Gap(Gap::trimmed(cursor, through)),
            TailRead::Damaged(through) => Loaded::Gap(Gap::damaged(cursor + 1..=through)),
            TailRead::Entries(entries) => {
                let through = cursor + entries.len() as Seq;
                let entries: VecDeque<_> = entries.into_iter().flatten().collect();
                let bytes = entries.iter().map(|entry| entry.text.len()).sum();
                Loaded::Page(Page { entries: self.responses.hold(entries, bytes).await, through })
            }
        })
    }
}

//! Pages from the store, for a feed client that is behind the entries in memory.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio_util::task::AbortOnDropHandle;

use super::{Observation, feed::Gap};
use crate::{
    event::{Filter, Framed, Seq},
    http::Held,
    storage::{Result, Stretch},
};

const STORE_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Page {
    /// The matching entries that are not sent yet.
    pub frames: Held<VecDeque<Framed>>,
    /// The cursor after all of them.
    pub through: Seq,
}

pub(super) enum Loaded {
    Page(Page),
    Gap(Gap),
}

impl Observation {
    /// It is a task of its own, because the connection of a client that stalls is not polled, and
    /// would keep its turn. It waits out an outage.
    pub(super) fn load_page(
        self: &Arc<Self>,
        filter: &Arc<Filter>,
        cursor: Seq,
        most: usize,
    ) -> AbortOnDropHandle<Loaded> {
        let (this, filter) = (self.clone(), filter.clone());
        AbortOnDropHandle::new(self.shared.runtime.spawn(async move {
            loop {
                match this.read_page(&filter, cursor, most).await {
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

    async fn read_page(&self, filter: &Filter, cursor: Seq, most: usize) -> Result<Loaded> {
        let _turn = self.shared.page_turns.acquire().await;
        let stretch = match filter.is_empty() {
            true => self.tail.next_frames(cursor, most).await?.map(Some),
            false => {
                let entries = self.tail.next(cursor, most).await?;
                entries.map(|entry| filter.matches(&entry).then(|| entry.framed()))
            }
        };
        Ok(match stretch {
            Stretch::Trimmed(through) => Loaded::Gap(Gap::trimmed(cursor, through)),
            Stretch::Damaged(through) => Loaded::Gap(Gap::damaged(cursor + 1..=through)),
            Stretch::Entries(frames) => {
                let through = cursor + frames.len() as Seq;
                let frames: VecDeque<_> = frames.into_iter().flatten().collect();
                let bytes = frames.iter().map(|frame| frame.text.len()).sum();
                Loaded::Page(Page { frames: self.responses.hold(frames, bytes).await, through })
            }
        })
    }
}

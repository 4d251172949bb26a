//! Reads the next page of the log while a subscriber that is far behind delivers the current page.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use tokio::{sync::oneshot, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::fact::FactMaker;
use crate::{
    event::Seq,
    storage::log::{LogRead, Reader},
};

/// A page that is not taken within this time is dropped, so a stalled subscriber holds no memory.
pub(super) const MAX_WAIT: Duration = Duration::from_millis(500);

/// A background read of one page. Dropping this value cancels the read and frees the page.
pub(super) struct ReadAhead {
    /// The page starts right after this seq.
    pub after: Seq,
    /// The tail's count of erasures when the read began. If the count has changed since, the page
    /// may contain erased data and must not be used.
    pub erasures: u64,
    is_wanted: oneshot::Sender<()>,
    task: AbortOnDropHandle<Option<LogRead>>,
}

impl ReadAhead {
    pub fn start(
        reader: Arc<Reader>,
        maker: Arc<FactMaker>,
        range: RangeInclusive<Seq>,
        limit: usize,
        erasures: u64,
    ) -> Self {
        let (after, (is_wanted, wanted)) = (range.start() - 1, oneshot::channel());
        let task = tokio::spawn(async move {
            let page = reader.read(range, limit).await.ok()?;
            let LogRead::Entries { entries, .. } = &page else { return None };
            let _memory = maker.try_reserve(entries.iter().map(|entry| entry.size()).sum())?;
            timeout(MAX_WAIT, wanted).await.ok()?.ok().map(|()| page)
        });
        Self { after, erasures, is_wanted, task: AbortOnDropHandle::new(task) }
    }

    /// Waits for the page. Returns `None` if the read failed, met a trimmed or damaged range, found
    /// no memory for the page, or was not taken within `MAX_WAIT`. The caller must then read the
    /// page itself.
    pub async fn take(self) -> Option<LogRead> {
        let _ = self.is_wanted.send(());
        self.task.await.ok()?
    }
}

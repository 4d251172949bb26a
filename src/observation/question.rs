//! Runs a question about the whole log, which may take long.

use std::{ops::RangeInclusive, sync::Arc};

use tokio_util::task::AbortOnDropHandle;

use super::Observation;
use crate::{
    event::{Filter, Seq},
    http::Problem,
    storage::log::index::Tally,
};

impl Observation {
    /// Returns the tally, and the last seq that it covers. It runs off the HTTP worker, whose other
    /// requests would otherwise wait, and stops when this future is dropped.
    pub(super) async fn ask<T: Tally<Error = Problem> + 'static>(
        self: &Arc<Self>,
        filter: Filter,
        range: RangeInclusive<Seq>,
        mut tally: T,
    ) -> Result<(T, Seq), Problem> {
        let this = self.clone();
        let answering = self.shared.runtime.spawn(async move {
            let _permit = this.shared.question_permits.acquire().await;
            let through = this.tail.fresh_head().await?.min(*range.end());
            this.index.tally(&filter, *range.start()..=through, &mut tally).await?;
            Ok((tally, through))
        });
        AbortOnDropHandle::new(answering).await.map_err(Problem::unavailable)?
    }
}

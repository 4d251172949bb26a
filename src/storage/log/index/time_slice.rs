//! Keeps a costly `where` from holding a thread.

use std::time::{Duration, Instant};

use crate::event::Filter;

const SLICE: Duration = Duration::from_millis(100);

/// For how long a filter may be tried on entries in memory, before its reader stops for now.
pub struct TimeSlice(Option<Instant>);

impl TimeSlice {
    /// Without `where` or `q`, a filter costs less than reading the clock.
    pub fn for_filter(filter: &Filter) -> Self {
        Self(filter.reads_content().then(|| Instant::now() + SLICE))
    }

    pub fn is_over(&self) -> bool {
        self.0.is_some_and(|end| Instant::now() > end)
    }
}

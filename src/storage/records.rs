//! What a store must provide for records. A record's value is its newest entry in the log.

use std::collections::HashMap;

use async_trait::async_trait;

use super::Result;
use crate::event::{Entry, RecordKey, Seq};

#[derive(Clone, Copy, PartialEq)]
pub enum Versions {
    All,
    /// Without those that are marked as deleted, which then cost nothing.
    Unmarked,
}

#[async_trait]
pub trait RecordStore: Send + Sync {
    /// The record's newest entry up to `through`, which may be a tombstone.
    async fn record(&self, key: &RecordKey, through: Seq) -> Result<Option<Entry>>;

    /// The seqs of the same, for those of these records that have any entry.
    async fn newest_seqs(
        &self,
        keys: Vec<RecordKey>,
        through: Seq,
    ) -> Result<HashMap<RecordKey, Seq>>;

    /// The ids above `after`, with their seqs up to `through`. Sorted by id, then newest first.
    async fn record_versions(
        &self,
        kind: &str,
        after: &str,
        through: Seq,
        versions: Versions,
        limit: usize,
    ) -> Result<Vec<(String, Seq)>>;

    /// Marks each record's entries up to and including the seq given with it.
    async fn mark_deleted(&self, versions: Vec<(RecordKey, Seq)>) -> Result<()>;

    /// Removes each record's entries up to and including the seq given with it.
    async fn remove_record_versions(&self, versions: Vec<(RecordKey, Seq)>) -> Result<()>;
}

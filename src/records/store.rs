//! What a store must provide for records. A record's value is its newest entry in the log.

use async_trait::async_trait;

use super::RecordKey;
use crate::{
    event::{Entry, Seq},
    storage::Result,
};

#[async_trait]
pub trait RecordStore: Send + Sync {
    /// The record's newest entry up to `through`, which may be a tombstone.
    async fn record(&self, key: &RecordKey, through: Seq) -> Result<Option<Entry>>;

    /// The ids above `after`, with their seqs up to `through`. Sorted by id, then newest first.
    async fn record_versions(
        &self,
        kind: &str,
        after: &str,
        through: Seq,
        limit: usize,
    ) -> Result<Vec<(String, Seq)>>;

    /// Removes each record's entries up to and including the seq given with it.
    async fn remove_record_versions(&self, versions: Vec<(RecordKey, Seq)>) -> Result<()>;
}

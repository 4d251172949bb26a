//! What an erasure and a continuous backup need of each other.

use async_trait::async_trait;
use serde::Deserialize;

use super::job::Job;
use crate::{
    event::{ERASED_TYPE, Entry, Seq, json},
    storage::{Order, Result, Select, StateValue, Store, state},
};

/// A copy of the store that an erasure must wait for.
#[async_trait]
pub trait StoreCopy: Send + Sync {
    /// Returns once the copy has nothing that was erased or removed from the store before the call.
    async fn purge(&self);
}

/// Returns the seqs that `entry` announces as erased. Only an erasure's notice has any.
pub fn announced_seqs(entry: &Entry) -> Vec<Seq> {
    #[derive(Deserialize)]
    struct Notice {
        seqs: Vec<Seq>,
    }
    let payload = (entry.raw.type_name == ERASED_TYPE).then(|| entry.raw.payload.view().get());
    let notice = payload.and_then(|payload| serde_json::from_str::<Notice>(payload).ok());
    notice.map(|notice| notice.seqs).unwrap_or_default()
}

/// Erases the entries at these rising seqs, and removes their audit lines.
pub(super) async fn erase_entries(store: &dyn Store, seqs: &[Seq]) -> Result<()> {
    let mut rest = seqs;
    while !rest.is_empty() {
        let entries = store.read(Select::Seqs(rest.into()), Order::OldestFirst, rest.len()).await?;
        let Some(last) = entries.last().map(Entry::seq) else { break };
        store.replace(entries.iter().map(Entry::erased).collect()).await?;
        rest = &rest[rest.partition_point(|seq| *seq <= last)..];
    }
    store.remove_audit_lines(seqs.into()).await
}

/// A backup learns of an erasure's progress before it drops what was erased. So after a restore,
/// the entries of `notices` that the backup had not applied are erased again, and each running
/// erasure searches from the start.
pub async fn resume_after_restore(store: &dyn Store, notices: &[Vec<Seq>]) -> Result<()> {
    for seqs in notices {
        erase_entries(store, seqs).await?;
    }
    for id in Job::running(store).await? {
        let Some(job) = Job::load(store, id).await? else { continue };
        let job = Job { searched_through: 0, has_erased_ahead: false, ..job };
        let (key, value) = (Job::key(id), json::to_string(&job));
        store.advance_state(StateValue { key, version: state::latest(), value }).await?;
    }
    Ok(())
}

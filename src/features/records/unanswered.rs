//! Record writes that were sent to the store and never answered, and so may yet land.
//!
//! A response that writes nothing takes no seq, so nothing stops such a write from committing after
//! it. PUT 1 succeeds, PUT 2 times out, PUT 1 is "unchanged", and then the value becomes 2. So they
//! are resolved before the record is read again.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    event::Entry,
    storage::{Clash, LogStore, Result, Store},
};

/// After this long, the connection that carried a write has been closed.
const LIFETIME: Duration = Duration::from_secs(75);

/// At most one group, and the last single write. An earlier single write is for a seq that is taken
/// by now, or for the same seq as the last.
#[derive(Clone, Default)]
pub(super) struct Unanswered(Vec<(Arc<[Entry]>, Instant)>);

impl Unanswered {
    /// While it has, writes must go one at a time.
    pub fn has_group(&self) -> bool {
        self.0.iter().any(|(entries, _)| entries.len() > 1)
    }

    pub fn add(&mut self, entries: Arc<[Entry]>) {
        self.0.retain(|(entries, _)| entries.len() > 1);
        self.0.push((entries, Instant::now()));
    }

    /// Returns once each has landed, or no longer can. So has any other node's that has reached the store.
    pub async fn settle(&mut self, store: &dyn Store) -> Result<()> {
        store.settle().await?;
        for (entries, _) in self.0.iter().filter(|(_, sent_at)| sent_at.elapsed() < LIFETIME) {
            while resend_rest(store, entries).await? == Resend::FoundSeqTaken {}
        }
        self.0.clear();
        Ok(())
    }
}

#[derive(PartialEq)]
enum Resend {
    /// No more of the entries can land.
    Settled,
    /// The first copy may be landing part by part, so the rest has to be sent again.
    FoundSeqTaken,
}

async fn resend_rest(store: &dyn Store, entries: &[Entry]) -> Result<Resend> {
    let (log, head): (&dyn LogStore, _) = (store, store.head().await?);
    let Some(next) = entries.iter().position(|entry| entry.seq() == head + 1) else {
        return Ok(Resend::Settled);
    };
    // The first copy has stopped at another writer's entry, and the rest was not checked against that.
    if next > 0 && log.find(entries[next - 1].raw.id).await?.is_none() {
        return Ok(Resend::Settled);
    }
    let inserted = store.insert_for_senders(&Vec::from_iter(&entries[next..])).await?;
    store.settle().await?;
    Ok(if inserted.stopped_by == Some(Clash::Seq) {
        Resend::FoundSeqTaken
    } else {
        Resend::Settled
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use uuid::Uuid;

    use super::*;
    use crate::{
        event::{Seq, example},
        storage::sqlite::{SqliteStore, database::Database},
    };

    fn entry(seq: Seq) -> Entry {
        let mut entry = example(json!({}));
        entry.raw.id = Uuid::new_v4();
        entry.renumber(seq);
        entry
    }

    #[tokio::test]
    async fn the_rest_of_a_group_is_resent_only_after_its_own_first_part() {
        let (group, foreign): (Arc<[Entry]>, _) = ([1, 2, 3].map(entry).into(), entry(1));
        for (first, head) in [(&group[0], 3), (&foreign, 1)] {
            let folder = tempfile::tempdir().unwrap();
            let store = SqliteStore::new(
                Arc::new(Database::open(folder.path()).unwrap()),
                &Default::default(),
            );
            store.insert(&[first]).await.unwrap();
            let mut unanswered = Unanswered::default();
            unanswered.add(group.clone());
            unanswered.settle(&store).await.unwrap();
            assert_eq!(store.head().await.unwrap(), head);
        }
    }
}

//! `?wait=true`. Any node may store the events, so the answer is read from the log.

use std::{collections::HashMap, time::Duration};

use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::Ingestion;
use crate::{
    event::{Draft, Seq},
    storage::{Result, StoreError},
};

const LONGEST: Duration = Duration::from_secs(10);
/// What is left of the wait once the node begins to stop.
const WHILE_STOPPING: Duration = Duration::from_secs(1);

/// Where each id is stored, by index: `Err` if with other content.
pub(super) type Places = HashMap<usize, std::result::Result<Seq, Seq>>;

impl Ingestion {
    /// `None` if not all of them are in the log in time, or one repeats a damaged entry.
    pub(super) async fn wait_for(
        &self,
        drafts: &[(usize, Draft)],
        stopping: &CancellationToken,
    ) -> Option<Places> {
        let mut pending: HashMap<Uuid, Vec<&(usize, Draft)>> = HashMap::new();
        for indexed in drafts {
            pending.entry(indexed.1.entry.raw.id).or_default().push(indexed);
        }
        let mut places = Places::new();
        let stored = async {
            // They are stored in order, so the last one missing is the one to look out for.
            for (_, draft) in drafts.iter().rev() {
                while pending.contains_key(&draft.entry.raw.id) {
                    let head = self.tail.head();
                    let looked = self.look_for(draft.entry.raw.id, &mut pending, &mut places).await;
                    if let Err(StoreError::Damaged(_)) = looked {
                        return None;
                    }
                    if pending.contains_key(&draft.entry.raw.id) {
                        let _ = tokio::time::timeout(
                            Duration::from_secs(1),
                            self.tail.grown_past(head),
                        )
                        .await;
                    }
                }
            }
            Some(())
        };
        let stopped = async {
            stopping.cancelled().await;
            tokio::time::sleep(WHILE_STOPPING).await;
        };
        tokio::select! {
            in_time = tokio::time::timeout(LONGEST, stored) => in_time.ok()??,
            () = stopped => return None,
        }
        Some(places)
    }

    async fn look_for(
        &self,
        last: Uuid,
        pending: &mut HashMap<Uuid, Vec<&(usize, Draft)>>,
        places: &mut Places,
    ) -> Result<()> {
        if pending.len() > 1 && self.log.find(last).await?.is_none() {
            return Ok(());
        }
        let ids: Vec<Uuid> = pending.keys().copied().collect();
        let found = self.log.find_each(&ids, |stored| {
            for (index, draft) in pending.remove(&stored.raw.id).into_iter().flatten() {
                let place = if draft.repeats(&stored.raw) { Ok } else { Err };
                places.insert(*index, place(stored.seq()));
            }
        });
        match found.await?.first() {
            Some(id) => Err(StoreError::Damaged(format!("the entry of {id}"))),
            None => Ok(()),
        }
    }
}

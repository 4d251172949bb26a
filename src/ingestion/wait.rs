//! `?wait=true`. Any node may store the events, so the answer is read from the log.

use std::{collections::HashMap, time::Duration};

use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::Ingestion;
use crate::{
    broker::topology::{DEAD_QUEUE, WORK_QUEUE},
    event::{Draft, Seq, Violation},
    features::keys::Access,
    storage::{Result, StoreError},
};

const WAIT_TIMEOUT: Duration = Duration::from_secs(10);
/// How much longer to wait once the node starts shutting down.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

/// Where an event's id is in the log.
#[derive(Clone, Copy)]
pub(super) enum Placement {
    Stored(Seq),
    /// An entry with different content has the id. Its seq is left out if the caller may not see it.
    Conflict(Option<Seq>),
}

impl Placement {
    pub fn seq(self) -> Option<Seq> {
        if let Self::Stored(seq) = self { Some(seq) } else { None }
    }

    pub fn conflict(self) -> Option<Violation> {
        let Self::Conflict(seq) = self else { return None };
        let place = seq
            .map_or("is taken".into(), |seq| format!("is stored at seq {seq} with other content"));
        Some(Violation::new("/id", format!("{place}; this event is parked as id_conflict")))
    }
}

/// By the event's index in the request.
pub(super) type Placements = HashMap<usize, Placement>;

impl Ingestion {
    /// Returns `None` if the events are not all stored in time, or if one has the id of a damaged
    /// entry.
    pub(super) async fn wait_for(
        &self,
        drafts: &[(usize, Draft)],
        access: &Access,
        stopping: &CancellationToken,
    ) -> Option<Placements> {
        let mut pending: HashMap<Uuid, Vec<&(usize, Draft)>> = HashMap::new();
        for indexed in drafts {
            pending.entry(indexed.1.entry.raw.id).or_default().push(indexed);
        }
        let mut placements = Placements::new();
        let stored = async {
            // Events are stored in order, so it is enough to watch for the last one still missing.
            for (_, draft) in drafts.iter().rev() {
                while pending.contains_key(&draft.entry.raw.id) {
                    let head = self.tail.head();
                    let lookup = self
                        .look_for(draft.entry.raw.id, access, &mut pending, &mut placements)
                        .await;
                    if let Err(StoreError::Damaged(_)) = lookup {
                        return None;
                    }
                    if pending.contains_key(&draft.entry.raw.id) {
                        let _ =
                            tokio::time::timeout(Duration::from_secs(1), self.tail.wait_past(head))
                                .await;
                    }
                }
            }
            Some(())
        };
        let stopped = async {
            stopping.cancelled().await;
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        };
        tokio::select! {
            in_time = tokio::time::timeout(WAIT_TIMEOUT, stored) => in_time.ok()??,
            () = stopped => return None,
        }
        Some(placements)
    }

    /// Waits until each event is in the log or, if its id is taken, among the dead letters.
    pub(super) async fn wait_until_kept(
        &self,
        drafts: &[(usize, Draft)],
        access: &Access,
    ) -> Option<()> {
        let placements = self.wait_for(drafts, access, &CancellationToken::new()).await?;
        if placements.values().any(|placement| placement.seq().is_none()) {
            let parked = async {
                self.roll_call.wait_for(WORK_QUEUE).await?;
                self.roll_call.wait_for(DEAD_QUEUE).await
            };
            tokio::time::timeout(WAIT_TIMEOUT, parked).await.ok()?.ok()?;
        }
        Some(())
    }

    async fn look_for(
        &self,
        last: Uuid,
        access: &Access,
        pending: &mut HashMap<Uuid, Vec<&(usize, Draft)>>,
        placements: &mut Placements,
    ) -> Result<()> {
        if pending.len() > 1 && self.log.find(last).await?.is_none() {
            return Ok(());
        }
        let ids: Vec<Uuid> = pending.keys().copied().collect();
        let found = self.log.find_each(&ids, |stored| {
            for (index, draft) in pending.remove(&stored.raw.id).into_iter().flatten() {
                let placement = if draft.is_duplicate_of(&stored) {
                    Placement::Stored(stored.seq())
                } else {
                    Placement::Conflict(access.may_see(&stored).then(|| stored.seq()))
                };
                placements.insert(*index, placement);
            }
        });
        match found.await?.first() {
            Some(id) => Err(StoreError::Damaged(format!("the entry of {id}"))),
            None => Ok(()),
        }
    }
}

//! The actions on a subscriber: delete, seek, resend and skip. Each action is a write to the store,
//! so any node may perform it.

use std::sync::Arc;

use actix_web::http::StatusCode;
use jiff::Timestamp;

use super::{
    DeliveryProgress, Subscribers,
    definition::{DEFINITION_PREFIX, Definition, change_progress, progress_key},
    migration,
    progress::{Demand, FactId, Read},
    registry::own_lease,
    subscriber::Subscriber,
};
use crate::{
    event::{Refusal, Seq, json},
    features::{
        dead_letters::{Parking, Reason},
        keys::Access,
    },
    http::Problem,
    storage::{
        Result, StoreError,
        lists::{Admission, ListKind, Positions},
        log::{Checkpoint, read_kept, retention::Hold},
        state,
    },
};

const SEEK_PAGE_ENTRIES: usize = 1000;

pub(super) fn conflict(detail: &str) -> Problem {
    Problem::new(StatusCode::CONFLICT, detail)
}

pub(super) fn in_file() -> Problem {
    conflict("this subscriber is in the configuration file: change it there")
}

pub(super) fn no_subscriber() -> Problem {
    Problem::not_found("there is no such subscriber")
}

impl Subscribers {
    /// Finds a subscriber that follows the log. An unknown name is looked up in the store, since
    /// another node may have just created the subscriber.
    pub(super) async fn find(&self, name: &str) -> Result<Arc<Subscriber>, Problem> {
        if self.in_file.get(name).is_some_and(|spec| spec.has_queue()) {
            return Err(conflict("this subscriber is fed by a queue, and has no cursor"));
        }
        match self.get(name) {
            Some(subscriber) => Ok(subscriber),
            None => self.refresh_one(name).await?.ok_or_else(no_subscriber),
        }
    }

    pub(super) fn check_not_in_file(&self, name: &str) -> Result<(), Problem> {
        if self.in_file.contains_key(name) {
            return Err(in_file());
        }
        Ok(())
    }

    /// Deletes a subscriber. The sweep in `maintenance.rs` removes its lists in the background.
    pub(super) async fn delete(&self, name: &str) -> Result<(), Problem> {
        self.check_not_in_file(name)?;
        let store = &*self.context.store;
        let id = match Definition::load(store, name).await {
            // A damaged definition gives no id, so the progress is left for the sweep.
            Err(StoreError::Damaged(_)) => None,
            loaded => Some(loaded?.ok_or_else(no_subscriber)?.0.id),
        };
        let delete = async {
            store.delete_state(&format!("{DEFINITION_PREFIX}{name}")).await?;
            if let Some(id) = id {
                store.delete_state(&progress_key(id)).await?;
            }
            store.delete_lease(&own_lease(name)).await
        };
        self.registry.change(self, name, delete).await?;
        self.wants_sweep.notify_one();
        Ok(())
    }

    pub(super) async fn seek(&self, subscriber: &Subscriber, after: Seq) -> Result<(), Problem> {
        check_after(after, self.context.tail.fresh_head().await?)?;
        migration::drop_through(&*self.context.store, subscriber.id(), after).await?;
        change_progress(self.context.store.clone(), subscriber.id(), |progress| {
            progress.seek(after);
            true
        })
        .await?;
        Ok(self.announce(&subscriber.spec.name).await?)
    }

    /// Returns the seq after which the entries begin that arrived at `time` or later.
    pub(super) async fn seq_before(&self, time: Timestamp) -> Result<Seq> {
        let (store, head) = (&*self.context.store, self.context.tail.fresh_head().await?);
        let trimmed = state::trimmed_through(store).await?;
        // Only the time of storing rises with the seq, and no entry is stored before it arrives.
        let (mut low, mut high) = (trimmed, head);
        while low < high {
            let middle = low + (high - low) / 2;
            let (next, _) = read_kept(store, middle + 1..=head, 1).await?;
            let is_earlier = next.first().is_some_and(|entry| entry.processed.enriched_at < time);
            (low, high) = if is_earlier { (middle + 1, high) } else { (low, middle) };
        }
        // Below the retention mark, the subscriber may still be owed entries of that time.
        let mut after = if low == trimmed { 0 } else { low };
        while after < head {
            let (page, through) = read_kept(store, after + 1..=head, SEEK_PAGE_ENTRIES).await?;
            if let Some(first) = page.iter().find(|entry| entry.processed.received_at >= time) {
                return Ok(first.seq() - 1);
            }
            after = through;
        }
        Ok(head)
    }

    /// Adds the entry at `seq` to the resend list. The subscriber must want the entry, so that a
    /// mistyped seq cannot send one customer's fact to another customer.
    pub(super) async fn resend(&self, subscriber: &Subscriber, seq: Seq) -> Result<(), Problem> {
        let (store, head) = (&*self.context.store, self.context.tail.fresh_head().await?);
        let is_in_log = (state::trimmed_through(store).await? + 1..=head).contains(&seq)
            || Hold::load(store, subscriber.id())
                .await?
                .is_some_and(|hold| hold.seqs().contains(&seq));
        let ids = [FactId::of_seq(seq)];
        let found =
            if is_in_log { subscriber.source.contents(&ids).await?.pop().flatten() } else { None };
        let content = found.ok_or_else(|| {
            Problem::not_found("the log has no entry at this seq that the subscriber wants")
        })?;
        let item =
            content.to_item(ListKind::Again.of(subscriber.id()), Positions::default().next());
        self.context.store.add_items(vec![item], Admission::IfRoom).await?;
        Ok(self.announce(&subscriber.spec.name).await?)
    }

    pub(super) async fn skip(&self, subscriber: &Subscriber, seq: Seq) -> Result<(), Problem> {
        let (store, mut is_parked) = (&self.context.store, false);
        let mut checkpoint = Checkpoint::new(store.clone(), &progress_key(subscriber.id()));
        let mut stored: Option<DeliveryProgress> = checkpoint.refresh().await?;
        while let Some(mut progress) = stored {
            // The fact may be next in line without being listed, as when no worker has pulled yet.
            let demand = Demand { batch: 1, has_room: true, reads_ahead: true, again_from: None };
            if progress.exists
                && progress.find(seq).is_none()
                && let Some(read @ (Read::Forward { .. } | Read::Lane { .. })) =
                    progress.next_read(demand)
            {
                let fetched = subscriber.source.fetch(read, &Access::default()).await?;
                progress.apply(fetched, 1, |_| None);
            }
            let Some(id) = progress.find(seq) else { break };
            if !std::mem::replace(&mut is_parked, true) {
                let last_error = progress.last_error.as_ref().filter(|_| progress.is_failing());
                let error = last_error.map_or("it was skipped".into(), |(_, error)| {
                    format!("it was skipped after: {error}")
                });
                let parking = Parking { reason: Reason::Skipped, error, attempts: 0 };
                subscriber.park(id, &parking, None).await?;
            }
            progress.remove(id);
            stored = checkpoint.save(json::to_string(&progress)).await?;
        }
        if !is_parked {
            return Err(conflict("this fact is not among the next that the subscriber owes"));
        }
        Ok(self.announce(&subscriber.spec.name).await?)
    }

    /// Makes every node wake the subscriber, by saving its definition unchanged under a new
    /// version. A conflict is ignored, because the save that won has the same effect.
    pub(super) async fn announce(&self, name: &str) -> Result<()> {
        let store = &*self.context.store;
        let save_again = async {
            if let Some((definition, version)) = Definition::load(store, name).await? {
                let _ = definition.save(store, name, Some(version)).await?;
            }
            Ok(())
        };
        self.registry.change(self, name, save_again).await
    }
}

pub(super) fn check_after(after: Seq, head: Seq) -> Result<Seq, Refusal> {
    if after > head {
        return Err(Refusal::invalid(
            "/after",
            format!("must not be past the head, which is {head}"),
        ));
    }
    Ok(after)
}

//! Summarises all subscribers for `/stats` and the live stats frame: how many are in each state,
//! and a limited list of statuses in which failing and lagging subscribers come first.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::Instant;
use utoipa::ToSchema;

use super::{
    Status, Subscribers,
    status::{State, TIMEOUT},
    subscriber::{Origin, Subscriber},
};

/// How many subscribers are in each state, whether they are listed or not.
#[derive(Default, Serialize, ToSchema)]
pub struct StateCounts {
    healthy: usize,
    failing: usize,
    disabled: usize,
    orphaned: usize,
    /// Those whose state could not be read.
    unknown: usize,
}

impl StateCounts {
    fn count(&mut self, state: Option<State>) {
        *match state {
            Some(State::Healthy) => &mut self.healthy,
            Some(State::Failing) => &mut self.failing,
            Some(State::Disabled) => &mut self.disabled,
            Some(State::Orphaned) => &mut self.orphaned,
            None => &mut self.unknown,
        } += 1;
    }
}

pub struct Summary {
    pub counts: StateCounts,
    /// The name and status of each listed subscriber.
    pub listed: Vec<(String, Status)>,
}

/// A summary lists subscribers in the order of these variants.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Failing,
    Behind,
    Unknown,
    FromFile,
    Other,
}

impl Rank {
    /// `subscriber` is `None` for a subscriber that is fed by a queue.
    fn of(state: Option<State>, subscriber: Option<&Subscriber>) -> Self {
        match (state, subscriber) {
            (Some(State::Failing), _) => Self::Failing,
            (_, Some(subscriber)) if subscriber.was_behind.load(Relaxed) => Self::Behind,
            (None, _) => Self::Unknown,
            (_, Some(subscriber)) if subscriber.origin != Origin::File => Self::Other,
            _ => Self::FromFile,
        }
    }
}

impl Subscribers {
    /// Lists every subscriber that has a queue, and at most `limit` webhook and pull subscribers.
    pub async fn summary(&self, limit: usize) -> Summary {
        let with_queue = self.in_file.values().filter(|spec| spec.has_queue());
        let with_queue = join_all(
            with_queue.map(async |spec| (spec.name.clone(), self.queue_status(&spec.name).await)),
        );
        let (with_queue, (mut counts, mut ranked)) =
            tokio::join!(with_queue, self.rank_followers(limit));
        for (name, status) in with_queue {
            counts.count(status.state);
            ranked.push((Rank::of(status.state, None), name, status));
        }
        ranked.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
        Summary {
            counts,
            listed: ranked.into_iter().map(|(_, name, status)| (name, status)).collect(),
        }
    }

    /// Counting a backlog reads the log, so a call does not count every backlog. It counts the
    /// `limit` subscribers that rank first, and up to `limit` others, which rotate from call to
    /// call. Each count sets `was_behind`, so a lagging subscriber ranks higher in later calls.
    async fn rank_followers(&self, limit: usize) -> (StateCounts, Vec<(Rank, String, Status)>) {
        let (mut chosen, deadline) = (self.all(), Instant::now() + TIMEOUT);
        let (stored, mut counts) =
            (self.progress_elsewhere(&chosen, deadline).await, StateCounts::default());
        chosen.iter().for_each(|subscriber| counts.count(subscriber.state(&stored)));
        chosen
            .sort_by_cached_key(|subscriber| Rank::of(subscriber.state(&stored), Some(subscriber)));
        if let Some(others @ [_, ..]) = chosen.get_mut(limit..) {
            others.rotate_left(self.counted_in_turn.fetch_add(limit, Relaxed) % others.len());
            chosen.truncate(2 * limit);
        }

        let statuses = self.statuses_from(&chosen, stored, deadline).await;
        let rank = |(subscriber, status): (&Arc<Subscriber>, Status)| {
            (Rank::of(status.state, Some(subscriber)), subscriber.spec.name.clone(), status)
        };
        let mut ranked: Vec<_> = chosen.iter().zip(statuses).map(rank).collect();
        ranked.sort_by_key(|(rank, ..)| *rank);
        ranked.truncate(limit);
        (counts, ranked)
    }
}

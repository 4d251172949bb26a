//! A store keeps three lists for each subscriber, each ordered by position. This module defines
//! what a back end must provide for those lists.

use std::{
    ops::RangeInclusive,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Order, Result};

pub const ALL_POSITIONS: RangeInclusive<u64> = 0..=i64::MAX as u64;
/// A position that is made from a time is the time in microseconds, followed by this many low bits
/// that break ties.
const TIE_BITS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ListKind {
    /// In format 2, retention copied owed facts to this list, which the migration empties. An
    /// item's position is its seq.
    Kept,
    /// The resend list holds facts to send again, ahead of the log's facts. An item's position is
    /// made from a time, or from the seq if the fact was migrated from an older format.
    Again,
    /// The delivery log holds the attempts. An item's position is made from the time of its write.
    Attempts,
}

impl ListKind {
    pub const ALL: [Self; 3] = [Self::Kept, Self::Again, Self::Attempts];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Kept => "kept",
            Self::Again => "again",
            Self::Attempts => "attempts",
        }
    }

    pub fn of(self, subscriber: Uuid) -> List {
        List { kind: self, subscriber }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct List {
    pub kind: ListKind,
    /// The list is keyed by the subscriber's id, so that a later subscriber of the same name
    /// inherits nothing.
    pub subscriber: Uuid,
}

/// An item of a list. A backup stores each serialised item as one line.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListItem {
    pub list: List,
    pub position: u64,
    /// The body is JSON text.
    pub body: String,
}

impl ListItem {
    /// Whether the item holds a finished fact, from a queue or a dead letter, and not an entry.
    /// Such a fact contains the id of its log.
    pub fn is_ready_fact(&self) -> bool {
        self.body.starts_with(r#"{"fact":"#)
    }
}

/// Whether a disk that is nearly full may refuse a write.
#[derive(Clone, Copy, PartialEq)]
pub enum Admission {
    IfRoom,
    /// The write is never refused, because it replaces items that are removed right before or after
    /// it.
    Always,
}

#[async_trait]
pub trait ListStore: Send + Sync {
    /// Adds the items. An item whose position is already taken is skipped.
    async fn add_items(&self, items: Vec<ListItem>, admission: Admission) -> Result<()>;

    /// Reads one page of at most `limit` items within `positions`.
    async fn items(
        &self,
        list: List,
        positions: RangeInclusive<u64>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<ListItem>>;

    /// Returns the positions of the first `limit` items in `within`, in rising order.
    async fn positions(
        &self,
        list: List,
        within: RangeInclusive<u64>,
        limit: usize,
    ) -> Result<Vec<u64>>;

    async fn remove_items(&self, list: List, positions: Vec<u64>) -> Result<()>;

    async fn count_items(&self, list: List) -> Result<u64>;

    /// The subscribers whose list of this kind is not empty.
    async fn list_owners(&self, kind: ListKind) -> Result<Vec<Uuid>>;
}

impl dyn ListStore + '_ {
    /// Removes a range in steps, so that no one write is large.
    pub async fn remove_range(&self, list: List, within: RangeInclusive<u64>) -> Result<()> {
        loop {
            let positions = self.positions(list, within.clone(), 2000).await?;
            if positions.is_empty() {
                return Ok(());
            }
            self.remove_items(list, positions).await?;
        }
    }
}

pub fn position_at(time: Timestamp) -> u64 {
    time.as_microsecond().max(0).unsigned_abs() << TIE_BITS
}

/// Makes positions that rise with time. Two nodes can make the same position only within the same
/// microsecond, and then with a chance of about one in a thousand.
#[derive(Default)]
pub struct Positions(AtomicU64);

impl Positions {
    pub fn next(&self) -> u64 {
        let now = position_at(Timestamp::now()) + fastrand::u64(..1 << TIE_BITS);
        self.0.fetch_max(now, Relaxed);
        self.0.fetch_add(1, Relaxed)
    }
}

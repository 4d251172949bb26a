//! What a store must provide for subscribers: three lists for each, ordered by position.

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
/// A position made from a time has this many further bits.
const TIE_BITS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ListKind {
    /// In format 2, retention copied owed facts here. A migration empties it. The position is the seq.
    Kept,
    /// Facts to send once more. The position is a time.
    Again,
    /// The delivery log. The position is a time.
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
    /// Its id, so that a later subscriber of the same name inherits nothing.
    pub subscriber: Uuid,
}

/// Serialised, it is a line of a backup.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListItem {
    pub list: List,
    pub position: u64,
    /// JSON.
    pub body: String,
}

impl ListItem {
    /// Whether it holds a fact as it was sent, which names its log.
    pub fn is_ready_fact(&self) -> bool {
        self.body.starts_with(r#"{"fact":"#)
    }
}

/// Whether a disk that is nearly full may refuse a write.
#[derive(Clone, Copy, PartialEq)]
pub enum Admission {
    IfRoom,
    /// The write replaces items that are removed right before or after it.
    Always,
}

#[async_trait]
pub trait ListStore: Send + Sync {
    /// Skips the positions that are taken.
    async fn add_items(&self, items: Vec<ListItem>, admission: Admission) -> Result<()>;

    /// Reads one page.
    async fn items(
        &self,
        list: List,
        positions: RangeInclusive<u64>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<ListItem>>;

    /// The first positions that are taken, in rising order.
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

/// Makes positions that rise with time. Two nodes make the same one only within one microsecond,
/// and then once in a thousand times.
#[derive(Default)]
pub struct Positions(AtomicU64);

impl Positions {
    pub fn next(&self) -> u64 {
        let now = position_at(Timestamp::now()) + fastrand::u64(..1 << TIE_BITS);
        self.0.fetch_max(now, Relaxed);
        self.0.fetch_add(1, Relaxed)
    }
}

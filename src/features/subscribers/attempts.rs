//! The delivery log. Attempts gather in memory and are written once a second, as one item for each
//! subscriber, so a crash or an outage of the store can lose the latest attempts.

use std::{
    collections::{HashMap, VecDeque},
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{
    progress::Failure,
    quotes::{QUOTING_ERROR, without_quote},
};
use crate::{
    event::{Seq, json, time},
    runtime::outage::TaskError,
    storage::{
        Order, Result,
        lists::{
            ALL_POSITIONS, Admission, List, ListItem, ListKind, ListStore, Positions, position_at,
        },
    },
};

/// The number of deliveries that are kept for each subscriber. An attempt at a batch counts as one
/// delivery for each of its facts.
const MAX_DELIVERIES: usize = 10_000;
const MAX_AGE: SignedDuration = SignedDuration::from_hours(7 * 24);
/// A subscriber's delivery log is trimmed whenever this node has added this many deliveries to it.
const TRIM_EVERY: usize = 2000;
const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
const PAGE_ITEMS: usize = 64;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Outcome {
    Delivered,
    Failed,
    /// A worker has asked to get the fact later.
    Delayed,
}

/// An attempt is one webhook request, or one pull with its ack, nack or timeout.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Attempt {
    pub seqs: Vec<Seq>,
    pub at: Timestamp,
    pub status: Option<u16>,
    pub millis: u64,
    pub error: Option<String>,
    /// What the worker or the receiver has said, until the next erasure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quote: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_delayed: bool,
}

/// What became of one fact in one attempt.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Delivery {
    pub seq: u64,
    #[schema(value_type = String, format = DateTime)]
    at: Timestamp,
    pub outcome: Outcome,
    #[schema(required)]
    status: Option<u16>,
    duration_ms: u64,
    #[schema(required)]
    error: Option<String>,
    /// The first KiB of the receiver's answer to a failed request, until the next erasure.
    #[schema(required)]
    response: Option<String>,
}

/// A place in the delivery log is an item's position and the index of a delivery within that item.
/// Its text form is `POSITION-INDEX`.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Place(u64, usize);

impl TryFrom<String> for Place {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = |(position, index): (&str, &str)| {
            Some(Self(position.parse().ok()?, index.parse().ok()?))
        };
        let place = text.split_once('-').and_then(parse);
        place.filter(|place| ALL_POSITIONS.contains(&place.0)).ok_or("not a cursor")
    }
}

impl From<Place> for String {
    fn from(Place(position, index): Place) -> Self {
        format!("{position}-{index}")
    }
}

#[derive(Default)]
struct Pending {
    attempts: VecDeque<Attempt>,
    deliveries: usize,
}

pub struct AttemptLog {
    store: Arc<dyn ListStore>,
    pending: Mutex<HashMap<Uuid, Pending>>,
    /// The deliveries that this node has written for each subscriber since its log was trimmed.
    /// A flush holds this lock until it has written what it took from `pending`.
    untrimmed: tokio::sync::Mutex<HashMap<Uuid, usize>>,
    positions: Positions,
}

impl AttemptLog {
    pub fn new(store: Arc<dyn ListStore>) -> Self {
        let (pending, untrimmed, positions) = Default::default();
        Self { store, pending, untrimmed, positions }
    }

    pub(super) fn record(&self, subscriber: Uuid, attempt: Attempt) {
        let mut pending = self.pending.lock();
        let pending = pending.entry(subscriber).or_default();
        pending.deliveries += attempt.seqs.len();
        pending.attempts.push_back(attempt);
        while pending.deliveries > MAX_DELIVERIES
            && let Some(oldest) = pending.attempts.pop_front()
        {
            pending.deliveries -= oldest.seqs.len();
        }
    }

    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        while !stop.is_cancelled() {
            stop.run_until_cancelled(tokio::time::sleep(FLUSH_INTERVAL)).await;
            self.flush().await?;
        }
        Ok(())
    }

    pub(super) async fn flush(&self) -> Result<()> {
        let (mut untrimmed, mut items) = (self.untrimmed.lock().await, Vec::new());
        for (subscriber, pending) in std::mem::take(&mut *self.pending.lock()) {
            let (list, body) =
                (ListKind::Attempts.of(subscriber), json::to_string(&pending.attempts));
            items.push(ListItem { list, position: self.positions.next(), body });
            *untrimmed.entry(subscriber).or_default() += pending.deliveries;
        }
        if !items.is_empty() {
            self.store.add_items(items, Admission::IfRoom).await?;
        }
        let due: Vec<_> = untrimmed.extract_if(|_, written| *written >= TRIM_EVERY).collect();
        for (subscriber, _) in due {
            self.trim(subscriber).await?;
        }
        Ok(())
    }

    /// Removes the items that are older than `MAX_AGE`, or older than the newest `MAX_DELIVERIES`
    /// deliveries.
    pub(super) async fn trim(&self, subscriber: Uuid) -> Result<()> {
        let (mut count, mut oldest_kept) = (0, oldest_position());
        self.visit(subscriber, None, |place, _| {
            count += 1;
            if count == MAX_DELIVERIES {
                oldest_kept = place.0;
            }
            count < MAX_DELIVERIES
        })
        .await?;
        let list = ListKind::Attempts.of(subscriber);
        self.store.remove_range(list, 0..=oldest_kept.saturating_sub(1)).await
    }

    /// Rewrites each item that may quote a fact, leaving the quotes out. A quote cannot be traced to
    /// the facts that it is about, so all quotes go.
    pub(super) async fn cut_quoting_errors(&self, subscriber: Uuid) -> Result<()> {
        let (list, mut positions) = (ListKind::Attempts.of(subscriber), ALL_POSITIONS);
        while let Some(items) = self.next_items(list, &mut positions, Order::OldestFirst).await? {
            for item in items.into_iter().filter(has_quote) {
                let mut attempts: Vec<Attempt> = serde_json::from_str(&item.body)?;
                for Attempt { error, quote, .. } in &mut attempts {
                    *quote = None;
                    *error = error.as_deref().and_then(without_quote).or(error.take());
                }
                self.store.remove_items(list, vec![item.position]).await?;
                let cut = ListItem { body: json::to_string(&attempts), ..item };
                self.store.add_items(vec![cut], Admission::Always).await?;
            }
        }
        Ok(())
    }

    /// Returns a page of the deliveries that `is_wanted` accepts, newest first, and the `before`
    /// for the next page.
    pub(super) async fn page(
        &self,
        subscriber: Uuid,
        before: Option<Place>,
        limit: usize,
        is_wanted: impl Fn(&Delivery) -> bool,
    ) -> Result<(Vec<Delivery>, Option<Place>)> {
        if self.pending.lock().contains_key(&subscriber) {
            self.flush().await?;
        } else {
            // A flush that is under way may have taken this subscriber's attempts.
            drop(self.untrimmed.lock().await);
        }
        let mut found = Vec::new();
        self.visit(subscriber, before, |place, delivery| {
            found.extend(is_wanted(&delivery).then_some((delivery, place)));
            found.len() <= limit
        })
        .await?;
        let next = found.get(limit).and(found.get(limit - 1)).map(|(_, place)| *place);
        Ok((found.into_iter().take(limit).map(|(delivery, _)| delivery).collect(), next))
    }

    /// Visits the deliveries that are younger than `MAX_AGE`, newest first, until `visit` returns
    /// false.
    async fn visit(
        &self,
        subscriber: Uuid,
        before: Option<Place>,
        mut visit: impl FnMut(Place, Delivery) -> bool,
    ) -> Result<()> {
        let list = ListKind::Attempts.of(subscriber);
        let mut positions =
            oldest_position()..=before.map_or(*ALL_POSITIONS.end(), |place| place.0);
        while let Some(items) = self.next_items(list, &mut positions, Order::NewestFirst).await? {
            for item in &items {
                let attempts: Vec<Attempt> = serde_json::from_str(&item.body)?;
                let deliveries: Vec<_> = attempts.iter().flat_map(Attempt::deliveries).collect();
                for (index, delivery) in deliveries.into_iter().enumerate().rev() {
                    let place = Place(item.position, index);
                    if before.is_none_or(|before| place < before) && !visit(place, delivery) {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    /// Reads a page of items, and narrows `positions` to the rest. Returns `None` if no item is
    /// left.
    async fn next_items(
        &self,
        list: List,
        positions: &mut RangeInclusive<u64>,
        order: Order,
    ) -> Result<Option<Vec<ListItem>>> {
        let items = self.store.items(list, positions.clone(), order, PAGE_ITEMS).await?;
        let Some(last) = items.last() else { return Ok(None) };
        *positions = order.rest(positions, last.position);
        Ok(Some(items))
    }
}

fn has_quote(item: &ListItem) -> bool {
    item.body.contains(QUOTING_ERROR) || item.body.contains(r#""quote":"#)
}

fn oldest_position() -> u64 {
    position_at(Timestamp::now().checked_sub(MAX_AGE).unwrap_or(Timestamp::UNIX_EPOCH))
}

impl Attempt {
    /// The attempt has ended just now.
    pub fn new(
        seqs: Vec<Seq>,
        took: Duration,
        status: Option<u16>,
        failure: Option<&Failure>,
    ) -> Self {
        Self {
            seqs,
            at: time::now(),
            status,
            millis: took.as_millis() as u64,
            error: failure.map(|failure| failure.cause.clone()),
            quote: failure.and_then(|failure| failure.quote.clone()),
            is_delayed: false,
        }
    }

    fn deliveries(&self) -> impl Iterator<Item = Delivery> {
        let outcome = match self.error {
            _ if self.is_delayed => Outcome::Delayed,
            None => Outcome::Delivered,
            Some(_) => Outcome::Failed,
        };
        // Only a receiver gives a status. What a worker has said takes the place of our own error.
        let (error, response) = match self.status {
            Some(_) => (self.error.as_ref(), self.quote.as_ref()),
            None => (self.quote.as_ref().or(self.error.as_ref()), None),
        };
        self.seqs.iter().map(move |seq| Delivery {
            seq: *seq,
            at: self.at,
            outcome,
            status: self.status,
            duration_ms: self.millis,
            error: error.cloned(),
            response: response.cloned(),
        })
    }
}

//! Sorts one request's events into the packed and the rejected.

use bytes::Bytes;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::{
    Ingestion,
    formats::split::{self, Piece},
};
use crate::{
    event::{Arrival, Draft, Refusal, Violation, json::JsonRef, pack},
    http::Problem,
};

/// Part of the contract with senders: another namespace would make their retries new events.
const IDEMPOTENCY_NAMESPACE: Uuid = uuid::uuid!("6f1d2a5e-93c4-4b7a-8e0d-5a7c31b9f246");
/// A rejected event is parked as one message, and RabbitMQ takes none above 16 MiB.
const MOST_PARKED_BYTES: usize = 8 << 20;

/// An answer explains this many rejected events at most, in about this many bytes. Otherwise a few
/// compressed bytes could ask for megabytes.
const MAX_LISTED: usize = 1000;
const MAX_LISTED_BYTES: usize = 200 << 10;

/// How many of the rejected events, with these violations, an answer explains.
pub(super) fn listed_count<'a>(rejected: impl Iterator<Item = &'a [Violation]>) -> usize {
    let mut bytes = 0;
    let has_room = |violations: &&[Violation]| {
        let has_room = bytes < MAX_LISTED_BYTES;
        bytes += violations.iter().map(Violation::size).sum::<usize>();
        has_room
    };
    rejected.take(MAX_LISTED).take_while(has_room).count()
}

/// Why a request cannot be read to its end.
pub(super) enum Stop {
    Refused(Problem),
    /// It needs a larger lease.
    OutOfRoom,
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Refused(problem)
    }
}

pub(super) struct Rejected {
    pub index: usize,
    pub refusal: Refusal,
    /// The id that it gets if it is replayed and has none.
    pub id: Uuid,
    pub body: Bytes,
}

#[derive(Default)]
pub(super) struct Taken {
    /// False for one event that came alone.
    pub is_batch: bool,
    /// In input order, with `None` for the rejected.
    pub ids: Vec<Option<Uuid>>,
    pub rejected: Vec<Rejected>,
    pub parts: Vec<pack::Part>,
    /// The accepted events with their indexes, if the sender waits to hear how they were stored.
    pub drafts: Vec<(usize, Draft)>,
}

impl Taken {
    pub fn accepted(&self) -> usize {
        self.ids.len() - self.rejected.len()
    }

    /// A request of which nothing is valid is refused whole.
    pub fn check_any_valid(&self) -> Result<(), Problem> {
        let Some(first) = self.rejected.first().filter(|_| self.accepted() == 0) else {
            return Ok(());
        };
        if !self.is_batch {
            return Err(first.refusal.clone().into());
        }
        let past_limit = self.rejected.iter().all(|rejected| rejected.refusal.past_limit);
        let listed =
            listed_count(self.rejected.iter().map(|rejected| &*rejected.refusal.violations));
        let each =
            self.rejected[..listed].iter().flat_map(|Rejected { index, refusal, .. }| {
                refusal
                    .violations
                    .iter()
                    .map(move |v| Violation::new(format!("/{index}{}", v.pointer), &v.detail))
            });
        let mut problem = Problem::from(Refusal { past_limit, ..first.refusal.clone() });
        problem.detail = format!("no event is valid. In the first, {}", problem.detail);
        problem.errors = each.collect();
        Err(problem)
    }
}

pub(super) struct Intake<'a> {
    ingestion: &'a Ingestion,
    arrival: &'a Arrival,
    idempotency_key: Option<&'a [u8]>,
    keep_drafts: bool,
    /// The bytes that events may still take.
    room: usize,
    writer: pack::Writer,
    taken: Taken,
}

impl<'a> Intake<'a> {
    pub fn new(
        ingestion: &'a Ingestion,
        arrival: &'a Arrival,
        idempotency_key: Option<&'a [u8]>,
        body_bytes: usize,
        lease_bytes: usize,
        keep_drafts: bool,
    ) -> Self {
        let writer = pack::Writer::new(arrival, body_bytes);
        let (room, taken) = (2 * lease_bytes, Taken::default());
        Self { ingestion, arrival, idempotency_key, keep_drafts, room, writer, taken }
    }

    /// The index of the next event.
    pub fn index(&self) -> usize {
        self.taken.ids.len()
    }

    pub fn event_bytes(&self) -> usize {
        self.ingestion.catalog.limits.bytes
    }

    pub fn mark_as_batch(&mut self) {
        self.taken.is_batch = true;
    }

    /// Hands `each` the JSON values in `text`, and rejects what lies between them.
    pub fn each_value(
        &mut self,
        text: &str,
        mut each: impl FnMut(&mut Self, JsonRef<'_>) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let shape = split::values(text, |piece| match piece {
            Piece::Value(raw) => self.with_compact(raw, &mut each),
            Piece::Broken(text, error) => self.reject(text.as_bytes(), error.into()),
        })?;
        let shape = shape
            .map_err(|cause| Problem::bad_request(format!("the body is not JSON: {cause}")))?;
        self.taken.is_batch |= shape.is_batch;
        Ok(())
    }

    pub fn with_compact(
        &mut self,
        raw: &RawValue,
        then: impl FnOnce(&mut Self, JsonRef<'_>) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        match self.ingestion.catalog.compact(raw) {
            Ok(json) => then(self, json.view()),
            Err(refusal) => self.reject(raw.get().as_bytes(), refusal),
        }
    }

    /// Takes an event that was mapped from another format, which may have made it deeper.
    /// `point_back` turns a pointer into it into one into what was sent.
    pub fn offer_mapped(
        &mut self,
        event: JsonRef<'_>,
        point_back: impl Fn(&mut Violation),
    ) -> Result<(), Stop> {
        if let Err(unfit) = event.check_depth(self.ingestion.catalog.limits.depth) {
            return self.reject(event.get().as_bytes(), unfit.into());
        }
        let index = self.index();
        self.offer(event)?;
        let rejected = self.taken.rejected.last_mut().filter(|rejected| rejected.index == index);
        rejected.into_iter().flat_map(|r| &mut r.refusal.violations).for_each(point_back);
        Ok(())
    }

    pub fn offer(&mut self, event: JsonRef<'_>) -> Result<(), Stop> {
        let submission = match self.ingestion.catalog.validate(event) {
            Ok(submission) => submission,
            Err(refusal) => return self.reject(event.get().as_bytes(), refusal),
        };
        self.make_room(event.get().len())?;
        let id = submission.id.unwrap_or_else(|| self.mint());
        self.writer.push(event, id, submission.id.is_none());
        if self.keep_drafts {
            let draft = submission.into_draft(id, self.arrival, self.arrival.at);
            self.taken.drafts.push((self.index(), draft));
        }
        self.taken.ids.push(Some(id));
        Ok(())
    }

    pub fn reject(&mut self, body: &[u8], refusal: Refusal) -> Result<(), Stop> {
        let index = self.index();
        if body.len() > MOST_PARKED_BYTES {
            return Err(Problem::too_large(format!(
                "event {index} is too large to be kept: {refusal}"
            ))
            .into());
        }
        let told: usize = refusal.violations.iter().map(Violation::size).sum();
        self.make_room(body.len() + told)?;
        let body = Bytes::copy_from_slice(body);
        self.taken.rejected.push(Rejected { index, refusal, id: self.mint(), body });
        self.taken.ids.push(None);
        Ok(())
    }

    fn make_room(&mut self, bytes: usize) -> Result<(), Stop> {
        let most = self.ingestion.limits.request_events;
        if self.index() == most {
            let detail =
                format!("the request holds more than {most} events (limits.request_events)");
            return Err(Problem::too_large(detail).into());
        }
        self.room = self.room.checked_sub(bytes + 48).ok_or(Stop::OutOfRoom)?;
        Ok(())
    }

    /// Without a key the id is random, but in the order of time, which keeps the id index compact.
    fn mint(&self) -> Uuid {
        let Some(key) = self.idempotency_key else { return Uuid::now_v7() };
        Uuid::new_v5(
            &IDEMPOTENCY_NAMESPACE,
            &[format!("{}:", self.index()).as_bytes(), key].concat(),
        )
    }

    pub fn finish(self) -> Taken {
        Taken { parts: self.writer.finish(), ..self.taken }
    }
}

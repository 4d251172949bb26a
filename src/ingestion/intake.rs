//! Sorts one request's events into the packed and the rejected.

use bytes::Bytes;
use jiff::Timestamp;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::{
    body,
    formats::Reading,
    ids::{self, Fingerprint, Uniqueness},
    split::{Piece, Splitter},
    taken::{Rejected, Taken},
};
use crate::{
    event::{
        Arrival, Catalog, Refusal, Violation,
        json::{Compact, JsonRef, Syntax},
        pack,
    },
    http::Problem,
};

/// A rejected event is parked as one message, and RabbitMQ takes none above 16 MiB.
pub(super) const MOST_PARKED_BYTES: usize = 8 << 20;

/// Why a request cannot be read to its end.
pub(super) enum Stop {
    Refused(Problem),
    /// It needs a larger lease.
    OutOfRoom,
    /// It has proved to be unique, and must be read again with its fingerprint.
    Unique,
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Refused(problem)
    }
}

/// What to keep of the accepted events, beside their messages.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keep {
    Nothing,
    Drafts,
    DraftsAndReading,
}

/// The terms on which a request is read.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    pub catalog: &'a Catalog,
    pub arrival: &'a Arrival,
    pub idempotency_key: Option<&'a [u8]>,
    pub fingerprint: Option<Fingerprint>,
    pub keep: Keep,
    pub most_events: usize,
    pub most_bytes: usize,
}

pub(super) struct Intake<'a> {
    terms: Terms<'a>,
    bytes: usize,
    /// Where the next event begins, in a body that has lines.
    pub line: Option<usize>,
    uniqueness: Uniqueness,
    writer: pack::Writer,
    taken: Taken,
}

impl<'a> Intake<'a> {
    pub fn new(terms: Terms<'a>, body_bytes: usize) -> Self {
        let writer = pack::Writer::new(terms.arrival, body_bytes);
        let (uniqueness, taken) = Default::default();
        Self { terms, bytes: 0, line: None, uniqueness, writer, taken }
    }

    /// The index of the next event.
    fn index(&self) -> usize {
        self.taken.ids.len()
    }

    pub fn event_bytes(&self) -> usize {
        self.terms.catalog.limits.bytes
    }

    pub fn mark_as_batch(&mut self) {
        self.taken.is_batch = true;
    }

    /// Hands `each` the pieces of a text, JSON or not.
    pub fn each_piece(
        &mut self,
        body: &[u8],
        mut each: impl FnMut(&mut Self, Piece<'_>) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let text = body::utf8(body)?;
        if text.trim_ascii().is_empty() {
            return Err(Problem::bad_request("the body is empty, which is not JSON").into());
        }
        let mut splitter = Splitter::new(&*text, 1);
        while let Some(piece) = splitter.next_piece() {
            self.line = Some(piece.line);
            each(self, piece)?;
        }
        self.taken.is_batch |= splitter.is_batch();
        Ok(splitter.finish().1.map_err(Problem::from)?)
    }

    /// Hands `each` the JSON values in a text, and rejects the other pieces. A text without any
    /// is refused.
    pub fn each_value(
        &mut self,
        body: &[u8],
        mut each: impl FnMut(&mut Self, JsonRef<'_>) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let (mut has_json, mut first_fault) = (false, None);
        self.each_piece(body, |intake, piece| match piece.json() {
            Ok(raw) => {
                has_json = true;
                intake.with_compact(raw, &mut each)
            }
            Err(fault) => {
                first_fault.get_or_insert_with(|| fault.clone());
                intake.reject_text(piece.bytes, fault)
            }
        })?;
        match (has_json, first_fault) {
            (false, Some(fault)) => Err(Problem::from(fault).into()),
            (false, None) if !self.taken.is_batch => {
                Err(Problem::bad_request("the body holds no JSON").into())
            }
            _ => Ok(()),
        }
    }

    /// No limit applies yet. A record is held to them once it is an event, so that it is parked as
    /// one, and can be replayed.
    pub fn with_compact(
        &mut self,
        raw: &RawValue,
        then: impl FnOnce(&mut Self, JsonRef<'_>) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        match Compact::new(raw, usize::MAX) {
            Ok(json) => then(self, json.view()),
            Err(unfit) => self.reject(raw.get().as_bytes(), unfit.into()),
        }
    }

    /// The id of the next log record, if its request can be told from a resend.
    pub fn log_record_id(
        &mut self,
        source: &str,
        time: Option<Timestamp>,
    ) -> Result<Option<Uuid>, Stop> {
        match self.terms.fingerprint {
            None if time.is_some_and(|time| self.uniqueness.is_shown_by(time)) => Err(Stop::Unique),
            fingerprint => Ok(fingerprint.map(|request| request.id(self.index(), source))),
        }
    }

    pub fn note(&mut self, reading: &Reading<'_>) {
        self.taken.unread_times.count(&reading.time, self.line);
        self.taken.unread_levels.count(&reading.level, self.line);
        if self.terms.keep == Keep::DraftsAndReading {
            self.taken.reading = Some(reading.to_string());
        }
    }

    /// Takes an event that was mapped from another format. `point_back` turns a pointer into it
    /// into one into what was sent.
    pub fn offer_mapped(
        &mut self,
        event: JsonRef<'_>,
        point_back: impl Fn(&mut Violation),
    ) -> Result<(), Stop> {
        let index = self.index();
        self.offer(event)?;
        let rejected = self.taken.rejected.last_mut().filter(|rejected| rejected.index == index);
        rejected.into_iter().flat_map(|r| &mut r.refusal.violations).for_each(point_back);
        Ok(())
    }

    pub fn offer(&mut self, event: JsonRef<'_>) -> Result<(), Stop> {
        let Terms { catalog, arrival, keep, .. } = self.terms;
        let shallow = event.check_depth(catalog.limits.depth).map_err(Refusal::from);
        let submission = match shallow.and_then(|()| catalog.validate(event)) {
            Ok(submission) => submission,
            Err(refusal) => return self.reject(event.get().as_bytes(), refusal),
        };
        self.make_room(event.get().len())?;
        let id = submission.id.unwrap_or_else(|| self.mint());
        self.writer.push(event, id, submission.id.is_none());
        if keep != Keep::Nothing {
            self.taken.drafts.push((self.index(), submission.into_draft(id, arrival, arrival.at)));
        }
        self.taken.ids.push(Some(id));
        Ok(())
    }

    pub fn reject_text(&mut self, body: &[u8], fault: Syntax) -> Result<(), Stop> {
        self.line = None;
        self.reject(body, fault.into())
    }

    pub fn reject(&mut self, body: &[u8], refusal: Refusal) -> Result<(), Stop> {
        let index = self.index();
        if body.len() > MOST_PARKED_BYTES {
            let detail = format!("event {index} is too large to be kept: {refusal}");
            return Err(Problem::too_large(detail).into());
        }
        let told: usize = refusal.violations.iter().map(Violation::size).sum();
        self.make_room(body.len() + told)?;
        let (line, id, body) = (self.line, self.mint(), Bytes::copy_from_slice(body));
        self.taken.rejected.push(Rejected { index, line, refusal, id, body });
        self.taken.ids.push(None);
        Ok(())
    }

    fn make_room(&mut self, bytes: usize) -> Result<(), Stop> {
        let most = self.terms.most_events;
        if self.index() == most {
            let detail =
                format!("the request holds more than {most} events (limits.request_events)");
            return Err(Problem::too_large(detail).into());
        }
        self.bytes += bytes + 48;
        if self.bytes > self.terms.most_bytes { Err(Stop::OutOfRoom) } else { Ok(()) }
    }

    fn mint(&self) -> Uuid {
        ids::mint(self.terms.idempotency_key, self.index())
    }

    pub fn finish(self) -> Taken {
        Taken { parts: self.writer.finish(), ..self.taken }
    }
}

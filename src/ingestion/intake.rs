//! Validates one request's events, packing the valid ones and collecting the rejected ones.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use jiff::Timestamp;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::{
    batch::{ParsedBatch, Rejected},
    ids::{self, Fingerprint, Uniqueness},
    log_fields::LogFields,
    split::{Piece, Splitter},
};
use crate::{
    event::{
        Arrival, Catalog, Draft, Refusal, Sender, Violation,
        json::{Compact, JsonRef, SyntaxError},
        pack,
    },
    features::keys::Access,
    http::{Problem, upload},
};

/// A rejected event is parked as one message, and RabbitMQ rejects messages above 16 MiB.
pub(super) const MAX_PARKED_BYTES: usize = 8 << 20;

/// Why parsing a request stopped early.
pub(super) enum Stop {
    Refused(Problem),
    /// The request needs a larger memory permit.
    PermitTooSmall,
    /// The request has proved to be unique, and must be parsed again with its fingerprint.
    NeedsFingerprint,
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Refused(problem)
    }
}

/// What to keep of the accepted events, in addition to their packed messages.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keep {
    Nothing,
    Drafts,
    DraftsAndExplanation,
}

/// How a request is read.
#[derive(Clone, Copy)]
pub(super) struct IntakeOptions<'a> {
    pub catalog: &'a Catalog,
    pub arrival: &'a Arrival,
    pub access: &'a Access,
    pub idempotency_key: Option<&'a [u8]>,
    pub fingerprint: Option<Fingerprint>,
    pub keep: Keep,
    pub max_events: usize,
    pub max_bytes: usize,
    /// The memory for drafts that go to the consumer beside their events' text.
    pub handover_bytes: usize,
}

pub(super) struct Intake<'a> {
    options: IntakeOptions<'a>,
    bytes: usize,
    /// The line on which the next event starts, if the body is text.
    pub line: Option<usize>,
    uniqueness: Uniqueness,
    writer: pack::Writer,
    batch: ParsedBatch,
}

impl<'a> Intake<'a> {
    pub fn new(options: IntakeOptions<'a>, body_bytes: usize) -> Self {
        let writer = pack::Writer::new(options.arrival, body_bytes);
        let (uniqueness, batch) = Default::default();
        Self { options, bytes: 0, line: None, uniqueness, writer, batch }
    }

    /// The index of the next event.
    fn index(&self) -> usize {
        self.batch.ids.len()
    }

    pub fn event_bytes(&self) -> usize {
        self.options.catalog.limits.bytes
    }

    pub fn sender(&self) -> &'a Sender {
        &self.options.arrival.sender
    }

    /// Has the request answered with this text, which is no event.
    pub fn answer_challenge(&mut self, challenge: &str) {
        self.batch.challenge = Some(challenge.into());
    }

    pub fn mark_as_batch(&mut self) {
        self.batch.is_batch = true;
    }

    /// Has `read` take the next piece of the body, until it returns false for the end.
    fn split(
        &mut self,
        body: &[u8],
        mut read: impl FnMut(&mut Self, &mut Splitter<&[u8]>) -> Result<bool, Stop>,
    ) -> Result<(), Stop> {
        let text = upload::utf8(body)?;
        if text.trim_ascii().is_empty() {
            return Err(Problem::bad_request("the body is empty, which is not JSON").into());
        }
        let mut splitter = Splitter::new(&*text, 1);
        while read(self, &mut splitter)? {}
        self.batch.is_batch |= splitter.is_batch();
        Ok(splitter.finish().1.map_err(Problem::from)?)
    }

    /// Calls `each` on every piece of the body, whether or not it is valid JSON.
    pub fn each_piece(
        &mut self,
        body: &[u8],
        mut each: impl FnMut(&mut Self, Piece<'_>) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        self.split(body, |intake, splitter| {
            let Some(piece) = splitter.next_piece() else { return Ok(false) };
            intake.line = Some(piece.line);
            each(intake, piece).map(|()| true)
        })
    }

    /// Calls `each` on every JSON value in the body, and rejects the other pieces. A body with no
    /// JSON at all fails as a whole.
    pub fn each_value(
        &mut self,
        body: &[u8],
        mut each: impl FnMut(&mut Self, JsonRef<'_>) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let (mut has_json, mut first_error) = (false, None);
        self.split(body, |intake, splitter| {
            let Some((piece, decoded)) = splitter.next_value() else { return Ok(false) };
            intake.line = Some(piece.line);
            has_json |= decoded.is_ok();
            match decoded {
                Ok(raw) => intake.with_compact(raw, &mut each)?,
                Err(error) => {
                    first_error.get_or_insert_with(|| error.clone());
                    intake.reject_text(piece.bytes, error)?;
                }
            }
            Ok(true)
        })?;
        match (has_json, first_error) {
            (false, Some(error)) => Err(Problem::from(error).into()),
            (false, None) if !self.batch.is_batch => {
                Err(Problem::bad_request("the body holds no JSON").into())
            }
            _ => Ok(()),
        }
    }

    /// Compacts a record without applying limits. They are checked after it is mapped to an event,
    /// so that a record over a limit is parked as an event and can be replayed.
    pub fn with_compact(
        &mut self,
        raw: &RawValue,
        then: impl FnOnce(&mut Self, JsonRef<'_>) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        match Compact::new(raw, usize::MAX) {
            Ok(json) => then(self, json.view()),
            Err(error) => self.reject(raw.get().as_bytes(), error.into()),
        }
    }

    /// The id of the next log record, if the request is unique enough for a resend to be
    /// recognised.
    pub fn log_record_id(
        &mut self,
        source: &str,
        time: Option<Timestamp>,
    ) -> Result<Option<Uuid>, Stop> {
        match self.options.fingerprint {
            None if time.is_some_and(|time| self.uniqueness.is_proved_by(time)) => {
                Err(Stop::NeedsFingerprint)
            }
            fingerprint => Ok(fingerprint
                .map(|request| self.sender().claim(source, request.id(self.index(), source)))),
        }
    }

    pub fn note_fields(&mut self, fields: &LogFields<'_>) {
        self.batch.unparsed_times.count(&fields.time, self.line);
        self.batch.unparsed_levels.count(&fields.level, self.line);
        if self.options.keep == Keep::DraftsAndExplanation {
            self.batch.explanation = Some(fields.to_string());
        }
    }

    /// Offers an event that was mapped from another format. `remap_pointer` rewrites a violation's
    /// pointer so that it refers to what was sent rather than to the mapped event.
    pub fn offer_mapped(
        &mut self,
        event: JsonRef<'_>,
        remap_pointer: impl Fn(&mut Violation),
    ) -> Result<(), Stop> {
        let index = self.index();
        self.offer(event)?;
        let rejected = self.batch.rejected.last_mut().filter(|rejected| rejected.index == index);
        rejected.into_iter().flat_map(|r| &mut r.refusal.violations).for_each(remap_pointer);
        Ok(())
    }

    /// Takes an event whose id, if it has one, is one that its sender may use.
    pub fn offer(&mut self, event: JsonRef<'_>) -> Result<(), Stop> {
        let IntakeOptions { catalog, arrival, access, keep, .. } = self.options;
        let depth_check = event.check_depth(catalog.limits.depth).map_err(Refusal::from);
        let submission = match depth_check.and_then(|()| catalog.validate(event, &arrival.sender)) {
            Ok(submission) => submission,
            Err(refusal) => return self.reject_event(event, refusal),
        };
        self.reserve(event.get().len())?;
        let id = submission.id.unwrap_or_else(|| self.generate_id(&submission.source));
        let is_id_generated = submission.id.is_none();
        let left = self.options.handover_bytes.checked_sub(size_of::<Draft>() + event.get().len());
        self.options.handover_bytes = left.unwrap_or(0);
        let into_draft = || submission.into_draft(id, arrival, arrival.at);
        let handed_over = if keep != Keep::Nothing || access.is_restricted() {
            let draft = into_draft();
            access.check_write(&draft.entry)?;
            if keep != Keep::Nothing {
                self.batch.drafts.push((self.index(), draft.clone()));
            }
            left.map(|_| draft)
        } else {
            // A type's `subject` runs here. If it panics, the consumer parks this event alone.
            left.and_then(|_| catch_unwind(AssertUnwindSafe(into_draft)).ok())
        };
        self.writer.push(event, id, is_id_generated, handed_over);
        self.batch.ids.push(Some(id));
        Ok(())
    }

    /// The rest of a key's filter is applied if the event is ever replayed.
    fn reject_event(&mut self, event: JsonRef<'_>, refusal: Refusal) -> Result<(), Stop> {
        let [id, type_name, source] =
            event.pick(["id", "type", "source"]).map(|value| value?.as_str());
        if !self.options.access.may_see_some(type_name.as_deref(), source.as_deref()) {
            let detail = format!(
                "this key's filter does not allow the type or source of event {}",
                self.index()
            );
            return Err(Problem::forbidden(detail).into());
        }
        let source = source.as_deref().unwrap_or(self.sender().default_source());
        let id =
            id.and_then(|id| Uuid::try_parse(&id).ok()).unwrap_or_else(|| self.generate_id(source));
        self.reject_with_id(id, event.get().as_bytes(), refusal)
    }

    pub fn reject_text(&mut self, body: &[u8], error: SyntaxError) -> Result<(), Stop> {
        self.line = None;
        self.reject(body, error.into())
    }

    pub fn reject(&mut self, body: &[u8], refusal: Refusal) -> Result<(), Stop> {
        self.reject_with_id(self.generate_id(self.sender().default_source()), body, refusal)
    }

    fn reject_with_id(&mut self, id: Uuid, body: &[u8], refusal: Refusal) -> Result<(), Stop> {
        let index = self.index();
        if body.len() > MAX_PARKED_BYTES {
            let detail = format!("event {index} is too large to be kept: {refusal}");
            return Err(Problem::too_large(detail).into());
        }
        let violation_bytes: usize = refusal.violations.iter().map(Violation::size).sum();
        self.reserve(body.len() + violation_bytes)?;
        let (line, body) = (self.line, Bytes::copy_from_slice(body));
        self.batch.rejected.push(Rejected { index, line, refusal, id, body });
        self.batch.ids.push(None);
        Ok(())
    }

    fn reserve(&mut self, bytes: usize) -> Result<(), Stop> {
        let max_events = self.options.max_events;
        if self.index() == max_events {
            let detail =
                format!("the request holds more than {max_events} events (limits.request_events)");
            return Err(Problem::too_large(detail).into());
        }
        self.bytes += bytes + 48;
        if self.bytes > self.options.max_bytes { Err(Stop::PermitTooSmall) } else { Ok(()) }
    }

    /// Without an `Idempotency-Key` the id is random but time-ordered, which keeps MongoDB's index of
    /// ids compact.
    fn generate_id(&self, source: &str) -> Uuid {
        match self.options.idempotency_key {
            Some(key) => self.sender().claim(source, ids::idempotent(key, self.index(), source)),
            None => Uuid::now_v7(),
        }
    }

    pub fn finish(self) -> ParsedBatch {
        ParsedBatch { parts: self.writer.finish(), ..self.batch }
    }
}

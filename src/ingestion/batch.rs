//! The outcome of parsing one request's events.

use std::fmt;

use bytes::Bytes;
use uuid::Uuid;

use super::log_fields::UnparsedCounts;
use crate::{
    event::{Draft, Refusal, Violation, pack},
    http::Problem,
};

/// A response lists at most this many rejected events, in roughly this many bytes. Otherwise a tiny
/// compressed request could produce a response of megabytes.
const MAX_LISTED: usize = 1000;
const MAX_LISTED_BYTES: usize = 200 << 10;

/// How many rejected events fit in a response, given each one's violations.
pub(super) fn listed_count<'a>(rejected: impl Iterator<Item = &'a [Violation]>) -> usize {
    let mut bytes = 0;
    let has_room = |violations: &&[Violation]| {
        let has_room = bytes < MAX_LISTED_BYTES;
        bytes += violations.iter().map(Violation::size).sum::<usize>();
        has_room
    };
    rejected.take(MAX_LISTED).take_while(has_room).count()
}

pub(super) struct Rejected {
    pub index: usize,
    /// The line of the body on which it starts, unless the refusal already gives a line.
    pub line: Option<usize>,
    pub refusal: Refusal,
    /// The id to assign on replay if the event has none.
    pub id: Uuid,
    pub body: Bytes,
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.refusal)?;
        self.line.map_or(Ok(()), |line| write!(f, ", line {line}"))
    }
}

#[derive(Default)]
pub(super) struct ParsedBatch {
    /// False for a single event that was not sent as part of a batch.
    pub is_batch: bool,
    /// In input order, with `None` for the rejected.
    pub ids: Vec<Option<Uuid>>,
    pub rejected: Vec<Rejected>,
    pub parts: Vec<pack::Part>,
    /// The accepted events with their indexes, if the sender is waiting for them to be stored.
    pub drafts: Vec<(usize, Draft)>,
    pub unparsed_times: UnparsedCounts,
    pub unparsed_levels: UnparsedCounts,
    /// For a preview: describes where the last log record's time, level and body came from.
    pub explanation: Option<String>,
    /// What a webhook provider wants to hear back, to prove that the URL is ours.
    pub challenge: Option<String>,
}

impl ParsedBatch {
    pub fn accepted(&self) -> usize {
        self.ids.len() - self.rejected.len()
    }

    /// Fails the whole request if it has rejected events and no valid ones.
    pub fn check_any_valid(&self) -> Result<(), Problem> {
        let Some(first) = self.rejected.first().filter(|_| self.accepted() == 0) else {
            return Ok(());
        };
        if !self.is_batch {
            return Err(first.refusal.clone().into());
        }
        let is_too_large = self.rejected.iter().all(|rejected| rejected.refusal.is_too_large);
        let listed =
            listed_count(self.rejected.iter().map(|rejected| &*rejected.refusal.violations));
        let each =
            self.rejected[..listed].iter().flat_map(|Rejected { index, refusal, .. }| {
                refusal
                    .violations
                    .iter()
                    .map(move |v| Violation::new(format!("/{index}{}", v.pointer), &v.detail))
            });
        let mut problem = Problem::from(Refusal { is_too_large, ..first.refusal.clone() });
        problem.detail = format!("no event is valid. In the first, {first}");
        problem.errors = each.collect();
        Err(problem)
    }
}

//! What became of one request's events.

use std::fmt;

use bytes::Bytes;
use uuid::Uuid;

use super::formats::Unread;
use crate::{
    event::{Draft, Refusal, Violation, pack},
    http::Problem,
};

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

pub(super) struct Rejected {
    pub index: usize,
    /// Where it begins in the body, unless its refusal names a line itself.
    pub line: Option<usize>,
    pub refusal: Refusal,
    /// The id that it gets if it is replayed and has none.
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
pub(super) struct Taken {
    /// False for one event that came alone.
    pub is_batch: bool,
    /// In input order, with `None` for the rejected.
    pub ids: Vec<Option<Uuid>>,
    pub rejected: Vec<Rejected>,
    pub parts: Vec<pack::Part>,
    /// The accepted events with their indexes, if the sender waits to hear how they were stored.
    pub drafts: Vec<(usize, Draft)>,
    pub unread_times: Unread,
    pub unread_levels: Unread,
    /// How the last log record was read, in words, for a preview.
    pub reading: Option<String>,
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
        problem.detail = format!("no event is valid. In the first, {first}");
        problem.errors = each.collect();
        Err(problem)
    }
}

//! The query parameters that the feed and the history share.

use crate::{
    event::{Filter, Seq, time},
    http::{Param, Problem, Query},
};

pub const AFTER: Param =
    Param::new("after", "integer", "the last seq that you have; 0 for the start");
pub const BEFORE: Param = Param::new("before", "integer", "a seq to page back from");
pub const LOG: Param = Param::new("log", "string", "the id of the log that your cursor is from");

const TYPE: Param = Param::new("type", "array", "an event type");
const SOURCE: Param = Param::new("source", "array", "a source");
const SUBJECT: Param = Param::new("subject", "array", "a subject");
const TAG: Param = Param::new("tag", "array", "a tag");
const CLASSIFICATION: Param = Param::new("classification", "array", "normal, warning or critical");
const SINCE: Param =
    Param::new("since", "string", "the earliest time, such as 2026-01-31T09:30:00Z");
const UNTIL: Param =
    Param::new("until", "string", "the time to end before, such as 2026-01-31T09:30:00Z");
pub const FILTERS: [Param; 7] = [TYPE, SOURCE, SUBJECT, TAG, CLASSIFICATION, SINCE, UNTIL];

pub fn filter(query: &Query) -> Result<Filter, Problem> {
    let texts = |param| query.all(param, |text| Some(text.to_owned()));
    // The `+` of an offset arrives as a space, unless the caller thought to encode it.
    let instant = |text: &str| {
        let with_plus = || {
            text.rsplit_once(' ')
                .and_then(|(local, offset)| time::parse(&format!("{local}+{offset}")))
        };
        time::parse(text).or_else(with_plus)
    };
    Ok(Filter {
        types: texts(TYPE)?,
        sources: texts(SOURCE)?,
        subjects: texts(SUBJECT)?,
        tags: texts(TAG)?,
        classifications: query.all(CLASSIFICATION, |text| text.parse().ok())?,
        since: query.read(SINCE, instant)?,
        until: query.read(UNTIL, instant)?,
    })
}

/// The highest seq that a store can hold, with room to add one.
pub const LAST_SEQ: Seq = i64::MAX as Seq - 1;

pub fn parse_seq(text: &str) -> Option<Seq> {
    text.parse().ok().filter(|seq| *seq <= LAST_SEQ)
}

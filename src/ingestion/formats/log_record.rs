//! What the log formats share: records that carry no id, and whose time and level may be unknown.

use std::fmt;

use jiff::Timestamp;

use super::{Intake, Stop};
use crate::event::{
    excerpt,
    json::{JsonRef, ObjectWriter},
    level::Level,
};

/// A record's time or level.
pub(in crate::ingestion) enum Part<'a, T> {
    /// From the member of this name.
    Read(&'a str, T),
    /// The value, and what is wrong with it.
    Unreadable(&'a str, &'static str),
    Missing,
}

pub(in crate::ingestion) struct Reading<'a> {
    pub time: Part<'a, Timestamp>,
    pub level: Part<'a, Level>,
    /// The member that is the body.
    pub body: Option<&'a str>,
}

impl fmt::Display for Reading<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.time {
            Part::Read(member, time) => write!(f, "time {time} from {member}"),
            Part::Unreadable(value, fault) => {
                write!(f, "time of arrival, as {} {fault}", excerpt(value, 40))
            }
            Part::Missing => write!(f, "time of arrival"),
        }?;
        match self.level {
            Part::Read(member, level) => write!(f, ", level {} from {member}", level.name()),
            Part::Unreadable(value, fault) => {
                write!(f, ", no level, as {} {fault}", excerpt(value, 40))
            }
            Part::Missing => write!(f, ", no level"),
        }?;
        match self.body {
            Some(member) => write!(f, ", body from {member}"),
            None => write!(f, ", no body"),
        }
    }
}

/// How many records of a request gave no time, or no level.
#[derive(Default)]
pub(in crate::ingestion) struct Unread {
    pub missing: u64,
    pub unreadable: u64,
    /// What is wrong with the first that is unreadable.
    pub example: Option<String>,
}

impl Unread {
    pub fn count<T>(&mut self, part: &Part<'_, T>, line: Option<usize>) {
        match part {
            Part::Read(..) => {}
            Part::Missing => self.missing += 1,
            Part::Unreadable(value, fault) => {
                self.unreadable += 1;
                self.example.get_or_insert_with(|| {
                    let line = line.map(|line| format!(", line {line}")).unwrap_or_default();
                    format!("{} {fault}{line}", excerpt(value, 40))
                });
            }
        }
    }
}

pub(super) struct LogRecord<'a> {
    pub source: &'a str,
    pub reading: Reading<'a>,
    /// Of all the times that the record holds.
    pub finest_time: Option<Timestamp>,
    pub payload: JsonRef<'a>,
    pub attributes: JsonRef<'a>,
}

impl LogRecord<'_> {
    pub fn offer(&self, intake: &mut Intake<'_>) -> Result<(), Stop> {
        let mut event = ObjectWriter::new();
        if let Some(id) = intake.log_record_id(self.source, self.finest_time)? {
            event.text("id", &id.to_string());
        }
        if let Part::Read(_, time) = self.reading.time {
            event.text("timestamp", &time.to_string());
        }
        event.text("source", self.source).text("type", "log").json("payload", self.payload);
        event.json("attributes", self.attributes);
        intake.note(&self.reading);
        intake.offer(event.finish().view())
    }
}

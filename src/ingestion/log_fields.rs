//! Where a log record's time, level and body were found, and how many records gave none.

use std::fmt;

use jiff::Timestamp;

use crate::event::{excerpt, level::Level};

/// A record's time or level.
pub(super) enum Field<'a, T> {
    /// The name of the member that it came from, and the parsed value.
    Read(&'a str, T),
    /// The raw value, and why it could not be parsed.
    Unreadable(&'a str, &'static str),
    Missing,
}

pub(super) struct LogFields<'a> {
    pub time: Field<'a, Timestamp>,
    pub level: Field<'a, Level>,
    /// The name of the member that was used as the body.
    pub body: Option<&'a str>,
}

impl fmt::Display for LogFields<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.time {
            Field::Read(member, time) => write!(f, "time {time} from {member}"),
            Field::Unreadable(value, cause) => {
                write!(f, "time of arrival, as {} {cause}", excerpt(value, 40))
            }
            Field::Missing => write!(f, "time of arrival"),
        }?;
        match self.level {
            Field::Read(member, level) => write!(f, ", level {} from {member}", level.name()),
            Field::Unreadable(value, cause) => {
                write!(f, ", no level, as {} {cause}", excerpt(value, 40))
            }
            Field::Missing => write!(f, ", no level"),
        }?;
        match self.body {
            Some(member) => write!(f, ", body from {member}"),
            None => write!(f, ", no body"),
        }
    }
}

/// How many records of a request had a missing or unreadable time, or level.
#[derive(Default)]
pub(super) struct UnparsedCounts {
    pub missing: u64,
    pub unreadable: u64,
    /// The error for the first unreadable value.
    pub example: Option<String>,
}

impl UnparsedCounts {
    pub fn count<T>(&mut self, field: &Field<'_, T>, line: Option<usize>) {
        match field {
            Field::Read(..) => {}
            Field::Missing => self.missing += 1,
            Field::Unreadable(value, cause) => {
                self.unreadable += 1;
                self.example.get_or_insert_with(|| {
                    let line = line.map(|line| format!(", line {line}")).unwrap_or_default();
                    format!("{} {cause}{line}", excerpt(value, 40))
                });
            }
        }
    }
}

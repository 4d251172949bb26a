//! How loggers name and number their levels.

use std::ops::RangeInclusive;

use super::Classification;
use Level::{Debug, Error, Fatal, Info, Trace, Warn};

#[derive(Clone, Copy, std::fmt::Debug, PartialEq)]
pub enum Level {
    Trace,
    Debug,
    Info,
    Warn,
    Error,
    Fatal,
}

/// The first name of each level is the canonical one.
#[rustfmt::skip]
const NAMES: [(Level, &[&str]); 6] = [
    (Trace, &["trace", "trce", "trc", "t", "verbose", "vrb", "v", "silly", "finer", "finest"]),
    (Debug, &["debug", "dbug", "debg", "debu", "dbg", "d", "fine", "config"]),
    (Info,  &["info", "inf", "i", "information", "informational", "notice", "note", "n", "log",
              "http", "success", "default", "system"]),
    (Warn,  &["warn", "warning", "wrn", "w"]),
    (Error, &["error", "err", "erro", "eror", "e", "severe", "fail", "exception"]),
    (Fatal, &["fatal", "fata", "ftl", "f", "critical", "crit", "c", "alert", "emerg", "emergency",
              "crt", "alrt", "emer", "panic", "dpanic", "pnc", "dfatal"]),
];

/// One way of numbering levels.
pub type Scale = &'static [(RangeInclusive<u32>, Level)];

#[rustfmt::skip]
pub mod scale {
    use super::{Level::*, Scale};

    pub const SYSLOG: Scale = &[(0..=2, Fatal), (3..=3, Error), (4..=4, Warn), (5..=6, Info), (7..=7, Debug)];
    pub const PINO: Scale = &[(10..=19, Trace), (20..=29, Debug), (30..=39, Info), (40..=49, Warn), (50..=59, Error), (60..=69, Fatal)];
    pub const PYTHON: Scale = &[(1..=9, Trace), (10..=19, Debug), (20..=29, Info), (30..=39, Warn), (40..=49, Error), (50..=59, Fatal)];
    pub const MONOLOG: Scale = &[(100..=199, Debug), (200..=299, Info), (300..=399, Warn), (400..=499, Error), (500..=600, Fatal)];
    pub const GOOGLE_CLOUD: Scale = &[(100..=199, Debug), (200..=399, Info), (400..=499, Warn), (500..=599, Error), (600..=800, Fatal)];
    pub const LOGBACK: Scale = &[(5000..=9999, Trace), (10_000..=19_999, Debug), (20_000..=29_999, Info), (30_000..=39_999, Warn), (40_000..=49_999, Error), (50_000..=50_000, Fatal)];
    pub const OPEN_TELEMETRY: Scale = &[(1..=4, Trace), (5..=8, Debug), (9..=12, Info), (13..=16, Warn), (17..=20, Error), (21..=24, Fatal)];
    pub const DOT_NET: Scale = &[(0..=0, Trace), (1..=1, Debug), (2..=2, Info), (3..=3, Warn), (4..=4, Error), (5..=5, Fatal)];
    pub const WINDOWS: Scale = &[(0..=0, Info), (1..=1, Fatal), (2..=2, Error), (3..=3, Warn), (4..=4, Info), (5..=5, Debug)];
}

impl Level {
    /// Ignores case, and also accepts forms such as `WARN2`, `ERROR+4`, `[error]`, `core:error` and
    /// names wrapped in ANSI colour codes.
    pub fn from_name(text: &str) -> Option<Self> {
        let coloured = text.strip_prefix("\x1b[").and_then(|text| text.split_once('m'));
        let text = coloured.and_then(|(_, text)| text.split('\x1b').next()).unwrap_or(text);
        let name = text.trim().trim_matches(['[', ']']).rsplit(':').next()?;
        let name = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '+' || c == '-');
        let is_named = |names: &[&str]| names.iter().any(|known| known.eq_ignore_ascii_case(name));
        NAMES.iter().find(|(_, names)| is_named(names)).map(|(level, _)| *level)
    }

    /// Uses the first scale that contains the number.
    pub fn from_number(number: u32, scales: &[Scale]) -> Option<Self> {
        let mut steps = scales.iter().copied().flatten();
        steps.find(|(numbers, _)| numbers.contains(&number)).map(|(_, level)| *level)
    }

    pub fn name(self) -> &'static str {
        NAMES[self as usize].1[0]
    }

    pub(super) fn classification(self) -> Classification {
        match self {
            Trace | Debug | Info => Classification::Normal,
            Warn => Classification::Warning,
            Error | Fatal => Classification::Critical,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_recognised_despite_case_and_decoration() {
        for (level, texts) in [
            (Some(Warn), &["Warning", " WARN ", "WARN2", "WARN+2", "W", "[warn]"][..]),
            (Some(Error), &["E", "ERROR+4", "core:error", "\x1b[31merror\x1b[39m", "SEVERE"]),
            (Some(Debug), &["DEBUG-4", "D1"]),
            (None, &["", "3", "no error", "non-critical", "errors"]),
        ] {
            for text in texts {
                assert_eq!(Level::from_name(text), level, "{text}");
            }
        }
        assert!(NAMES.iter().all(|(level, _)| Level::from_name(level.name()) == Some(*level)));
    }
}

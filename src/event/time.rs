//! Parses the timestamps that senders write.

use jiff::{Timestamp, fmt::temporal::Pieces};

const EXPECTED_FORMAT: &str = "must be an RFC 3339 time with an offset, such as \
                           \"2026-01-31T09:30:00Z\" or \"2026-01-31T10:30:00.5+01:00\"";
const EXPECTED_RANGE: &str =
    "must be in the range from 0000-01-01T00:00:00Z to 9999-12-30T22:00:00Z";

/// Parses RFC 3339. A time with no offset is rejected, because it is ambiguous.
pub fn parse(text: &str) -> Option<Timestamp> {
    text.parse().ok().filter(|instant| *instant >= YEAR_ZERO)
}

/// Earlier times cannot be written back as RFC 3339.
const YEAR_ZERO: Timestamp = Timestamp::constant(-62_167_219_200, 0);

/// The error message for a text that [`parse`] rejects.
pub fn parse_error(text: &str) -> &'static str {
    let has_offset = Pieces::parse(text).is_ok_and(|pieces| pieces.offset().is_some());
    if has_offset { EXPECTED_RANGE } else { EXPECTED_FORMAT }
}

/// The current time, truncated to milliseconds so that every store holds it exactly.
pub fn now() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_for_a_time_out_of_range_gives_the_range() {
        assert!(parse("9999-12-30T22:00:00Z").is_some() && parse("9999-12-30T22:00:01Z").is_none());
        assert_eq!(parse_error("9999-12-31T23:59:59Z"), EXPECTED_RANGE);
        assert_eq!(parse_error("9999-12-31T23:59:59"), EXPECTED_FORMAT);
    }

    #[test]
    fn the_first_and_the_zero_year_are_times() {
        assert_eq!(parse("0000-01-01T00:00:00Z"), Some(YEAR_ZERO));
        assert!(parse("0001-01-01T00:00:00Z").is_some());
        assert_eq!(parse("-000001-01-01T00:00:00Z"), None);
    }
}

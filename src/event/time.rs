//! Instants as senders write them.

use jiff::{Timestamp, fmt::temporal::Pieces};

const WANTED_FORM: &str = "must be an RFC 3339 time with an offset, such as \
                           \"2026-01-31T09:30:00Z\" or \"2026-01-31T10:30:00.5+01:00\"";
const WANTED_RANGE: &str = "must be in the range from 0000-01-01T00:00:00Z to 9999-12-30T22:00:00Z";

/// Reads RFC 3339. A time with no offset is refused, since it names no one instant.
pub fn parse(text: &str) -> Option<Timestamp> {
    text.parse().ok().filter(|instant| *instant >= YEAR_ZERO)
}

/// Anything earlier has no RFC 3339 spelling to be given back in.
const YEAR_ZERO: Timestamp = Timestamp::constant(-62_167_219_200, 0);

/// What is wrong with a text that [`parse`] does not read.
pub fn fault(text: &str) -> &'static str {
    let has_offset = Pieces::parse(text).is_ok_and(|pieces| pieces.offset().is_some());
    if has_offset { WANTED_RANGE } else { WANTED_FORM }
}

/// The present, to the millisecond, which every store holds exactly.
pub fn now() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_past_the_last_is_told_the_range() {
        assert!(parse("9999-12-30T22:00:00Z").is_some() && parse("9999-12-30T22:00:01Z").is_none());
        assert_eq!(fault("9999-12-31T23:59:59Z"), WANTED_RANGE);
        assert_eq!(fault("9999-12-31T23:59:59"), WANTED_FORM);
    }

    #[test]
    fn the_first_and_the_zero_year_are_times() {
        assert_eq!(parse("0000-01-01T00:00:00Z"), Some(YEAR_ZERO));
        assert!(parse("0001-01-01T00:00:00Z").is_some());
        assert_eq!(parse("-000001-01-01T00:00:00Z"), None);
    }
}

//! Instants as senders write them.

use jiff::Timestamp;

pub const WANTED_FORM: &str = "must be an RFC 3339 time with an offset, such as \
                               \"2026-01-31T09:30:00Z\" or \"2026-01-31T10:30:00.5+01:00\"";

/// Reads RFC 3339. A time with no offset is refused, since it names no one instant.
pub fn parse(text: &str) -> Option<Timestamp> {
    text.parse().ok().filter(|instant| *instant >= YEAR_ZERO)
}

/// Anything earlier has no RFC 3339 spelling to be given back in.
const YEAR_ZERO: Timestamp = Timestamp::constant(-62_167_219_200, 0);

/// Reads decimal seconds since 1970 without passing through a float, which would invent digits.
/// Numbers of more than eleven digits are taken to be in some other unit.
pub fn parse_epoch_seconds(number: &str) -> Option<Timestamp> {
    let (seconds, fraction) = number.split_once('.').unwrap_or((number, ""));
    if seconds.len() > 11 || !seconds.bytes().chain(fraction.bytes()).all(|b| b.is_ascii_digit()) {
        return None;
    }
    Timestamp::new(seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?).ok()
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
    fn epoch_seconds_keep_their_digits() {
        let read = |text| parse_epoch_seconds(text).map(|instant| instant.to_string());
        assert_eq!(read("1626175065.5934923").unwrap(), "2021-07-13T11:17:45.5934923Z");
        assert_eq!(read("1626175065").unwrap(), "2021-07-13T11:17:45Z");
        assert_eq!([read("1626175065593"), read("-1"), read("\"1\"")], [None, None, None]);
    }

    #[test]
    fn the_first_and_the_zero_year_are_times() {
        assert_eq!(parse("0000-01-01T00:00:00Z"), Some(YEAR_ZERO));
        assert!(parse("0001-01-01T00:00:00Z").is_some());
        assert_eq!(parse("-000001-01-01T00:00:00Z"), None);
    }
}

//! Parses the timestamp formats that loggers write.

use std::ops::Range;

use jiff::{Timestamp, civil, fmt::rfc2822};

use crate::event::{json::JsonRef, time};

/// The years 2000 to 2099, in Unix seconds. Any other number is more likely a duration or a
/// calendar date. The range is narrow enough that a number's magnitude determines its unit.
const PLAUSIBLE: Range<i64> = 946_684_800..4_102_444_800;

/// The formats of web servers, Go, `date`, and JavaScript's `Date`.
const FORMATS: [&str; 4] = [
    "%d/%b/%Y:%H:%M:%S%.f %z",
    "%Y/%m/%d %H:%M:%S%.f %z",
    "%a %b %d %H:%M:%S %z %Y",
    "%a %b %d %Y %H:%M:%S GMT%z",
];

/// The members of an object that holds seconds and nanoseconds: Log4j's, protobuf's and Rust's.
const PAIRS: [[&str; 2]; 3] = [
    ["epochSecond", "nanoOfSecond"],
    ["seconds", "nanos"],
    ["secs_since_epoch", "nanos_since_epoch"],
];

pub(super) fn read(path: &str, value: JsonRef<'_>) -> Option<Timestamp> {
    match value.as_str() {
        Some(text) if path == "date" && is_fluent_bit_timestamp(&text) => {
            time::parse(&format!("{text}Z"))
        }
        Some(text) => from_number(text.trim()).or_else(|| from_text(text.trim())),
        None if value.is_object() => from_object(value),
        None => from_number(value.get()),
    }
}

/// The error message for a value that [`read`] rejects.
pub(super) fn parse_error(value: JsonRef<'_>) -> &'static str {
    match value.as_str().map(|text| text.parse::<civil::DateTime>()) {
        Some(Ok(_))
            if value.as_str().is_some_and(|text| from_text(&format!("{text}Z")).is_some()) =>
        {
            "has no offset"
        }
        None if value.as_f64().is_some() => "is no date from 2000 to 2099",
        _ => "is not a date and time with an offset",
    }
}

/// Matches Fluent Bit's `java_sql_timestamp` format, which is in UTC.
fn is_fluent_bit_timestamp(text: &str) -> bool {
    let shape = text.bytes().map(|byte| if byte.is_ascii_digit() { b'0' } else { byte });
    shape.eq(*b"0000-00-00 00:00:00.000000")
}

fn from_text(text: &str) -> Option<Timestamp> {
    let with_spaced_zone = || {
        let (local, rest) =
            text.split_at(text.match_indices(' ').map(|(at, _)| at).find(|at| *at > 10)?);
        let zone = rest.trim_start();
        let offset = zone.strip_prefix("UTC").or(zone.strip_prefix("GMT")).unwrap_or(zone);
        time::parse(&[local, offset.split_whitespace().next().unwrap_or("Z")].concat())
    };
    let formatted = || {
        let text = text.trim_matches(['[', ']']).split(" (").next()?.replace(" UTC", " +0000");
        FORMATS.iter().find_map(|format| Timestamp::strptime(format, &text).ok())
    };
    let as_rfc2822 = || rfc2822::DateTimeParser::new().parse_timestamp(text).ok();
    let time = time::parse(text).or_else(with_spaced_zone).or_else(formatted).or_else(as_rfc2822);
    // A time that was never set is written as 1970, or by Go as the year 1.
    time.filter(|time| *time > Timestamp::UNIX_EPOCH)
}

/// Parses the decimal digits directly, since a float would add rounding errors.
fn from_number(number: &str) -> Option<Timestamp> {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = whole.bytes().chain(fraction.bytes());
    if !digits.clone().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let digits_of_nanoseconds = match whole.len().checked_add_signed(exponent.parse().ok()?)? {
        9 | 12 | 15 | 18 => 18,
        10 | 13 | 16 | 19 => 19,
        _ => return None,
    };
    let digits = digits.chain(std::iter::repeat(b'0')).take(digits_of_nanoseconds);
    let nanoseconds = digits.fold(0, |sum, digit| sum * 10 + i128::from(digit - b'0'));
    Timestamp::from_nanosecond(nanoseconds)
        .ok()
        .filter(|time| PLAUSIBLE.contains(&time.as_second()))
}

fn from_object(object: JsonRef<'_>) -> Option<Timestamp> {
    // PHP's `DateTime`.
    if let [Some(date), Some(zone)] = object.pick(["date", "timezone"]) {
        return from_text(&format!("{} {}", date.as_str()?, zone.as_str()?));
    }
    PAIRS.into_iter().find_map(|names| {
        let [seconds, nanos] = object.pick(names).map(|part| Some(part?.get().trim_matches('"')));
        let seconds = seconds?.parse().ok().filter(|seconds| PLAUSIBLE.contains(seconds))?;
        Timestamp::new(seconds, nanos.unwrap_or("0").parse().ok()?).ok()
    })
}

//! Which member of a log record holds its time, its level and its message.

use std::borrow::Cow;

use crate::event::{
    json::JsonRef,
    level::{Scale, scale::*},
};
use Role::{Body, BodyIfText, Level, Time};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Time,
    /// A level name, or a number on one of these scales.
    Level(&'static [Scale]),
    Body,
    /// The body if it is a string. Some loggers nest an object under the same name, so any other
    /// value is used only as a last resort.
    BodyIfText,
}

/// These hold the time of logging or shipping, even when another member supplies the event's time.
pub(super) const USUAL_TIMES: &[&str] = &["timestamp", "date", "time"];
/// The ranges of these scales do not overlap.
const USUAL_SCALES: &[Scale] = &[SYSLOG, PINO, MONOLOG, LOGBACK];
const ALWAYS: Option<&str> = None;

/// Each row gives a role, the member names in order of preference, and, for names that mean
/// something else in other loggers, a member that must also be present. A lower-case name matches
/// case-insensitively. A dot matches either a literal dot or a step into a nested object.
#[rustfmt::skip]
const MEMBERS: &[(Role, &[&str], Option<&str>)] = &[
    (Time, USUAL_TIMES, ALWAYS),
    (Time, &["@timestamp", "ts", "@t", "datetime", "_time", "time_stamp", "eventtime", "event_time"], ALWAYS),
    (Time, &["instant", "timemillis"], ALWAYS),                                 // Log4j
    (Time, &["created"], Some("levelname")),                                    // Python
    (Time, &["asctime", "record.time.repr", "record.time.timestamp"], ALWAYS),  // Python, Loguru
    (Time, &["_meta.date"], ALWAYS),                                            // tslog
    (Time, &["startTime"], Some("categoryName")),                               // log4js
    (Time, &["t"], Some("lvl")),                                                // log15
    (Time, &["T"], Some("L")),                                                  // zap, in development
    (Time, &["t.$date"], ALWAYS),                                               // MongoDB
    (Time, &["_source_realtime_timestamp", "__realtime_timestamp"], ALWAYS),    // journald
    (Time, &["timereported", "timegenerated", "isodate", "timecreated"], ALWAYS), // rsyslog, syslog-ng, Windows
    (Time, &["time_iso8601", "time_local", "msec"], ALWAYS),                    // nginx
    (Time, &["start_time"], Some("response_code")),                             // Envoy

    (Level(&[WINDOWS]), &["Level"], Some("ProviderName")),
    (Level(USUAL_SCALES), &["level"], ALWAYS),
    (Level(&[SYSLOG, OPEN_TELEMETRY, PINO, GOOGLE_CLOUD]), &["severity"], ALWAYS),
    (Level(&[DOT_NET]), &["LogLevel"], ALWAYS),
    (Level(USUAL_SCALES), &["log.level", "levelname", "level_name", "@l", "@level", "lvl", "loglevel", "log_level",
                            "severitytext", "severity_text", "_level_name", "level_value"], ALWAYS),
    (Level(&[PYTHON]), &["levelno", "record.level.name", "record.level.no"], ALWAYS),
    (Level(&[OPEN_TELEMETRY]), &["severitynumber", "severity_number"], ALWAYS),
    (Level(&[PINO]), &["context.logLevel", "_meta.logLevelName", "level.levelStr"], ALWAYS), // Roarr, tslog, log4js
    (Level(&[]), &["L"], Some("M")),                                            // zap, in development
    (Level(&[]), &["s"], Some("t.$date")),                                      // MongoDB
    (Level(&[]), &["error_severity"], ALWAYS),                                  // PostgreSQL
    (Level(&[SYSLOG]), &["PRIORITY", "syslogseverity-text", "syslogseverity", "syslog_severity", "syslog.severity",
                         "log.syslog.severity.name", "log.syslog.severity.code"], ALWAYS),
    (Level(&[SYSLOG]), &["priority"], Some("__realtime_timestamp")),            // journald, in lower case
    (Level(&[SYSLOG]), &["priority"], Some("syslog_identifier")),
    (Level(&[SYSLOG]), &[SYSLOG_PRIORITY], ALWAYS),

    (Body, &["formattedMessage", "message"], ALWAYS),
    (BodyIfText, &["log"], ALWAYS),
    (Body, &["msg", "body", "short_message", "@m", "@mt", "@message", "RenderedMessage", "MessageTemplate"], ALWAYS),
    (BodyIfText, &["event"], ALWAYS),                                           // structlog
    (Body, &["fields.message", "record.message", "textPayload", "jsonPayload.message"], ALWAYS), // tracing, Loguru, Google
    (Body, &["M"], Some("L")),                                                  // zap, in development
    (Body, &["data"], Some("categoryName")),                                    // log4js
    (Body, &["0"], Some("_meta.logLevelName")),                                 // tslog
];

/// Eight times the facility, plus the severity.
pub(super) const SYSLOG_PRIORITY: &str = "pri";

/// Member paths that the sender specifies, which replace the default ones.
#[derive(Clone, Default, PartialEq, serde::Serialize)]
pub struct MemberOverrides {
    pub time: Option<String>,
    pub level: Option<String>,
    pub body: Option<String>,
}

pub(super) struct Member {
    pub role: Role,
    pub path: Cow<'static, str>,
    required_member: Option<&'static str>,
}

pub(super) struct Members(Vec<Member>);

/// A member that a record has, and its value.
pub(super) type Found<'a> = (&'a Member, JsonRef<'a>);

impl Members {
    pub fn new(overrides: &MemberOverrides) -> Self {
        let custom = [
            (Time, &overrides.time),
            (Level(USUAL_SCALES), &overrides.level),
            (Body, &overrides.body),
        ];
        let custom = custom.into_iter().filter_map(|(role, path)| {
            Some(Member { role, path: path.clone()?.into(), required_member: ALWAYS })
        });
        let usual = MEMBERS.iter().filter(|(role, ..)| match role {
            Time => overrides.time.is_none(),
            Level(_) => overrides.level.is_none(),
            Body | BodyIfText => overrides.body.is_none(),
        });
        let usual = usual.flat_map(|&(role, paths, required_member)| {
            paths.iter().map(move |path| Member { role, path: (*path).into(), required_member })
        });
        Self(custom.chain(usual).collect())
    }

    /// Returns the matching members in order of preference, with all exact-case matches first. If a
    /// name is repeated, as when a program's field has the same name as one of its logger's, the
    /// last occurrence is returned, followed by the first.
    pub fn find<'a>(&'a self, record: JsonRef<'a>) -> Vec<Found<'a>> {
        let mut found: Vec<((bool, usize, bool), JsonRef<'a>)> = Vec::new();
        for (name, value) in record.members() {
            let name = name.decode();
            for (rank, Member { path, .. }) in self.0.iter().enumerate() {
                let Some(value) = follow(path, &name, value) else { continue };
                let is_other_case = !path.starts_with(&*name);
                let is_first = found.iter().all(|(order, _)| *order != (is_other_case, rank, true));
                let order = (is_other_case, rank, is_first);
                found.retain(|(other, _)| *other != order);
                found.push((order, value));
            }
        }
        found.sort_unstable_by_key(|(order, _)| *order);
        let found = found.into_iter().map(|((_, rank, _), value)| (&self.0[rank], value));
        found
            .filter(|(member, _)| {
                member.required_member.is_none_or(|path| at(path, record).is_some())
            })
            .collect()
    }
}

fn at<'a>(path: &str, object: JsonRef<'a>) -> Option<JsonRef<'a>> {
    object.members().filter_map(|(name, value)| follow(path, &name.decode(), value)).last()
}

/// The value at `path`, if the path starts with this member's name.
#[inline]
fn follow<'a>(path: &str, name: &str, value: JsonRef<'a>) -> Option<JsonRef<'a>> {
    let (first, rest) = path.as_bytes().split_at_checked(name.len())?;
    if !matches!(rest, [] | [b'.', ..]) || !first.eq_ignore_ascii_case(name.as_bytes()) {
        return None;
    }
    if first != name.as_bytes() && first.iter().any(u8::is_ascii_uppercase) {
        return None;
    }
    match rest {
        [] => Some(value).filter(|value| !value.is_null()),
        _ => at(&path[name.len() + 1..], value),
    }
}

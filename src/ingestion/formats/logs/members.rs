//! Which member of a log record holds its time, its level and its message.

use std::borrow::Cow;

use crate::event::{
    json::JsonRef,
    level::{Scale, scale::*},
};
use Holds::{Body, BodyIfText, Level, Time};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holds {
    Time,
    /// A name, or a number on one of these scales.
    Level(&'static [Scale]),
    Body,
    /// Other loggers group members under this name, so any other value of it is the last choice.
    BodyIfText,
}

/// These hold the moment of logging or of shipping, also where another member is the event's time.
pub(super) const USUAL_TIMES: &[&str] = &["timestamp", "date", "time"];
/// Their ranges do not meet.
const USUAL_SCALES: &[Scale] = &[SYSLOG, PINO, MONOLOG, LOGBACK];
const ALWAYS: Option<&str> = None;

/// What the members hold, their names in order of preference, and the member that must stand
/// beside a name which means something else elsewhere. A name in lower case matches in any case.
/// A dot stands for itself, or for a step into an object.
#[rustfmt::skip]
const MEMBERS: &[(Holds, &[&str], Option<&str>)] = &[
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

/// The members that a sender names, in place of the usual ones.
#[derive(Clone, Default, PartialEq, serde::Serialize)]
pub struct Named {
    pub time: Option<String>,
    pub level: Option<String>,
    pub body: Option<String>,
}

pub(super) struct Member {
    pub holds: Holds,
    pub path: Cow<'static, str>,
    beside: Option<&'static str>,
}

pub(super) struct Members(Vec<Member>);

/// A member that a record has, and its value.
pub(super) type Found<'a> = (&'a Member, JsonRef<'a>);

impl Members {
    pub fn new(named: &Named) -> Self {
        let own = [(Time, &named.time), (Level(USUAL_SCALES), &named.level), (Body, &named.body)];
        let own = own.into_iter().filter_map(|(holds, path)| {
            Some(Member { holds, path: path.clone()?.into(), beside: ALWAYS })
        });
        let usual = MEMBERS.iter().filter(|(holds, ..)| match holds {
            Time => named.time.is_none(),
            Level(_) => named.level.is_none(),
            Body | BodyIfText => named.body.is_none(),
        });
        let usual = usual.flat_map(|&(holds, paths, beside)| {
            paths.iter().map(move |path| Member { holds, path: (*path).into(), beside })
        });
        Self(own.chain(usual).collect())
    }

    /// In order of preference, but all that are spelt as in the table first. Of a name that is
    /// repeated, as when a program's member has the name of its logger's, the last and the first.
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
            .filter(|(member, _)| member.beside.is_none_or(|path| at(path, record).is_some()))
            .collect()
    }
}

fn at<'a>(path: &str, object: JsonRef<'a>) -> Option<JsonRef<'a>> {
    object.members().filter_map(|(name, value)| follow(path, &name.decode(), value)).last()
}

/// The value at `path`, if the way there leads through this member.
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

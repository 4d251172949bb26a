//! What a key may do. Keys in the file and keys made over HTTP have the same restrictions.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::plain_name;
use crate::event::{FilterSpec, Violation, json};

/// The filter travels in a message's header when an event is parked.
const MAX_FILTER_BYTES: usize = 4096;
const MAX_NAMES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Ingest,
    Records,
    Read,
    /// Pulling facts from a subscriber.
    Consume,
    /// Includes all other scopes, plus subscribers, keys, dead letters and the audit.
    Admin,
}

impl Scope {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ingest => "ingest",
            Self::Records => "records",
            Self::Read => "read",
            Self::Consume => "consume",
            Self::Admin => "admin",
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Grant {
    pub name: String,
    pub scopes: Vec<Scope>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<FilterSpec>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub streams: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subscribers: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub rate: Option<Rate>,
}

impl Grant {
    pub fn has_scope(&self, scope: Scope) -> bool {
        self.scopes.contains(&scope) || self.scopes.contains(&Scope::Admin)
    }

    /// All that is wrong with it.
    pub fn violations(&self) -> Vec<Violation> {
        let Self { name, scopes, filter, streams, subscribers, rate: _ } = self;
        let mut violations = Vec::new();
        let mut require = |holds: bool, pointer: &str, detail: &str| {
            violations.extend((!holds).then(|| Violation::new(pointer, detail)));
        };
        require(plain_name(name).is_ok(), "/name", "must be 1 to 64 letters, digits, _ and -");
        require(
            !scopes.is_empty(),
            "/scopes",
            "must list some of ingest, records, read, consume and admin",
        );
        require(scopes.len() <= 5, "/scopes", "must list each scope once");
        require(
            !scopes.contains(&Scope::Admin)
                || (filter.is_none() && streams.is_none() && subscribers.is_none()),
            "/scopes",
            "cannot have admin together with filter, streams or subscribers: an admin can lift them",
        );
        let lists_streams = |names: &Vec<String>| (1..=MAX_NAMES).contains(&names.len());
        require(streams.as_ref().is_none_or(lists_streams), "/streams", "must list some streams");
        if let Some(names) = subscribers {
            let are_names = names.iter().all(|name| plain_name(name).is_ok());
            let detail = format!("must list 1 to {MAX_NAMES} names of subscribers");
            require(are_names && (1..=MAX_NAMES).contains(&names.len()), "/subscribers", &detail);
            require(scopes.contains(&Scope::Consume), "/subscribers", "needs the scope consume");
        }
        if let Some(Err(Violation { pointer, detail })) = filter.as_ref().map(check_filter) {
            violations.push(Violation::new(format!("/filter{pointer}"), detail));
        }
        violations
    }
}

fn check_filter(filter: &FilterSpec) -> Result<(), Violation> {
    let FilterSpec { r#type, source, subject, r#where, .. } = filter.clone();
    if *filter != (FilterSpec { r#type, source, subject, r#where, ..FilterSpec::default() }) {
        return Err(Violation::new("", "may only have type, source, subject and where"));
    }
    if json::to_string(filter).len() > MAX_FILTER_BYTES {
        return Err(Violation::new(
            "",
            format!("must be at most {MAX_FILTER_BYTES} bytes as JSON"),
        ));
    }
    if filter.compile()?.is_empty() {
        return Err(Violation::new("", "is empty, and so restricts nothing: leave it out"));
    }
    Ok(())
}

/// So many events in so much time, which is also the most that can come at once.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rate {
    pub events: u32,
    pub period: Duration,
    text: String,
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (events, period) = text.split_once('/').filter(|_| text.len() <= 32)?;
            let (events, period) = (events.trim().parse().ok()?, period.trim());
            let one = if period.starts_with(char::is_alphabetic) { "1" } else { "" };
            let period = humantime::parse_duration(&format!("{one}{period}")).ok()?;
            (events > 0 && !period.is_zero()).then(|| Self { events, period, text: text.into() })
        };
        parse().ok_or(r#"must be a rate such as "100/s", "600/min" or "50/10s""#)
    }
}

impl TryFrom<String> for Rate {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Rate> for String {
    fn from(rate: Rate) -> Self {
        rate.text
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

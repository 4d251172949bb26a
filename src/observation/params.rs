//! The query parameters that the feed and the history share.

use garde::Validate;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, de::Error};
use utoipa::IntoParams;
use uuid::Uuid;

use crate::event::{Classification, Filter, MAX_SEQ, Seq, time};

/// The position that a reader asks to resume from.
#[derive(Clone, Copy, Deserialize, Validate, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Position {
    /// The last seq that you have; 0 for the start
    #[garde(range(max = MAX_SEQ))]
    #[param(value_type = Option<u64>)]
    pub after: Option<Seq>,
    /// The id of the log that your cursor is from
    #[garde(skip)]
    pub log: Option<Uuid>,
}

#[derive(Default, Deserialize, Validate, IntoParams)]
#[serde(default)]
#[garde(allow_unvalidated)]
#[into_params(parameter_in = Query)]
pub(super) struct FilterParams {
    /// An event type
    r#type: Vec<String>,
    /// A source
    source: Vec<String>,
    /// A subject
    subject: Vec<String>,
    /// A tag
    tag: Vec<String>,
    /// One of normal, warning or critical
    classification: Vec<Classification>,
    /// The earliest time, such as 2026-01-31T09:30:00Z
    #[serde(deserialize_with = "instant")]
    #[param(value_type = Option<String>, format = DateTime)]
    since: Option<Timestamp>,
    /// The time to end before, such as 2026-01-31T09:30:00Z
    #[serde(deserialize_with = "instant")]
    #[param(value_type = Option<String>, format = DateTime)]
    until: Option<Timestamp>,
}

impl From<FilterParams> for Filter {
    fn from(params: FilterParams) -> Self {
        Self {
            types: params.r#type,
            sources: params.source,
            subjects: params.subject,
            tags: params.tag,
            classifications: params.classification,
            since: params.since,
            until: params.until,
        }
    }
}

/// The `+` of an offset arrives as a space, unless the caller percent-encoded it.
fn instant<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Timestamp>, D::Error> {
    let text = String::deserialize(from)?;
    let with_plus = || {
        let (local, offset) = text.rsplit_once(' ')?;
        time::parse(&format!("{local}+{offset}"))
    };
    time::parse(&text).or_else(with_plus).map(Some).ok_or_else(|| D::Error::custom("not a time"))
}

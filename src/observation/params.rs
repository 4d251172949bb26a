//! The query parameters that the feed and the history share.

use garde::Validate;
use serde::Deserialize;
use utoipa::IntoParams;
use uuid::Uuid;

use crate::{
    event::{AnyOf, Filter, FilterSpec, MAX_SEQ, Seq, Violation, time},
    features::keys::Access,
    http::Problem,
};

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
    /// An event type, or a prefix that ends in *
    r#type: Vec<String>,
    /// A source
    source: Vec<String>,
    /// A subject
    subject: Vec<String>,
    /// A tag
    tag: Vec<String>,
    /// One of normal, warning or critical
    classification: Vec<String>,
    /// The earliest time, such as 2026-01-31T09:30:00Z
    #[param(format = DateTime)]
    since: Option<String>,
    /// The time to end before, such as 2026-01-31T09:30:00Z
    #[param(format = DateTime)]
    until: Option<String>,
    /// A condition in CEL, such as event.payload.total > 100
    r#where: Option<String>,
    /// Words that must all occur, with quotes around those that must be side by side
    q: Option<String>,
}

impl FilterParams {
    /// The caller's own filter holds as well.
    pub fn compile(self, access: &Access) -> Result<Filter, Problem> {
        let any_of = |values: Vec<String>| (!values.is_empty()).then_some(AnyOf::Many(values));
        let spec = FilterSpec {
            r#type: any_of(self.r#type),
            source: any_of(self.source),
            subject: any_of(self.subject),
            classification: any_of(self.classification),
            tag: any_of(self.tag),
            since: self.since.map(restore_plus),
            until: self.until.map(restore_plus),
            r#where: self.r#where,
            q: self.q,
        };
        spec.compile().map(|filter| access.restrict(filter)).map_err(
            |Violation { pointer, detail }| {
                Problem::bad_request(format!("{} {detail}", pointer.trim_start_matches('/')))
            },
        )
    }
}

/// The `+` of an offset arrives as a space, unless the caller thought to encode it.
fn restore_plus(text: String) -> String {
    let restored = text.rsplit_once(' ').map(|(local, offset)| format!("{local}+{offset}"));
    restored
        .filter(|restored| time::parse(&text).is_none() && time::parse(restored).is_some())
        .unwrap_or(text)
}

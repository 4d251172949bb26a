//! `GET /counts`.

mod figures;
mod table;

use std::{str::FromStr, time::Duration};

use actix_web::{get, web::Data};
use garde::Validate;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Observation, params::FilterParams};
use crate::{
    event::{Seq, excerpt},
    http::{self, Answer, Caller, Departure, Problem, Query, SeqBounds, scope},
};
use figures::Number;
use table::Table;

const DAY_MILLIS: u128 = 86_400_000;
const MAX_STEP_DAYS: u128 = 366;

#[derive(Deserialize, Validate, IntoParams)]
#[into_params(parameter_in = Query)]
struct CountParams {
    /// A time to count by: from 1ms to 1d, or up to 366 whole days, such as 1m or 7d
    #[serde(default, with = "humantime_serde")]
    #[garde(inner(custom(is_step)))]
    #[param(value_type = Option<String>)]
    step: Option<Duration>,
    /// One of type, source, subject, classification and tag, or a path such as payload.region
    #[garde(skip)]
    by: Option<String>,
    /// The path of a number, such as payload.value, to get its min, max and sum
    #[garde(skip)]
    value: Option<String>,
}

/// A month or a year is refused, since its steps would not begin with the calendar's.
fn is_step(step: &Duration, (): &()) -> garde::Result {
    let millis = step.as_millis();
    let is_in_days = millis.is_multiple_of(DAY_MILLIS) && millis <= MAX_STEP_DAYS * DAY_MILLIS;
    let is_valid = millis > 0
        && step.subsec_nanos().is_multiple_of(1_000_000)
        && (millis < DAY_MILLIS || is_in_days);
    if is_valid { Ok(()) } else { Err(garde::Error::new("is no step")) }
}

fn parse<T: FromStr<Err = &'static str>>(
    name: &str,
    given: Option<String>,
) -> Result<Option<T>, Problem> {
    let parse = |text: String| {
        text.parse().map_err(|wrong| {
            Problem::bad_request(format!("{name} {wrong}, not {:?}", excerpt(&text, 60)))
        })
    };
    given.map(parse).transpose()
}

#[derive(Serialize, ToSchema)]
struct Counts<'a> {
    /// By time, and then by key. A row that would count nothing is left out.
    data: Vec<Count<'a>>,
    /// The counts are exact up to this seq.
    #[schema(value_type = u64)]
    through: Seq,
}

#[derive(Serialize, ToSchema)]
struct Count<'a> {
    /// When its step begins. Null without `step`.
    #[schema(value_type = Option<String>, format = DateTime, required)]
    time: Option<Timestamp>,
    /// Null without `by`, and for the entries that have no such value.
    #[schema(required)]
    key: Option<&'a str>,
    count: u64,
    /// These three come with `value`, and are null if no entry has a number there.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    min: Option<Option<Number>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    max: Option<Option<Number>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    sum: Option<Option<Number>>,
}

/// Count the matching entries
#[utoipa::path(
    tag = "events",
    security(("key" = ["read"])),
    params(CountParams, SeqBounds, FilterParams),
    responses((status = 200, description = "All of the counts", body = Counts)),
)]
#[get("/counts")]
pub(super) async fn get_counts(
    caller: Caller<scope::Read>,
    Query(CountParams { step, by, value }): Query<CountParams>,
    Query(bounds): Query<SeqBounds>,
    Query(filter): Query<FilterParams>,
    departure: Departure,
    observation: Data<Observation>,
) -> Answer {
    let has_value = value.is_some();
    let table = Table::new(
        step.map(|step| step.as_millis() as i64),
        parse("by", by)?.unwrap_or_default(),
        parse("value", value)?,
    );
    let (table, through) =
        departure.or(observation.ask(filter.compile(&caller)?, bounds.range(), table)).await?;
    let data = table.sorted().into_iter().map(|(start, key, cell)| Count {
        time: step.and_then(|_| Timestamp::from_millisecond(start).ok()),
        key,
        count: cell.count,
        min: has_value.then_some(cell.figures.min),
        max: has_value.then_some(cell.figures.max),
        sum: has_value.then_some(cell.figures.sum),
    });
    http::ok(&Counts { data: data.collect(), through })
}

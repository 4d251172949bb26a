//! Query parameters. One that is unknown or wrong is a 400, never an unfiltered result.

use std::future::{Ready, ready};

use actix_web::{FromRequest, HttpRequest, dev::Payload};
use garde::Validate;
use serde::de::DeserializeOwned;
use url::form_urlencoded;
use utoipa::{
    IntoParams,
    openapi::{
        RefOr, Schema,
        path::{Parameter, ParameterIn},
    },
};

use super::{Problem, credentials::KEY_PARAMETER};
use crate::event::excerpt;

/// The maximum number of values for a list parameter.
const MAX_VALUES: usize = 100;

/// Like actix's `Query`, but it reads a repeated parameter as a list, validates, and names what is
/// wrong. The doc comment of each field completes the sentence "It must be…".
///
/// A handler may take several, so each ignores the parameters of the others. Parameters that belong
/// to none of them are refused by [`check_names`].
pub struct Query<T>(pub T);

impl<T: DeserializeOwned + Validate<Context = ()> + IntoParams> FromRequest for Query<T> {
    type Error = Problem;
    type Future = Ready<Result<Self, Problem>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(parse(request.query_string()).map(Self))
    }
}

fn parse<T>(query: &str) -> Result<T, Problem>
where
    T: DeserializeOwned + Validate<Context = ()> + IntoParams,
{
    let deserializer = serde_html_form::Deserializer::from_bytes(query.as_bytes());
    let params: T = serde_path_to_error::deserialize(deserializer)
        .map_err(|error| explain::<T>(query, &error.path().to_string()))?;
    match params.validate().err().as_ref().and_then(|report| report.iter().next()) {
        Some((path, _)) => Err(explain::<T>(query, &path.to_string())),
        None => Ok(params),
    }
}

/// `path` is a parameter's name, perhaps with an index, as in `type[2]`.
fn explain<T: IntoParams>(query: &str, path: &str) -> Problem {
    let name = path.split_once('[').map_or(path, |(name, _)| name);
    let given = form_urlencoded::parse(query.as_bytes()).filter(|(given, _)| given == name);
    let values: Vec<_> = given.map(|(_, value)| value).collect();
    match T::into_params(|| Some(ParameterIn::Query)).iter().find(|known| known.name == name) {
        Some(parameter) => wrong_value(parameter, &values.join(", ")),
        None => Problem::bad_request(format!("{name} is not valid")),
    }
}

fn wrong_value(parameter: &Parameter, value: &str) -> Problem {
    let mut wanted = parameter.description.clone().unwrap_or_else(|| "valid".into());
    if let Some(first_letter) = wanted.get_mut(..1) {
        first_letter.make_ascii_lowercase();
    }
    let (name, value) = (&parameter.name, excerpt(value, 60));
    Problem::bad_request(format!("{name} must be {wanted}, not {value:?}"))
}

/// Refuses a parameter that is not among `known`, is empty, or is given too often.
pub(super) fn check_names(query: &str, known: &[&Parameter]) -> Result<(), Problem> {
    let mut counts = vec![0; known.len()];
    for (name, value) in
        form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| name != KEY_PARAMETER)
    {
        let Some(index) = known.iter().position(|parameter| parameter.name == name) else {
            let names: Vec<_> = known.iter().map(|parameter| parameter.name.as_str()).collect();
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            let name = excerpt(&name, 60);
            let detail = format!("{name:?} is not a parameter of this route, which takes {names}");
            return Err(Problem::bad_request(detail));
        };
        if value.is_empty() {
            return Err(wrong_value(known[index], &value));
        }
        let is_list = matches!(known[index].schema, Some(RefOr::T(Schema::Array(_))));
        let max = if is_list { MAX_VALUES } else { 1 };
        counts[index] += 1;
        if counts[index] > max {
            return Err(Problem::bad_request(format!("{name} is given too often: at most {max}")));
        }
    }
    Ok(())
}

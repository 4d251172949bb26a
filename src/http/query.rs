//! Query parameters. One that is unknown or wrong is a 400, never an unfiltered result.

use std::str::FromStr;

use super::Problem;
use crate::event::excerpt;

/// A parameter that a route takes.
#[derive(Clone, Copy, Debug)]
pub struct Param {
    pub name: &'static str,
    /// Its JSON Schema type; `array` is for text that may be repeated.
    pub kind: &'static str,
    /// Completes the sentence "It must be…".
    pub wanted: &'static str,
}

impl Param {
    pub const LIMIT: Self = Self::new("limit", "integer", "a page size from 1 to 1000");

    pub const fn new(name: &'static str, kind: &'static str, wanted: &'static str) -> Self {
        Self { name, kind, wanted }
    }
}

#[derive(Debug)]
pub struct Query(Vec<(&'static str, String)>);

impl Query {
    pub(super) fn parse(query: &str, known: &[Param]) -> Result<Self, Problem> {
        let mut given: Vec<(&str, String)> = Vec::new();
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            let Some(param) = known.iter().find(|param| param.name == name) else {
                let names: Vec<_> = known.iter().map(|param| param.name).collect();
                let names = if names.is_empty() { "none".into() } else { names.join(", ") };
                let name = excerpt(&name, 60);
                let detail =
                    format!("{name:?} is not a parameter of this route, which takes {names}");
                return Err(Problem::bad_request(detail));
            };
            let most = if param.kind == "array" { 100 } else { 1 };
            if given.iter().filter(|(name, _)| *name == param.name).count() == most {
                return Err(Problem::bad_request(format!(
                    "{name} is given too often: at most {most}"
                )));
            }
            given.push((param.name, value.into_owned()));
        }
        Ok(Self(given))
    }

    pub fn all<T>(
        &self,
        param: Param,
        read: impl Fn(&str) -> Option<T>,
    ) -> Result<Vec<T>, Problem> {
        let values = self.0.iter().filter(|(name, _)| *name == param.name);
        let read = values.map(|(name, value)| {
            Some(value).filter(|value| !value.is_empty()).and_then(|value| read(value)).ok_or_else(
                || {
                    let value = excerpt(value, 60);
                    Problem::bad_request(format!("{name} must be {}, not {value:?}", param.wanted))
                },
            )
        });
        read.collect()
    }

    pub fn read<T>(
        &self,
        param: Param,
        read: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Problem> {
        Ok(self.all(param, read)?.pop())
    }

    pub fn get<T: FromStr>(&self, param: Param) -> Result<Option<T>, Problem> {
        self.read(param, |text| text.parse().ok())
    }

    pub fn limit(&self) -> Result<usize, Problem> {
        let read = |text: &str| text.parse().ok().filter(|limit| (1..=1000).contains(limit));
        Ok(self.read(Param::LIMIT, read)?.unwrap_or(100))
    }
}

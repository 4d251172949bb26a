//! A filter as users write it: in a query, in JSON or in TOML.

use std::fmt;

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{SeqAccess, Visitor, value::SeqAccessDeserializer},
};
use utoipa::ToSchema;

use super::{Condition, Filter, Violation, WordQuery, excerpt, time};

const MAX_VALUES: usize = 100;

/// Every condition that is given must hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(expecting = "a table", deny_unknown_fields, default)]
#[schema(as = Filter)]
pub struct FilterSpec {
    /// A name, or a prefix that ends in `*`.
    #[serde(deserialize_with = "never_null", skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub r#type: Option<AnyOf>,
    #[serde(deserialize_with = "never_null", skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub source: Option<AnyOf>,
    #[serde(deserialize_with = "never_null", skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub subject: Option<AnyOf>,
    #[serde(deserialize_with = "never_null", skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub classification: Option<AnyOf>,
    #[serde(deserialize_with = "never_null", skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub tag: Option<AnyOf>,
    #[serde(deserialize_with = "never_null", skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub since: Option<String>,
    #[serde(deserialize_with = "never_null", skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub until: Option<String>,
    /// CEL over `event`.
    #[serde(deserialize_with = "never_null", skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub r#where: Option<String>,
    /// Words that must all occur.
    #[serde(deserialize_with = "never_null", skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub q: Option<String>,
}

/// A program that has no value for a condition must not get a filter without it.
pub fn never_null<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}

/// One value, or any of a list.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[serde(untagged)]
pub enum AnyOf {
    One(String),
    Many(Vec<String>),
}

impl AnyOf {
    pub fn values(&self) -> &[String] {
        match self {
            Self::One(value) => std::slice::from_ref(value),
            Self::Many(values) => values,
        }
    }
}

impl<'de> Deserialize<'de> for AnyOf {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(AnyOfVisitor)
    }
}

struct AnyOfVisitor;

impl<'de> Visitor<'de> for AnyOfVisitor {
    type Value = AnyOf;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a list of strings")
    }

    fn visit_str<E>(self, value: &str) -> Result<AnyOf, E> {
        Ok(AnyOf::One(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, values: A) -> Result<AnyOf, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(values)).map(AnyOf::Many)
    }
}

impl FilterSpec {
    /// The error's pointer names the condition at fault.
    pub fn compile(&self) -> Result<Filter, Violation> {
        let filter = self.compile_stored()?;
        let checked = filter.condition.iter().try_for_each(Condition::check_functions);
        checked.map(|()| filter).map_err(|detail| Violation::new("/where", detail))
    }

    /// A filter in the store may call a function that does not exist, and must still load.
    pub fn compile_stored(&self) -> Result<Filter, Violation> {
        let text = |value: &str| Ok(value.to_owned());
        let instant = |name, given: &Option<String>| {
            let parse = |text: &String| {
                let wrong = "must be a time such as 2026-01-31T09:30:00Z";
                time::parse(text).ok_or_else(|| not(name, wrong, text))
            };
            given.as_ref().map(parse).transpose()
        };
        let condition = self.r#where.as_deref().map(Condition::compile).transpose();
        let words = self.q.as_deref().map(WordQuery::parse).transpose();
        Ok(Filter {
            types: each("type", &self.r#type, type_pattern)?,
            sources: each("source", &self.source, text)?,
            subjects: each("subject", &self.subject, text)?,
            classifications: each("classification", &self.classification, str::parse)?,
            tags: each("tag", &self.tag, text)?,
            since: instant("since", &self.since)?,
            until: instant("until", &self.until)?,
            condition: condition.map_err(|detail| Violation::new("/where", detail))?,
            words: words.map_err(|detail| Violation::new("/q", detail))?,
            within: None,
        })
    }
}

fn type_pattern(text: &str) -> Result<String, &'static str> {
    if text.strip_suffix('*').unwrap_or(text).contains('*') {
        return Err("must be a name, or a prefix with one * at its end");
    }
    Ok(text.into())
}

/// An empty list or value is refused: a program that sends one means "nothing", not "everything".
fn each<T>(
    name: &str,
    given: &Option<AnyOf>,
    parse: impl Fn(&str) -> Result<T, &'static str>,
) -> Result<Vec<T>, Violation> {
    let Some(values) = given.as_ref().map(AnyOf::values) else { return Ok(Vec::new()) };
    if !(1..=MAX_VALUES).contains(&values.len()) || values.iter().any(String::is_empty) {
        let detail = format!("must have 1 to {MAX_VALUES} values, none of them empty");
        return Err(Violation::at_member(name, detail));
    }
    values.iter().map(|value| parse(value).map_err(|wrong| not(name, wrong, value))).collect()
}

fn not(name: &str, wrong: &str, value: &str) -> Violation {
    Violation::at_member(name, format!("{wrong}, not {:?}", excerpt(value, 60)))
}

//! The `by` of counts and alerts, and the paths into an event that it can name.

use std::{borrow::Cow, str::FromStr};

use super::{Entry, Labels, json::JsonRef};

const MAX_PATH_BYTES: usize = 256;

/// Such as `payload.region`.
#[derive(Clone, Debug)]
pub struct MemberPath {
    is_in_payload: bool,
    names: String,
}

impl FromStr for MemberPath {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let path = text.strip_prefix("event.").unwrap_or(text);
        match path.split_once('.').filter(|_| text.len() <= MAX_PATH_BYTES) {
            Some((root @ ("payload" | "attributes"), names)) if !names.is_empty() => {
                Ok(Self { is_in_payload: root == "payload", names: names.into() })
            }
            _ => {
                Err("must be a path of up to 256 bytes, such as payload.value or attributes.region")
            }
        }
    }
}

impl MemberPath {
    pub fn find<'a>(&self, entry: &'a Entry) -> Option<JsonRef<'a>> {
        let root =
            if self.is_in_payload { entry.raw.payload.view() } else { entry.raw.attributes() };
        find(root, &self.names).filter(|value| !value.is_null())
    }
}

/// A name may itself have dots, as OpenTelemetry's `service.name` does.
fn find<'a>(object: JsonRef<'a>, path: &str) -> Option<JsonRef<'a>> {
    let found =
        object.members().filter_map(|(name, value)| match path.strip_prefix(&*name.decode())? {
            "" => Some(value),
            rest => find(value, rest.strip_prefix('.')?),
        });
    found.last()
}

#[derive(Clone, Debug, Default)]
pub enum Grouping {
    #[default]
    None,
    Type,
    Source,
    Subject,
    Classification,
    Tag,
    Path(MemberPath),
}

impl FromStr for Grouping {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text {
            "type" => Self::Type,
            "source" => Self::Source,
            "subject" => Self::Subject,
            "classification" => Self::Classification,
            "tag" => Self::Tag,
            path => Self::Path(path.parse().map_err(|_| {
                "must be type, source, subject, classification, tag, or a path such as payload.region"
            })?),
        })
    }
}

impl Grouping {
    /// An entry has one key for each of its tags, and otherwise one. It is `None` if the entry has
    /// no such value. A value that is no string is given as its JSON.
    pub fn keys_of<'a>(
        &self,
        entry: &'a Entry,
    ) -> impl Iterator<Item = Option<Cow<'a, str>>> + use<'a> {
        let at_path = match self {
            Self::Path(path) => {
                path.find(entry).map(|value| value.as_str().unwrap_or(value.get().into()))
            }
            _ => None,
        };
        let keys = self.keys_among(entry.labels(), entry.processed.subject.as_deref());
        keys.map(move |key| key.map(Cow::from).or_else(|| at_path.clone()))
    }

    /// The same without the entry's content, which only a path needs.
    pub fn keys_among<'a>(
        &self,
        labels: Labels<'a>,
        subject: Option<&'a str>,
    ) -> impl Iterator<Item = Option<&'a str>> + use<'a> {
        let (first, rest) = match self {
            Self::None | Self::Path(_) => (None, None),
            Self::Type => (Some(labels.type_name), None),
            Self::Source => (Some(labels.source), None),
            Self::Subject => (subject, None),
            Self::Classification => (Some(labels.classification.as_str()), None),
            Self::Tag => (labels.tags.first().map(|tag| tag.as_str()), labels.tags.get(1..)),
        };
        [first].into_iter().chain(rest.into_iter().flatten().map(|tag| Some(tag.as_str())))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::event::example;

    #[test]
    fn a_path_follows_nested_and_dotted_names() {
        let entry = example(json!({ "a": { "b": "x", "c.d": 5 }, "ab": null, "$e": [1] }));
        for (path, key) in [
            ("a.b", Some("x")),
            ("a.c.d", Some("5")),
            ("$e", Some("[1]")),
            ("ab", None),
            ("a.b.c", None),
        ] {
            let by: Grouping = format!("payload.{path}").parse().unwrap();
            assert_eq!(by.keys_of(&entry).collect::<Vec<_>>(), [key.map(Cow::from)], "{path}");
        }
        assert!(
            ["payload", "payload.", "region", "raw.payload.a"]
                .iter()
                .all(|by| by.parse::<Grouping>().is_err())
        );
    }
}

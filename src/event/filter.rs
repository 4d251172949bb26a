//! Which entries a reader wants. The feed, the history and subscribers share it.

use jiff::Timestamp;

use super::{Classification, Condition, Entry};

/// An entry must match every condition that is set. A list matches if any of its values does.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Each is a name, or a prefix followed by `*`.
    pub types: Vec<String>,
    pub sources: Vec<String>,
    pub subjects: Vec<String>,
    pub classifications: Vec<Classification>,
    pub tags: Vec<String>,
    /// Inclusive, on the event's own time.
    pub since: Option<Timestamp>,
    /// Exclusive, on the event's own time.
    pub until: Option<Timestamp>,
    pub condition: Option<Condition>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        let Self { types, sources, subjects, classifications, tags, since, until, condition } =
            self;
        [types, sources, subjects, tags].iter().all(|values| values.is_empty())
            && classifications.is_empty()
            && since.or(*until).is_none()
            && condition.is_none()
    }

    pub fn type_matches(wanted: &str, name: &str) -> bool {
        wanted.strip_suffix('*').map_or(wanted == name, |prefix| name.starts_with(prefix))
    }

    pub fn matches(&self, entry: &Entry) -> bool {
        fn any<T>(wanted: &[T], is_match: impl FnMut(&T) -> bool) -> bool {
            wanted.is_empty() || wanted.iter().any(is_match)
        }
        let (raw, processed) = (&entry.raw, &entry.processed);
        any(&self.types, |wanted| Self::type_matches(wanted, &raw.type_name))
            && any(&self.sources, |source| *source == raw.source)
            && any(&self.subjects, |subject| Some(subject) == processed.subject.as_ref())
            && any(&self.classifications, |wanted| *wanted == processed.classification)
            && any(&self.tags, |tag| processed.tags.contains(tag))
            && self.since.is_none_or(|since| raw.timestamp >= since)
            && self.until.is_none_or(|until| raw.timestamp < until)
            && self.condition.as_ref().is_none_or(|condition| condition.holds(entry))
    }
}

//! Which entries a reader wants. The feed and the history share it.

use jiff::Timestamp;

use super::{Classification, Entry};

/// An entry must match every condition that is set. A list matches if any of its values does.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    pub types: Vec<String>,
    pub sources: Vec<String>,
    pub subjects: Vec<String>,
    pub classifications: Vec<Classification>,
    pub tags: Vec<String>,
    /// Inclusive, on the event's own time.
    pub since: Option<Timestamp>,
    /// Exclusive, on the event's own time.
    pub until: Option<Timestamp>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn matches(&self, entry: &Entry) -> bool {
        fn any<T>(wanted: &[T], is_match: impl FnMut(&T) -> bool) -> bool {
            wanted.is_empty() || wanted.iter().any(is_match)
        }
        let (raw, processed) = (&entry.raw, &entry.processed);
        any(&self.types, |name| *name == raw.type_name)
            && any(&self.sources, |source| *source == raw.source)
            && any(&self.subjects, |subject| Some(subject) == processed.subject.as_ref())
            && any(&self.classifications, |wanted| *wanted == processed.classification)
            && any(&self.tags, |tag| processed.tags.contains(tag))
            && self.since.is_none_or(|since| raw.timestamp >= since)
            && self.until.is_none_or(|until| raw.timestamp < until)
    }
}

//! Which entries a reader wants. The feed, the history, subscribers and keys share it.

use std::sync::Arc;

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
    /// The filter of the reader's key.
    pub within: Option<Arc<Filter>>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        let Self {
            types,
            sources,
            subjects,
            classifications,
            tags,
            since,
            until,
            condition,
            within,
        } = self;
        [types, sources, subjects, tags].iter().all(|values| values.is_empty())
            && classifications.is_empty()
            && since.or(*until).is_none()
            && condition.is_none()
            && within.is_none()
    }

    pub fn has_condition(&self) -> bool {
        self.condition.is_some() || self.within.as_ref().is_some_and(|outer| outer.has_condition())
    }

    pub fn allows_type(&self, name: &str) -> bool {
        any(&self.types, |wanted| Self::type_matches(wanted, name))
    }

    pub fn allows_source(&self, source: &str) -> bool {
        any(&self.sources, |wanted| wanted == source)
    }

    pub fn allows_subject(&self, subject: Option<&str>) -> bool {
        any(&self.subjects, |wanted| Some(&**wanted) == subject)
    }

    /// Whether `inner` repeats or narrows each of the conditions that a key's filter can have.
    pub fn covers(&self, inner: &Self) -> bool {
        fn narrows(outer: &[String], inner: &[String], allows: impl Fn(&str) -> bool) -> bool {
            outer.is_empty() || (!inner.is_empty() && inner.iter().all(|value| allows(value)))
        }
        narrows(&self.types, &inner.types, |name| self.allows_type(name))
            && narrows(&self.sources, &inner.sources, |source| self.allows_source(source))
            && narrows(&self.subjects, &inner.subjects, |subject| {
                self.allows_subject(Some(subject))
            })
            && (self.condition.is_none() || self.condition == inner.condition)
    }

    pub fn type_matches(wanted: &str, name: &str) -> bool {
        wanted.strip_suffix('*').map_or(wanted == name, |prefix| name.starts_with(prefix))
    }

    pub fn matches(&self, entry: &Entry) -> bool {
        let (raw, processed) = (&entry.raw, &entry.processed);
        // The key's filter comes first, so that a reader's `where` never runs on a hidden entry.
        self.within.as_ref().is_none_or(|outer| outer.matches(entry))
            && self.allows_type(&raw.type_name)
            && self.allows_source(&raw.source)
            && self.allows_subject(processed.subject.as_deref())
            && any(&self.classifications, |wanted| *wanted == processed.classification)
            && any(&self.tags, |tag| processed.tags.contains(tag))
            && self.since.is_none_or(|since| raw.timestamp >= since)
            && self.until.is_none_or(|until| raw.timestamp < until)
            && self.condition.as_ref().is_none_or(|condition| condition.holds(entry))
    }
}

fn any<T>(wanted: &[T], is_match: impl FnMut(&T) -> bool) -> bool {
    wanted.is_empty() || wanted.iter().any(is_match)
}

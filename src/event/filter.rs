//! Which entries a reader wants. The feed, the history, counts, subscribers, alerts and keys share it.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Classification, Condition, Entry, Labels, WordQuery};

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
    pub words: Option<WordQuery>,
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
            words,
            within,
        } = self;
        [types, sources, subjects, tags].iter().all(|values| values.is_empty())
            && classifications.is_empty()
            && since.or(*until).is_none()
            && condition.is_none()
            && words.is_none()
            && within.is_none()
    }

    /// Whether it looks into the payload, which is costly, and which the index cannot answer alone.
    pub fn reads_content(&self) -> bool {
        self.layers().any(|filter| filter.condition.is_some() || filter.words.is_some())
    }

    /// The key's filter comes first, so that a reader's `where` never runs on a hidden entry.
    pub(super) fn layers(&self) -> impl Iterator<Item = &Self> {
        self.within.as_deref().into_iter().chain([self])
    }

    pub fn allows_type(&self, name: &str) -> bool {
        any(&self.types, |wanted| Self::type_matches(wanted, name))
    }

    pub fn allows_source(&self, source: &str) -> bool {
        any(&self.sources, |wanted| wanted == source)
    }

    /// Whether `inner` repeats or narrows each of the conditions that a key's filter can have.
    pub fn covers(&self, inner: &Self) -> bool {
        fn narrows(outer: &[String], inner: &[String], allows: impl Fn(&str) -> bool) -> bool {
            outer.is_empty() || (!inner.is_empty() && inner.iter().all(|value| allows(value)))
        }
        narrows(&self.types, &inner.types, |name| self.allows_type(name))
            && narrows(&self.sources, &inner.sources, |source| self.allows_source(source))
            && narrows(&self.subjects, &inner.subjects, |subject| {
                self.matches_subject(Some(subject))
            })
            && (self.condition.is_none() || self.condition == inner.condition)
    }

    pub fn type_matches(wanted: &str, name: &str) -> bool {
        wanted.strip_suffix('*').map_or(wanted == name, |prefix| name.starts_with(prefix))
    }

    pub fn matches(&self, entry: &Entry) -> bool {
        self.matches_apart_from_content(entry)
            && self.layers().all(|filter| {
                filter.words.as_ref().is_none_or(|words| words.matches(entry))
                    && filter.condition.as_ref().is_none_or(|condition| condition.holds(entry))
            })
    }

    /// Tries every condition except `where` and `q`, which are the costly ones.
    pub fn matches_apart_from_content(&self, entry: &Entry) -> bool {
        self.matches_subject(entry.processed.subject.as_deref())
            && self.matches_labels(entry.labels())
            && self.matches_time(entry.raw.timestamp)
    }

    pub fn matches_labels(&self, labels: Labels<'_>) -> bool {
        self.layers().all(|filter| {
            filter.allows_type(labels.type_name)
                && filter.allows_source(labels.source)
                && any(&filter.classifications, |wanted| *wanted == labels.classification)
                && any(&filter.tags, |tag| labels.tags.iter().any(|has| has == tag))
        })
    }

    pub fn matches_subject(&self, subject: Option<&str>) -> bool {
        self.layers().all(|filter| any(&filter.subjects, |wanted| Some(&**wanted) == subject))
    }

    /// A key's filter has no times.
    pub fn matches_time(&self, time: Timestamp) -> bool {
        self.since.is_none_or(|since| time >= since) && self.until.is_none_or(|until| time < until)
    }
}

fn any<T>(wanted: &[T], is_match: impl FnMut(&T) -> bool) -> bool {
    wanted.is_empty() || wanted.iter().any(is_match)
}

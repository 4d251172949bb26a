//! Finds the filters that an entry may match, among thousands, without trying each of them.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::{Entry, Filter};

#[derive(Clone, Copy)]
enum Field {
    Subject,
    Source,
    Tag,
    Type,
    TypePrefix,
    Classification,
}

type Values<'a> = Vec<(Field, &'a str)>;

/// Each filter is filed under the values of one of its conditions, with an item of the caller's.
pub struct FilterIndex<T> {
    /// For each [`Field`] and each value, the items by their ids.
    by_field: [HashMap<String, BTreeMap<u64, T>>; 6],
    /// The items whose filters list no value, and so may match any entry.
    unfiled: BTreeMap<u64, T>,
    last_id: u64,
}

impl<T> Default for FilterIndex<T> {
    fn default() -> Self {
        Self { by_field: Default::default(), unfiled: BTreeMap::new(), last_id: 0 }
    }
}

impl Filter {
    /// Whether a [`FilterIndex`] can tell which entries do not match this filter.
    pub fn can_be_indexed(&self) -> bool {
        !self.index_values().is_empty()
    }

    /// The values of the condition that is likely to be the most selective. A matching entry has
    /// at least one of them.
    fn index_values(&self) -> Values<'_> {
        let conditions: [fn(&Self) -> Values<'_>; 5] = [
            |filter| filter.subjects.iter().map(|value| (Field::Subject, &**value)).collect(),
            |filter| filter.sources.iter().map(|value| (Field::Source, &**value)).collect(),
            |filter| filter.tags.iter().map(|value| (Field::Tag, &**value)).collect(),
            |filter| filter.types.iter().map(|value| type_value(value)).collect(),
            |filter| {
                let values = filter.classifications.iter();
                values.map(|value| (Field::Classification, value.as_str())).collect()
            },
        ];
        let mut values = conditions.into_iter().flat_map(|condition| self.layers().map(condition));
        values.find(|values| !values.is_empty()).unwrap_or_default()
    }
}

fn type_value(wanted: &str) -> (Field, &str) {
    wanted.strip_suffix('*').map_or((Field::Type, wanted), |prefix| (Field::TypePrefix, prefix))
}

impl<T: Clone> FilterIndex<T> {
    /// Returns the id by which the item is removed.
    pub fn insert(&mut self, filter: &Filter, item: T) -> u64 {
        self.last_id += 1;
        let values = filter.index_values();
        if values.is_empty() {
            self.unfiled.insert(self.last_id, item.clone());
        }
        for (field, value) in values {
            let items = self.by_field[field as usize].entry(value.into()).or_default();
            items.insert(self.last_id, item.clone());
        }
        self.last_id
    }

    /// `filter` must be the one that the item was inserted with.
    pub fn remove(&mut self, filter: &Filter, id: u64) {
        self.unfiled.remove(&id);
        for (field, value) in filter.index_values() {
            let by_value = &mut self.by_field[field as usize];
            let Some(items) = by_value.get_mut(value) else { continue };
            items.remove(&id);
            if items.is_empty() {
                by_value.remove(value);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.unfiled.is_empty() && self.by_field.iter().all(HashMap::is_empty)
    }

    /// The items whose filters have to be tried on every entry.
    pub fn unfiled(&self) -> impl Iterator<Item = &T> {
        self.unfiled.values()
    }

    /// The items that are filed under any value. An item may come twice.
    pub fn filed(&self) -> impl Iterator<Item = &T> {
        self.by_field.iter().flat_map(HashMap::values).flat_map(BTreeMap::values)
    }

    /// Visits each item that is filed under a value of `entry`. An item may be visited twice.
    pub fn for_each_filed(&self, entry: &Entry, mut visit: impl FnMut(&T)) {
        let mut look_up = |field: Field, value: &str| {
            let items = self.by_field[field as usize].get(value);
            items.into_iter().flat_map(BTreeMap::values).for_each(&mut visit);
        };
        let labels = entry.labels();
        if let Some(subject) = &entry.processed.subject {
            look_up(Field::Subject, subject);
        }
        look_up(Field::Source, labels.source);
        labels.tags.iter().for_each(|tag| look_up(Field::Tag, tag));
        look_up(Field::Type, labels.type_name);
        look_up(Field::Classification, labels.classification.as_str());
        if !self.by_field[Field::TypePrefix as usize].is_empty() {
            let ends = 0..=labels.type_name.len();
            let prefixes = ends.filter_map(|end| labels.type_name.get(..end));
            prefixes.for_each(|prefix| look_up(Field::TypePrefix, prefix));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, sync::Arc};

    use proptest::{collection::vec, option, prelude::*, sample::select};
    use serde_json::json;

    use super::*;

    const NAMES: &[&str] = &["a", "a.b", "é"];

    fn filter() -> impl Strategy<Value = Filter> {
        let values = |all: &'static [&'static str]| vec(select(all).prop_map(String::from), 0..2);
        let types = values(&["a", "a.b", "a*", "a.*", "é*", "*"]);
        (types, values(NAMES), values(NAMES), values(NAMES)).prop_map(
            |(types, sources, subjects, tags)| Filter {
                types,
                sources,
                subjects,
                tags,
                ..Filter::default()
            },
        )
    }

    proptest! {
        #![proptest_config(crate::fuzz::seeded(200))]

        #[test]
        fn every_filter_that_matches_is_found_until_it_is_removed(
            layers in vec((filter(), option::of(filter())), 1..40),
            names in vec(select(NAMES), 4),
        ) {
            let mut entry = crate::event::example(json!({}));
            (entry.raw.type_name, entry.raw.source) = (names[0].into(), names[1].into());
            (entry.processed.subject, entry.processed.tags) = (Some(names[2].into()), vec![names[3].into()]);
            let filters = layers.into_iter().map(|(own, key)| Filter { within: key.map(Arc::new), ..own });
            let (filters, mut index) = (Vec::from_iter(filters), FilterIndex::default());
            let ids: Vec<_> = filters.iter().zip(0..).map(|(filter, place)| index.insert(filter, place)).collect();

            let mut found: BTreeSet<usize> = index.unfiled().copied().collect();
            index.for_each_filed(&entry, |place| _ = found.insert(*place));
            for (place, filter) in filters.iter().enumerate() {
                prop_assert!(found.contains(&place) || !filter.matches(&entry));
                prop_assert!(!found.contains(&place) || filter.index_values().iter().all(|(field, _)| !matches!(field, Field::Subject))
                    || filter.layers().any(|layer| layer.subjects.iter().any(|subject| subject == names[2])));
                index.remove(filter, ids[place]);
            }
            prop_assert!(index.is_empty());
        }
    }
}

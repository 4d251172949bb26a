//! Users' classification rules, and their expressions for a subject.

use cel::common::value::Val;

use super::{
    Classification, Entry, Event, Expression,
    expression::{from_json, object, text},
};

pub struct Rule {
    pub when: Expression,
    pub classification: Classification,
    pub tags: Vec<String>,
}

#[derive(Default)]
pub struct Classifier {
    rules: Vec<Rule>,
}

impl Classifier {
    pub fn new(rules: Vec<Rule>) -> Self {
        Self { rules }
    }

    /// Applies every matching rule, which may raise the entry's classification and add tags. A rule
    /// that fails to evaluate does not match, and `on_error` is called with its index and the
    /// cause.
    pub fn apply(&self, entry: &mut Entry, mut on_error: impl FnMut(usize, String)) {
        let Some(first) = self.rules.first() else { return };
        let (scope, processed) = (first.when.scope(event_value(&entry.raw)), &mut entry.processed);
        for (index, rule) in self.rules.iter().enumerate() {
            match rule.when.evaluate_bool(&scope) {
                Ok(true) => {
                    processed.classification = processed.classification.max(rule.classification);
                    for tag in &rule.tags {
                        if !processed.tags.iter().any(|known| known == tag) {
                            processed.tags.push(tag.into());
                        }
                    }
                }
                Ok(false) => {}
                Err(cause) => on_error(index, cause),
            }
        }
    }
}

/// Runs a type's `subject`. It must give a string that is not empty, or an integer.
pub(super) fn subject_of(expression: &Expression, event: &Event) -> Option<String> {
    match expression.evaluate(&expression.scope(event_value(event))).ok()? {
        cel::Value::String(text) if !text.is_empty() => Some(text.to_string()),
        cel::Value::Int(number) => Some(number.to_string()),
        cel::Value::UInt(number) => Some(number.to_string()),
        _ => None,
    }
}

/// The variable `event`.
pub(super) fn event_value(event: &Event) -> Box<dyn Val + '_> {
    object([
        ("id", text(String::from(event.id))),
        ("timestamp", text(event.timestamp.to_string())),
        ("source", text(&event.source)),
        ("type", text(&event.type_name)),
        ("payload", from_json(event.payload.view())),
        ("attributes", from_json(event.attributes())),
    ])
}

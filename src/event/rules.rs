//! Users' classification rules.

use super::{
    Classification, Entry, Expression,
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
    /// The variable that a rule's expression is given.
    pub const VARIABLE: &str = "event";

    pub fn new(rules: Vec<Rule>) -> Self {
        Self { rules }
    }

    /// Applies every matching rule, which may raise the entry's classification and add tags. A rule
    /// that fails to evaluate does not match, and `on_error` is called with its index and the
    /// cause.
    pub fn apply(&self, entry: &mut Entry, mut on_error: impl FnMut(usize, String)) {
        let Some(first) = self.rules.first() else { return };
        let (raw, processed) = (&entry.raw, &mut entry.processed);
        let scope = first.when.scope(object([
            ("id", text(String::from(raw.id))),
            ("timestamp", text(raw.timestamp.to_string())),
            ("source", text(&raw.source)),
            ("type", text(&raw.type_name)),
            ("payload", from_json(raw.payload.view())),
            ("attributes", from_json(raw.attributes())),
        ]));
        for (index, rule) in self.rules.iter().enumerate() {
            match rule.when.evaluate_bool(&scope) {
                Ok(true) => {
                    processed.classification = processed.classification.max(rule.classification);
                    for tag in &rule.tags {
                        if !processed.tags.contains(tag) {
                            processed.tags.push(tag.clone());
                        }
                    }
                }
                Ok(false) => {}
                Err(cause) => on_error(index, cause),
            }
        }
    }
}

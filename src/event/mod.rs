//! The one definition of every event, entry and fact, and the rules that they obey. No I/O.

mod arithmetic;
mod arrival;
mod builtin;
mod catalog;
mod condition;
mod entry;
mod entry_json;
mod envelope;
mod evaluation_error;
mod excerpt;
mod expression;
mod fact;
mod filter;
mod filter_index;
mod filter_spec;
mod function;
mod grouping;
pub mod id;
pub mod json;
mod lenient;
pub mod level;
mod names;
pub mod pack;
mod patterns;
mod record;
mod render;
mod rules;
mod schema;
pub mod time;
mod types;
mod violation;
mod words;

pub use arrival::{Arrival, Sender};
pub use catalog::{Catalog, EventLimits};
pub use condition::Condition;
#[cfg(test)]
pub(crate) use entry::example;
pub use entry::{
    Classification, Draft, Entry, EntryJson, Event, Label, Labels, MAX_SEQ, Processed, Seq,
};
pub use envelope::Submission;
pub use excerpt::excerpt;
pub use expression::Expression;
pub use fact::{Fact, FactHeader};
pub use filter::Filter;
pub use filter_index::FilterIndex;
pub use filter_spec::{AnyOf, FilterSpec, never_null};
pub use grouping::{Grouping, MemberPath};
pub use names::Variable;
pub use record::{RecordChange, RecordKey};
pub use rules::{Classifier, Rule};
pub use schema::Schema;
pub use types::{ALERT_TYPE, Declaration, ERASED_TYPE, RECORD_TYPE, SUBSCRIBER_TYPE, Types};
pub use violation::{Refusal, Violation};
pub use words::WordQuery;

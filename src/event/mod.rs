//! The one definition of every event, entry and fact, and the rules that they obey. No I/O.

mod arithmetic;
mod builtin;
mod catalog;
mod condition;
mod entry;
mod envelope;
mod excerpt;
mod expression;
mod fact;
mod filter;
mod filter_spec;
mod function;
pub mod json;
pub mod level;
pub mod pack;
mod patterns;
mod render;
mod rules;
mod schema;
pub mod time;
mod violation;

pub use catalog::{Catalog, EventLimits, RECORD_TYPE};
pub use condition::Condition;
pub use entry::{Arrival, Classification, Draft, Entry, EntryJson, Event, MAX_SEQ, Processed, Seq};
pub use envelope::Submission;
pub use excerpt::excerpt;
pub use expression::Expression;
pub use fact::{Fact, FactHeader};
pub use filter::Filter;
pub use filter_spec::{AnyOf, FilterSpec};
pub use rules::{Classifier, Rule};
pub use schema::Schema;
pub use violation::{Refusal, Violation};

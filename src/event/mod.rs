//! The one definition of every event, entry and fact, and the rules that they obey. No I/O.

mod arithmetic;
mod builtin;
mod catalog;
mod entry;
mod envelope;
mod expression;
mod fact;
mod filter;
pub mod json;
pub mod level;
pub mod pack;
mod patterns;
mod record;
mod render;
mod rules;
mod schema;
pub mod time;
mod violation;

pub use catalog::{Catalog, EventLimits};
pub use entry::{Arrival, Classification, Draft, Entry, Event, Framed, Processed, Seq};
pub use envelope::Submission;
pub use expression::Expression;
pub use fact::{Fact, FactHeading};
pub use filter::Filter;
pub use record::{RecordChange, RecordKey};
pub use rules::{Classifier, Rule};
pub use schema::Schema;
pub use violation::{Refusal, Violation, excerpt};

//! Webhooks and pulling workers. Each subscriber follows the log from a cursor of its own.
//!
//! `progress/` decides what is owed and what may go next, with no I/O, and `source.rs` reads the
//! facts. `push.rs` drives both for a webhook, and `pull.rs` and `answers.rs` do so for workers. `registry.rs`
//! keeps this node's subscribers in step with the definitions in the store.

mod actions;
mod addresses;
mod again;
mod answers;
mod attempts;
mod claims;
pub mod definition;
pub mod erasure;
mod fact;
mod maintenance;
pub mod migration;
mod notices;
mod progress;
mod pull;
mod push;
mod quotes;
mod read_ahead;
mod registry;
mod replay;
mod routes;
mod settings;
mod source;
mod status;
mod subscriber;
mod summary;
mod webhook;

pub use addresses::Clients;
pub use attempts::AttemptLog;
pub use notices::Troubled;
use progress::DeliveryProgress;
pub use quotes::without_quote;
pub use registry::Subscribers;
pub use status::Status;
pub use subscriber::Context;
pub use summary::{StateCounts, Summary};

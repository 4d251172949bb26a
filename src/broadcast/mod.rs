//! Tells everyone what happened: the relay publishes the log as facts, and subscribers act on them.

pub mod handlers;
mod relay;
mod reporter;
mod subscriber;

pub use relay::Relay;
pub use subscriber::{Subscriber, Surroundings};

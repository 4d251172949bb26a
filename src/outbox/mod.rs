//! The log is the outbox. The relay publishes its entries as facts, and subscribers pass them from
//! their queues to a handler.

pub mod audit;
mod error_reporter;
mod handler;
mod log_handler;
mod relay;
mod subscriber;

pub use handler::{Failure, Handler, HandlerOptions, Received};
pub use log_handler::LogHandler;
pub use relay::Relay;
pub use subscriber::{Subscriber, SubscriberContext};

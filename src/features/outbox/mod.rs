//! The log is the outbox. The relay publishes its entries as facts, and subscribers pass them from
//! their queues to a handler.

pub mod audit;
mod error_reporter;
mod handler;
mod log_handler;
mod queue_subscriber;
mod relay;

pub use handler::{Failure, Handler, HandlerOptions, Received};
pub use log_handler::LogHandler;
pub use queue_subscriber::{QueueContext, QueueSubscriber};
pub use relay::Relay;

//! What is built on the log. Each feature has its own routes and tasks.

pub mod alerts;
pub mod backup;
pub mod dead_letters;
pub mod erasure;
pub mod keys;
pub mod outbox;
pub mod records;
pub mod subscribers;

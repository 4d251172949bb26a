//! What every part of a running node shares: its tasks, memory, read threads, health and metrics.

pub mod health;
pub mod memory;
pub mod metrics;
pub mod neighbours;
pub mod outage;
pub mod read_scheduler;
pub mod supervisor;

//! What every part of a running node shares: its tasks, its health and its metrics.

pub mod health;
pub mod metrics;
pub mod neighbours;
pub mod outage;
pub mod supervisor;

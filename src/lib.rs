//! Throughline's parts. The product is the binary: this library exists for its tests and
//! benchmarks, and is not a stable interface. `docs/architecture.md` is the map.

pub mod alerts;
pub mod app;
pub mod backup;
pub mod broker;
pub mod cli;
pub mod config;
pub mod database;
pub mod dead_letters;
pub mod erasure;
pub mod event;
#[cfg(test)]
mod fuzz;
pub mod health;
pub mod http;
pub mod ingestion;
pub mod keys;
pub mod metrics;
mod neighbours;
pub mod observation;
pub mod outage;
pub mod outbox;
pub mod processing;
pub mod records;
mod roll_call;
pub mod storage;
pub mod subscribers;
pub mod supervisor;

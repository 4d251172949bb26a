//! Throughline's parts. The product is the binary: this library exists for its tests and
//! benchmarks, and is not a stable interface. `docs/architecture.md` is the map.

// The four planes, in the order in which an event passes through them.
pub mod ingestion;

pub mod processing;

pub mod storage;

pub mod observation;

// The modules that connect the planes, and those that are built on them.
pub mod app;
pub mod broker;
pub mod cli;
pub mod config;
pub mod event;
pub mod features;
#[cfg(test)]
mod fuzz;
pub mod http;
pub mod runtime;

//! The one integration-test binary. `docs/testing.md` says where its services come from.
#![expect(clippy::unwrap_used, clippy::expect_used, reason = "a test fails by panicking")]

mod access;
mod alerts;
mod backup;
mod cli;
mod contract;
mod damage;
mod dead_letters;
mod erasure;
mod faults;
mod filter;
mod foreign;
mod inbound;
mod inputs;
mod integrity;
mod keys;
mod limits;
mod logs;
mod memory;
mod openapi;
mod operations;
mod outbox;
mod own_types;
mod pipeline;
mod questions;
mod records;
mod restricted;
mod retention;
mod senders;
mod startup;
mod streams;
mod subscribers;
mod support;
mod tls;
mod unsettled;

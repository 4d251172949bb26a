pub mod broker;
pub mod config;
pub mod database;
pub mod event;
pub mod metrics;
pub mod outage;
pub mod storage;
pub mod supervisor;

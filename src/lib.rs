pub mod broker;
pub mod database;
pub mod event;
pub mod outage;
pub mod storage;
pub mod supervisor;

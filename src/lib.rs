pub mod event;
pub mod outage;
pub mod supervisor;

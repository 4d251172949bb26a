//! Alerts: followers of the log that write an event of their own whenever a key starts or stops
//! firing.

mod alert;
mod change;
pub mod erasure;
mod outages;
mod registry;
mod routes;
mod stored;
mod tracker;
mod uptime;

pub use alert::Context;
pub use change::Change;
pub use registry::Alerts;
pub use stored::STATE_PREFIXES;
pub use tracker::Tracker;
pub use uptime::Uptime;

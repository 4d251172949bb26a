//! An alert follows the log, and groups the entries that match its filter by key: the value that
//! its `by` setting selects, such as the subject. A key fires when it has too many events within a
//! window (a count alert), or no event for too long (a silence alert). The alert appends an event
//! of its own whenever a key starts or stops firing.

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
pub use stored::{PROGRESS_PREFIX, SETTINGS_PREFIX, STATE_PREFIXES};
pub use tracker::Tracker;
pub use uptime::{UPTIME_PREFIX, Uptime};

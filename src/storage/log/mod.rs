//! The log's engine: numbering, duplicates, the tail, followers, search and retention, written once
//! above the store's traits.

mod appender;
pub mod damage;
mod follower;
mod head;
pub mod index;
mod retention;
mod tail;
mod watchdog;

pub use appender::{AppendLock, Appender, Batch, Head, Outcome};
pub use follower::{Checkpoint, Follower, FollowerJob, Lease, LeaseUser, SaveLimit};
pub use retention::{Age, BeforeTrim, Retention, RetentionPolicy};
pub use tail::{Tail, TailRead};
pub use watchdog::Watchdog;

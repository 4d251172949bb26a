//! The log's engine: numbering, duplicates, the tail, readers, followers, search and retention,
//! written once above the store's traits.

mod appender;
pub mod damage;
mod follower;
mod head;
pub mod index;
mod lineage;
mod read;
mod reader;
pub mod retention;
mod tail;
mod watch;
mod watchdog;

pub use appender::{AppendLock, Appender, Batch, Head, Landed, Outcome};
pub use follower::{Checkpoint, Follower, FollowerJob, Lease, LeaseUser, SaveLimit};
pub use lineage::{Ancestor, Lineage};
pub use read::{LogRead, read_kept, read_seqs};
pub use reader::{Reader, Readers};
pub use retention::{Age, Retention, RetentionPolicy};
pub use tail::Tail;
pub use watch::Watches;
pub use watchdog::Watchdog;

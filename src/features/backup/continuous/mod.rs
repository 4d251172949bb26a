//! The continuous backup of one stream to an object store.
//!
//! `format.rs` describes what is stored. `uploader.rs` writes it, on the node that holds the lease,
//! and `restore.rs` reads it. `ownership.rs` and `journal.rs` keep any second writer out.

mod barrier;
mod bucket;
mod changes;
mod error;
mod format;
mod journal;
mod log_copy;
mod manifest;
mod ownership;
mod parts;
mod pieces;
mod restore;
mod schedule;
mod snapshot;
mod state_copy;
mod status;
mod task;
mod tidy;
mod uploader;
mod verify;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use crate::{
    broker::QueueContents,
    config::BackupSpec,
    runtime::{health::Health, outage::LogThrottle},
    storage::{
        Store,
        log::{Follower, Lease, Readers},
    },
};
use barrier::Barrier;
pub use bucket::Bucket;
pub use error::BucketError;
pub use manifest::Manifest;
pub use ownership::Identity;
use ownership::{REVISIONS, Revisions};
pub use restore::{OnDamage, Restore, Restored};
pub use status::BackupStatus;
pub use verify::verify;

/// A synchronous write on another node waits for up to two of these.
const COMMIT_POLL_INTERVAL: Duration = Duration::from_millis(10);
const PURGE_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The stream that is backed up.
pub struct Source {
    pub stream: String,
    pub store: Arc<dyn Store>,
    pub readers: Readers,
    /// Only embedded queues can be read.
    pub queues: Option<Arc<dyn QueueContents>>,
    /// The compressed size at which buffered entries are uploaded as a file.
    pub file_bytes: u64,
}

/// Where a stream's backup goes, and as whom it is written.
#[derive(Clone)]
pub struct Destination {
    pub spec: BackupSpec,
    pub bucket: Bucket,
    pub identity: Identity,
}

pub struct Backup {
    source: Arc<Source>,
    destination: Destination,
    health: Arc<Health>,
    follower: Follower<Revisions>,
    progress: Mutex<status::BackupProgress>,
    failure_log: Mutex<LogThrottle>,
    /// A synchronous write waits here for the next commit.
    commits: Barrier,
    /// An erasure waits here for the next checkpoint, and for the deletions that follow it. So does
    /// a synchronous write of a kind that only a checkpoint records.
    purges: Barrier,
}

impl Backup {
    pub fn new(source: Source, destination: Destination, health: Arc<Health>) -> Self {
        let lease = Lease::new(source.store.clone(), REVISIONS.key);
        Self {
            follower: Follower::new(source.store.clone(), lease, REVISIONS.key),
            source: Arc::new(source),
            destination,
            health,
            progress: Mutex::default(),
            failure_log: Mutex::default(),
            commits: Barrier::new(
                ["backup-commit-asked", "backup-commit-done"],
                COMMIT_POLL_INTERVAL,
            ),
            purges: Barrier::new(["backup-purge-asked", "backup-purge-done"], PURGE_POLL_INTERVAL),
        }
    }

    pub fn is_synchronous(&self) -> bool {
        self.destination.spec.is_synchronous
    }
}

//! The node's shutdown state, for handlers.

use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub struct Shutdown {
    /// Cancelled when the node begins to stop.
    pub stopping: CancellationToken,
    /// The requests that the node waits for when it stops, and any work that outlives one.
    pub in_flight: TaskTracker,
}

//! Records when this node could accept events. All the alerts of a stream share the record.
//!
//! After a crash, an alert counts all the time that no stored record covers as an outage, which
//! delays the alert. An alert's own state can be megabytes, so that state is saved only when it
//! changes. While any alert is waiting for a deadline, this small record is saved every few seconds
//! instead.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::outages::{Intake, Millis, Outages};
use crate::{
    event::{json, time},
    runtime::{
        health::{Component, Health},
        outage::TaskError,
    },
    storage::{Result, StateStore, StateValue, state},
};

/// The name of a lease follows this prefix, since the alerts under one lease run on one node.
pub const UPTIME_PREFIX: &str = "alert-uptime:";
pub(super) const MAX_SAVE_INTERVAL: Duration = Duration::from_secs(5);
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

pub struct Uptime {
    store: Arc<dyn StateStore>,
    health: Arc<Health>,
    outages: Mutex<Outages>,
    /// This map holds, for each lease, the time at which this node last began to save the record.
    saved_at: Mutex<HashMap<String, Instant>>,
}

pub(super) fn now() -> Millis {
    time::now().as_millisecond()
}

pub(super) fn key(lease: &str) -> String {
    format!("{UPTIME_PREFIX}{lease}")
}

impl Uptime {
    pub fn new(store: Arc<dyn StateStore>, health: Arc<Health>) -> Self {
        Self { store, health, outages: Mutex::default(), saved_at: Mutex::default() }
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            self.current();
            sleep(LOOK_INTERVAL).await;
        }
    }

    /// Returns this node's record, extended to cover the time from the node's start until now.
    pub(super) fn current(&self) -> Outages {
        let faults = self.health.faults();
        let is_accepting = faults.iter().all(|fault| fault.component == Component::Task);
        let mut outages = self.outages.lock();
        outages.look(now(), if is_accepting { Intake::Accepting } else { Intake::Refusing });
        outages.clone()
    }

    /// Loads the record saved by the node that last ran the alerts under `lease`. A missing or
    /// damaged record is returned as an empty record.
    pub(super) async fn load(&self, lease: &str) -> Result<Outages> {
        let stored = self.store.state_value(&key(lease)).await?;
        Ok(stored.and_then(|stored| serde_json::from_str(&stored.value).ok()).unwrap_or_default())
    }

    /// Extends the stored record of `lease` to now, unless this node has done so within `max_age`.
    pub(super) async fn save(&self, lease: &str, max_age: Duration) -> Result<()> {
        let last_save = {
            let mut saved_at = self.saved_at.lock();
            if saved_at.get(lease).is_some_and(|at| at.elapsed() < max_age) {
                return Ok(());
            }
            saved_at.insert(lease.into(), Instant::now())
        };
        // The stored record is extended rather than replaced, because an alert under this lease may
        // not have loaded it yet.
        let mut record = self.load(lease).await?;
        if last_save.is_none_or(|at| at.elapsed() > 2 * MAX_SAVE_INTERVAL) {
            // This node may have just taken the alerts over from a node that was down. So the time
            // since the stored record's end counts as an outage, even if this node was up.
            record.look(now(), Intake::Accepting);
        }
        record.extend(&self.current());
        let (version, value) = (state::latest(), json::to_string(&record));
        self.store.advance_state(StateValue { key: key(lease), version, value }).await
    }
}

//! Keeps the last error of the relay or of a subscriber in the store, for `/stats` on every node.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Mutex, time::timeout};

use crate::{
    event::{excerpt, time},
    storage::{StateStore, state::LastError},
};

/// A report is not worth holding up a delivery for.
const REPORT_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct ErrorReporter {
    store: Arc<dyn StateStore>,
    name: String,
    /// Whether the store may hold an error that is marked as ongoing.
    unresolved: Mutex<bool>,
}

impl ErrorReporter {
    pub fn new(store: Arc<dyn StateStore>, name: &str) -> Self {
        Self { store, name: name.into(), unresolved: Mutex::new(true) }
    }

    /// Call this on taking over the work, since another node may have stored an error meanwhile.
    pub async fn reset(&self) {
        *self.unresolved.lock().await = true;
    }

    pub async fn failed(&self, message: &str) {
        let mut unresolved = self.unresolved.lock().await;
        *unresolved = true;
        let error =
            LastError { message: excerpt(message, 500).into(), at: time::now(), ongoing: true };
        let _ = timeout(REPORT_TIMEOUT, error.save(&*self.store, &self.name)).await;
    }

    /// What has failed is no longer owed.
    pub async fn resolved(&self) {
        let mut unresolved = self.unresolved.lock().await;
        let resolve = async {
            match LastError::load_all(&*self.store).await?.remove(&self.name) {
                Some(last) if last.ongoing => {
                    LastError { ongoing: false, ..last }.save(&*self.store, &self.name).await
                }
                _ => Ok(()),
            }
        };
        if *unresolved {
            // Only one attempt: while the store is unavailable, each retry would delay a delivery.
            let _ = timeout(REPORT_TIMEOUT, resolve).await;
            *unresolved = false;
        }
    }
}

//! Keeps the last error of the relay or of a subscriber in the store, for `/stats` on every node.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Mutex, time::timeout};

use crate::{
    event::{excerpt, time},
    storage::{StateStore, state::Trouble},
};

/// A report is not worth holding up a delivery for.
const PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Reporter {
    store: Arc<dyn StateStore>,
    name: String,
    /// Whether the store may say that trouble is ongoing.
    unresolved: Mutex<bool>,
}

impl Reporter {
    pub fn new(store: Arc<dyn StateStore>, name: &str) -> Self {
        Self { store, name: name.into(), unresolved: Mutex::new(true) }
    }

    /// Another node may have been at work since this one was.
    pub async fn took_over(&self) {
        *self.unresolved.lock().await = true;
    }

    pub async fn failed(&self, message: &str) {
        let mut unresolved = self.unresolved.lock().await;
        *unresolved = true;
        let trouble =
            Trouble { message: excerpt(message, 500).into(), at: time::now(), ongoing: true };
        let _ = timeout(PATIENCE, trouble.save(&*self.store, &self.name)).await;
    }

    pub async fn succeeded(&self) {
        let mut unresolved = self.unresolved.lock().await;
        let resolve = async {
            match Trouble::load_all(&*self.store).await?.remove(&self.name) {
                Some(last) if last.ongoing => {
                    Trouble { ongoing: false, ..last }.save(&*self.store, &self.name).await
                }
                _ => Ok(()),
            }
        };
        if *unresolved {
            // Tried once: while the store is away, each further try would delay a delivery.
            let _ = timeout(PATIENCE, resolve).await;
            *unresolved = false;
        }
    }
}

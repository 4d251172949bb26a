//! Lets a caller on any node wait for work that the backup's node begins after the call.
//!
//! A caller takes a ticket. The worker notes the last ticket before it begins, and serves all tickets
//! up to that one when it is done. Between nodes, the same two numbers are kept in the store.

use std::{convert::Infallible, time::Duration};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::storage::{Result, StateStore, state::Slot};

pub(super) struct Barrier {
    taken: watch::Sender<u64>,
    served: watch::Sender<u64>,
    stored_taken: Slot<u64>,
    stored_served: Slot<u64>,
    poll_interval: Duration,
}

impl Barrier {
    /// `keys` name the last ticket taken and the last ticket served, in the store's state.
    pub fn new(keys: [&'static str; 2], poll_interval: Duration) -> Self {
        let ([stored_taken, stored_served], (taken, served)) =
            (keys.map(Slot::new), Default::default());
        Self { taken, served, stored_taken, stored_served, poll_interval }
    }

    pub async fn pass(&self) {
        let mut ticket = 0;
        self.taken.send_modify(|last| (ticket, *last) = (*last + 1, *last + 1));
        self.wait_until_served(ticket).await;
    }

    pub async fn wait_until_served(&self, ticket: u64) {
        let _ = self.served.subscribe().wait_for(|served| *served >= ticket).await;
    }

    pub fn last_ticket(&self) -> u64 {
        *self.taken.borrow()
    }

    pub fn is_waited_for(&self) -> bool {
        self.last_ticket() > *self.served.borrow()
    }

    pub async fn wait_for_caller(&self) {
        let served = *self.served.borrow();
        let _ = self.taken.subscribe().wait_for(|taken| *taken > served).await;
    }

    pub fn serve(&self, ticket: u64) {
        self.served.send_modify(|served| *served = ticket.max(*served));
    }

    /// Runs on the backup's node, and takes tickets there on behalf of the other nodes.
    pub async fn answer_other_nodes(&self, store: &dyn StateStore) -> Result<Infallible> {
        let mut served = self.stored_served.load(store).await?;
        loop {
            let taken = self.stored_taken.load(store).await?;
            if taken > served {
                self.pass().await;
                self.stored_served.save(store, taken, &taken).await?;
                served = taken;
            } else {
                sleep(self.poll_interval).await;
            }
        }
    }

    /// Runs on every node, and has the backup's node serve this node's tickets, unless it is this one.
    pub async fn ask_other_node(
        &self,
        store: &dyn StateStore,
        is_here: impl Fn() -> bool,
    ) -> Result<Infallible> {
        loop {
            self.wait_for_caller().await;
            let local = self.last_ticket();
            if is_here() {
                let _ = timeout(self.poll_interval, self.wait_until_served(local)).await;
                continue;
            }
            let ticket = self.stored_taken.load(store).await? + 1;
            self.stored_taken.save(store, ticket, &ticket).await?;
            while self.stored_served.load(store).await? < ticket {
                sleep(self.poll_interval).await;
            }
            self.serve(local);
        }
    }
}

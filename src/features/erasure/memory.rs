//! Makes every node drop its in-memory copies of entries after an erasure has changed the store.
//! The erasure saves a numbered order in the store, and each node carries that order out.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Mutex;

use crate::{
    broker::roll_call::BeforeAnswer,
    event::Seq,
    features::{alerts::Alerts, subscribers::Subscribers},
    storage::{
        Result, Store,
        log::{Tail, index::Index},
        state,
    },
};

pub struct NodeMemory {
    store: Arc<dyn Store>,
    tail: Arc<Tail>,
    index: Arc<Index>,
    pub(super) subscribers: Arc<Subscribers>,
    alerts: Arc<Alerts>,
    /// The number of the last order that this node has carried out.
    obeyed: Mutex<u64>,
}

impl NodeMemory {
    pub fn new(
        store: Arc<dyn Store>,
        tail: Arc<Tail>,
        index: Arc<Index>,
        subscribers: Arc<Subscribers>,
        alerts: Arc<Alerts>,
    ) -> Self {
        Self { store, tail, index, subscribers, alerts, obeyed: Mutex::default() }
    }

    /// Orders every node to drop the entries up to `through` from memory. Each node does so within
    /// a second, and always before it answers a roll call on the dead-letter queue.
    pub(super) async fn order_to_forget(&self, through: Seq) -> Result<()> {
        let number = state::FORGET.load(&*self.store).await?.0 + 1;
        state::FORGET.save(&*self.store, number, &(number, through)).await
    }

    /// Carries out the latest order on this node, unless the node has already done so.
    pub(super) async fn obey(&self) -> Result<()> {
        let mut obeyed = self.obeyed.lock().await;
        let (number, through) = state::FORGET.load(&*self.store).await?;
        if number != *obeyed {
            self.tail.forget_erased(through);
            self.index.reload().await;
            self.subscribers.drop_facts().await;
            self.alerts.sync_with_store().await?;
            *obeyed = number;
        }
        Ok(())
    }
}

#[async_trait]
impl BeforeAnswer for NodeMemory {
    async fn before_answer(&self) -> Result<()> {
        self.obey().await
    }
}

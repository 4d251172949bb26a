//! Reading the head, and noticing when it has moved backwards.

use crate::{
    event::Seq,
    storage::{Result, Store, StoreError},
};

/// The store's head, which must not be below a seq that is known to have been committed.
pub(super) async fn head_at_least(store: &dyn Store, known: Seq) -> Result<Seq> {
    let mut head = store.head().await?;
    if head < known {
        // Just after an election, a read can be a moment behind.
        store.settle().await?;
        head = store.head().await?;
    }
    if head < known {
        return Err(StoreError::Lost(format!(
            "it had reached seq {known}, and now ends at {head}"
        )));
    }
    Ok(head)
}

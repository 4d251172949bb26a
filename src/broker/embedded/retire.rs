//! Empties a queue that is no longer in the topology.

use super::rows::read_page;
use crate::{
    broker::{BrokerError, Keeper},
    runtime::outage::TaskError,
    storage::sqlite::database::{Database, Growth},
};

const PAGE_MESSAGES: usize = 1000;

/// Retries that are not due yet are rows of the same queue.
pub(super) async fn run(
    database: &Database,
    queue: &str,
    keeper: &dyn Keeper,
) -> Result<(), TaskError> {
    loop {
        let name = queue.to_owned();
        let read = database.read(move |connection| {
            read_page(connection, "SELECT * FROM messages WHERE queue = ?", [name], PAGE_MESSAGES)
        });
        let page = read.await.map_err(BrokerError::from)?;
        if page.is_empty() {
            return Ok(());
        }
        let (ids, bodies): (Vec<_>, _) = page.into_iter().map(|row| (row.id, row.body)).unzip();
        keeper.keep(bodies).await?;
        let delete = database.write(Growth::None, move |connection| {
            let mut delete = connection.prepare_cached("DELETE FROM messages WHERE id = ?")?;
            ids.iter().try_for_each(|id| delete.execute([id]).map(drop))
        });
        delete.await.map_err(BrokerError::from)?;
    }
}

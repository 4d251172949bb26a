//! Removes a vhost's owner, for an import.

use super::{
    Addresses, Dialer, Link, Owner, declare,
    owner::{Claim, LOG_MARKER, STORE_MARKER, mark},
};
use crate::{broker::topology::WORK_QUEUE, runtime::outage::OpenError};

/// Clears the owner of a vhost before a backup is restored. This is refused if a node is using the
/// vhost, or if it belongs to an owner that matches neither the target store nor the backup's log.
pub async fn release(addresses: Addresses, restored: &Owner) -> Result<(), OpenError> {
    let link = Link::new(Dialer::new("import", addresses.clone()));
    let [store_marker, log_marker] =
        [STORE_MARKER, LOG_MARKER].map(|name| addresses.names.text(name));
    let connection = link.connection().await?;
    let release = async {
        let work = declare::find_queue(&connection, &addresses.names, WORK_QUEUE).await?;
        if work.is_some_and(|queue| queue.consumer_count() > 0) {
            return Ok(false);
        }
        let log = mark(&connection, &log_marker, &restored.log.to_string()).await?;
        if log == Claim::Taken
            && mark(&connection, &store_marker, &restored.store).await? == Claim::Taken
        {
            return Ok(false);
        }
        let channel = connection.create_channel().await?;
        for marker in [&*store_marker, &*log_marker] {
            channel.exchange_delete(marker.into(), Default::default()).await?;
        }
        Ok::<_, lapin::Error>(true)
    };
    let released = release.await;
    link.close().await;
    let released =
        released.map_err(|error| OpenError::Unreachable(format!("RabbitMQ: {error}")))?;
    if released { Ok(()) } else { Err(Owner::refusal(&addresses)) }
}

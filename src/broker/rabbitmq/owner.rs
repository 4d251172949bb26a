//! A vhost belongs to one log. Nodes of two logs would each take a share of the other's events.
//!
//! The owner is written into an argument of two exchanges that nothing is bound to. RabbitMQ
//! refuses to declare an exchange again with another argument, so the first to claim a vhost wins.

use lapin::{
    Connection, ExchangeKind,
    options::ExchangeDeclareOptions,
    types::{AMQPValue, FieldTable},
};
use uuid::Uuid;

use super::{Addresses, Dialer, Link, NOT_FOUND, PRECONDITION_FAILED, declare, reply_code};
use crate::{broker::topology::WORK_QUEUE, outage::OpenError};

const STORE_MARKER: &str = "throughline.store";
const LOG_MARKER: &str = "throughline.log";

#[derive(Clone)]
pub struct Owner {
    pub log: Uuid,
    /// Tells the store from a copy of it, which holds a log of the same id.
    pub store: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Claim {
    /// The vhost had no owner.
    New,
    Ours,
    Taken,
}

impl Owner {
    pub(super) async fn claim(&self, connection: &Connection) -> lapin::Result<Claim> {
        match mark(connection, STORE_MARKER, &self.store).await? {
            Claim::Taken => Ok(Claim::Taken),
            _ => mark(connection, LOG_MARKER, &self.log.to_string()).await,
        }
    }

    pub(super) fn refusal(vhost: &str) -> OpenError {
        OpenError::OtherLog(format!(
            "the RabbitMQ vhost {vhost:?} belongs to another log, or to another copy of this one, \
             and the two would take each other's events. Check MONGO_URI and MONGO_DB_NAME, or name \
             a vhost of this log's own in AMQP_URL. If the other log is gone for good, delete the \
             exchanges {STORE_MARKER} and {LOG_MARKER}, and this one takes what still waits there"
        ))
    }
}

async fn mark(connection: &Connection, marker: &str, value: &str) -> lapin::Result<Claim> {
    let declare = async |passive| {
        let mut arguments = FieldTable::default();
        arguments.insert("alternate-exchange".into(), AMQPValue::LongString(value.into()));
        let options =
            ExchangeDeclareOptions { passive, durable: true, internal: true, ..Default::default() };
        let channel = connection.create_channel().await?;
        channel.exchange_declare(marker.into(), ExchangeKind::Fanout, options, arguments).await
    };
    let claim = match declare(true).await {
        Err(error) if reply_code(&error) == Some(NOT_FOUND) => Claim::New,
        found => found.map(|()| Claim::Ours)?,
    };
    // Of two that create it at once, the loser may only find out by declaring it again.
    match declare(false).await.and(declare(false).await) {
        Err(error) if reply_code(&error) == Some(PRECONDITION_FAILED) => Ok(Claim::Taken),
        declared => declared.map(|()| claim),
    }
}

/// Leaves a vhost without an owner, for a store that a backup is being restored to. That is refused
/// unless no node uses it, and it has belonged to that store, to the backup's log, or to nobody.
pub async fn release(addresses: Addresses, restored: &Owner) -> Result<(), OpenError> {
    let vhost = addresses.vhost().to_owned();
    let link = Link::new(Dialer::new("import", addresses));
    let connection = link.connection().await?;
    let release = async {
        let work = declare::find_queue(&connection, WORK_QUEUE).await?;
        if work.is_some_and(|queue| queue.consumer_count() > 0) {
            return Ok(false);
        }
        let log = mark(&connection, LOG_MARKER, &restored.log.to_string()).await?;
        if log == Claim::Taken
            && mark(&connection, STORE_MARKER, &restored.store).await? == Claim::Taken
        {
            return Ok(false);
        }
        let channel = connection.create_channel().await?;
        for marker in [STORE_MARKER, LOG_MARKER] {
            channel.exchange_delete(marker.into(), Default::default()).await?;
        }
        Ok::<_, lapin::Error>(true)
    };
    let released = release.await;
    link.close().await;
    match released.map_err(|error| OpenError::Unreachable(format!("RabbitMQ: {error}")))? {
        true => Ok(()),
        false => Err(Owner::refusal(&vhost)),
    }
}

//! A stream's queues in a vhost belong to one log. Nodes of two logs would each take a share of the other's events.
//!
//! The owner is stored in an argument of two exchanges that nothing is bound to. RabbitMQ refuses
//! to redeclare an exchange with a different argument, so the first to claim a vhost wins.

use lapin::{
    Connection, ExchangeKind,
    options::ExchangeDeclareOptions,
    types::{AMQPValue, FieldTable},
};
use uuid::Uuid;

use super::{Addresses, NOT_FOUND, Namespace, PRECONDITION_FAILED, is_over_limit, reply_code};
use crate::runtime::outage::OpenError;

pub(super) const STORE_MARKER: &str = "throughline.store";
pub(super) const LOG_MARKER: &str = "throughline.log";

#[derive(Clone)]
pub struct Owner {
    pub log: Uuid,
    /// Distinguishes the store from a copy of it, which holds a log with the same id.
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
    pub(super) async fn claim(
        &self,
        connection: &Connection,
        names: &Namespace,
    ) -> lapin::Result<Claim> {
        match mark(connection, &names.text(STORE_MARKER), &self.store).await? {
            Claim::Taken => Ok(Claim::Taken),
            _ => mark(connection, &names.text(LOG_MARKER), &self.log.to_string()).await,
        }
    }

    pub(super) fn refusal(addresses: &Addresses) -> OpenError {
        let (vhost, [store, log]) =
            (addresses.vhost(), [STORE_MARKER, LOG_MARKER].map(|name| addresses.names.text(name)));
        OpenError::OtherLog(format!(
            "the RabbitMQ vhost {vhost:?} belongs to another log, or to another copy of this one, \
             and the two would take each other's events. Check MONGO_URI and MONGO_DB_NAME, or name \
             a vhost of this log's own in AMQP_URL. If the other log is gone for good, delete the \
             exchanges {store} and {log}, and this one takes what still waits there"
        ))
    }
}

pub(super) async fn mark(
    connection: &Connection,
    marker: &str,
    value: &str,
) -> lapin::Result<Claim> {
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
    // If two nodes create the exchange at once, the loser may only find out by declaring it again.
    match declare(false).await.and(declare(false).await) {
        Err(error) if reply_code(&error) == Some(PRECONDITION_FAILED) && !is_over_limit(&error) => {
            Ok(Claim::Taken)
        }
        declared => declared.map(|()| claim),
    }
}

//! Moves the dead-letter queue into the store.

use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{DeadLetters, Parking, Reason};
use crate::{
    broker::{
        Delivery, Properties,
        roll_call::{self, Respondent},
        topology::DEAD_QUEUE,
    },
    event::time,
    runtime::outage::TaskError,
    storage::DeadLetter,
};

const PREFETCH: u16 = 32;
/// The largest body that fits in a MongoDB document. Only a message from another AMQP publisher can
/// be larger.
const MAX_BODY_BYTES: usize = 15 << 20;

impl DeadLetters {
    pub async fn archive(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        let Some(consumer) =
            stop.run_until_cancelled(self.broker.consume(DEAD_QUEUE, PREFETCH)).await
        else {
            return Ok(());
        };
        let mut consumer = consumer?;
        let respondent = Respondent::new(&*self.store, &*self.broker, DEAD_QUEUE);
        while let Some(batch) = stop.run_until_cancelled(consumer.next_batch(PREFETCH.into())).await
        {
            let batch = batch?;
            let call = roll_call::latest_call(&batch);
            let parked =
                batch.iter().filter(|parked| !roll_call::is_call(&parked.properties, &parked.body));
            let letters: Vec<_> =
                parked.map(|parked| letter(&parked.properties, &parked.body)).collect();
            if !letters.is_empty() {
                self.store.add_letters(letters.clone()).await?;
            }
            Delivery::ack_all(batch).await;
            for letter in letters {
                let known = Reason::ALL
                    .map(Reason::as_str)
                    .into_iter()
                    .find(|known| *known == letter.reason);
                self.metrics.parked(known.unwrap_or("other")).inc();
            }
            if let Some(call) = call
                && let Some(Ok(())) =
                    stop.run_until_cancelled(self.before_answer.before_answer()).await
            {
                respondent.answer(call).await;
            }
        }
        Ok(())
    }
}

/// Makes the letter of a parked message. A message that RabbitMQ itself dead-lettered, under an
/// operator's policy, has RabbitMQ's headers instead of ours.
pub fn letter(properties: &Properties, body: &Bytes) -> DeadLetter {
    let header_or = |ours, brokers| {
        properties.header(ours).or(properties.header(brokers)).unwrap_or("unknown").to_owned()
    };
    let id = properties
        .header(Parking::LETTER_ID)
        .and_then(|id| id.parse().ok())
        .unwrap_or_else(Uuid::now_v7);
    let parked_at = id.get_timestamp().and_then(|made| {
        let (seconds, nanos) = made.to_unix();
        Timestamp::new(seconds.try_into().ok()?, nanos.try_into().ok()?).ok()
    });
    let kept = [
        Properties::TRACEPARENT,
        Properties::RECEIVED_AT,
        Properties::EVENT_ID,
        Properties::SENDER,
    ];
    let kept = kept.map(|name| (name, properties.header(name))).into_iter();
    let kept = kept.chain([(DeadLetter::CONTENT_TYPE, properties.content_type.as_deref())]);
    let mut error =
        properties.header(Parking::ERROR).unwrap_or("the broker dead-lettered it").to_owned();
    if body.len() > MAX_BODY_BYTES {
        error += &format!(" (only the first {MAX_BODY_BYTES} bytes are kept)");
    }
    DeadLetter {
        id,
        queue: header_or(Parking::QUEUE, "x-last-death-queue"),
        reason: header_or(Parking::REASON, "x-last-death-reason"),
        error,
        attempts: properties
            .header(Parking::ATTEMPTS)
            .and_then(|count| count.parse().ok())
            .unwrap_or(0),
        parked_at: parked_at.unwrap_or_else(time::now),
        headers: kept.filter_map(|(name, value)| Some((name.into(), value?.into()))).collect(),
        body: body.slice(..body.len().min(MAX_BODY_BYTES)),
    }
}

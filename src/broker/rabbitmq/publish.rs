//! Publishing, with many confirms in flight.

use futures_util::future::maybe_done;
use lapin::{Channel, Confirmation, options::BasicPublishOptions};

use super::{Namespace, RabbitBroker, declare::retry_queue, properties, short, with_timeout};
use crate::broker::{
    BrokerError, Destination, Message, Unconfirmed,
    topology::{DEAD_QUEUE, WORK_QUEUE},
};

/// The maximum in flight at once. Each window has its own timeout.
const WINDOW_MESSAGES: usize = 2048;
const WINDOW_BYTES: usize = 4 << 20;

impl RabbitBroker {
    pub(super) async fn publish_in_windows(&self, messages: &[Message]) -> Result<(), Unconfirmed> {
        let mut confirmed = 0;
        while confirmed < messages.len() {
            let (rest, mut bytes) = (&messages[confirmed..], 0);
            let fitting = rest.iter().take(WINDOW_MESSAGES).take_while(|message| {
                bytes += message.body.len();
                bytes <= WINDOW_BYTES
            });
            let window = &rest[..fitting.count().max(1)];
            let outcome = with_timeout(self.publish_window(window, &mut confirmed)).await;
            outcome.map_err(|error| Unconfirmed { confirmed, error })?;
        }
        Ok(())
    }

    async fn publish_window(
        &self,
        window: &[Message],
        confirmed: &mut usize,
    ) -> Result<(), BrokerError> {
        let channel = self.publishing.borrow_channel().await?;
        self.publishing.check(self.rebinder.rebind_for(&channel, self.names(), window).await)?;
        let confirmations = self.publishing.check(send(&channel, self.names(), window).await)?;
        // lapin can attach a returned message to the wrong pending publish, so one return
        // invalidates the whole window.
        let returned = confirmations.iter().find_map(|confirmation| match confirmation {
            Confirmation::Ack(returned) | Confirmation::Nack(returned) => returned.as_ref(),
            Confirmation::NotRequested => None,
        });
        if let Some(returned) = returned {
            let (exchange, key) = (returned.exchange.as_str(), returned.routing_key.as_str());
            tracing::error!(
                exchange,
                key,
                "a queue or a binding of ours is missing, and is restored"
            );
            self.publishing.reset();
            return Err(BrokerError::Unavailable("a queue or a binding is missing".into()));
        }
        channel.give_back();
        let acked = confirmations.iter().take_while(|confirmation| confirmation.is_ack()).count();
        *confirmed += acked;
        for Message { destination, body, .. } in &window[..acked] {
            let queue = match destination {
                Destination::Work => WORK_QUEUE,
                Destination::Dead(_) => DEAD_QUEUE,
                Destination::Queue(queue) => queue,
                Destination::Facts(_) | Destination::Delayed(..) => continue,
            };
            self.queue(queue).sizes.lock().publish(body.len());
        }
        if acked == window.len() { Ok(()) } else { Err(BrokerError::Rejected) }
    }
}

async fn send(
    channel: &Channel,
    names: &Namespace,
    window: &[Message],
) -> lapin::Result<Vec<Confirmation>> {
    // A publish is enqueued when it is first polled, and completes once it is on the wire. Polling
    // each one once, in order, preserves their order and lets them share system calls.
    let mut started = Vec::with_capacity(window.len());
    for Message { destination, properties, body } in window {
        let (exchange, key) = destination.address();
        let key = match destination {
            Destination::Delayed(queue, delay) => names.name(&retry_queue(queue, *delay))?,
            _ => short(&names.key(exchange, key))?,
        };
        // An unroutable publish is still confirmed, unless it is mandatory.
        let mandatory = !matches!(destination, Destination::Facts(_));
        let options = BasicPublishOptions { mandatory, ..Default::default() };
        let properties = properties::encode(properties)?;
        let publish = channel.basic_publish(names.name(exchange)?, key, options, body, properties);
        let mut publish = Box::pin(maybe_done(publish));
        let _ = futures_util::poll!(&mut publish);
        started.push(publish);
    }
    let mut confirmations = Vec::with_capacity(window.len());
    for mut publish in started {
        (&mut publish).await;
        if let Some(confirm) = publish.as_mut().take_output() {
            confirmations.push(confirm?.await?);
        }
    }
    Ok(confirmations)
}

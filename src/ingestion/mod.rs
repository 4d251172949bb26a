//! Ingestion: requests are decoded, validated, packed and published, and answered once the broker
//! has confirmed them.

mod batch;
mod events;
mod formats;
mod ids;
mod inbound;
mod intake;
mod log_fields;
mod packer;
mod preview;
mod request;
mod shippers;
pub mod split;
mod wait;

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::OwnedSemaphorePermit;

use crate::{
    broker::{Broker, Message, Properties, roll_call::RollCall, topology::WORK_QUEUE},
    config::{InboundSpec, Limits},
    event::{Arrival, Catalog},
    features::{
        dead_letters::{Parking, Reason, letter},
        keys::Access,
    },
    http::{MemoryPermit, Problem, RequestBudget, Routes, upload::IncomingBody},
    runtime::{
        metrics::{Metrics, Stage},
        neighbours::Neighbour,
    },
    storage::{DeadLetterStore, LogStore, log::Tail},
};
use batch::ParsedBatch;
pub use formats::{Logs, MemberOverrides};
use ids::Fingerprint;
use intake::{Intake, IntakeOptions, Keep, Stop};
pub use packer::Packer;
pub use preview::{Preview, preview};
use request::Idempotency;
pub use shippers::write_error;

/// A larger body is parsed off the HTTP worker, whose other connections would otherwise wait.
const INLINE_BYTES: usize = 32 << 10;

pub struct Ingestion {
    pub catalog: Arc<Catalog>,
    pub inbound: BTreeMap<String, InboundSpec>,
    pub limits: Limits,
    pub budget: Arc<RequestBudget>,
    pub packer: Arc<Packer>,
    pub broker: Arc<dyn Broker>,
    pub log: Arc<dyn LogStore>,
    pub letters: Arc<dyn DeadLetterStore>,
    pub tail: Arc<Tail>,
    pub metrics: Arc<Metrics>,
    pub neighbour: Arc<Neighbour>,
    pub roll_call: RollCall,
    /// Whether a sender is answered only once its events have left the queue for the log. A
    /// synchronous backup needs that, since it does not copy RabbitMQ's queues.
    pub must_reach_log: bool,
}

/// Turns one sender's format into events.
trait Format: Send + Sync + 'static {
    /// The memory that a body of this format usually needs, as a multiple of its size.
    const GROWTH: usize = 1;

    /// Checks the bytes as they were sent, before anything is made of them.
    fn authenticate(&self, _sent: &[u8]) -> Result<(), Problem> {
        Ok(())
    }

    fn read(&self, body: &[u8], intake: &mut Intake<'_>) -> Result<(), Stop>;

    /// The request options, other than the source, that affect how the body maps to events. They
    /// are part of the fingerprint.
    fn mapping(&self) -> &str {
        ""
    }

    /// Parses without a fingerprint, and starts again with one if the request proves unique. That
    /// usually shows within the first few log records, so little is parsed twice.
    fn parse(&self, body: &[u8], options: IntakeOptions<'_>) -> Result<ParsedBatch, Stop> {
        let attempt = |fingerprint| {
            let mut intake = Intake::new(IntakeOptions { fingerprint, ..options }, body.len());
            self.read(body, &mut intake).map(|()| intake.finish())
        };
        match attempt(None) {
            Err(Stop::NeedsFingerprint) => attempt(Some(Fingerprint::of(body, self.mapping()))),
            outcome => outcome,
        }
    }
}

impl Ingestion {
    pub fn add_routes(routes: &mut Routes<'_>) {
        routes
            .service(events::send_events)
            .service(shippers::send_logs)
            .service(shippers::send_otlp_logs)
            .service(inbound::receive_webhook)
            .service(events::allow_cloudevents);
    }

    /// Reads a request and queues all of its events. The permit covers the returned batch's memory.
    async fn accept<F: Format>(
        self: &Arc<Self>,
        body: IncomingBody,
        idempotency: Idempotency,
        arrival: Arrival,
        access: &Access,
        format: F,
        keep_drafts: bool,
    ) -> Result<(ParsedBatch, MemoryPermit), Problem> {
        self.packer.check_backlog()?;
        self.neighbour.rested().await;
        let (upload, mut permit) = body.receive(&self.budget, F::GROWTH).await?;

        let (this, arrived, caller) = (self.clone(), arrival.clone(), access.clone());
        let read = Arc::new(move |permit_bytes: usize| {
            format.authenticate(upload.as_sent())?;
            let body = upload.decompress(permit_bytes)?.ok_or(Stop::PermitTooSmall)?;
            let for_drafts = this
                .broker
                .is_exclusive()
                .then(|| this.budget.try_for_drafts(body.len()))
                .flatten();
            let options = IntakeOptions {
                catalog: &this.catalog,
                arrival: &arrived,
                access: &caller,
                idempotency_key: idempotency.key(),
                fingerprint: None,
                keep: if keep_drafts || this.must_reach_log { Keep::Drafts } else { Keep::Nothing },
                max_events: this.limits.request_events,
                max_bytes: 2 * permit_bytes,
                handover_bytes: for_drafts.as_ref().map_or(0, OwnedSemaphorePermit::num_permits),
            };
            Ok((format.parse(&body, options)?, for_drafts))
        });
        let (mut batch, _for_drafts) = loop {
            let (read, permit_bytes) = (read.clone(), permit.bytes());
            let outcome = if permit_bytes <= INLINE_BYTES {
                read(permit_bytes)
            } else {
                let _thread = self.budget.parser_thread().await;
                tokio::task::spawn_blocking(move || read(permit_bytes))
                    .await
                    .map_err(Problem::unavailable)?
            };
            match outcome {
                Ok(parsed) => break parsed,
                Err(Stop::Refused(problem)) => return Err(problem),
                Err(Stop::PermitTooSmall | Stop::NeedsFingerprint) => {
                    permit = self.budget.enlarge(permit).await?
                }
            }
        };
        drop(read);

        access.spend(batch.ids.len())?;
        self.metrics.rejected.inc_by(batch.rejected.len() as u64);
        // A provider does not read why it was refused, and may never send the event again.
        if !arrival.sender.is_inbound {
            batch.check_any_valid()?;
        }
        self.packer.publish(std::mem::take(&mut batch.parts)).await?;
        self.park_rejected(&batch, &arrival).await?;
        self.metrics.accepted.inc_by(batch.accepted() as u64);
        for (part, counts) in [("time", &batch.unparsed_times), ("level", &batch.unparsed_levels)] {
            self.metrics.unparsed(part, counts.missing, counts.unreadable);
        }
        self.metrics.since(Stage::Ingest, arrival.at);
        if self.must_reach_log {
            let stored = self.wait_until_kept(&batch.drafts, access).await;
            stored.ok_or_else(|| Problem::unavailable("the events are not in the log yet"))?;
        }
        Ok((batch, permit))
    }

    /// Parks the rejected events. Shippers never read a 2xx body, so listing them there is not
    /// enough.
    async fn park_rejected(&self, batch: &ParsedBatch, arrival: &Arrival) -> Result<(), Problem> {
        let Some(first) = batch.rejected.first() else { return Ok(()) };
        for chunk in batch.rejected.chunks(1000) {
            let letters = chunk.iter().map(|rejected| {
                let properties = Properties::json()
                    .with_arrival(arrival)
                    .with(Properties::EVENT_ID, Some(rejected.id));
                let error = rejected.to_string();
                let parking = Parking { reason: Reason::Invalid, error, attempts: 1 };
                parking.message(WORK_QUEUE, properties, rejected.body.clone())
            });
            let messages: Vec<Message> = letters.collect();
            // The copy that comes through the queue has the same id, and is then skipped.
            if self.must_reach_log {
                let letters =
                    messages.iter().map(|parked| letter(&parked.properties, &parked.body));
                self.letters.add_letters(letters.collect()).await?;
            }
            self.broker.publish(&messages).await?;
        }
        tracing::warn!(
            count = batch.rejected.len(),
            first = first.to_string(),
            traceparent = arrival.traceparent.as_deref(),
            "parked the invalid events of a batch"
        );
        Ok(())
    }
}

//! The way in: requests are decoded, validated, packed and published, and answered once the broker
//! has confirmed them. Records are written straight to the log.

mod body;
mod budget;
mod events;
mod formats;
mod ids;
mod intake;
mod packer;
mod preview;
mod records;
mod shippers;
pub mod split;
mod taken;
mod wait;

use std::sync::Arc;

use crate::{
    broker::{Broker, Message, Parking, Properties, Reason, topology::WORK_QUEUE},
    config::Limits,
    event::{Arrival, Catalog},
    http::{Problem, Request, Route},
    metrics::{Metrics, Stage},
    storage::{Appender, LogStore, Tail},
};
use body::Upload;
pub use budget::Budget;
use budget::Lease;
pub use formats::{Logs, Named};
use ids::Fingerprint;
use intake::{Intake, Keep, Stop, Terms};
pub use packer::Packer;
pub use preview::{Preview, preview};
use taken::Taken;

/// A larger body is parsed off the HTTP worker, whose other connections would otherwise wait.
const INLINE_BYTES: usize = 256 << 10;

pub struct Ingestion {
    pub catalog: Arc<Catalog>,
    pub limits: Limits,
    pub budget: Budget,
    pub packer: Arc<Packer>,
    pub broker: Arc<dyn Broker>,
    pub log: Arc<dyn LogStore>,
    pub tail: Arc<Tail>,
    pub appender: Arc<Appender>,
    pub metrics: Arc<Metrics>,
}

/// Turns one sender's format into events.
trait Format: Send + Sync + 'static {
    /// How many times its own size a body of this format usually needs.
    const GROWTH: usize = 1;

    fn read(&self, body: &[u8], intake: &mut Intake<'_>) -> Result<(), Stop>;

    /// What else than the body decides the events, beside their source.
    fn mapping(&self) -> &str {
        ""
    }

    /// A request of log records mostly proves unique in its first few, so little is read twice.
    fn take(&self, body: &[u8], terms: Terms<'_>) -> Result<Taken, Stop> {
        let attempt = |fingerprint| {
            let mut intake = Intake::new(Terms { fingerprint, ..terms }, body.len());
            self.read(body, &mut intake).map(|()| intake.finish())
        };
        match attempt(None) {
            Err(Stop::Unique) => attempt(Some(Fingerprint::of(body, self.mapping()))),
            outcome => outcome,
        }
    }
}

fn arrival(request: &Request) -> Arrival {
    Arrival::now(request.header(Properties::TRACEPARENT))
}

impl Ingestion {
    pub fn routes(self: &Arc<Self>) -> Vec<Route> {
        [events::routes(self), shippers::routes(self), records::routes(self)]
            .into_iter()
            .flatten()
            .collect()
    }

    /// Reads a request, and queues all of it. The lease covers what the result holds.
    async fn accept<F: Format>(
        self: &Arc<Self>,
        request: &mut Request,
        format: F,
        keep_drafts: bool,
    ) -> Result<(Taken, Lease), Problem> {
        self.packer.check_backlog()?;
        let arrival = arrival(request);
        let key = request.http.headers().get("idempotency-key").map(|key| key.as_bytes().to_vec());
        let (upload, mut lease) =
            Upload::receive(request, &self.budget, &self.limits, F::GROWTH).await?;

        let (this, arrived) = (self.clone(), arrival.clone());
        let read = Arc::new(move |room: usize| {
            let terms = Terms {
                catalog: &this.catalog,
                arrival: &arrived,
                idempotency_key: key.as_deref().filter(|key| !key.is_empty()),
                fingerprint: None,
                keep: if keep_drafts { Keep::Drafts } else { Keep::Nothing },
                most_events: this.limits.request_events,
                most_bytes: 2 * room,
            };
            format.take(&upload.decompress(room)?, terms)
        });
        let mut taken = loop {
            let (read, room) = (read.clone(), lease.bytes());
            let outcome = match room <= INLINE_BYTES {
                true => read(room),
                false => tokio::task::spawn_blocking(move || read(room))
                    .await
                    .map_err(Problem::unavailable)?,
            };
            match outcome {
                Ok(taken) => break taken,
                Err(Stop::Refused(problem)) => return Err(problem),
                Err(Stop::OutOfRoom | Stop::Unique) => lease = self.budget.enlarge(lease).await?,
            }
        };
        drop(read);

        self.metrics.rejected.inc_by(taken.rejected.len() as u64);
        taken.check_any_valid()?;
        self.packer.publish(std::mem::take(&mut taken.parts)).await?;
        self.park_rejected(&taken, &arrival).await?;
        self.metrics.accepted.inc_by(taken.accepted() as u64);
        for (part, unread) in [("time", &taken.unread_times), ("level", &taken.unread_levels)] {
            self.metrics.unread(part, unread.missing, unread.unreadable);
        }
        self.metrics.since(Stage::Ingest, arrival.at);
        Ok((taken, lease))
    }

    /// Shippers never read a 2xx body, so what it lists as rejected must be kept too.
    async fn park_rejected(&self, taken: &Taken, arrival: &Arrival) -> Result<(), Problem> {
        let Some(first) = taken.rejected.first() else { return Ok(()) };
        for some in taken.rejected.chunks(1000) {
            let letters = some.iter().map(|rejected| {
                let properties = Properties::json()
                    .with(Properties::RECEIVED_AT, Some(arrival.at))
                    .with(Properties::EVENT_ID, Some(rejected.id))
                    .with(Properties::TRACEPARENT, arrival.traceparent.as_ref());
                let error = rejected.to_string();
                let parking = Parking { reason: Reason::Invalid, error, attempts: 1 };
                parking.message(WORK_QUEUE, properties, rejected.body.clone())
            });
            self.broker.publish(&letters.collect::<Vec<Message>>()).await?;
        }
        tracing::warn!(
            count = taken.rejected.len(),
            first = first.to_string(),
            traceparent = arrival.traceparent.as_deref(),
            "parked the invalid events of a batch"
        );
        Ok(())
    }
}

//! Packs the events of all waiting requests into few messages. It has no timer: a round takes
//! whatever gathered while the last one awaited its confirms.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, mpsc, oneshot},
    time::{Instant, sleep},
};

use crate::{
    broker::{BacklogLimit, Broker, BrokerError, Depth, Destination, Message, Properties},
    event::pack::{self, Part},
    health::{Check, Health},
    http::Problem,
    outage::TaskError,
};

/// Their bytes are bounded by the leases that the requests hold.
const MOST_WAITING: usize = 4096;
const BACKLOG_POLL: Duration = Duration::from_millis(250);
/// With no sender to find out, the broker is tried this often.
const IDLE_PROBE: Duration = Duration::from_secs(5);

struct Job {
    parts: Vec<Part>,
    done: oneshot::Sender<Result<(), BrokerError>>,
}

pub struct Packer {
    broker: Arc<dyn Broker>,
    jobs: mpsc::Sender<Job>,
    inbox: Mutex<mpsc::Receiver<Job>>,
    /// As last counted, with the bytes that this node has published since.
    backlog: parking_lot::Mutex<Depth>,
    limit: BacklogLimit,
    published_at: parking_lot::Mutex<Instant>,
    health: Arc<Health>,
}

impl Packer {
    pub fn new(broker: Arc<dyn Broker>, limit: BacklogLimit, health: Arc<Health>) -> Self {
        let (jobs, inbox) = mpsc::channel(MOST_WAITING);
        let (inbox, published_at) = (Mutex::new(inbox), Instant::now().into());
        Self { broker, jobs, inbox, backlog: Default::default(), limit, published_at, health }
    }

    pub(super) fn check_backlog(&self) -> Result<(), Problem> {
        let room = self.limit.check(*self.backlog.lock());
        if room.is_err() {
            self.health.record(Check::Backlog, &room);
        }
        room.map_err(Problem::unavailable)
    }

    /// Returns once the broker has confirmed every part.
    pub(super) async fn publish(&self, parts: Vec<Part>) -> Result<(), Problem> {
        if parts.is_empty() {
            return Ok(());
        }
        let (done, outcome) = oneshot::channel();
        let _ = self.jobs.send(Job { parts, done }).await;
        Ok(outcome.await.map_err(|_| Problem::unavailable("the publisher has stopped"))??)
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        let lanes = (0..self.broker.publishes_in_flight()).map(|_| self.lane());
        futures_util::future::join_all(lanes).await;
        Ok(())
    }

    async fn lane(&self) {
        let mut jobs = Vec::new();
        while self.inbox.lock().await.recv_many(&mut jobs, MOST_WAITING).await > 0 {
            jobs.retain(|job| !job.done.is_closed());
            let messages = join(jobs.iter_mut().flat_map(|job| job.parts.drain(..)));
            let outcome = self.broker.publish(&messages).await.map_err(|failure| failure.error);
            if !messages.is_empty() {
                self.note_publish(&outcome);
            }
            if outcome.is_ok() {
                self.backlog.lock().bytes +=
                    messages.iter().map(|m| m.body.len() as u64).sum::<u64>();
            }
            for job in jobs.drain(..) {
                let _ = job.done.send(outcome.clone());
            }
        }
    }

    fn note_publish(&self, outcome: &Result<(), BrokerError>) {
        *self.published_at.lock() = Instant::now();
        self.health.record(Check::Publish, outcome);
    }

    pub async fn watch_backlog(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            let backlog = self.broker.backlog().await;
            if backlog.is_err() {
                self.note_publish(&backlog.clone().map(drop));
            }
            let backlog = backlog?;
            *self.backlog.lock() = backlog;
            self.health.record(Check::Backlog, &self.limit.check(backlog));
            sleep(BACKLOG_POLL).await;
        }
    }

    /// A node that is not ready gets no requests, so it has to find out itself that the broker
    /// takes messages again. And an idle one should not wait for a sender to find that it does not.
    pub async fn probe_broker(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            sleep(BACKLOG_POLL).await;
            let is_idle = self.published_at.lock().elapsed() > IDLE_PROBE
                && self.backlog.lock().messages == 0;
            if is_idle || self.health.is_failing(Check::Publish) {
                let outcome = self.broker.check_writable().await;
                self.note_publish(&outcome);
                outcome?;
            }
        }
    }
}

fn join(parts: impl Iterator<Item = Part>) -> Vec<Message> {
    let mut joined: Vec<Part> = Vec::new();
    for part in parts {
        match joined.last_mut() {
            Some(last)
                if part.follows.is_none()
                    && last.lines.len() + part.lines.len() <= pack::TARGET_BYTES =>
            {
                last.lines.push_str(&part.lines);
            }
            _ => joined.push(part),
        }
    }
    let message = |part: Part| {
        let properties = Properties::pack().with(Properties::FOLLOWS, part.follows);
        Message { destination: Destination::Work, properties, body: part.lines.into() }
    };
    joined.into_iter().map(message).collect()
}

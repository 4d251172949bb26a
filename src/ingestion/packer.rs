//! Packs the events of all waiting requests into few messages. There is no timer: each publish
//! takes whatever accumulated while the previous one waited for its confirms.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::{Mutex, mpsc, oneshot},
    time::{Instant, sleep},
};

use crate::{
    broker::{BacklogLimit, Broker, BrokerError, Depth, Destination, Message, NewWork, Properties},
    event::pack::Part,
    http::Problem,
    runtime::{
        health::{Check, Health},
        outage::TaskError,
    },
};

/// The maximum number of queued jobs. Their size is bounded by the requests' memory permits.
const MAX_WAITING: usize = 4096;
/// Each publish costs a disk sync, so one smaller than this waits for those in flight to finish,
/// and accumulates more events meanwhile.
const OVERLAP_BYTES: usize = 64 << 10;
const MAX_IN_FLIGHT: usize = 4;
const BACKLOG_POLL: Duration = Duration::from_millis(250);
/// How often the broker is probed when there is no traffic to reveal a failure.
const IDLE_PROBE: Duration = Duration::from_secs(5);

struct Job {
    parts: Vec<Part>,
    done: oneshot::Sender<Result<(), BrokerError>>,
}

impl Job {
    fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.lines.len()).sum()
    }
}

pub struct Packer {
    broker: Arc<dyn Broker>,
    jobs: mpsc::Sender<Job>,
    inbox: Mutex<mpsc::Receiver<Job>>,
    /// The last measured backlog, plus the bytes that this node has published since.
    backlog: parking_lot::Mutex<Depth>,
    limit: BacklogLimit,
    /// Whether nodes compete for messages, so that each must name the event that it follows.
    is_competing: bool,
    published_at: parking_lot::Mutex<Instant>,
    health: Arc<Health>,
}

impl Packer {
    pub fn new(
        broker: Arc<dyn Broker>,
        limit: BacklogLimit,
        is_competing: bool,
        health: Arc<Health>,
    ) -> Self {
        let (jobs, inbox) = mpsc::channel(MAX_WAITING);
        let (inbox, published_at) = (Mutex::new(inbox), Instant::now().into());
        Self {
            broker,
            jobs,
            inbox,
            backlog: Default::default(),
            limit,
            is_competing,
            published_at,
            health,
        }
    }

    pub(super) fn check_backlog(&self) -> Result<(), Problem> {
        let outcome = self.limit.check(*self.backlog.lock());
        if outcome.is_err() {
            self.health.record(Check::Backlog, &outcome);
        }
        outcome.map_err(Problem::unavailable)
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
        let mut inbox = self.inbox.lock().await;
        let (mut gathered, mut gathered_bytes) = (Vec::new(), 0);
        let mut in_flight = FuturesUnordered::new();
        loop {
            let known = gathered.len();
            tokio::select! {
                _ = inbox.recv_many(&mut gathered, MAX_WAITING), if known < MAX_WAITING => {}
                Some(()) = in_flight.next() => {}
            }
            gathered_bytes += gathered[known..].iter().map(Job::bytes).sum::<usize>();
            let is_worth_overlapping =
                gathered_bytes >= OVERLAP_BYTES && in_flight.len() < MAX_IN_FLIGHT;
            if !gathered.is_empty() && (in_flight.is_empty() || is_worth_overlapping) {
                in_flight.push(self.publish_jobs(std::mem::take(&mut gathered)));
                gathered_bytes = 0;
            }
        }
    }

    async fn publish_jobs(&self, mut jobs: Vec<Job>) {
        jobs.retain(|job| !job.done.is_closed());
        if jobs.is_empty() {
            return;
        }
        let work = join(jobs.iter_mut().flat_map(|job| job.parts.drain(..)), self.is_competing);
        let bytes = work.iter().map(|work| work.message.body.len() as u64).sum::<u64>();
        let outcome = self.broker.publish_work(work).await;
        self.note_publish(&outcome);
        // What an exclusive broker has confirmed is in the log, and no longer in its queue.
        if outcome.is_ok() && !self.broker.is_exclusive() {
            self.backlog.lock().bytes += bytes;
        }
        for job in jobs {
            let _ = job.done.send(outcome.clone());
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

    /// A node that is not ready gets no requests, so it must probe to learn that the broker accepts
    /// messages again. An idle node also probes, so that it notices a failure before a sender does.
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

fn join(parts: impl Iterator<Item = Part>, is_competing: bool) -> Vec<NewWork> {
    let mut joined: Vec<Part> = Vec::new();
    for part in parts {
        match joined.last_mut() {
            Some(last) if last.has_room_for(&part) => last.append(part),
            _ => joined.push(part),
        }
    }
    let work = |part: Part| {
        let properties =
            Properties::pack().with(Properties::FOLLOWS, part.follows.filter(|_| is_competing));
        let message =
            Message { destination: Destination::Work, properties, body: part.lines.into() };
        NewWork { message, drafts: part.drafts }
    };
    joined.into_iter().map(work).collect()
}

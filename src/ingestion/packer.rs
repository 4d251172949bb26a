//! Packs the events of all waiting requests into few messages. It has no timer: a round takes
//! whatever gathered while the last one awaited its confirms.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::{Mutex, mpsc, oneshot};
use uuid::Uuid;

use crate::{
    broker::{Broker, BrokerError, Destination, Message, Properties, topology::WORK_QUEUE},
    event::pack::{self, Part},
    http::Problem,
    supervisor::Interruption,
};

/// Their bytes are bounded by the leases that the requests hold.
const MOST_WAITING: usize = 4096;
const BACKLOG_POLL: Duration = Duration::from_millis(250);

struct Job {
    parts: Vec<Part>,
    done: oneshot::Sender<Result<(), BrokerError>>,
}

pub struct Packer {
    broker: Arc<dyn Broker>,
    jobs: mpsc::Sender<Job>,
    inbox: Mutex<mpsc::Receiver<Job>>,
    backlog: AtomicU64,
    most_backlog: u64,
}

impl Packer {
    pub fn new(broker: Arc<dyn Broker>, most_backlog: u64) -> Self {
        let (jobs, inbox) = mpsc::channel(MOST_WAITING);
        Self { broker, jobs, inbox: Mutex::new(inbox), backlog: AtomicU64::new(0), most_backlog }
    }

    pub(super) fn check_backlog(&self) -> Result<(), Problem> {
        match self.backlog.load(Relaxed) {
            depth if depth >= self.most_backlog => Err(Problem::unavailable(format!(
                "the pipeline is full: {depth} messages are waiting (limits.backlog)"
            ))),
            _ => Ok(()),
        }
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

    pub async fn run(self: Arc<Self>) -> Result<(), Interruption> {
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
            for job in jobs.drain(..) {
                let _ = job.done.send(outcome.clone());
            }
        }
    }

    pub async fn watch_backlog(self: Arc<Self>) -> Result<(), Interruption> {
        loop {
            self.backlog.store(self.broker.depth(WORK_QUEUE).await?, Relaxed);
            tokio::time::sleep(BACKLOG_POLL).await;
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
        let properties = Properties {
            content_type: Some(pack::CONTENT_TYPE.into()),
            message_id: Some(Uuid::now_v7().into()),
            ..Properties::default()
        };
        let properties = properties.with(Properties::FOLLOWS, part.follows);
        Message { destination: Destination::Work, properties, body: part.lines.into() }
    };
    joined.into_iter().map(message).collect()
}

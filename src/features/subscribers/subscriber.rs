//! One subscriber on this node, and what pushing and pulling share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::{Mutex, Notify};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    AttemptLog, Clients, DeliveryProgress,
    attempts::Attempt,
    definition::{Definition, progress_key},
    fact::FactMaker,
    progress::{Blame, FactId, Failure, Fetched},
    source::Source,
};
use crate::{
    broker::Broker,
    config::SubscriberSpec,
    event::{Seq, time},
    features::{dead_letters::Parking, keys::Access},
    runtime::{
        memory::MemoryBudget,
        metrics::{Metrics, Stage},
    },
    storage::{
        Result, Store,
        log::{Checkpoint, Follower, Lease, Readers, SaveLimit, Tail},
    },
};

/// What all subscribers of a log share.
pub struct Context {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub readers: Readers,
    pub broker: Arc<dyn Broker>,
    pub metrics: Arc<Metrics>,
    pub attempts: Arc<AttemptLog>,
    pub clients: Arc<Clients>,
    pub memory: Arc<MemoryBudget>,
    /// Cancelled at the drain deadline.
    pub overdue: CancellationToken,
}

/// Where a subscriber's settings come from, as this node sees it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    File,
    Api,
    /// It was in a file, and is not in this node's.
    Orphaned,
}

pub(super) struct Subscriber {
    pub context: Arc<Context>,
    pub spec: Arc<SubscriberSpec>,
    pub definition: Definition,
    pub origin: Origin,
    pub source: Arc<Source>,
    /// For a webhook. Workers have no lease: any node serves them, by compare-and-set.
    pub follower: Follower<DeliveryProgress>,
    pub pulling: Mutex<Option<PullState>>,
    /// The workers that found nothing queue for this lock, and only its holder watches for facts.
    pub waiting_workers: Mutex<()>,
    pub backlog_sample: Mutex<BacklogSample>,
    /// Whether its backlog was large when that was last counted.
    pub was_behind: AtomicBool,
    /// Someone has changed its progress, or has added facts to send again.
    pub changed: Notify,
    /// Cancelled once its definition has been changed or deleted.
    pub replaced: CancellationToken,
    /// When a webhook stops, its cursor passes the entries that it does not want, up to this seq. The
    /// limit keeps it from passing an entry that its next filter wants.
    pub skip_limit: AtomicU64,
    has_news: AtomicBool,
}

/// The progress as this node last read or wrote it.
pub(super) struct PullState {
    pub checkpoint: Checkpoint,
    pub progress: DeliveryProgress,
    pub again_from: Option<u64>,
}

/// The owed facts that have been counted after one seq. It is carried on while the subscriber
/// stands still.
#[derive(Default)]
pub(super) struct BacklogSample {
    /// The progress that it is of: how far facts are listed, and how far the log has been read.
    pub of: (Seq, Seq),
    pub reached: Seq,
    pub count: u64,
}

impl Subscriber {
    pub fn new(
        context: Arc<Context>,
        (spec, definition, origin): (Arc<SubscriberSpec>, Definition, Origin),
        lease: Arc<Lease>,
        save_limit: SaveLimit,
    ) -> Self {
        let Context { store, tail, readers, memory, .. } = &*context;
        let follower = Follower::new(store.clone(), lease, &progress_key(definition.id));
        let source = Source {
            store: store.clone(),
            tail: tail.clone(),
            reader: readers.reader(spec.selection.filter.clone()),
            maker: Arc::new(FactMaker::new(tail.log(), memory.facts())),
            read_ahead: Default::default(),
            spec: spec.clone(),
            id: definition.id,
        };
        Self {
            follower: follower.with_save_limit(save_limit),
            context,
            spec,
            definition,
            origin,
            source: Arc::new(source),
            pulling: Mutex::default(),
            waiting_workers: Mutex::default(),
            backlog_sample: Mutex::default(),
            was_behind: AtomicBool::new(false),
            changed: Notify::new(),
            replaced: CancellationToken::new(),
            skip_limit: AtomicU64::new(Seq::MAX),
            has_news: AtomicBool::new(false),
        }
    }

    pub fn id(&self) -> Uuid {
        self.definition.id
    }

    pub fn is_active(&self) -> bool {
        self.spec.is_enabled() && self.origin != Origin::Orphaned
    }

    /// Whether this node sends its facts, and so has newer progress than the store.
    pub fn is_pushing(&self) -> bool {
        self.spec.is_webhook() && self.is_active() && self.follower.is_leading()
    }

    pub fn wake(&self) {
        self.has_news.store(true, Relaxed);
        self.follower.refresh_soon();
        self.changed.notify_waiters();
    }

    /// Whether it has been woken since the last call.
    pub fn take_news(&self) -> bool {
        self.has_news.swap(false, Relaxed)
    }

    /// Takes what was read into `progress`, and moves `again_from` past it.
    pub fn apply(
        &self,
        progress: &mut DeliveryProgress,
        fetched: Fetched,
        batch: usize,
        again_from: &mut Option<u64>,
        recipient: &Access,
    ) {
        if let Fetched::Again { facts, .. } = &fetched {
            *again_from = facts.last().map(|(position, _)| position + 1);
        }
        progress.apply(fetched, batch, |content| {
            self.source.maker.try_make(content.clear_for(&self.spec.selection, recipient)?)
        });
    }

    pub fn record(
        &self,
        seqs: Vec<Seq>,
        took: Duration,
        status: Option<u16>,
        failure: Option<&Failure>,
    ) {
        let label = match failure {
            None => "handled",
            Some(Failure { blame: Blame::Receiver, .. }) => "away",
            Some(_) => "failed",
        };
        self.source.maker.is_failing.store(failure.is_some(), Relaxed);
        self.context.metrics.took(Stage::Deliver, took);
        self.context.metrics.attempted(&self.spec.name, label, seqs.len());
        let (millis, error) =
            (took.as_millis() as u64, failure.map(|failure| failure.cause.clone()));
        self.context
            .attempts
            .record(self.id(), Attempt { seqs, at: time::now(), status, millis, error });
    }

    /// Call it before the fact leaves the progress, so that a crash repeats it and never loses it.
    pub async fn park(&self, id: FactId, parking: &Parking) -> Result<()> {
        if let Some(Some(content)) = self.source.contents(&[id]).await?.pop() {
            let body = self.source.maker.letter_body(&content).into();
            let letter = parking.letter(&self.spec.name, self.id(), body);
            let (queue, entry) = (letter.queue.clone(), content.entry());
            self.context.store.add_letters(vec![letter]).await?;
            self.context.metrics.parked(parking.reason.as_str()).inc();
            let traceparent = entry.processed.traceparent.as_deref();
            tracing::error_span!("delivery", queue, traceparent)
                .in_scope(|| parking.log(Some(content.seq())));
        }
        self.source.forget(vec![id]).await
    }
}

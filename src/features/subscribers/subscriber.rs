//! The state of one subscriber on this node, and the code that pushing and pulling share.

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
    AttemptLog, Clients, DeliveryProgress, Troubled,
    answers::WaitingAnswer,
    attempts::Attempt,
    definition::{Definition, progress_key},
    fact::FactMaker,
    progress::{Blame, FactId, Fetched, Limits},
    source::Source,
};
use crate::{
    broker::Broker,
    config::SubscriberSpec,
    event::Seq,
    features::{dead_letters::Parking, keys::Access},
    runtime::{
        memory::MemoryBudget,
        metrics::{Metrics, Stage},
    },
    storage::{
        Result, Store,
        log::{Appender, Checkpoint, Follower, Lease, Readers, SaveLimit, Tail},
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
    pub appender: Arc<Appender>,
    pub troubled: Troubled,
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
    /// The subscriber came from a configuration file, but this node's file does not define it.
    Orphaned,
}

pub(super) struct Subscriber {
    pub context: Arc<Context>,
    pub spec: Arc<SubscriberSpec>,
    pub definition: Definition,
    pub origin: Origin,
    pub source: Arc<Source>,
    /// Only a webhook runs the follower. Pulls need no lease, because any node serves them by
    /// compare-and-set.
    pub follower: Follower<DeliveryProgress>,
    pub pulling: Mutex<Option<PullState>>,
    /// The workers' answers that wait for `pulling`. Whoever gets it next applies them all in one save.
    pub answers: parking_lot::Mutex<Vec<WaitingAnswer>>,
    /// The workers that found nothing queue for this lock, and only its holder watches for facts.
    pub waiting_workers: Mutex<()>,
    pub backlog_sample: Mutex<BacklogSample>,
    /// Whether the subscriber's backlog was large when it was last counted.
    pub was_behind: AtomicBool,
    /// Notified when someone else has changed the progress or has added to the resend list.
    pub changed: Notify,
    /// Cancelled once the subscriber's definition has been changed or deleted.
    pub replaced: CancellationToken,
    /// When a webhook stops, its cursor passes the entries that its filter does not want, but only
    /// up to this seq. The limit keeps the cursor from passing an entry that a new filter wants.
    pub skip_limit: AtomicU64,
    /// Whether the receiver has answered 410. Nothing more is sent, and the webhook is disabled.
    pub is_gone: AtomicBool,
    has_news: AtomicBool,
}

/// A pull subscriber's progress, as this node last read or wrote it.
pub(super) struct PullState {
    pub checkpoint: Checkpoint,
    pub progress: DeliveryProgress,
    pub again_from: Option<u64>,
}

/// A partial count of the owed facts that are not listed. While the progress does not move, each
/// status request continues the count from `reached`.
#[derive(Default)]
pub(super) struct BacklogSample {
    /// The `listed_through` and `through` of the progress for which the count is valid.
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
            maker: Arc::new(FactMaker::new(tail.lineage().clone(), memory.facts())),
            read_ahead: Default::default(),
            last_forward_read: Default::default(),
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
            answers: parking_lot::Mutex::default(),
            waiting_workers: Mutex::default(),
            backlog_sample: Mutex::default(),
            was_behind: AtomicBool::new(false),
            changed: Notify::new(),
            replaced: CancellationToken::new(),
            skip_limit: AtomicU64::new(Seq::MAX),
            is_gone: AtomicBool::new(false),
            has_news: AtomicBool::new(false),
        }
    }

    pub fn id(&self) -> Uuid {
        self.definition.id
    }

    pub fn is_enabled(&self) -> bool {
        self.spec.is_enabled() && !self.is_given_up()
    }

    pub fn is_active(&self) -> bool {
        self.is_enabled() && self.origin != Origin::Orphaned
    }

    /// Whether retention goes on without this subscriber. Only a webhook that Throughline has
    /// disabled loses facts, since nobody may ever come back to it.
    pub fn is_given_up(&self) -> bool {
        self.definition.disabled.is_some()
    }

    /// Has the task in `notices.rs` look at this subscriber, if `progress` gives a reason to.
    pub fn watch_if_troubled(&self, progress: &DeliveryProgress) {
        if progress.trouble.needs_watching(|| progress.is_failing()) {
            self.context.troubled.add(&self.spec.name);
        }
    }

    /// Whether this node sends the subscriber's facts, and so has newer progress than the store.
    pub fn is_pushing(&self) -> bool {
        self.spec.is_webhook() && self.is_active() && self.follower.is_leading()
    }

    pub fn wake(&self) {
        self.has_news.store(true, Relaxed);
        self.follower.refresh_soon();
        self.changed.notify_waiters();
    }

    /// Returns whether `wake` has been called since the last call of this method.
    pub fn take_news(&self) -> bool {
        self.has_news.swap(false, Relaxed)
    }

    /// Applies a read to `progress`. After a read of the resend list, `again_from` moves past the
    /// facts that were read, or becomes `None` at the end of the list.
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

    pub fn limits(&self) -> Limits {
        Limits { retry: self.spec.settings.retry, park_after: self.spec.park_after() }
    }

    /// Adds an attempt to the metrics and to the delivery log.
    pub fn record(&self, attempt: Attempt, took: Duration, blame: Option<Blame>) {
        let label = match blame {
            None if attempt.is_delayed => "delayed",
            None => "handled",
            Some(Blame::Receiver) => "away",
            Some(_) => "failed",
        };
        self.source.maker.is_failing.store(blame.is_some(), Relaxed);
        self.context.metrics.took(Stage::Deliver, took);
        self.context.metrics.attempted(&self.spec.name, label, attempt.seqs.len());
        self.context.attempts.record(self.id(), attempt);
    }

    /// Stores a fact as a dead letter. Call this before the fact is removed from the progress, so
    /// that a crash can repeat the fact but never lose it. A `quote` becomes the letter's error, and is
    /// not logged.
    pub async fn park(&self, id: FactId, parking: &Parking, quote: Option<&str>) -> Result<()> {
        if let Some(Some(content)) = self.source.contents(&[id]).await?.pop() {
            let body = self.source.maker.letter_body(&content).into();
            let mut letter = parking.letter(&self.spec.name, self.id(), body);
            letter.error = quote.map_or(letter.error, Into::into);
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

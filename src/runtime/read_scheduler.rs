//! Runs costly reads, such as searches, counts and the pages of readers that are catching up.
//!
//! The reads run on threads of their own, to which the operating system gives less time than to the
//! threads that ingest. Each stream lets a few reads run at once, and a long read is made of many
//! turns. A reader whose last turn was long waits longer for its next one, so a cheap question
//! passes slow ones, and the slow ones still finish.

use std::{collections::BTreeMap, io, num::NonZero, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::oneshot,
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

/// A read should give up its turn after about this long.
pub const TURN_TIME: Duration = Duration::from_millis(100);
/// A reader joins the queue as if it had arrived later, by this many times its last turn's length.
const DELAY_FACTOR: u32 = 10;
const MAX_DELAY: Duration = Duration::from_secs(5);
/// Even on one core several reads run at once, because a read spends time waiting for its store.
const MIN_TURNS: usize = 4;
/// With this `nice` value, a read thread gets about a tenth of the time that a busy thread gets.
#[cfg(target_os = "linux")]
const NICENESS: i32 = 10;

/// The threads on which all streams of a node run their costly reads.
pub struct ReadThreads {
    runtime: Option<Runtime>,
    handle: Handle,
    turns: usize,
}

impl ReadThreads {
    pub fn start() -> io::Result<Self> {
        let turns = std::thread::available_parallelism().map_or(1, NonZero::get).max(MIN_TURNS);
        let mut builder = Builder::new_multi_thread();
        // One thread more than the turns is free for a second stream while the first is busy.
        builder.worker_threads(turns + 1).thread_name("reads").enable_all();
        // Only on Linux does the call change the calling thread and not the whole process.
        #[cfg(target_os = "linux")]
        builder.on_thread_start(|| _ = rustix::process::setpriority_process(None, NICENESS));
        let runtime = builder.build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime), turns })
    }
}

/// A plain drop of a runtime would block, which Tokio forbids within a task.
impl Drop for ReadThreads {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// The turns of one stream. Streams do not share turns, because the reads of a stream whose store
/// is down would keep them.
pub struct ReadScheduler {
    threads: Arc<ReadThreads>,
    queue: Mutex<Queue>,
}

struct Queue {
    free_turns: usize,
    /// The first in the map goes next. The number tells apart readers that have the same instant.
    waiting: BTreeMap<(Instant, u64), oneshot::Sender<Permit>>,
    arrivals: u64,
}

/// Dropping a permit hands its turn to the next reader in the queue.
struct Permit(Arc<ReadScheduler>);

impl Drop for Permit {
    fn drop(&mut self) {
        let mut queue = self.0.queue.lock();
        while let Some((_, next)) = queue.waiting.pop_first() {
            if !next.is_closed() {
                drop(queue);
                // If that reader has just left, the permit is dropped again, and goes to another.
                let _ = next.send(Self(self.0.clone()));
                return;
            }
        }
        queue.free_turns += 1;
    }
}

impl ReadScheduler {
    pub fn new(threads: Arc<ReadThreads>) -> Arc<Self> {
        let queue = Queue { free_turns: threads.turns, waiting: BTreeMap::new(), arrivals: 0 };
        Arc::new(Self { threads, queue: Mutex::new(queue) })
    }

    pub fn client(self: &Arc<Self>) -> ReadClient {
        ReadClient { scheduler: self.clone(), last_turn: Arc::default() }
    }

    fn enqueue(self: &Arc<Self>, delay: Duration) -> oneshot::Receiver<Permit> {
        let ((sender, receiver), mut queue) = (oneshot::channel(), self.queue.lock());
        if queue.free_turns > 0 {
            queue.free_turns -= 1;
            let _ = sender.send(Permit(self.clone()));
        } else {
            queue.arrivals += 1;
            let place = (Instant::now() + delay, queue.arrivals);
            queue.waiting.insert(place, sender);
        }
        receiver
    }
}

/// One reader, such as a feed client or a question, as the scheduler knows it.
#[derive(Clone)]
pub struct ReadClient {
    scheduler: Arc<ReadScheduler>,
    last_turn: Arc<Mutex<Duration>>,
}

impl ReadClient {
    /// Starts `read` on the read threads, in one turn. Dropping the returned future stops the read.
    ///
    /// The read is a task of its own, so it ends its turn even if nobody polls the returned future.
    pub fn run<T, F>(&self, read: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        self.run_in_turns(|turn| async move {
            let _turn = turn;
            read.await
        })
    }

    /// Like [`Self::run`], for a long read, which calls [`Turn::yield_if_over`] between its steps.
    pub fn run_in_turns<T, F, R>(&self, read: R) -> impl Future<Output = T> + Send + use<T, F, R>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
        R: FnOnce(Turn) -> F + Send + 'static,
    {
        let mut turn = Turn { client: self.clone(), current: None };
        let in_turn = async move {
            turn.begin().await;
            read(turn).await
        };
        let task = self.scheduler.threads.handle.spawn(in_turn.in_current_span());
        let (task, scheduler) = (AbortOnDropHandle::new(task), self.scheduler.clone());
        async move {
            // While the threads live, only a panic can end the task without a result.
            let _keeps_the_threads = scheduler;
            task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
        }
    }
}

/// The right to read now.
pub struct Turn {
    client: ReadClient,
    current: Option<(Permit, Instant)>,
}

impl Turn {
    /// If the turn has lasted for [`TURN_TIME`], this ends it and waits for the next one.
    pub async fn yield_if_over(&mut self) {
        if self.current.as_ref().is_some_and(|(_, began)| began.elapsed() >= TURN_TIME) {
            self.end();
            self.begin().await;
        }
    }

    async fn begin(&mut self) {
        let delay = (*self.client.last_turn.lock() * DELAY_FACTOR).min(MAX_DELAY);
        let permit = self.client.scheduler.enqueue(delay).await;
        self.current = permit.ok().map(|permit| (permit, Instant::now()));
    }

    fn end(&mut self) {
        if let Some((_permit, began)) = self.current.take() {
            *self.client.last_turn.lock() = began.elapsed();
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.end();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_cheap_reader_passes_a_slow_one_unless_that_has_waited_long() {
        let scheduler = ReadScheduler::new(Arc::new(ReadThreads::start().unwrap()));
        let enqueue = |last_turn: Duration| scheduler.enqueue(last_turn * DELAY_FACTOR);
        let mut running: Vec<_> =
            (0..scheduler.threads.turns).map(|_| enqueue(Duration::ZERO)).collect();
        let (mut slow, gone) = (enqueue(TURN_TIME), enqueue(Duration::ZERO));
        let mut cheap = enqueue(Duration::ZERO);
        drop((gone, running.pop()));
        let cheap_turn = cheap.try_recv().unwrap();
        assert!(slow.try_recv().is_err());

        tokio::time::advance(2 * DELAY_FACTOR * TURN_TIME).await;
        let mut late = enqueue(Duration::ZERO);
        drop(cheap_turn);
        let slow_turn = slow.now_or_never().unwrap();
        assert!(late.try_recv().is_err());
        drop((slow_turn, late, running));
        assert_eq!(scheduler.queue.lock().free_turns, scheduler.threads.turns);
    }
}

//! Sends letters back to their own queues, with a fresh retry budget. A letter is only removed once
//! the broker has it, so a replay that dies halfway repeats some and loses none.

use std::{collections::BTreeMap, time::Duration};

use serde::Serialize;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;
use uuid::Uuid;

use super::DeadLetters;
use crate::{
    broker::{
        Destination, Message, Properties,
        topology::{DEAD_QUEUE, WORK_QUEUE},
    },
    event::pack,
    http::Problem,
    storage::{DeadLetter, LetterQuery, Order},
};

const PAGE: usize = 500;
/// A replay waits until the backlog is below this share of its limit, and below these bytes, so
/// that senders are neither refused because of it nor queued far behind it.
const BACKLOG_SHARE: f64 = 0.1;
const BACKLOG_BYTES: u64 = 4 << 20;
/// The same for the dead-letter queue, where each letter that fails again is its own message.
const DEAD_BACKLOG: u64 = 4 * PAGE as u64;
const ROOM_POLL: Duration = Duration::from_millis(20);
const ROOM_TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Default, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Replayed {
    pub replayed: usize,
    /// Letters that stay, since the queue or the subscriber that parked them is gone.
    #[serde(skip_serializing_if = "is_zero")]
    #[schema(required = false)]
    pub without_queue: usize,
    /// Letters that stay, since their subscriber no longer selects their facts.
    #[serde(skip_serializing_if = "is_zero")]
    #[schema(required = false)]
    pub outside_filter: usize,
}

/// What became of one letter.
#[derive(Clone, Copy, PartialEq)]
pub enum ReplayOutcome {
    Replayed,
    WithoutQueue,
    OutsideFilter,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl DeadLetters {
    /// Replays the letters that `query` selects.
    pub(super) async fn replay_all(
        &self,
        mut query: LetterQuery,
        stopping: &CancellationToken,
    ) -> Result<Replayed, Problem> {
        // A letter that fails again is parked under a later id, so it is not replayed twice.
        let Some(newest) =
            self.store.letters(&query, Order::NewestFirst, 1).await?.pop().map(|l| l.id)
        else {
            return Ok(Replayed::default());
        };
        query.before = Some(Uuid::from_u128(newest.as_u128().saturating_add(1)));
        let (mut done, mut has_added_work) = (Replayed::default(), false);
        loop {
            if has_added_work
                && stopping.run_until_cancelled(self.wait_for_room()).await != Some(true)
            {
                return Err(Problem::unavailable(format!(
                    "{} were replayed, and the pipeline has no room for more: repeat the request",
                    done.replayed
                )));
            }
            let _reading = self.reading.lock().await;
            let letters = self.store.letters(&query, Order::OldestFirst, PAGE).await?;
            let Some(last) = letters.last().map(|last| last.id) else { return Ok(done) };
            query.after = Some(last);
            has_added_work = letters.iter().any(|letter| letter.queue == WORK_QUEUE);
            self.replay(letters, &mut done).await?;
            if last == newest {
                return Ok(done);
            }
        }
    }

    async fn wait_for_room(&self) -> bool {
        let deadline = Instant::now() + ROOM_TIMEOUT;
        while Instant::now() < deadline {
            if let (Ok(backlog), Ok(dead)) =
                tokio::join!(self.broker.backlog(), self.broker.depth(DEAD_QUEUE))
                && self.backlog_limit.share(backlog) < BACKLOG_SHARE
                && backlog.bytes < BACKLOG_BYTES
                && dead.messages < DEAD_BACKLOG
            {
                return true;
            }
            sleep(ROOM_POLL).await;
        }
        false
    }

    /// Counts each letter in `done`.
    pub(super) async fn replay(
        &self,
        letters: Vec<DeadLetter>,
        done: &mut Replayed,
    ) -> Result<(), Problem> {
        let (to_queues, to_followers): (Vec<_>, Vec<_>) = letters.into_iter().partition(|letter| {
            letter.subscriber_id().is_none() && self.queues.contains(&letter.queue)
        });
        let mut ids: Vec<Uuid> = to_queues.iter().map(|letter| letter.id).collect();
        let mut by_queue = BTreeMap::<_, Vec<_>>::new();
        for letter in to_followers {
            by_queue.entry(letter.queue.clone()).or_default().push(letter);
        }
        for (queue, letters) in by_queue {
            for (letter, outcome) in
                letters.iter().zip(self.subscribers.replay(&queue, &letters).await?)
            {
                match outcome {
                    ReplayOutcome::Replayed => ids.push(letter.id),
                    ReplayOutcome::WithoutQueue => done.without_queue += 1,
                    ReplayOutcome::OutsideFilter => done.outside_filter += 1,
                }
            }
        }
        self.broker.publish(&messages(to_queues)).await?;
        done.replayed += ids.len();
        self.store.remove_letters(ids).await?;
        Ok(())
    }
}

/// Builds the messages for a replay. Events are packed as at ingestion, and keep their order.
fn messages(letters: Vec<DeadLetter>) -> Vec<Message> {
    let (mut messages, mut lines) = (Vec::new(), Vec::new());
    let end_pack = |lines: &mut Vec<u8>| {
        let body = Some(std::mem::take(lines)).filter(|lines| !lines.is_empty())?.into();
        Some(Message { body, ..Message::empty_pack() })
    };
    for letter in letters {
        if lines.len() + letter.body.len() > pack::TARGET_BYTES {
            messages.extend(end_pack(&mut lines));
        }
        if !as_line(&letter).is_some_and(|line| line.append_to(&mut lines)) {
            messages.extend(end_pack(&mut lines));
            messages.push(single_message(letter));
        }
    }
    messages.extend(end_pack(&mut lines));
    messages
}

fn as_line(letter: &DeadLetter) -> Option<pack::Line<'_>> {
    let header = |name| letter.headers.get(name).map(String::as_str);
    let is_one_event = letter.queue == WORK_QUEUE && !letter.is_pack();
    is_one_event.then(|| pack::Line {
        text: &letter.body,
        arrival: Properties::arrival(&letter.headers),
        fallback_id: header(Properties::EVENT_ID).and_then(|id| id.parse().ok()),
    })
}

fn single_message(DeadLetter { id, queue, mut headers, body, .. }: DeadLetter) -> Message {
    let content_type = headers.remove(DeadLetter::CONTENT_TYPE);
    let properties =
        Properties { content_type, message_id: Some(id.into()), retry_count: 0, headers };
    Message { destination: Destination::Queue(queue), properties, body }
}

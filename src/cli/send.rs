//! `throughline send`.

use std::{path::PathBuf, sync::Arc};

use indicatif::ProgressBar;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, mpsc},
};

use super::{
    Failure, Remote,
    client::{Client, ProblemBody, parse, refusal},
    input::{self, Item},
    output::{self, printable},
};
use crate::event::{Refusal, Violation};

const BATCH_EVENTS: usize = 1000;
const BATCH_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub(super) struct Send {
    /// Events as JSON lines, a JSON array or objects in a row; - for standard input
    file: PathBuf,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Deserialize)]
struct Receipt {
    accepted: usize,
    ids: Vec<Option<IgnoredAny>>,
    rejected: Vec<Rejection>,
}

#[derive(Deserialize)]
struct Rejection {
    index: usize,
    errors: Vec<Violation>,
}

impl Receipt {
    /// Includes the rejected events that the node's response had no room to list.
    fn into_rejections(mut self) -> Vec<Rejection> {
        let rejected = self.ids.iter().enumerate().filter(|(_, id)| id.is_none());
        let errors = vec![Violation::new("", "is rejected: see `throughline dead-letters list`")];
        let unexplained = rejected.skip(self.rejected.len());
        self.rejected
            .extend(unexplained.map(|(index, _)| Rejection { index, errors: errors.clone() }));
        self.rejected
    }
}

type Numbered = (usize, Box<RawValue>);

impl Send {
    pub async fn run(self) -> Result<(), Failure> {
        let (input, progress) = input::open(&self.file)?;
        let mut sender =
            Sender { client: self.remote.connect()?, progress, accepted: 0, rejected: 0 };
        let (read, mut items) = mpsc::channel(BATCH_EVENTS);
        let (runtime, read_ahead) = (Handle::current(), Arc::new(Semaphore::new(2 * BATCH_BYTES)));
        let reading = tokio::task::spawn_blocking(move || {
            input::each_record(input, |item| {
                let bytes = item.json.as_ref().map_or(0, |json| json.get().len()).min(BATCH_BYTES);
                let permit = runtime.block_on(read_ahead.clone().acquire_many_owned(bytes as u32));
                read.blocking_send((item, permit)).is_ok()
            })
        });

        // A batch is whatever has been read so far, so input from a slow pipe is sent promptly.
        while let Some(first) = items.recv().await {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            for (Item { line, json }, _permit) in
                [first].into_iter().chain(std::iter::from_fn(|| items.try_recv().ok()))
            {
                match json {
                    Ok(json) => {
                        bytes += json.get().len();
                        batch.push((line, json));
                    }
                    Err(cause) => sender.reject(line, &cause),
                }
                if batch.len() == BATCH_EVENTS || bytes >= BATCH_BYTES {
                    break;
                }
            }
            sender.send(&batch).await?;
        }

        sender.progress.finish_and_clear();
        output::line(format_args!("{} accepted, {} rejected", sender.accepted, sender.rejected))?;
        reading.await.map_err(Failure::new)??;
        if sender.rejected == 0 { Ok(()) } else { Err(Failure::new("some events were rejected")) }
    }
}

struct Sender {
    client: Client,
    progress: ProgressBar,
    accepted: usize,
    rejected: usize,
}

impl Sender {
    async fn send(&mut self, batch: &[Numbered]) -> Result<(), Failure> {
        let Some((first_line, _)) = batch.first() else { return Ok(()) };
        let stopped = |failure| {
            Failure::new(format!("{failure}. Everything before line {first_line} was sent"))
        };
        let body =
            format!("[{}]", batch.iter().map(|(_, json)| json.get()).collect::<Vec<_>>().join(","));
        let progress = &self.progress;
        let (status, body) = self
            .client
            .post_events(body, |why| progress.set_message(why.to_owned()))
            .await
            .map_err(stopped)?;
        let rejected = match status.as_u16() {
            200..300 => {
                let receipt: Receipt = parse(&body)?;
                self.accepted += receipt.accepted;
                receipt.into_rejections()
            }
            // The node's limits, or the key's rate, may be lower than our batch.
            413 | 429 if batch.len() > 1 => {
                let (front, back) = batch.split_at(batch.len() / 2);
                Box::pin(self.send(front)).await?;
                return Box::pin(self.send(back)).await;
            }
            413 | 422 => by_index(parse(&body)?, batch.len()),
            _ => return Err(stopped(refusal(status, &body))),
        };
        for Rejection { index, errors } in rejected {
            let line = batch.get(index).map_or(*first_line, |(line, _)| *line);
            self.reject(line, &Refusal::from(errors).to_string());
        }
        self.progress.set_message(format!("({} accepted)", self.accepted));
        Ok(())
    }

    fn reject(&mut self, line: usize, why: &str) {
        self.rejected += 1;
        self.progress.suspend(|| eprintln!("line {line}: {}", printable(why)));
    }
}

/// When a whole batch is refused, each pointer begins with its event's index.
fn by_index(problem: ProblemBody, events: usize) -> Vec<Rejection> {
    let mut rejected: Vec<_> =
        (0..events).map(|index| Rejection { index, errors: Vec::new() }).collect();
    for Violation { pointer, detail } in problem.errors {
        let index = pointer.split('/').nth(1).unwrap_or_default();
        if let Some(rejection) = index.parse().ok().and_then(|index: usize| rejected.get_mut(index))
        {
            rejection.errors.push(Violation::new(&pointer[index.len() + 1..], detail));
        }
    }
    for rejection in rejected.iter_mut().filter(|rejection| rejection.errors.is_empty()) {
        rejection.errors.push(Violation::new("", format!("is refused: {}", problem.detail)));
    }
    rejected
}

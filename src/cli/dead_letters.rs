//! `throughline dead-letters`.

use std::{ops::ControlFlow, time::Duration};

use reqwest::Method;
use serde::Deserialize;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::{
    Failure, Remote,
    client::{Client, fetch, parse},
    listing::each_page,
    output::{self, printable},
};
use crate::event::excerpt;

const PATH: &str = "dead-letters";

#[derive(clap::Args)]
pub(super) struct DeadLetters {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List them, newest first: as a table on a terminal, and as JSON lines in a pipe
    List(Choice),
    /// Send some back to their queues
    #[command(arg_required_else_help = true)]
    Replay(Selection),
    /// Remove some for good
    #[command(arg_required_else_help = true)]
    Discard(Selection),
}

#[derive(clap::Args)]
struct Selection {
    /// The letters' ids
    #[arg(conflicts_with_all = ["queue", "reason"], required_unless_present_any = ["queue", "reason"])]
    ids: Vec<Uuid>,
    #[command(flatten)]
    choice: Choice,
}

#[derive(clap::Args)]
struct Choice {
    /// Those that failed in this queue, such as events.work or subscriber.NAME
    #[arg(long)]
    queue: Option<String>,
    /// Those with this reason: invalid, id_conflict, retries_exhausted, skipped, damaged or defect
    #[arg(long)]
    reason: Option<String>,
}

impl Choice {
    fn query(self) -> Vec<(&'static str, String)> {
        let given = [("queue", self.queue), ("reason", self.reason)];
        given.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Letter {
    id: Uuid,
    parked_at: jiff::Timestamp,
    queue: String,
    reason: String,
    error: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Counted {
    #[serde(alias = "replayed", alias = "discarded")]
    count: usize,
    #[serde(default)]
    without_queue: usize,
    #[serde(default)]
    outside_filter: usize,
}

impl DeadLetters {
    pub async fn run(self) -> Result<(), Failure> {
        let remote = self.remote;
        match self.action {
            Action::List(choice) => list(&remote.connect()?, choice.query()).await,
            Action::Replay(some) => some.apply(remote, Method::POST, &["replay"], "replayed").await,
            Action::Discard(some) => some.apply(remote, Method::DELETE, &[], "discarded").await,
        }
    }
}

impl Selection {
    async fn apply(
        self,
        remote: Remote,
        method: Method,
        suffix: &[&str],
        done: &str,
    ) -> Result<(), Failure> {
        // The node responds only after processing every letter, which can take minutes.
        let client = remote.connect_with_timeout(Duration::from_hours(24))?;
        if self.ids.is_empty() {
            let request = client.request(method, &[&[PATH], suffix].concat(), &self.choice.query());
            let Counted { count, without_queue, outside_filter } = parse(&fetch(request).await?)?;
            if without_queue > 0 {
                eprintln!(
                    "Letters that stay because their queue or subscriber is gone: {without_queue}"
                );
            }
            if outside_filter > 0 {
                eprintln!(
                    "Letters that stay because their subscriber no longer selects them: {outside_filter}"
                );
            }
            return output::line(format_args!("{count} {done}"));
        }
        for id in self.ids.iter().map(Uuid::to_string) {
            let request = client.request(method.clone(), &[&[PATH, &id], suffix].concat(), &[]);
            fetch(request).await.map_err(|failure| Failure::new(format!("{id}: {failure}")))?;
            output::line(format_args!("{id} {done}"))?;
        }
        Ok(())
    }
}

async fn list(client: &Client, choice: Vec<(&str, String)>) -> Result<(), Failure> {
    let (is_readable, mut is_first_page) = (output::is_terminal(), true);
    let print_page = |letters: &[Box<RawValue>]| {
        if std::mem::take(&mut is_first_page) && is_readable && letters.is_empty() {
            output::line("No dead letters.")?;
        }
        for letter in letters {
            if !is_readable {
                output::line(letter)?;
                continue;
            }
            let Letter { id, parked_at, queue, reason, error } = parse(letter.get().as_bytes())?;
            let row = format!(
                "{id}  {parked_at:.0}  {queue:<24}  {reason:<17}  {}",
                excerpt(&error, 100)
            );
            output::line(printable(&row))?;
        }
        Ok(ControlFlow::Continue(()))
    };
    each_page(client, &[PATH], choice, "before", print_page).await
}

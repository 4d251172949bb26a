//! `throughline tail`.

use std::time::Duration;

use futures_util::StreamExt;
use reqwest::{Method, Response};
use serde::Deserialize;
use serde_json::value::RawValue;
use sse_stream::{Sse, SseByteStream};

use super::{
    Failure, Remote,
    client::{parse, refusal},
    filter::FilterArgs,
    output::{self, printable},
};
use crate::event::{Classification, Entry, excerpt};

/// The node sends a `stats` frame at least every few seconds.
const MAX_SILENCE: Duration = Duration::from_secs(15);
const RECONNECT_DELAY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub(super) struct Tail {
    /// Start after this seq; 0 for the whole log [default: from now on]
    #[arg(long, value_name = "SEQ")]
    after: Option<u64>,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Deserialize)]
struct Frame<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(borrow)]
    data: &'a RawValue,
}

impl Tail {
    pub async fn run(self) -> Result<(), Failure> {
        let client = self.remote.connect_with_timeout(MAX_SILENCE)?;
        let mut query: Vec<_> =
            self.after.map(|seq| ("after", seq.to_string())).into_iter().collect();
        for (name, values) in self.filter.conditions() {
            query.extend(values.into_iter().map(|value| (name, value)));
        }

        let (mut last_id, mut reached) = (String::new(), false);
        loop {
            match client
                .request(Method::GET, &["sse"], &query)
                .header("last-event-id", &last_id)
                .send()
                .await
            {
                Ok(response) if response.status().is_success() => {
                    follow(response, &mut last_id).await?;
                    eprintln!("throughline: the feed has ended; resuming");
                }
                Ok(response) if response.status().is_server_error() => {}
                Ok(response) => return Err(refusal(response.status(), &response.bytes().await?)),
                Err(error) if !reached => return Err(error.into()),
                Err(_) => {}
            }
            reached = true;
            tokio::time::sleep(RECONNECT_DELAY).await;
        }
    }
}

/// Prints frames until the stream ends. `last_id` advances only after its frame is printed.
async fn follow(response: Response, last_id: &mut String) -> Result<(), Failure> {
    let (mut events, readable) =
        (SseByteStream::new(response.bytes_stream()), output::is_terminal());
    while let Some(Ok(Sse { data, id, .. })) = events.next().await {
        if let Some(frame) = data {
            print(&frame, readable)?;
        }
        if let Some(id) = id {
            *last_id = id;
        }
    }
    Ok(())
}

fn print(frame: &str, readable: bool) -> Result<(), Failure> {
    let Frame { kind, data } = serde_json::from_str(frame).map_err(Failure::new)?;
    match kind {
        "event" if readable => output::line(describe(&parse(data.get().as_bytes())?)),
        "event" => output::line(data),
        "gap" => {
            eprintln!("throughline: a gap in the feed: {data}");
            Ok(())
        }
        _ => Ok(()),
    }
}

fn describe(entry: &Entry) -> String {
    let (raw, classification) = (&entry.raw, entry.processed.classification);
    let colour = match classification {
        _ if std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) => ["", ""],
        Classification::Normal => ["\x1b[2m", "\x1b[0m"],
        Classification::Warning => ["\x1b[33m", "\x1b[0m"],
        Classification::Critical => ["\x1b[1;31m", "\x1b[0m"],
    };
    format!(
        "{:>7}  {:.3}  {}{:<8}{}  {:<10}  {:<14}  {}",
        entry.seq(),
        raw.timestamp,
        colour[0],
        classification.as_str(),
        colour[1],
        printable(&raw.type_name),
        printable(&excerpt(&raw.source, 40)),
        printable(&excerpt(raw.payload.view().get(), 200)),
    )
}

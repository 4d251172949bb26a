//! `throughline tail`.

use std::time::Duration;

use futures_util::StreamExt;
use reqwest::{Method, Response};
use serde::Deserialize;
use serde_json::value::RawValue;
use sse_stream::{Sse, SseByteStream};

use super::{Failure, Remote, client::refusal, entries, filter::FilterArgs};

/// The node sends something at least every few seconds.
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
        let mut query = self.filter.into_query();
        query.extend(self.after.map(|seq| ("after", seq.to_string())));

        let (mut last_id, mut reached) = (String::new(), false);
        loop {
            match client
                .request(Method::GET, &["sse"], &query)
                .header("last-event-id", &last_id)
                .send()
                .await
            {
                Ok(response) if response.status().is_success() => {
                    if follow(response, &mut last_id).await? > 0 {
                        eprintln!("throughline: the feed has ended; resuming");
                    }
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

/// Prints frames until the stream ends, and returns how many there were. `last_id` advances only
/// after its frame is printed.
async fn follow(response: Response, last_id: &mut String) -> Result<u64, Failure> {
    let (mut events, mut frames) = (SseByteStream::new(response.bytes_stream()), 0);
    while let Some(Ok(Sse { data, id, .. })) = events.next().await {
        if let Some(frame) = data {
            print(&frame)?;
            frames += 1;
        }
        if let Some(id) = id {
            *last_id = id;
        }
    }
    Ok(frames)
}

fn print(frame: &str) -> Result<(), Failure> {
    let Frame { kind, data } = serde_json::from_str(frame).map_err(Failure::new)?;
    match kind {
        "event" => entries::print(data),
        "gap" => {
            eprintln!("throughline: a gap in the feed: {data}");
            Ok(())
        }
        _ => Ok(()),
    }
}

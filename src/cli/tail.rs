//! `throughline tail`.

use std::{ops::ControlFlow, time::Duration};

use futures_util::StreamExt;
use reqwest::{Method, Response};
use serde::Deserialize;
use serde_json::value::RawValue;
use sse_stream::{Sse, SseByteStream};

use super::{
    Failure, Remote,
    client::{Client, fetch, parse, refusal},
    entries,
    filter::FilterArgs,
    listing,
};

/// The node sends something at least every few seconds.
const MAX_SILENCE: Duration = Duration::from_secs(15);
const RECONNECT_DELAY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub(super) struct Tail {
    /// Start after this seq; 0 for the whole log [default: from now on]
    #[arg(long, value_name = "SEQ")]
    after: Option<u64>,
    /// Stop at the head of the log. Without --after, start at the oldest entry
    #[arg(long)]
    no_follow: bool,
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
        if self.no_follow {
            return print_to_head(&client, query, self.after.unwrap_or(0)).await;
        }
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

/// Prints the entries after `after` that the log has now, from its history.
async fn print_to_head(
    client: &Client,
    mut query: Vec<(&str, String)>,
    after: u64,
) -> Result<(), Failure> {
    #[derive(Deserialize)]
    struct Newest {
        data: Vec<Numbered>,
    }
    #[derive(Deserialize)]
    struct Numbered {
        seq: u64,
    }
    // The newest entry that the key may see bounds the listing, which a busy log would never end.
    let newest = client.request(Method::GET, &["events"], &[("limit", "1".into())]);
    let Newest { data } = parse(&fetch(newest).await?)?;
    query.extend(data.first().map(|newest| ("before", (newest.seq + 1).to_string())));
    query.extend([("after", after.to_string()), ("limit", "1000".into())]);
    let print_page = |page: &[Box<RawValue>]| {
        page.iter().try_for_each(|entry| entries::print(entry))?;
        Ok(ControlFlow::Continue(()))
    };
    listing::each_page(client, &["events"], query, "after", print_page).await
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

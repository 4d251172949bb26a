//! Entries, as commands page through them and print them.

use std::ops::ControlFlow;

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    Failure,
    client::{Client, fetch, parse},
    listing::cell,
    output::{self, printable},
};
use crate::event::{Classification, Entry, excerpt};

#[derive(Deserialize)]
struct Page {
    data: Vec<Box<RawValue>>,
    next: Option<Value>,
    gap: Option<Value>,
}

/// Visits each page of a route. `cursor` is the parameter that takes a page's `next`.
pub(super) async fn each_page(
    client: &Client,
    route: &str,
    mut query: Vec<(&str, String)>,
    cursor: &'static str,
    mut visit: impl FnMut(&[Box<RawValue>]) -> Result<ControlFlow<()>, Failure>,
) -> Result<(), Failure> {
    loop {
        let page: Page = parse(&fetch(client.request(Method::GET, &[route], &query)).await?)?;
        if let Some(gap) = page.gap.filter(|gap| gap["reason"] != "trimmed") {
            eprintln!("throughline: a gap in the log: {gap}");
        }
        let (ControlFlow::Continue(()), Some(next)) = (visit(&page.data)?, page.next) else {
            return Ok(());
        };
        query.retain(|(name, _)| *name != cursor);
        query.push((cursor, cell(&next)));
    }
}

/// Readable on a terminal, and as a JSON line in a pipe.
pub(super) fn print(entry: &RawValue) -> Result<(), Failure> {
    if output::is_terminal() {
        output::line(describe(&parse(entry.get().as_bytes())?))
    } else {
        output::line(entry)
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

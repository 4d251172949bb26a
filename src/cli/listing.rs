//! Prints answers: readable on a terminal, and as JSON in a pipe.

use std::ops::ControlFlow;

use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    Failure,
    client::{Client, fetch, parse},
    output::{self, printable},
};

#[derive(Deserialize)]
struct Page {
    data: Vec<Box<RawValue>>,
    next: Option<Value>,
    gap: Option<Value>,
}

/// Visits each page of a listing. `cursor` is the parameter that takes a page's `next`.
pub(super) async fn each_page(
    client: &Client,
    path: &[&str],
    mut query: Vec<(&str, String)>,
    cursor: &'static str,
    mut visit: impl FnMut(&[Box<RawValue>]) -> Result<ControlFlow<()>, Failure>,
) -> Result<(), Failure> {
    loop {
        let page: Page = parse(&fetch(client.request(Method::GET, path, &query)).await?)?;
        // What retention has taken is news only to a reader that has asked for it by a cursor.
        let is_news =
            |gap: &Value| gap["reason"] != "trimmed" || (cursor == "after" && gap["from"] != 1);
        if let Some(gap) = page.gap.filter(is_news) {
            eprintln!("throughline: a gap in the log: {gap}");
        }
        let (ControlFlow::Continue(()), Some(next)) = (visit(&page.data)?, page.next) else {
            return Ok(());
        };
        query.retain(|(name, _)| *name != cursor);
        query.push((cursor, cell(&next)));
    }
}

pub(super) async fn print(request: RequestBuilder) -> Result<(), Failure> {
    let answer: Value = parse(&fetch(request).await?)?;
    if output::is_terminal() {
        output::line(format_args!("{answer:#}"))
    } else {
        output::line(answer)
    }
}

/// Prints every item of a listing: as a `row` on a terminal, and as a JSON line in a pipe.
pub(super) async fn list(
    client: &Client,
    path: &[&str],
    query: Vec<(&str, String)>,
    cursor: &'static str,
    row: fn(&Value) -> String,
) -> Result<(), Failure> {
    let is_readable = output::is_terminal();
    let print_page = |items: &[Box<RawValue>]| {
        for item in items {
            if is_readable {
                output::line(printable(row(&parse(item.get().as_bytes())?).trim_end()))?;
            } else {
                output::line(item)?;
            }
        }
        Ok(ControlFlow::Continue(()))
    };
    each_page(client, path, query, cursor, print_page).await
}

pub(super) fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

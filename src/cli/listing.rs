//! Prints answers: readable on a terminal, and as JSON in a pipe.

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
    next: Option<String>,
}

pub(super) async fn print(request: RequestBuilder) -> Result<(), Failure> {
    let answer: Value = parse(&fetch(request).await?)?;
    if output::is_terminal() {
        output::line(format_args!("{answer:#}"))
    } else {
        output::line(answer)
    }
}

/// Goes through every page. `cursor` is the parameter that takes a page's `next`.
pub(super) async fn list(
    client: &Client,
    path: &[&str],
    choice: Vec<(&str, String)>,
    cursor: &str,
    row: fn(&Value) -> String,
) -> Result<(), Failure> {
    let (mut query, readable) = (choice.clone(), output::is_terminal());
    loop {
        let page: Page = parse(&fetch(client.request(Method::GET, path, &query)).await?)?;
        for item in page.data {
            if readable {
                output::line(printable(row(&parse(item.get().as_bytes())?).trim_end()))?;
            } else {
                output::line(item)?;
            }
        }
        let Some(next) = page.next else { return Ok(()) };
        query = [choice.as_slice(), &[(cursor, next)]].concat();
    }
}

pub(super) fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

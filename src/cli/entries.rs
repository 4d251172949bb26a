//! Entries, as commands page through them and print them.

use serde_json::value::RawValue;

use super::{
    Failure,
    client::parse,
    output::{self, printable},
};
use crate::event::{Classification, Entry, excerpt};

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

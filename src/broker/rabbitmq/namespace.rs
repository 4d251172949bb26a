//! Keeps the queues and exchanges of several streams apart on one vhost. Only this adapter sees it:
//! to everything else, each stream has the same names.

use lapin::types::ShortString;

use super::short;

/// The default is that of the stream `main`, whose names have no prefix.
#[derive(Clone, Default)]
pub(super) struct Namespace(String);

impl Namespace {
    pub fn of_stream(name: &str) -> Self {
        Self(format!("streams.{name}."))
    }

    /// The unnamed exchange is the same for all.
    pub fn text(&self, name: &str) -> String {
        if name.is_empty() { String::new() } else { [&self.0, name].concat() }
    }

    pub fn name(&self, name: &str) -> lapin::Result<ShortString> {
        short(&self.text(name))
    }

    /// The unnamed exchange takes a queue's name as its routing key.
    pub fn key(&self, exchange: &str, key: &str) -> String {
        if exchange.is_empty() { self.text(key) } else { key.into() }
    }

    pub fn strip<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(&self.0).unwrap_or(name)
    }
}

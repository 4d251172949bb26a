//! What commands print.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};

use super::Failure;

/// Prints a line. A closed pipe, as with `| head`, ends the command successfully.
pub(super) fn line(text: impl Display) -> Result<(), Failure> {
    writeln!(io::stdout(), "{text}").map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::silent_success(),
        _ => error.into(),
    })
}

pub(super) fn is_terminal() -> bool {
    io::stdout().is_terminal()
}

/// Escapes control characters, so that senders' text cannot inject terminal escape sequences.
pub(super) fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

pub(super) enum Unit {
    Bytes,
    Entries,
}

/// A progress bar that counts bytes or entries. It is drawn on standard error, if that is a
/// terminal.
pub(super) fn progress(length: Option<u64>, unit: Unit) -> ProgressBar {
    let template = match (unit, length) {
        (Unit::Bytes, None) => "{spinner} {bytes} {msg}",
        (Unit::Bytes, Some(_)) => "{bar:30} {bytes}/{total_bytes}, {eta} left {msg}",
        (Unit::Entries, _) => "{bar:30} {human_pos}/{human_len} entries, {eta} left",
    };
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    length.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style)
}

/// Shows how many entries are done: as a bar on a terminal, and otherwise as a line now and then.
pub(super) struct Meter {
    label: String,
    bar: ProgressBar,
    printed_at: parking_lot::Mutex<Instant>,
}

impl Meter {
    const LINE_INTERVAL: Duration = Duration::from_secs(2);

    pub fn new(label: &str) -> Self {
        let printed_at = Instant::now().into();
        Self { label: label.into(), bar: progress(Some(0), Unit::Entries), printed_at }
    }

    pub fn show(&self, done: u64, total: u64) {
        self.bar.set_length(total);
        self.bar.set_position(done);
        let mut printed_at = self.printed_at.lock();
        if self.bar.is_hidden() && printed_at.elapsed() >= Self::LINE_INTERVAL {
            eprintln!("{}: {done} of {total} entries.", self.label);
            *printed_at = Instant::now();
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

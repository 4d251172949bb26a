//! Streams users' files, using memory that does not grow with the file's size.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::ProgressBar;
use serde_json::value::RawValue;

use super::{Failure, output};
use crate::{
    event::json::SyntaxError,
    ingestion::split::{Source, Splitter},
};

const READ_BYTES: usize = 64 << 10;
/// Far larger than any node accepts.
const MAX_RECORD_BYTES: usize = 64 << 20;

/// Opens a file, or standard input for `-`, as UTF-8, with a progress bar for the bytes read.
pub(super) fn open(path: &Path) -> Result<(impl BufRead + Send + use<>, ProgressBar), Failure> {
    let unreadable = |error| Failure::new(format!("cannot read {}: {error}", path.display()));
    let (source, length): (Box<dyn Read + Send>, _) = if path == "-" {
        (Box::new(io::stdin()), None)
    } else {
        let file = File::open(path).map_err(unreadable)?;
        let length = Some(file.metadata().map_err(unreadable)?.len()).filter(|length| *length > 0);
        (Box::new(file), length)
    };
    let progress = output::progress(length, output::Unit::Bytes);
    let text = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(progress.wrap_read(source));
    Ok((BufReader::with_capacity(READ_BYTES, text), progress))
}

/// One record of a file and its line, or a syntax error and the line of that error.
pub(super) struct Item {
    pub line: usize,
    pub json: Result<Box<RawValue>, String>,
}

/// Calls `each` on every record of a file, until it returns false.
pub(super) fn each_record(
    input: impl Read,
    mut each: impl FnMut(Item) -> bool,
) -> Result<(), Failure> {
    let mut splitter = Splitter::new(Window { input, bytes: Vec::new(), held: 0..0, end: None }, 1);
    while let Some(piece) = splitter.next_piece() {
        let item = match piece.json() {
            Ok(json) => Item { line: piece.line, json: Ok(json.to_owned()) },
            Err(SyntaxError { cause, line }) => Item { line, json: Err(cause) },
        };
        if !each(item) {
            return Ok(());
        }
    }
    let (window, outcome) = splitter.finish();
    window.end.transpose()?;
    outcome.map_err(Failure::new)
}

/// The part of a file that is being split.
struct Window<R> {
    input: R,
    bytes: Vec<u8>,
    held: std::ops::Range<usize>,
    end: Option<io::Result<()>>,
}

impl<R: Read> Source for Window<R> {
    fn held(&self) -> &[u8] {
        &self.bytes[self.held.clone()]
    }

    fn read_more(&mut self) -> bool {
        if self.held.len() > MAX_RECORD_BYTES {
            let cause = format!(
                "a record is longer than {} MiB, so the rest was not read",
                MAX_RECORD_BYTES >> 20
            );
            self.end = Some(Err(io::Error::other(cause)));
        }
        if self.end.is_some() {
            return false;
        }
        if self.held.start > 0 {
            self.bytes.copy_within(self.held.clone(), 0);
            self.held = 0..self.held.len();
        }
        self.bytes.resize(self.bytes.len().max(self.held.end + READ_BYTES), 0);
        match self.input.read(&mut self.bytes[self.held.end..]) {
            Ok(0) => self.end = Some(Ok(())),
            Ok(length) => self.held.end += length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => self.end = Some(Err(error)),
        }
        self.end.is_none()
    }

    fn release(&mut self, bytes: usize) {
        self.held.start += bytes;
    }
}

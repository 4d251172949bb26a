//! Reads users' files in flat memory.

use std::{
    cell::Cell,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    marker::PhantomData,
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::ProgressBar;
use serde::Deserializer;
use serde_json::value::RawValue;

use super::{Failure, output};
use crate::{
    event::Refusal,
    ingestion::split::{self, Elements, Opening, Piece},
};

/// A file, or standard input for `-`, as UTF-8, with a bar that follows the reading.
pub(super) fn open(path: &Path) -> Result<(impl BufRead + Send + use<>, ProgressBar), Failure> {
    let unreadable = |error| Failure::new(format!("cannot read {}: {error}", path.display()));
    let (source, length): (Box<dyn Read + Send>, _) = if path == "-" {
        (Box::new(io::stdin()), None)
    } else {
        let file = File::open(path).map_err(unreadable)?;
        let length = Some(file.metadata().map_err(unreadable)?.len()).filter(|length| *length > 0);
        (Box::new(file), length)
    };
    let progress = output::progress(length, true);
    let text = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(progress.wrap_read(source));
    Ok((BufReader::with_capacity(1 << 16, text), progress))
}

/// One event of a file, or what stands in its place, with the line that it begins on.
pub(super) struct Item {
    pub line: usize,
    pub json: Result<Box<RawValue>, Refusal>,
}

/// Hands over the events of an array, of JSON lines, or of objects in a row, while `each` wants more.
pub(super) fn each_event(
    mut input: impl BufRead,
    mut each: impl FnMut(Item) -> bool,
) -> Result<(), Failure> {
    let mut number = 1;
    while let Some(first) = input.fill_buf()?.first().copied().filter(u8::is_ascii_whitespace) {
        number += usize::from(first == b'\n');
        input.consume(1);
    }
    if split::opens_an_array(&String::from_utf8_lossy(input.fill_buf()?)) {
        return each_element(input, number, each);
    }

    // A pretty-printed value is gathered until a line does not continue it.
    let (mut held, mut held_from, mut opening) = (String::new(), number, None::<Opening>);
    for (line, number) in input.split(b'\n').zip(number..) {
        let line = String::from_utf8(line?);
        let text = line.as_deref().ok();
        if !opening.zip(text).is_some_and(|(opening, line)| opening.is_continued_by(line)) {
            if !hand_over(&std::mem::take(&mut held), held_from, &mut each) {
                return Ok(());
            }
            (held_from, opening) = (number, text.and_then(Opening::of));
        }
        let wants_more = match line {
            Ok(line) if opening.is_none() => hand_over(&line, number, &mut each),
            Ok(line) => {
                held.extend([&line, "\n"]);
                true
            }
            Err(_) => each(Item {
                line: number,
                json: Err(Refusal::invalid("", "is not valid UTF-8 text")),
            }),
        };
        if !wants_more {
            return Ok(());
        }
    }
    hand_over(&held, held_from, &mut each);
    Ok(())
}

fn hand_over(text: &str, first_line: usize, each: &mut impl FnMut(Item) -> bool) -> bool {
    if text.trim().is_empty() {
        return true;
    }
    let (mut line, mut counted_to, mut told) = (first_line, 0, false);
    let shape = split::values(text, |piece| {
        let (piece, json) = match piece {
            Piece::Value(raw) => (raw.get(), Ok(raw.to_owned())),
            Piece::Broken(piece, error) => (piece, Err(error.into())),
        };
        let at = piece.as_ptr().addr() - text.as_ptr().addr();
        line += text[std::mem::replace(&mut counted_to, at)..at].matches('\n').count();
        told = true;
        each(Item { line, json }).then_some(()).ok_or(())
    });
    match shape {
        Ok(Err(cause)) if !told => {
            each(Item { line, json: Err(Refusal::invalid("", format!("is not JSON: {cause}"))) })
        }
        shape => shape.is_ok(),
    }
}

fn each_element(
    input: impl Read,
    first_line: usize,
    mut each: impl FnMut(Item) -> bool,
) -> Result<(), Failure> {
    let (line, wants_more) = (Cell::new(first_line), Cell::new(true));
    let mut json = serde_json::Deserializer::from_reader(LineCounter(input, &line));
    while wants_more.get() && json.end().is_err() {
        let element = |raw: Box<RawValue>| {
            let line = line.get() - raw.get().matches('\n').count();
            wants_more.set(each(Item { line, json: Ok(raw) }));
            wants_more.get()
        };
        if let Err(error) = json.deserialize_seq(Elements(element, PhantomData))
            && wants_more.get()
        {
            return Err(Failure::new(format!(
                "the array cannot be read past line {}: {error}",
                line.get()
            )));
        }
    }
    Ok(())
}

struct LineCounter<'a, R>(R, &'a Cell<usize>);

impl<R: Read> Read for LineCounter<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.update(|line| line + buffer[..length].iter().filter(|byte| **byte == b'\n').count());
        Ok(length)
    }
}

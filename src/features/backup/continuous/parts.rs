//! Cuts lines into parts, and uploads only the parts that the backup does not have yet.
//!
//! Whether a part ends after a line depends on that line's hash. So a line that is added or removed
//! changes only the part around it, and a checkpoint uploads little more than what has changed.

use std::{collections::HashMap, sync::Arc};

use xxhash_rust::xxh3::xxh3_64;

use super::{
    error::{BucketError, Result},
    format::{Lines, Object, PARTS, compress_aside},
    journal::Journal,
};
use crate::features::backup::{line::Line, sections::Sink};

const MIN_TEXT_BYTES: usize = 256 << 10;
/// A part has this much text on average, on top of the minimum.
const MEAN_EXTRA_BYTES: u64 = 512 << 10;
const MAX_TEXT_BYTES: usize = 4 << 20;

pub(super) struct PartWriter {
    journal: Arc<Journal>,
    /// The parts that are in the bucket already, by their size and checksum.
    uploaded: HashMap<(u64, Option<u64>), Object>,
    parts: Vec<Object>,
    text: Vec<u8>,
}

impl PartWriter {
    pub fn new(journal: Arc<Journal>, uploaded: &[Object]) -> Self {
        let uploaded = uploaded.iter().map(|part| ((part.bytes, part.checksum), part.clone()));
        Self { journal, uploaded: uploaded.collect(), parts: Vec::new(), text: Vec::new() }
    }

    pub async fn finish(self) -> Result<Lines> {
        Ok(Lines { parts: self.parts, rest: compress_aside(self.text).await?.into() })
    }

    async fn end_part(&mut self) -> Result<()> {
        let content = compress_aside(std::mem::take(&mut self.text)).await?;
        let part = Object::new(PARTS, "", &content);
        match self.uploaded.get(&(part.bytes, part.checksum)) {
            Some(same) => self.parts.push(same.clone()),
            None => {
                self.journal.upload(&part, content.into()).await?;
                self.parts.push(part);
            }
        }
        Ok(())
    }
}

impl Sink for PartWriter {
    type Error = BucketError;

    async fn put(&mut self, line: Line) -> Result<()> {
        let start = self.text.len();
        serde_json::to_writer(&mut self.text, &line).map_err(std::io::Error::from)?;
        self.text.push(b'\n');
        let (written, bytes) = (&self.text[start..], self.text.len());
        let is_boundary = xxh3_64(written) % MEAN_EXTRA_BYTES < written.len() as u64;
        if bytes >= MAX_TEXT_BYTES || (bytes >= MIN_TEXT_BYTES && is_boundary) {
            self.end_part().await?;
        }
        Ok(())
    }
}

//! Follows the log into the backup. Each entry is compressed once. It goes into the next commit, and
//! its frame is kept until the frames fill a file for `entries/`.

use std::{mem::take, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    error::Result,
    format::{EntryFile, compress_aside, lines_of, seq_of},
    journal::Journal,
};
use crate::{
    event::Seq,
    storage::log::{LogRead, Tail},
};

/// `entries/` is promised to be at most five minutes behind, however long a checkpoint takes.
const MAX_UNFILED_TIME: Duration = Duration::from_mins(4);
const FRAME_TEXT_BYTES: usize = 1 << 20;
/// Text that compresses better than this counts as if it did not, which bounds a file's text.
const MAX_RATIO: u64 = 16;

/// The size by which a file counts as full or as small.
pub(super) fn weight(bytes: u64, text_bytes: u64) -> u64 {
    bytes.max(text_bytes / MAX_RATIO)
}

#[must_use]
#[derive(PartialEq)]
pub(super) enum Followed {
    Whole,
    /// Retention has taken entries before they were copied. The copy has started again after them.
    Overtaken,
}

#[derive(Default)]
pub(super) struct LogCopy {
    pub files: Vec<EntryFile>,
    /// The seq of the last entry that has been read.
    pub cursor: Seq,
    file_bytes: u64,
    /// The frames have the entries after this seq.
    filed_through: Seq,
    /// When the oldest entry was read that no file has yet.
    unfiled_since: Option<Instant>,
    frames: Vec<u8>,
    frames_text_bytes: u64,
    /// The entries that follow the frames.
    text: Vec<u8>,
    committed_files: usize,
    committed_frame_bytes: usize,
}

impl LogCopy {
    pub fn starting_after(cursor: Seq, file_bytes: u64) -> Self {
        Self { cursor, filed_through: cursor, file_bytes, ..Self::default() }
    }

    /// Goes on from the files and the frames that earlier commits have, up to `head`. Those entries
    /// are not read from the store again, which may have trimmed or lost them since.
    pub fn resume(
        files: Vec<EntryFile>,
        frames: Vec<u8>,
        head: Seq,
        file_bytes: u64,
    ) -> Result<Self> {
        let (mut first, mut frames_text_bytes) = (None, 0);
        for line in lines_of(&frames)? {
            let line = line?;
            first = first.or_else(|| seq_of(&line));
            frames_text_bytes += line.len() as u64 + 1;
        }
        let before_frames = first.map_or(head, |first| first - 1);
        Ok(Self {
            filed_through: files.last().map_or(before_frames, |file| file.last),
            committed_files: files.len(),
            committed_frame_bytes: frames.len(),
            files,
            frames,
            frames_text_bytes,
            ..Self::starting_after(head, file_bytes)
        })
    }

    /// Reads the log up to `head` or further, and uploads each file that this fills.
    pub async fn follow(&mut self, tail: &Tail, journal: &Journal, head: Seq) -> Result<Followed> {
        let mut followed = Followed::Whole;
        while self.cursor < head {
            match tail.next_json(self.cursor, usize::MAX).await? {
                LogRead::Entries { entries, through } => {
                    for entry in entries {
                        self.text.extend_from_slice(entry.text.as_bytes());
                        self.text.push(b'\n');
                    }
                    self.cursor = through;
                    self.unfiled_since.get_or_insert_with(Instant::now);
                }
                LogRead::Damaged(through) => self.cursor = through,
                LogRead::Trimmed(cursor) => {
                    *self = Self::starting_after(cursor, self.file_bytes);
                    followed = Followed::Overtaken;
                }
            }
            if self.text.len() as u64 >= self.file_bytes.min(FRAME_TEXT_BYTES as u64) {
                self.end_frame().await?;
            }
            if weight(self.frames.len() as u64, self.frames_text_bytes) >= self.file_bytes {
                self.end_file(journal).await?;
            }
        }
        Ok(followed)
    }

    pub fn is_file_overdue(&self) -> bool {
        self.unfiled_since.is_some_and(|since| since.elapsed() >= MAX_UNFILED_TIME)
    }

    /// Uploads the entries that no file has yet.
    pub async fn end_file(&mut self, journal: &Journal) -> Result<()> {
        self.unfiled_since = None;
        self.end_frame().await?;
        if !self.frames.is_empty() {
            let (content, text_bytes) = (take(&mut self.frames), take(&mut self.frames_text_bytes));
            let file = EntryFile::new(self.filed_through + 1, self.cursor, text_bytes, &content);
            journal.upload(&file.object, content.into()).await?;
            self.files.push(file);
            (self.filed_through, self.committed_frame_bytes) = (self.cursor, 0);
        }
        Ok(())
    }

    async fn end_frame(&mut self) -> Result<()> {
        self.frames_text_bytes += self.text.len() as u64;
        self.frames.extend(compress_aside(take(&mut self.text)).await?);
        Ok(())
    }

    /// Replaces the first `count` files, and has the next commit list everything again.
    pub fn replace_files(&mut self, count: usize, files: Vec<EntryFile>) {
        self.files.splice(..count, files);
        (self.committed_files, self.committed_frame_bytes) = (0, 0);
    }

    /// Returns the files and the frames that no commit has yet.
    pub async fn take_uncommitted(&mut self) -> Result<(Vec<EntryFile>, Bytes)> {
        self.end_frame().await?;
        let files = self.files[self.committed_files..].to_vec();
        let frames = Bytes::copy_from_slice(&self.frames[self.committed_frame_bytes..]);
        (self.committed_files, self.committed_frame_bytes) = (self.files.len(), self.frames.len());
        Ok((files, frames))
    }
}

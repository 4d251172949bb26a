//! Reads the lines of a backup. Objects are fetched and parsed ahead of the reader.

use std::{io, time::Duration};

use backon::{ConstantBuilder, Retryable};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Bucket, Manifest,
    error::{BucketError, Result},
    format::{Commit, Object, lines_of},
};
use crate::{event::Entry, features::backup::line::Line};

const CONCURRENT_DOWNLOADS: usize = 4;
const BATCH_BYTES: usize = 1 << 20;
const BATCHES_AHEAD: usize = 2;
/// A short outage must not cost a long restore all of its work.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const MAX_RETRIES: usize = 30;

/// Compressed lines, in an object of their own or within a commit.
pub(super) enum Piece {
    Object(Object),
    InCommit(u64, Bytes),
}

#[derive(Clone, Copy)]
pub(super) enum Content {
    Entries,
    Lines,
}

/// Each line comes with the length of its text.
type Batch = Vec<(Line, usize)>;

impl Manifest {
    /// Returns all that the backup has, in the order in which it is restored.
    pub(super) fn pieces(&self) -> Vec<(Content, Piece)> {
        let files = self.files.iter().map(|file| Piece::Object(file.object.clone()));
        let newest = self
            .newest_entries
            .iter()
            .map(|(number, frames)| Piece::InCommit(*number, frames.clone()));
        let mut pieces: Vec<_> =
            files.chain(newest).map(|piece| (Content::Entries, piece)).collect();
        for (number, lines) in &self.lines {
            let parts = lines.parts.iter().cloned().map(Piece::Object);
            let rest = Piece::InCommit(*number, lines.rest.clone());
            pieces.extend(parts.chain([rest]).map(|piece| (Content::Lines, piece)));
        }
        pieces
    }

    /// Whether `error` is about one of this backup's objects. An object that a living owner has
    /// replaced and deleted since an earlier manifest is not among them.
    pub(super) fn is_damaged_by(&self, error: &BucketError) -> bool {
        let BucketError::Damaged { object, .. } = error else { return false };
        self.pieces().iter().any(|(_, piece)| object.ends_with(&piece.name()))
    }
}

impl Piece {
    fn name(&self) -> String {
        match self {
            Self::Object(object) => object.name.clone(),
            Self::InCommit(number, _) => Commit::name(*number),
        }
    }
}

/// Reads the pieces in order. A damaged piece gives an error, and the stream then goes on.
pub(super) fn read_pieces(
    bucket: &Bucket,
    pieces: Vec<(Content, Piece)>,
) -> impl Stream<Item = Result<Batch>> + use<> {
    let (batches, mut receiver) = mpsc::channel(BATCHES_AHEAD);
    let bucket = bucket.clone();
    let reader = AbortOnDropHandle::new(tokio::spawn(async move {
        let download = |(content, piece)| {
            AbortOnDropHandle::new(tokio::spawn(fetch(bucket.clone(), content, piece)))
        };
        let mut downloads = stream::iter(pieces).map(download).buffered(CONCURRENT_DOWNLOADS);
        while let Some(downloaded) = downloads.next().await {
            let parsed = async {
                let ((content, name, frames), batches) = (downloaded??, batches.clone());
                let parsed = tokio::task::spawn_blocking(move || parse(content, &frames, &batches));
                parsed
                    .await?
                    .map_err(|error| bucket.damaged(&name, format!("cannot be read: {error}")))
            };
            if let Err(error) = parsed.await {
                let _ = batches.send(Err(error)).await;
            }
        }
    }));
    stream::poll_fn(move |context| {
        let _while_polled = &reader;
        receiver.poll_recv(context)
    })
}

async fn fetch(bucket: Bucket, content: Content, piece: Piece) -> Result<(Content, String, Bytes)> {
    let frames = match &piece {
        Piece::Object(object) => {
            let pauses = ConstantBuilder::new().with_delay(RETRY_PAUSE).with_max_times(MAX_RETRIES);
            let is_outage = |error: &BucketError| matches!(error, BucketError::Unreachable(_));
            (|| object.read(&bucket)).retry(pauses).when(is_outage).await?
        }
        Piece::InCommit(_, frames) => frames.clone(),
    };
    Ok((content, piece.name(), frames))
}

fn parse(content: Content, frames: &[u8], batches: &mpsc::Sender<Result<Batch>>) -> io::Result<()> {
    let send = |batch| batches.blocking_send(Ok(batch)).map_err(|_| io::ErrorKind::BrokenPipe);
    let (mut batch, mut batch_bytes) = (Batch::new(), 0);
    for text in lines_of(frames)? {
        let text = text?;
        let bytes = text.len();
        let line = match content {
            Content::Entries => Line::Entry(Entry::from_json(text)?),
            Content::Lines => serde_json::from_str(&text)?,
        };
        batch.push((line, bytes));
        batch_bytes += bytes;
        if batch_bytes > BATCH_BYTES {
            send(std::mem::take(&mut batch))?;
            batch_bytes = 0;
        }
    }
    Ok(send(batch)?)
}

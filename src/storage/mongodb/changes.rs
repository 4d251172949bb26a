//! The change stream, which notifies this node when another node has appended.
//!
//! It carries only the last seq of each commit. Entries are read from the collection by range,
//! which is several times cheaper, and is the same whether or not the stream missed something.

use std::{convert::Infallible, time::Duration};

use mongodb::{
    Collection,
    bson::{Document, RawDocumentBuf, doc},
    change_stream::{ChangeStream, event::ResumeToken},
    error::ErrorKind,
};

use super::{EVENTS, MongoStore, values::id_of};
use crate::{
    event::Seq,
    runtime::outage::exponential_backoff,
    storage::{Result, StoreError},
};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(30);

type Changes = ChangeStream<RawDocumentBuf>;

impl MongoStore {
    pub(super) async fn follow_changes(&self, on_commit: &(dyn Fn(Seq) + Send + Sync)) {
        let (mut token, mut pauses) = (None, exponential_backoff(FIRST_PAUSE, MAX_PAUSE));
        loop {
            let delivered = |seq| {
                pauses = exponential_backoff(FIRST_PAUSE, MAX_PAUSE);
                on_commit(seq);
            };
            let Err(error) = self.stream_changes(&mut token, delivered).await;
            let pause = pauses.next().unwrap_or(MAX_PAUSE);
            tracing::warn!(cause = error.to_string(), ?pause, "the change stream will be reopened");
            tokio::time::sleep(pause).await;
        }
    }

    async fn stream_changes(
        &self,
        token: &mut Option<ResumeToken>,
        mut delivered: impl FnMut(Seq),
    ) -> Result<Infallible> {
        let pipeline = vec![
            doc! { "$match": {
                "operationType": "insert",
                "fullDocument.committer": { "$exists": true, "$ne": self.node },
            } },
            doc! { "$project": { "documentKey": 1 } },
        ];
        let mut stream = self.run(open(self.collection(EVENTS), pipeline, token.clone())).await?;
        tracing::debug!(resumed = token.is_some(), "the change stream is open");
        loop {
            let change;
            (change, stream) =
                self.run(async move { Ok((stream.next_if_any().await, stream)) }).await?;
            match change {
                Ok(Some(change)) => delivered(id_of(change.get_document("documentKey")?)?),
                Ok(None) => {}
                Err(error) => {
                    token.take_if(|_| is_unresumable(&error));
                    return Err(error.into());
                }
            }
            *token = stream.resume_token().filter(|_| stream.is_alive());
            if !stream.is_alive() {
                return Err(StoreError::Unavailable("the change stream was invalidated".into()));
            }
        }
    }
}

async fn open(
    events: Collection<RawDocumentBuf>,
    pipeline: Vec<Document>,
    token: Option<ResumeToken>,
) -> Result<Changes> {
    let watch = || events.watch().pipeline(pipeline.clone()).max_await_time(Duration::from_secs(1));
    let stream = match watch().resume_after(token).await {
        Err(error) if is_unresumable(&error) => {
            let cause = error.kind.to_string();
            tracing::warn!(cause, "the change stream cannot resume, and goes on from the present");
            watch().await
        }
        opened => opened,
    };
    Ok(stream?.with_type())
}

/// Whether the server will never accept the resume token: it is invalid (260), cannot be found
/// (280), or has left the oplog (286).
fn is_unresumable(error: &mongodb::error::Error) -> bool {
    matches!(&*error.kind, ErrorKind::Command(failure) if matches!(failure.code, 260 | 280 | 286))
}

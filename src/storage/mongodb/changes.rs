//! The change stream, which tells this node that another has appended.
//!
//! It carries only the last seq of each commit. Entries are read from the collection by range,
//! which is several times cheaper, and is the same whether or not the stream missed something.

use std::time::Duration;

use mongodb::{
    Collection,
    bson::{Document, RawDocumentBuf, doc},
    change_stream::{ChangeStream, event::ResumeToken},
    error::ErrorKind,
};

use tokio::time::Instant;

use super::{MongoStore, id_of, log::EVENTS};
use crate::{
    event::Seq,
    outage::doubling,
    storage::{Result, StoreError},
};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The server looks through each of this node's own inserts for the stream, which costs it a tenth
/// more. So the stream rests while the node writes in bulk, and meets others' commits as clashes.
const BULK: usize = 1000;
const REST: Duration = Duration::from_secs(1);

type Changes = ChangeStream<RawDocumentBuf>;

impl MongoStore {
    pub(super) fn note_insert(&self, documents: usize) {
        if documents >= BULK {
            *self.busy_until.lock() = Instant::now() + REST;
        }
    }

    fn resting_until(&self) -> Option<Instant> {
        Some(*self.busy_until.lock()).filter(|until| *until > Instant::now())
    }

    pub(super) async fn follow_changes(&self, heard: &(dyn Fn(Seq) + Send + Sync)) {
        let (mut token, mut pauses) = (None, doubling(FIRST_PAUSE, LONGEST_PAUSE));
        loop {
            let delivered = |seq| {
                pauses = doubling(FIRST_PAUSE, LONGEST_PAUSE);
                heard(seq);
            };
            while let Some(until) = self.resting_until() {
                token = None;
                tokio::time::sleep_until(until).await;
            }
            let Err(error) = self.stream_changes(&mut token, delivered).await else { continue };
            let pause = pauses.next().unwrap_or(LONGEST_PAUSE);
            tracing::warn!(cause = error.to_string(), ?pause, "the change stream will be reopened");
            tokio::time::sleep(pause).await;
        }
    }

    async fn stream_changes(
        &self,
        token: &mut Option<ResumeToken>,
        mut delivered: impl FnMut(Seq),
    ) -> Result<()> {
        let pipeline = vec![
            doc! { "$match": {
                "operationType": "insert",
                "fullDocument.committer": { "$exists": true, "$ne": self.node },
            } },
            doc! { "$project": { "documentKey": 1 } },
        ];
        let mut stream = self.run(open(self.collection(EVENTS), pipeline, token.clone())).await?;
        tracing::debug!(resumed = token.is_some(), "the change stream is open");
        while self.resting_until().is_none() {
            let change;
            (change, stream) =
                self.run(async move { Ok((stream.next_if_any().await, stream)) }).await?;
            match change {
                Ok(Some(change)) => delivered(id_of(change.get_document("documentKey")?)?),
                Ok(None) => {}
                Err(error) => {
                    token.take_if(|_| is_refusal(&error));
                    return Err(error.into());
                }
            }
            *token = stream.resume_token().filter(|_| stream.is_alive());
            if !stream.is_alive() {
                return Err(StoreError::Unavailable("the change stream was invalidated".into()));
            }
        }
        Ok(())
    }
}

async fn open(
    events: Collection<RawDocumentBuf>,
    pipeline: Vec<Document>,
    token: Option<ResumeToken>,
) -> Result<Changes> {
    let watch = || events.watch().pipeline(pipeline.clone()).max_await_time(Duration::from_secs(1));
    let stream = match watch().resume_after(token).await {
        Err(error) if is_refusal(&error) => {
            let cause = error.kind.to_string();
            tracing::warn!(cause, "the change stream cannot resume, and goes on from the present");
            watch().await
        }
        opened => opened,
    };
    Ok(stream?.with_type())
}

/// Whether the server will never take the token: it is invalid (260), cannot be found (280), or
/// has left the oplog (286).
fn is_refusal(error: &mongodb::error::Error) -> bool {
    matches!(&*error.kind, ErrorKind::Command(failure) if matches!(failure.code, 260 | 280 | 286))
}

//! `GET /records/{kind}` and `GET /records/{kind}/{id}`.

use std::sync::Arc;

use actix_web::{
    HttpResponse,
    http::{Method, StatusCode},
};
use serde::Serialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{Observation, READ, params::LAST_SEQ};
use crate::{
    event::{Entry, Seq},
    http::{
        self, Answer, Param, Problem, Request, Route,
        records::{Preconditions, RecordView, etag, no_record, record_key, record_kind},
    },
    storage::{Order, PageLimit, Result, Select},
};

const AFTER: Param = Param::new("after", "string", "the last id that you have");

pub(super) fn routes(this: &Arc<Observation>) -> Vec<Route> {
    vec![
        Route::new((Method::GET, "/records/{kind}"), READ, this, list)
            .summary("List the records of a kind, by id")
            .paged()
            .params(&[AFTER, Param::LIMIT])
            .answers::<RecordPage<'_>>(200),
        Route::new((Method::GET, "/records/{kind}/{id}"), READ, this, one)
            .summary("A record's value")
            .paged()
            .answers::<RecordView<'_>>(200)
            .answers_with(304, &[]),
    ]
}

#[derive(Serialize, ToSchema)]
struct RecordPage<'a> {
    data: Vec<RecordView<'a>>,
    #[schema(required)]
    next: Option<&'a str>,
    /// The page shows the records as of this seq.
    #[schema(value_type = u64)]
    seq: Seq,
    log: Uuid,
}

async fn one(this: Arc<Observation>, request: Request) -> Answer {
    let (key, preconditions) = (record_key(&request, &this.catalog)?, Preconditions::of(&request)?);
    let entry = this.store.record(&key, LAST_SEQ).await?.ok_or_else(no_record)?;
    let change =
        entry.record_change().filter(|change| change.value.is_some()).ok_or_else(no_record)?;
    let seq = entry.seq();
    if !preconditions.if_match(Some(seq)) {
        return Err(Problem::new(
            StatusCode::PRECONDITION_FAILED,
            format!("the record is at seq {seq}"),
        ));
    }
    Ok(match preconditions.if_none_match(Some(seq)) {
        true => RecordView::new(&change, seq).response(),
        false => HttpResponse::NotModified().insert_header(etag(seq)).finish(),
    })
}

async fn list(this: Arc<Observation>, request: Request) -> Answer {
    let kind = record_kind(&request, &this.catalog)?;
    let (after, limit) = (request.query.get(AFTER)?.unwrap_or_default(), request.query.limit()?);
    // Two reads can see different moments, so the head comes first and bounds the rest.
    let seq = this.tail.fresh_head().await?;
    let (entries, more) = this.live_records(&kind, after, seq, limit).await?;
    let changes: Vec<_> =
        entries.iter().filter_map(|e| Some((e.record_change()?, e.seq()))).collect();
    http::ok(&RecordPage {
        data: changes.iter().map(|(change, seq)| RecordView::new(change, *seq)).collect(),
        next: changes.last().filter(|_| more).map(|(last, _)| last.key.id.as_str()),
        seq,
        log: this.tail.log(),
    })
}

impl Observation {
    /// A page of the newest entries that are not tombstones, and whether another follows.
    async fn live_records(
        &self,
        kind: &str,
        mut after: String,
        through: Seq,
        limit: usize,
    ) -> Result<(Vec<Entry>, bool)> {
        let (mut page, mut room) = (Vec::new(), PageLimit::new(limit));
        loop {
            let mut newest =
                self.store.record_versions(kind, &after, through, limit.max(200) + 1).await?;
            newest.dedup_by(|older, newer| older.0 == newer.0);
            let Some((last, _)) = newest.last() else { return Ok((page, false)) };
            after.clone_from(last);

            let mut rest: Vec<Seq> = newest.into_iter().map(|(_, seq)| seq).collect();
            let mut at_once = room.items_left() + 1;
            while !rest.is_empty() {
                let seqs = &rest[..rest.len().min(at_once.max(1))];
                let mut entries = self
                    .store
                    .read(Select::Seqs(seqs.into()), Order::OldestFirst, seqs.len())
                    .await?;
                // A read is by seq, so one that its size cut short may lack the first by id.
                if entries.len() < seqs.len()
                    && PageLimit::reached(seqs.len(), entries.iter().map(Entry::size))
                {
                    at_once = entries.len();
                    continue;
                }
                entries.sort_by_cached_key(|entry| seqs.iter().position(|seq| *seq == entry.seq()));
                rest.drain(..seqs.len());
                for entry in entries
                    .into_iter()
                    .filter(|e| e.record_change().is_some_and(|c| c.value.is_some()))
                {
                    if room.is_full() {
                        return Ok((page, true));
                    }
                    room.count(entry.size());
                    page.push(entry);
                }
            }
        }
    }
}

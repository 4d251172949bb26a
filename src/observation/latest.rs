//! `GET /latest`.

use std::{collections::BTreeMap, sync::Arc};

use actix_web::{get, web::Data};
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use super::{Observation, params::FilterParams};
use crate::{
    event::{Entry, Filter, MAX_SEQ, Seq},
    http::{self, Answer, Caller, Departure, PageSize, Problem, Query, TextCursor, scope},
    storage::{
        LogStore, PageLimit, StoreError,
        log::index::{Rows, Tally},
    },
};

/// Of the subjects that are held while the log is gone through.
const MAX_SUBJECT_BYTES: usize = 4 << 20;

/// The latest entry of each of the first subjects after a cursor.
#[derive(Clone)]
struct Latest {
    after: String,
    limit: usize,
    /// Of two with the same time, the later in the log wins.
    by_subject: HashMap<String, (Timestamp, Seq)>,
    subject_bytes: usize,
    /// This subject and all after it are left to a later page.
    cut_at: Option<String>,
}

impl Latest {
    fn offer(&mut self, subject: &str, found: (Timestamp, Seq)) {
        if let Some(latest) = self.by_subject.get_mut(subject) {
            *latest = found.max(*latest);
        } else if *subject > *self.after && self.cut_at.as_deref().is_none_or(|cut| subject < cut) {
            self.by_subject.insert(subject.into(), found);
            self.subject_bytes += subject.len();
            if self.by_subject.len() > 2 * self.limit || self.subject_bytes > MAX_SUBJECT_BYTES {
                self.cut_to_one_page();
            }
        }
    }

    /// Returns the seqs that are left, by subject.
    fn cut_to_one_page(&mut self) -> Vec<Seq> {
        let (mut page, mut seqs) = (PageLimit::new(self.limit), Vec::new());
        self.subject_bytes = 0;
        for (subject, found) in self.by_subject.drain().collect::<BTreeMap<_, _>>() {
            if page.is_full() {
                self.cut_at = Some(subject);
                break;
            }
            page.count(subject.len());
            self.subject_bytes += subject.len();
            self.by_subject.insert(subject, found);
            seqs.push(found.1);
        }
        seqs
    }
}

impl Tally for Latest {
    type Error = Problem;

    fn reads_content(&self) -> bool {
        false
    }

    fn add_entry(&mut self, entry: &Entry) -> Result<(), Problem> {
        if let Some(subject) = &entry.processed.subject {
            self.offer(subject, (entry.raw.timestamp, entry.seq()));
        }
        Ok(())
    }

    fn add_rows(&mut self, rows: &Rows<'_>) -> Result<(), Problem> {
        let mut latest = vec![None; rows.subjects.len()];
        for row in &rows.rows {
            latest[row.subject] = latest[row.subject].max(Some((row.time, row.seq)));
        }
        let found =
            rows.subjects.iter().zip(latest).filter_map(|(subject, found)| subject.zip(found));
        found.for_each(|(subject, found)| self.offer(subject, found));
        Ok(())
    }
}

#[derive(Serialize, ToSchema)]
struct LatestPage {
    data: Vec<Entry>,
    #[schema(required)]
    next: Option<String>,
}

impl Observation {
    async fn latest(
        self: &Arc<Self>,
        filter: Filter,
        after: String,
        limit: usize,
    ) -> Result<LatestPage, Problem> {
        let latest =
            Latest { after, limit, by_subject: HashMap::default(), subject_bytes: 0, cut_at: None };
        let (latest, _) = self.ask(filter, 1..=MAX_SEQ, latest).await?;
        let this = self.clone();
        let read = async move { this.read_latest(latest).await };
        self.readers.scheduler.client().run(read).await
    }

    async fn read_latest(&self, mut latest: Latest) -> Result<LatestPage, Problem> {
        let (seqs, limit) = (latest.cut_to_one_page(), latest.limit);
        let log: &dyn LogStore = &*self.store;
        let (mut data, mut page, mut rest, mut count) =
            (Vec::new(), PageLimit::new(limit), &seqs[..], limit);
        while !rest.is_empty() && !page.is_full() {
            let entries;
            (count, entries) = log.read_in_order(&rest[..rest.len().min(count)]).await?;
            let (wanted, found): (_, HashSet<_>) =
                (&rest[..count], entries.iter().map(Entry::seq).collect());
            if let Some(gone) = wanted.iter().filter(|seq| !found.contains(seq)).max() {
                return Err(if *gone <= self.trimmed().await? {
                    Problem::unavailable(
                        "retention has just removed a part of the answer; repeat the request",
                    )
                } else {
                    StoreError::Damaged(format!("the entry {gone}")).into()
                });
            }
            entries.iter().for_each(|entry| page.count(entry.size()));
            data.extend(entries);
            rest = &rest[count..];
        }
        let last = data.last().filter(|_| !rest.is_empty() || latest.cut_at.is_some());
        Ok(LatestPage {
            next: last.and_then(|last| last.processed.subject.as_deref()).map(Into::into),
            data,
        })
    }
}

/// Each subject's latest entry, by its own time
#[utoipa::path(
    tag = "events",
    security(("key" = ["read"])),
    params(TextCursor, PageSize, FilterParams),
    responses((status = 200, description = "A page, by subject", body = LatestPage)),
)]
#[get("/latest")]
pub(super) async fn list_latest(
    caller: Caller<scope::Read>,
    Query(TextCursor { after }): Query<TextCursor>,
    Query(PageSize { limit }): Query<PageSize>,
    Query(filter): Query<FilterParams>,
    departure: Departure,
    observation: Data<Observation>,
) -> Answer {
    http::ok(&departure.or(observation.latest(filter.compile(&caller)?, after, limit)).await?)
}

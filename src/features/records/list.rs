//! Lists the records of a kind.

use super::{Deletions, Records};
use crate::{
    event::{Entry, RECORD_TYPE, RecordKey, Seq},
    features::keys::Access,
    storage::{LogStore, PageLimit, Result, Versions},
};

impl Records {
    /// A page of the newest entries that are not tombstones, and whether another follows.
    pub(super) async fn live_records(
        &self,
        kind: &str,
        after: String,
        through: Seq,
        limit: usize,
        access: &Access,
    ) -> Result<(Vec<Entry>, bool)> {
        if !access.may_see_some(Some(RECORD_TYPE), Some(RecordKey::SOURCE)) {
            return Ok((Vec::new(), false));
        }
        let among =
            |versions| self.page_among(versions, kind, after.clone(), through, limit, access);
        let page = among(Versions::Unmarked).await?;
        if Deletions::are_marked_past(&*self.store, through).await? {
            return among(Versions::All).await;
        }
        Ok(page)
    }

    async fn page_among(
        &self,
        versions: Versions,
        kind: &str,
        mut after: String,
        through: Seq,
        limit: usize,
        access: &Access,
    ) -> Result<(Vec<Entry>, bool)> {
        let log: &dyn LogStore = &*self.store;
        let (mut page, mut page_limit) = (Vec::new(), PageLimit::new(limit));
        loop {
            let mut newest = self
                .store
                .record_versions(kind, &after, through, versions, limit.max(200) + 1)
                .await?;
            newest.dedup_by(|older, newer| older.0 == newer.0);
            let Some((last, _)) = newest.last() else { return Ok((page, false)) };
            after.clone_from(last);
            newest.retain(|(id, _)| access.may_see_subject(|| RecordKey::subject(kind, id)));

            let seqs: Vec<Seq> = newest.into_iter().map(|(_, seq)| seq).collect();
            let (mut rest, mut count) = (&seqs[..], page_limit.items_left() + 1);
            while !rest.is_empty() {
                let entries;
                (count, entries) = log.read_in_order(&rest[..rest.len().min(count)]).await?;
                rest = &rest[count..];
                for entry in entries
                    .into_iter()
                    .filter(|e| e.record_change().is_some_and(|c| c.value.is_some()))
                    .filter(|entry| access.may_see(entry))
                {
                    if page_limit.is_full() {
                        return Ok((page, true));
                    }
                    page_limit.count(entry.size());
                    page.push(entry);
                }
            }
        }
    }
}

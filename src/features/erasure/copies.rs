//! Removes the copies of erased entries: audit lines, facts that wait to be resent, and dead
//! letters. A copy may have outlived its entry, and a dead letter may never have had an entry, so
//! each copy is itself tested against the filter.

use std::collections::BTreeSet;

use uuid::Uuid;

use super::{
    Erasures,
    target::{PAGE_ENTRIES, Target, hash},
};
use crate::{
    broker::{Properties, topology::WORK_QUEUE},
    event::{
        Arrival, Entry, Filter,
        json::{self, Compact, JsonRef},
        pack,
    },
    features::{
        dead_letters::Reason,
        subscribers::{self, without_quote},
    },
    storage::{
        DeadLetter, LetterQuery, Order, Result,
        lists::{ALL_POSITIONS, ListKind},
        state,
    },
};

/// This depth exceeds any nesting that ingestion's limits allow. Deeper JSON is matched as text.
const MAX_DEPTH: usize = 120;

pub(super) struct Copies<'a> {
    pub erasures: &'a Erasures,
    pub target: &'a Target,
    pub erased_records: BTreeSet<u64>,
}

impl Copies<'_> {
    /// Removes the matching copies, and returns how many it has removed.
    pub async fn remove(&self) -> Result<usize> {
        Ok(self.remove_audit_lines().await?
            + self.remove_resent_facts().await?
            + self.remove_letters().await?)
    }

    fn matches(&self, entry: &Entry) -> bool {
        let is_erased_record = entry
            .record_change()
            .is_some_and(|change| self.erased_records.contains(&hash(&change.key)));
        self.target.covers(entry) && (is_erased_record || self.target.filter.matches(entry))
    }

    async fn is_of_erased(&self, entry: &Entry) -> Result<bool> {
        Ok(self.matches(entry)
            || (entry.raw.source != "erased" && self.erasures.is_erased(entry.seq()).await?))
    }

    /// Checks only the audit lines up to the retention mark. A line above the mark still has its
    /// entry in the log, and is removed when that entry is erased.
    async fn remove_audit_lines(&self) -> Result<usize> {
        let store = &self.erasures.store;
        let (mut range, mut removed) = (1..=state::trimmed_through(&**store).await?, 0);
        while !range.is_empty() {
            let lines = store.audit(range.clone(), Order::OldestFirst, PAGE_ENTRIES).await?;
            range =
                Order::OldestFirst.rest(&range, lines.last().map_or(*range.end(), |last| last.seq));
            let matching =
                lines.iter().filter(|line| self.matches(&Entry::of_fact(line.fact.view())));
            if let seqs @ [_, ..] = &*matching.map(|line| line.seq).collect::<Vec<_>>() {
                removed += seqs.len();
                store.remove_audit_lines(seqs.into()).await?;
            }
        }
        Ok(removed)
    }

    /// Removes the facts that wait to be sent to a subscriber once more.
    async fn remove_resent_facts(&self) -> Result<usize> {
        let (store, mut removed) = (&self.erasures.store, 0);
        for owner in store.list_owners(ListKind::Again).await? {
            let (list, mut range) = (ListKind::Again.of(owner), ALL_POSITIONS);
            while !range.is_empty() {
                let items =
                    store.items(list, range.clone(), Order::OldestFirst, PAGE_ENTRIES).await?;
                let last = items.last().map_or(*range.end(), |last| last.position);
                range = Order::OldestFirst.rest(&range, last);
                let mut positions = Vec::new();
                for item in &items {
                    if self.is_of_erased(&*subscribers::erasure::entry_of(item)?).await? {
                        positions.push(item.position);
                    }
                }
                removed += positions.len();
                if !positions.is_empty() {
                    store.remove_items(list, positions).await?;
                }
            }
        }
        Ok(removed)
    }

    async fn remove_letters(&self) -> Result<usize> {
        let (store, mut query, mut removed) = (&self.erasures.store, LetterQuery::default(), 0);
        loop {
            let letters = store.letters(&query, Order::OldestFirst, PAGE_ENTRIES).await?;
            let Some(last) = letters.last() else { return Ok(removed) };
            query.after = Some(last.id);
            let mut ids = Vec::new();
            for letter in &letters {
                let matches = if letter.is_pack() {
                    self.split_pack(letter).await?
                } else {
                    self.letter_matches(letter).await? || self.cut_quoting_error(letter).await?
                };
                ids.extend(matches.then_some(letter.id));
            }
            removed += ids.len();
            if !ids.is_empty() {
                store.remove_letters(ids).await?;
            }
        }
    }

    async fn letter_matches(&self, letter: &DeadLetter) -> Result<bool> {
        if let Some(fact) = parse(&letter.body).filter(|_| letter.queue != WORK_QUEUE) {
            return self.is_of_erased(&Entry::of_fact(fact.view())).await;
        }
        Ok(self.event_matches(&letter.body, &arrival_of(letter)))
    }

    /// Handles a dead letter that holds a whole message of many events. If any event matches, this
    /// stores the other events in a new letter and returns true, so that the caller removes the old
    /// letter.
    async fn split_pack(&self, letter: &DeadLetter) -> Result<bool> {
        let (mut others, mut has_match) = (Vec::new(), false);
        for line in pack::read(&letter.body, arrival_of(letter)) {
            if self.event_matches(line.text, &line.arrival) {
                has_match = true;
            } else if !line.append_to(&mut others) {
                others.extend([line.text, b"\n"].concat());
            }
        }
        if has_match && !others.is_empty() {
            self.add_successor(DeadLetter { body: others.into(), ..letter.clone() }).await?;
        }
        Ok(has_match)
    }

    /// The error of a skipped letter may quote a fact other than the letter's own. If the error has
    /// a quote, this stores a new letter without the quote and returns true, so that the caller
    /// removes the old letter.
    async fn cut_quoting_error(&self, letter: &DeadLetter) -> Result<bool> {
        let is_skipped = letter.reason == Reason::Skipped.as_str();
        let Some(error) = without_quote(&letter.error).filter(|_| is_skipped) else {
            return Ok(false);
        };
        self.add_successor(DeadLetter { error, ..letter.clone() }).await.map(|()| true)
    }

    /// Stores the changed letter under the old id with its last bit flipped. The new letter thus
    /// sorts next to the old letter, and a retry after a crash adds no second copy.
    async fn add_successor(&self, changed: DeadLetter) -> Result<()> {
        let id = Uuid::from_u128(changed.id.as_u128() ^ 1);
        self.erasures.store.add_letters(vec![DeadLetter { id, ..changed }]).await
    }

    /// Returns whether the erasure covers the event in `body`. The body may not be a valid event,
    /// so the filter's words (`q`) are searched for in the whole body, both as raw text and with
    /// its JSON escapes decoded.
    fn event_matches(&self, body: &[u8], arrival: &Arrival) -> bool {
        let (json, Erasures { catalog, classifier, .. }) = (parse(body), self.erasures);
        let json = json.as_ref().map_or(JsonRef::EMPTY_OBJECT, Compact::view);
        let mut entry = catalog.read_leniently(json, arrival);
        classifier.apply(&mut entry, |_, _| {});
        let mut texts = vec![String::from_utf8_lossy(body).into_owned()];
        json.each_scalar(|text| texts.push(text.into()));
        texts.extend(entry.processed.subject.as_deref().map(String::from));
        let mut rest: Filter = self.target.filter.clone();
        self.target.covers(&entry)
            && rest.words.take().is_none_or(|words| words.is_in(&texts))
            && rest.matches(&entry)
    }
}

fn arrival_of(letter: &DeadLetter) -> Arrival {
    let mut arrival = Properties::arrival(&letter.headers);
    arrival.at = arrival.at.min(letter.parked_at);
    arrival
}

fn parse(body: &[u8]) -> Option<Compact<'_>> {
    Compact::new(json::read(body).ok()?, MAX_DEPTH).ok()
}

//! Decides what a subscriber must read next, and applies the result of a read to its progress.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{Behind, DeliveryProgress, FactId, Lane, Outgoing, Owed};
use crate::{config::DeliveryOrder, event::Seq, features::subscribers::fact::Content};

/// Once this many facts are listed, no more are listed. So if this many facts are failing, they
/// hold up all later facts.
const MAX_LISTED: usize = 4096;
/// The limit on the total size of the facts that one subscriber keeps in memory.
const MAX_BYTES: usize = 4 << 20;
/// A lane that is not failing may list at least this many untried facts before it falls behind.
const MIN_LANE_FACTS: usize = 16;
const MIN_PAGE_FACTS: usize = 64;
const MAX_SUBJECT_BYTES: usize = 256;

/// Describes how much the caller could send, which decides how much is read.
#[derive(Clone, Copy)]
pub struct Demand {
    pub batch: usize,
    /// Whether the caller could start another request now.
    pub has_room: bool,
    /// Whether the caller will also send the facts that follow those on loan, so that they are
    /// worth reading now.
    pub reads_ahead: bool,
    /// The position at which to continue reading the resend list. It is `None` once the whole list
    /// has been read.
    pub again_from: Option<u64>,
}

#[derive(Clone, Debug)]
pub enum Read {
    /// Listed facts that are not in memory.
    Listed(Vec<FactId>),
    Again {
        from: u64,
        limit: usize,
        /// The resent facts that are already listed. Such a fact may be done by the time the read
        /// is applied, and must not be listed a second time.
        listed: Vec<FactId>,
    },
    /// The facts of a lane that is behind.
    Lane {
        lane: Lane,
        subject: Option<String>,
        after: Seq,
        through: Seq,
        limit: usize,
    },
    Forward {
        after: Seq,
        limit: usize,
    },
}

/// Every wanted fact from the start of a read up to `through`.
pub struct Page {
    pub facts: Vec<Content>,
    pub through: Seq,
}

pub enum Fetched {
    /// A prefix of the facts that were asked for. `None` is a fact that is gone or no longer
    /// wanted.
    Listed(Vec<(FactId, Option<Arc<Outgoing>>)>),
    Again {
        /// Each fact comes with its position in the resend list.
        facts: Vec<(u64, Content)>,
        listed: Vec<FactId>,
    },
    Lanes {
        /// The one lane whose facts the page has. With `None`, it has the facts of all lanes.
        only: Option<Lane>,
        after: Seq,
        page: Page,
    },
    Forward {
        after: Seq,
        page: Page,
    },
}

#[derive(Clone, Copy, Default)]
struct LaneCount {
    untried: usize,
    is_on_loan: bool,
    is_failing: bool,
}

pub(super) fn short_subject(subject: Option<&str>) -> Option<String> {
    subject.filter(|subject| subject.len() <= MAX_SUBJECT_BYTES).map(Into::into)
}

impl DeliveryProgress {
    /// The facts without a lane are counted under `None`.
    fn count_lanes(&self) -> HashMap<Option<Lane>, LaneCount> {
        let mut lanes = HashMap::<_, LaneCount>::default();
        for owed in self.owed.values() {
            let count = lanes.entry(owed.lane).or_default();
            count.untried += usize::from(owed.loan.is_none() && owed.failures.is_none());
            count.is_on_loan |= owed.lane.is_some() && owed.loan.is_some();
            count.is_failing |= owed.lane.is_some() && owed.failures.is_some();
        }
        lanes
    }

    fn bytes_in_memory(&self) -> usize {
        self.owed.values().filter_map(|owed| owed.fact.as_ref()).map(|fact| fact.json.len()).sum()
    }

    /// Returns the read that brings `ids` into memory. If `MAX_BYTES` is reached, the cached facts
    /// that are not on loan are dropped first. Returns `None` if the facts on loan take all the
    /// room.
    pub fn read_for(&mut self, ids: &[FactId]) -> Option<Read> {
        if self.bytes_in_memory() >= MAX_BYTES {
            let waiting = self.owed.values_mut().filter(|owed| owed.loan.is_none());
            waiting.for_each(|owed| owed.fact = None);
        }
        let missing = ids.iter().copied().filter(|id| !self.is_in_memory(*id));
        (self.bytes_in_memory() < MAX_BYTES).then(|| Read::Listed(missing.collect()))
    }

    /// Returns the read that lists more facts, if more are needed. No read goes further than
    /// necessary, so a subscriber whose receiver is down does no work.
    pub fn next_read(&self, demand: Demand) -> Option<Read> {
        if self.owed.len() >= MAX_LISTED {
            return None;
        }
        let (lanes, limit) = (self.count_lanes(), demand.batch.max(MIN_PAGE_FACTS));
        let again = self.owed.range(..FactId::of_seq(0));
        let untried_again =
            again.clone().filter(|(_, owed)| owed.loan.is_none() && owed.failures.is_none());
        if let Some(from) = demand.again_from.filter(|_| untried_again.count() < demand.batch) {
            return Some(Read::Again { from, limit, listed: again.map(|(id, _)| *id).collect() });
        }

        let untried: usize = lanes.values().map(|count| count.untried).sum();
        let free_lanes = lanes.values().filter(|count| !count.is_on_loan && !count.is_failing);
        let ready: usize = free_lanes.map(|count| count.untried).sum();
        let needs_refill = |(lane, _): &(&Lane, &Behind)| {
            let count = lanes.get(&Some(**lane)).copied().unwrap_or_default();
            let may_go = if count.is_on_loan {
                demand.reads_ahead
            } else {
                count.untried == 0 || ready < demand.batch
            };
            may_go && !count.is_failing && count.untried < demand.batch
        };
        if let Some((lane, behind)) =
            self.behind.iter().filter(needs_refill).min_by_key(|(_, behind)| behind.after)
        {
            let (subject, limit) = (behind.subject.clone(), demand.batch.max(MIN_LANE_FACTS));
            return Some(Read::Lane {
                lane: *lane,
                subject,
                after: behind.after,
                through: self.through,
                limit,
            });
        }

        let other_lanes_may_go = demand.has_room && self.order == DeliveryOrder::Subject;
        let needs_more =
            if other_lanes_may_go { ready < demand.batch } else { untried < demand.batch };
        needs_more.then_some(Read::Forward { after: self.through, limit })
    }

    /// Applies the result of a read. `make` brings a fact into memory, if there is room and the
    /// fact may be sent. A page that no longer continues from the current progress is dropped.
    pub fn apply(
        &mut self,
        fetched: Fetched,
        batch: usize,
        make: impl Fn(&Content) -> Option<Arc<Outgoing>>,
    ) {
        let mut bytes = self.bytes_in_memory();
        let mut owed = |lane, content: &Content| {
            let fact = if bytes < MAX_BYTES { make(content) } else { None };
            bytes += fact.as_ref().map_or(0, |fact| fact.json.len());
            Owed { lane, fact, is_notice: content.is_notice(), ..Owed::default() }
        };
        match fetched {
            Fetched::Listed(facts) => {
                for (id, fact) in facts {
                    match (self.owed.get_mut(&id), fact) {
                        (Some(listed), Some(fact)) => listed.fact = Some(fact),
                        _ => self.remove(id),
                    }
                }
            }
            Fetched::Again { facts, listed } => {
                for (position, content) in facts {
                    let (id, lane) = (FactId::again(position), self.lane(content.subject()));
                    if listed.binary_search(&id).is_err() {
                        self.owed
                            .insert(id, Owed { seq: Some(content.seq()), ..owed(lane, &content) });
                    }
                }
            }
            Fetched::Lanes { only, after, page } => self.refill(only, after, page, batch, owed),
            Fetched::Forward { after, page } if after == self.through => {
                self.extend(page, batch, owed)
            }
            Fetched::Forward { .. } => {}
        }
    }

    /// Lists the page's facts for each lane whose `Behind::after` lies within the page, until that
    /// lane is full. A lane that catches up with `self.through` is no longer behind.
    fn refill(
        &mut self,
        only: Option<Lane>,
        after: Seq,
        page: Page,
        batch: usize,
        mut owed: impl FnMut(Option<Lane>, &Content) -> Owed,
    ) {
        let mut counts = self.count_lanes();
        let is_in_page = |(lane, behind): &(&Lane, &Behind)| {
            only.is_none_or(|only| only == **lane) && (after..page.through).contains(&behind.after)
        };
        let mut open: HashSet<Lane> =
            self.behind.iter().filter(is_in_page).map(|(lane, _)| *lane).collect();
        for content in &page.facts {
            let Some(lane) = self.lane(content.subject()).filter(|lane| open.contains(lane)) else {
                continue;
            };
            let Some(behind) =
                self.behind.get_mut(&lane).filter(|behind| behind.after < content.seq())
            else {
                continue;
            };
            behind.subject = short_subject(content.subject());
            let count = counts.entry(Some(lane)).or_default();
            if count.is_failing
                || count.untried >= batch + MIN_LANE_FACTS
                || self.owed.len() >= MAX_LISTED
            {
                behind.after = content.seq() - 1;
                open.remove(&lane);
            } else {
                count.untried += 1;
                self.owed.insert(FactId::of_seq(content.seq()), owed(Some(lane), content));
            }
        }
        for lane in open {
            if page.through >= self.through {
                self.behind.remove(&lane);
            } else {
                self.behind.entry(lane).and_modify(|behind| behind.after = page.through);
            }
        }
    }

    fn extend(
        &mut self,
        page: Page,
        batch: usize,
        mut owed: impl FnMut(Option<Lane>, &Content) -> Owed,
    ) {
        let mut lanes = self.count_lanes();
        for content in &page.facts {
            let lane = self.lane(content.subject());
            if let Some(lane) = lane.filter(|_| self.order == DeliveryOrder::Subject) {
                let count = lanes.entry(Some(lane)).or_default();
                let room = match count {
                    LaneCount { is_failing: true, .. } => 0,
                    LaneCount { is_on_loan: true, .. } => MIN_LANE_FACTS,
                    _ => batch.max(MIN_LANE_FACTS),
                };
                if count.untried >= room || self.behind.contains_key(&lane) {
                    let behind = || Behind {
                        after: content.seq() - 1,
                        subject: short_subject(content.subject()),
                    };
                    self.behind.entry(lane).or_insert_with(behind);
                    continue;
                }
                count.untried += 1;
            }
            self.owed.insert(FactId::of_seq(content.seq()), owed(lane, content));
        }
        self.through = page.through;
    }
}

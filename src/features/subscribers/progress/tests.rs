use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use jiff::SignedDuration;
use serde_json::json;
use uuid::Uuid;

use super::*;
use crate::{
    config::RetryPolicy,
    features::subscribers::fact::{Content, FactMaker, ReadyFact},
    runtime::memory::MemoryBudget,
};

/// Models a subscriber on an in-memory log, which has one entry for each item of `subjects`.
struct Model {
    subjects: Vec<String>,
    progress: DeliveryProgress,
    maker: FactMaker,
    batch: usize,
    now: Timestamp,
    /// The resend list maps each position to a seq.
    again: BTreeMap<u64, Seq>,
    again_from: Option<u64>,
    has_news: bool,
    /// The result of the read in flight, which has not been applied yet.
    reading: Option<Fetched>,
}

impl Model {
    fn new(subjects: Vec<String>, order: DeliveryOrder, batch: usize) -> Self {
        let mut progress = DeliveryProgress::starting_after(0);
        progress.set_order(order);
        Self {
            subjects,
            progress,
            maker: FactMaker::new(Default::default(), MemoryBudget::default().facts()),
            batch,
            now: Timestamp::UNIX_EPOCH,
            again: BTreeMap::new(),
            again_from: None,
            has_news: false,
            reading: None,
        }
    }

    fn subject(&self, seq: Seq) -> &str {
        &self.subjects[seq as usize - 1]
    }

    fn content(&self, seq: Seq) -> Content {
        let fact = json!({ "log": Uuid::nil(), "seq": seq, "kind": "k", "id": "i", "occurredAt": self.now, "subject": self.subject(seq) });
        Content::Fact(ReadyFact::parse(fact.to_string().as_bytes()).unwrap())
    }

    fn page(&self, after: Seq, through: Seq, lane: Option<Lane>, limit: usize) -> Page {
        let in_lane = |seq: &Seq| lane.is_none_or(|lane| lane == lane_of(self.subject(*seq)));
        let seqs: Vec<_> = (after + 1..=through).filter(in_lane).take(limit).collect();
        let through = if seqs.len() == limit { seqs[limit - 1] } else { through };
        Page { facts: seqs.into_iter().map(|seq| self.content(seq)).collect(), through }
    }

    fn make(&self, content: &Content) -> Option<Arc<Outgoing>> {
        self.maker.try_make(content.clear_for(&Default::default(), &Default::default())?)
    }

    fn fetch(&self, read: Read) -> Fetched {
        match read {
            Read::Listed(ids) => {
                let seq =
                    |id: FactId| id.seq().or_else(|| self.again.get(&id.position()?).copied());
                let fact = |id| (id, seq(id).and_then(|seq| self.make(&self.content(seq))));
                Fetched::Listed(ids.into_iter().map(fact).collect())
            }
            Read::Lane { lane, after, through, limit, .. } => {
                // About half of the reads return the facts of all lanes, as a read below the
                // retention mark does.
                let only = after.is_multiple_of(2).then_some(lane);
                Fetched::Lanes { only, after, page: self.page(after, through, only, limit) }
            }
            Read::Forward { after, limit } => Fetched::Forward {
                after,
                page: self.page(after, self.subjects.len() as Seq, None, limit),
            },
            Read::Again { from, limit, listed } => {
                let items = self.again.range(from..).take(limit);
                let facts = items.map(|(position, seq)| (*position, self.content(*seq))).collect();
                Fetched::Again { facts, listed }
            }
        }
    }

    /// Like a webhook, the model has at most one read in flight.
    fn start_read(&mut self) {
        if self.reading.is_some() {
            return;
        }
        if std::mem::take(&mut self.has_news) {
            self.again_from = Some(0);
        }
        let demand = Demand {
            batch: self.batch,
            has_room: true,
            reads_ahead: true,
            again_from: self.again_from,
        };
        let ids = self.progress.next_batch(self.batch, Choice::Oldest, self.now);
        let read = match ids.first() {
            Some(first) if !self.progress.is_in_memory(*first) => self.progress.read_for(&ids),
            _ => self.progress.next_read(demand),
        };
        self.reading = read.map(|read| self.fetch(read));
    }

    fn finish_read(&mut self) {
        let Some(fetched) = self.reading.take() else { return };
        if let Fetched::Again { facts, .. } = &fetched {
            self.again_from = facts.last().map(|(position, _)| position + 1);
        }
        let mut progress = std::mem::take(&mut self.progress);
        progress.apply(fetched, self.batch, |content| self.make(content));
        self.progress = progress;
    }

    fn lend(&mut self) -> Option<(LoanId, Vec<Seq>)> {
        let ids = self.progress.next_batch(self.batch, Choice::Oldest, self.now);
        let batch = self.progress.lend(&ids)?;
        Some((batch.loan, batch.facts.iter().map(|fact| fact.seq).collect()))
    }

    /// Makes and applies the reads that are needed, and then lends the next batch.
    fn step(&mut self) -> Option<(LoanId, Vec<Seq>)> {
        for _ in 0..2 {
            self.start_read();
            self.finish_read();
        }
        self.lend()
    }

    fn finish(&mut self, loan: LoanId) {
        for position in self.progress.lent(loan).into_iter().filter_map(|(id, _)| id.position()) {
            self.again.remove(&position);
        }
        self.progress.finish(loan);
    }

    /// Returns whether the loan's fact is parked.
    fn fail(&mut self, loan: LoanId, blame: Blame) -> bool {
        let retry = RetryPolicy { max_retries: 3, initial_delay: Duration::from_secs(1) };
        let limits = Limits { retry: Some(retry), park_after: Duration::from_hours(24) };
        let parking = self.progress.fail(loan, &Failure::new(blame, "no"), limits, self.now);
        parking.inspect(|_| self.finish(loan)).is_some()
    }

    fn wait(&mut self, seconds: i64) {
        self.now += SignedDuration::from_secs(seconds);
    }

    fn restart(&mut self) {
        self.progress = serde_json::from_value(json!(self.progress)).unwrap();
        self.progress.cancel_loans();
        (self.reading, self.again_from) = (None, Some(0));
    }
}

#[test]
fn every_fact_and_every_resend_is_done_once_and_in_order_whatever_fails_or_is_late() {
    for seed in 0..120 {
        let mut random = fastrand::Rng::with_seed(seed);
        fastrand::seed(seed);
        let order = [
            DeliveryOrder::Subject,
            DeliveryOrder::Subject,
            DeliveryOrder::Log,
            DeliveryOrder::Any,
        ][seed as usize % 4];
        // A few subjects have most of the facts, so their lanes fall behind.
        let subjects = (0..250).map(|_| random.u32(1..).trailing_zeros().to_string()).collect();
        let mut model = Model::new(subjects, order, [1, 3, 40][seed as usize % 3]);
        let (mut loans, mut done) = (Vec::new(), Vec::new());
        // Each resend is a pair of its position in the resend list and its seq.
        let (mut resends, mut resent) = (Vec::new(), Vec::new());
        for _ in 0..100_000 {
            if model.progress.cursor() == 250
                && model.again.is_empty()
                && model.progress.owed.is_empty()
            {
                break;
            }
            match random.u8(..100) {
                0 => (model.restart(), loans.clear()).1,
                1..4 if resends.len() < 40 => {
                    resends.push((resends.len() as u64, random.u64(1..=250)));
                    model.again.extend(resends.last().copied());
                    model.has_news = true;
                }
                1..10 => model.wait(10),
                // Anything may happen between the start of a read and its end.
                10..25 => model.start_read(),
                25..35 => model.finish_read(),
                35..55 => loans.extend(model.lend()),
                _ if loans.is_empty() => {}
                outcome => {
                    let (loan, seqs) = loans.swap_remove(random.usize(..loans.len()));
                    let lent = model.progress.lent(loan);
                    assert_eq!(
                        Vec::from_iter(lent.iter().map(|(_, seq)| *seq)),
                        seqs,
                        "seed {seed}"
                    );
                    let blame = random
                        .choice([
                            Blame::Receiver,
                            Blame::Unclear,
                            Blame::Fact,
                            Blame::Nack,
                            Blame::AckTimeout,
                        ])
                        .unwrap();
                    let is_done = if outcome < 85 {
                        model.finish(loan);
                        true
                    } else {
                        let is_parked = model.fail(loan, blame);
                        assert!(!is_parked || seqs.len() == 1, "seed {seed}");
                        is_parked
                    };
                    for (id, seq) in lent.into_iter().filter(|_| is_done) {
                        match id.position() {
                            Some(position) => resent.push((position, seq)),
                            None => done.push(seq),
                        }
                    }
                    let mut owed = (1..=250)
                        .filter(|seq| model.progress.owes(*seq, Some(model.subject(*seq))));
                    assert_eq!(owed.clone().count() + done.len(), 250, "seed {seed}");
                    assert!(
                        owed.next().is_none_or(|first| first > model.progress.cursor()),
                        "seed {seed}"
                    );
                }
            }
        }

        let mut latest = HashMap::new();
        for seq in done.iter().filter(|_| order != DeliveryOrder::Any) {
            let lane = if order == DeliveryOrder::Log { "" } else { model.subject(*seq) };
            assert!(latest.insert(lane, seq) < Some(seq), "seed {seed}: {seq} is out of order");
        }
        done.sort_unstable();
        assert_eq!(done, Vec::from_iter(1..=250), "seed {seed}");
        resent.sort_unstable();
        assert!(!resends.is_empty() && resent == resends, "seed {seed}: {resent:?}");
    }
}

#[test]
fn a_stuck_subject_costs_one_listed_fact_and_holds_no_other_up() {
    let subjects = (0..6000).map(|n| if n % 10 == 9 { "free" } else { "stuck" }.into()).collect();
    let (mut model, mut delivered) = (Model::new(subjects, DeliveryOrder::Subject, 1), 0);
    for _ in 0..1000 {
        match model.step() {
            Some((loan, seqs)) if seqs == [1] => assert!(!model.fail(loan, Blame::Receiver)),
            Some((loan, _)) => (model.progress.finish(loan), delivered += 1).1,
            None => {}
        }
    }
    assert_eq!((delivered, model.progress.listed_count(), model.progress.cursor()), (600, 1, 0));
}

#[test]
fn an_outage_never_parks_and_an_unclear_answer_does_after_a_day() {
    let minutes_until_parked = |blame| {
        let mut model = Model::new(vec!["a".into()], DeliveryOrder::Log, 1);
        (0..3 * 24 * 60).find(|_| {
            model.restart();
            model.wait(60);
            let (loan, _) = model.step().unwrap();
            model.fail(loan, blame)
        })
    };
    let blames = [Blame::Receiver, Blame::Unclear, Blame::Fact, Blame::Invalid];
    assert_eq!(blames.map(minutes_until_parked), [None, Some(24 * 60), Some(3), Some(0)]);
}

#[test]
fn without_a_retry_setting_a_nacked_fact_is_tried_for_an_hour_at_uneven_intervals() {
    let mut model = Model::new(vec!["a".into()], DeliveryOrder::Log, 1);
    let limits = Limits { retry: None, park_after: Duration::from_hours(1) };
    let (nack, mut pauses) = (Failure::new(Blame::Nack, "no"), Vec::new());
    while let Some((loan, _)) = model.step()
        && model.progress.fail(loan, &nack, limits, model.now).is_none()
    {
        let next = model.progress.next_attempt_at().unwrap();
        pauses.push(next.duration_since(std::mem::replace(&mut model.now, next)));
    }
    assert!((3600..=3660).contains(&model.now.as_second()), "{}", model.now);
    assert!(pauses.iter().all(|pause| *pause <= SignedDuration::from_secs(60)));
    assert_ne!(pauses[20], pauses[21]);
}

#[test]
fn workers_that_answer_in_parts_finish_every_fact_once_and_never_out_of_order() {
    let limits = Limits { retry: None, park_after: Duration::MAX };
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        fastrand::seed(seed);
        let order =
            [DeliveryOrder::Subject, DeliveryOrder::Log, DeliveryOrder::Any][seed as usize % 3];
        let subjects = (0..150).map(|_| random.u32(1..).trailing_zeros().to_string()).collect();
        let mut model = Model::new(subjects, order, [4, 30][seed as usize % 2]);
        let (mut loans, mut acked, mut parked) = (Vec::new(), Vec::new(), Vec::new());
        let mut pulls = HashMap::<Seq, u32>::new();
        for _ in 0..100_000 {
            if model.progress.cursor() == 150 {
                break;
            }
            model.wait(random.i64(0..5));
            let now = model.now;
            if let Some((loan, seqs)) = random.bool().then(|| model.step()).flatten() {
                for seq in &seqs {
                    let count = pulls.entry(*seq).and_modify(|count| *count += 1).or_insert(1);
                    assert_eq!(model.progress.attempt(FactId::of_seq(*seq)), *count, "seed {seed}");
                }
                model.progress.pulled_at.insert(loan, now);
                loans.push((loan, seqs));
            }
            let progress = &mut model.progress;
            loans.retain(|(loan, _)| progress.pulled_at.contains_key(loan));
            let Some((loan, seqs)) = random.choice(&loans) else { continue };
            // Most answers name a few facts, which may have been answered before.
            let some =
                Vec::from_iter((0..random.usize(1..3)).map(|_| seqs[random.usize(..seqs.len())]));
            let named = (random.u8(..10) > 0).then_some(&*some);
            let answer = if random.u8(..4) > 0 { Answer::Ack } else { Answer::Nack };
            let Ok(Some(part)) = progress.split_off(*loan, answer, named) else { continue };
            let picked = progress.lent(part).into_iter().map(|(_, seq)| seq);
            match (answer, random.u8(..5)) {
                (Answer::Ack, _) => (acked.extend(picked), progress.finish(part)).1,
                (_, 0) => (parked.extend(picked), progress.finish(part)).1,
                (_, 1 | 2) => progress.delay(part, now + SignedDuration::from_secs(20)),
                _ => assert!(
                    progress.fail(part, &Failure::new(Blame::Nack, "no"), limits, now).is_none()
                ),
            }
            progress.note_answer(*loan, true, now);
            *progress = serde_json::from_value(json!(progress)).unwrap();
        }

        let mut latest = HashMap::new();
        for seq in acked.iter().filter(|_| order != DeliveryOrder::Any) {
            let lane = if order == DeliveryOrder::Log { "" } else { model.subject(*seq) };
            assert!(latest.insert(lane, seq) < Some(seq), "seed {seed}: {seq} is out of order");
        }
        let mut done = [acked, parked].concat();
        done.sort_unstable();
        assert_eq!(done, Vec::from_iter(1..=150), "seed {seed}");
    }
}

use std::{collections::HashMap, time::Duration};

use jiff::SignedDuration;
use serde_json::json;
use uuid::Uuid;

use super::*;
use crate::{
    config::RetryPolicy,
    subscribers::fact::{Content, FactMaker, ReadyFact},
};

/// A subscriber on a log in memory, whose entries have these subjects.
struct Model {
    subjects: Vec<String>,
    progress: Progress,
    maker: FactMaker,
    batch: usize,
    now: Timestamp,
}

impl Model {
    fn new(subjects: Vec<String>, order: DeliveryOrder, batch: usize) -> Self {
        let mut progress = Progress::starting_after(0);
        progress.set_order(order);
        Self {
            subjects,
            progress,
            maker: FactMaker::new(Uuid::nil(), Default::default()),
            batch,
            now: Timestamp::UNIX_EPOCH,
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

    fn read(&mut self, read: Read) {
        let fetched = match read {
            Read::Listed(ids) => {
                let fact = |id: FactId| (id, self.maker.try_make(&self.content(id.seq().unwrap())));
                Fetched::Listed(ids.into_iter().map(fact).collect())
            }
            Read::Lane { lane, after, through, limit, .. } => {
                Fetched::Lane { lane, after, page: self.page(after, through, Some(lane), limit) }
            }
            Read::Forward { after, limit } => Fetched::Forward {
                after,
                page: self.page(after, self.subjects.len() as Seq, None, limit),
            },
            Read::Again { .. } => unreachable!(),
        };
        self.progress.apply(fetched, self.batch, |content| self.maker.try_make(content));
    }

    /// Reads once if there is a need, and lends what may go.
    fn step(&mut self) -> Option<(LoanId, Vec<Seq>)> {
        let demand =
            Demand { batch: self.batch, has_room: true, reads_ahead: true, again_from: None };
        if let Some(read) = self.progress.next_read(demand) {
            self.read(read);
        }
        let ids = self.progress.next_batch(self.batch, Choice::Oldest, self.now);
        if let Some(read) = self.progress.read_for(&ids) {
            self.read(read);
        }
        let batch = self.progress.lend(&ids)?;
        Some((batch.loan, batch.facts.iter().map(|fact| fact.seq).collect()))
    }

    /// Returns whether the loan's fact is parked.
    fn fail(&mut self, loan: LoanId, blame: Blame) -> bool {
        let retry = RetryPolicy { max_retries: 3, initial_delay: Duration::from_secs(1) };
        let parking = self.progress.fail(loan, &Failure::new(blame, "no"), retry, self.now);
        parking.inspect(|_| self.progress.finish(loan)).is_some()
    }

    fn wait(&mut self, seconds: i64) {
        self.now += SignedDuration::from_secs(seconds);
    }

    fn restart(&mut self) {
        self.progress = serde_json::from_value(json!(self.progress)).unwrap();
        self.progress.cancel_loans();
    }
}

#[test]
fn every_fact_is_done_once_and_in_its_subjects_order_whatever_fails() {
    for seed in 0..120 {
        let mut random = fastrand::Rng::with_seed(seed);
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
        for _ in 0..50_000 {
            if model.progress.cursor() == 250 {
                break;
            }
            match random.u8(..100) {
                0 => (model.restart(), loans.clear()).1,
                1..10 => model.wait(10),
                10..55 => loans.extend(model.step()),
                _ if loans.is_empty() => {}
                outcome => {
                    let (loan, seqs) = loans.swap_remove(random.usize(..loans.len()));
                    let blame = random
                        .choice([
                            Blame::Receiver,
                            Blame::Unclear,
                            Blame::Fact,
                            Blame::Nack,
                            Blame::AckTimeout,
                        ])
                        .unwrap();
                    if outcome < 85 {
                        model.progress.finish(loan);
                        done.extend(seqs);
                    } else if model.fail(loan, blame) {
                        assert_eq!(seqs.len(), 1, "seed {seed}");
                        done.extend(seqs);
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

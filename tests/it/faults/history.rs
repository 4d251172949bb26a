//! What happened in a run, and whether the promise held.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde_json::json;

use super::workers::Delivered;

#[derive(Clone, Debug, Default)]
pub struct History {
    /// What was answered with 2xx: events' ids, and the names of record writes.
    pub accepted: Vec<String>,
    /// Those of them that were sent again so late that retention may have taken the first copy.
    pub resent_late: HashSet<String>,
    /// The ids of each sender's events, in the order in which it sent them. Empty where nodes compete.
    pub in_order: Vec<Vec<String>>,
    /// The seq and that name of each entry.
    pub log: Vec<(u64, String)>,
    /// The seqs that a feed client saw, or was told were trimmed, over all of its connections.
    pub feed: Vec<u64>,
    /// The seqs that each subscriber was given, repeats included.
    pub subscribers: BTreeMap<String, Vec<u64>>,
    /// The same, for those that keep order only within a subject.
    pub by_subject: BTreeMap<String, Vec<Delivered>>,
    pub dead_letters: usize,
    /// Each node's `totalProcessed`, and the sum of its totals by type.
    pub totals: Vec<(u64, u64)>,
}

impl History {
    /// Every way in which the promise was broken.
    pub fn breaches(&self) -> Vec<String> {
        let head = self.log.last().map_or(0, |(seq, _)| *seq);
        let mut breaches = Vec::new();
        let mut stored: HashMap<&str, usize> = HashMap::new();
        for (_, id) in &self.log {
            *stored.entry(id).or_default() += 1;
        }
        let missing = self.accepted.iter().filter(|id| !stored.contains_key(id.as_str()));
        breaches.extend(missing.map(|id| format!("{id} was accepted, and is not in the log")));
        let doubled =
            stored.iter().filter(|(id, count)| **count > 1 && !self.resent_late.contains(**id));
        breaches.extend(doubled.map(|(id, count)| format!("{id} is in the log {count} times")));

        let first_seqs: HashMap<_, _> = self.log.iter().rev().map(|(seq, id)| (id, seq)).collect();
        for sent in &self.in_order {
            let stored: Vec<_> =
                sent.iter().filter_map(|id| Some((id, first_seqs.get(id)?))).collect();
            let swapped = stored.windows(2).filter(|pair| pair[0].1 > pair[1].1);
            breaches
                .extend(swapped.map(|pair| format!("{} has overtaken {}", pair[1].0, pair[0].0)));
        }

        let mut whole = |who: &str, seqs: Vec<u64>| {
            let expected = (1..=head).map(Some).chain([None]);
            let mut pairs = expected.zip(seqs.into_iter().map(Some).chain([None]));
            let first_wrong = pairs.find(|(expected, found)| expected != found);
            breaches.extend(first_wrong.map(|(expected, found)| {
                format!("{who} has {} in place of {}", json!(found), json!(expected))
            }));
        };
        whole("the log", self.log.iter().map(|(seq, _)| *seq).collect());
        whole("the feed", self.feed.clone());
        for (name, seqs) in &self.subscribers {
            let mut seen = HashSet::new();
            whole(name, seqs.iter().copied().filter(|seq| seen.insert(*seq)).collect());
        }
        let mut overtaken = Vec::new();
        for (name, delivered) in &self.by_subject {
            let (mut seen, mut latest) = (BTreeSet::new(), HashMap::new());
            for (seq, subject) in delivered.iter().filter(|(seq, _)| seen.insert(*seq)) {
                let later = subject
                    .as_ref()
                    .and_then(|subject| latest.insert(subject, seq))
                    .filter(|last| *last > seq);
                overtaken.extend(later.map(|later| format!("{name} has {later} before {seq}")));
            }
            whole(name, seen.into_iter().collect());
        }
        breaches.append(&mut overtaken);

        if self.dead_letters > 0 {
            breaches.push(format!("{} messages were parked", self.dead_letters));
        }
        let inexact = self.totals.iter().filter(|totals| **totals != (head, head));
        breaches.extend(
            inexact.map(|totals| format!("a node's totals are {totals:?}, and the head is {head}")),
        );
        breaches
    }
}

#[test]
fn the_harness_can_fail() {
    let ids = || ["a", "b", "c"].map(String::from);
    let sound = History {
        accepted: ids().into(),
        resent_late: ["c".into()].into(),
        in_order: vec![ids().into()],
        log: (1..).zip(ids()).collect(),
        feed: vec![1, 2, 3],
        subscribers: [("hook".into(), vec![1, 2, 1, 2, 3])].into(),
        by_subject: [(
            "workers".into(),
            [(2, None), (1, Some("s".into())), (3, Some("s".into())), (1, Some("s".into()))].into(),
        )]
        .into(),
        dead_letters: 0,
        totals: vec![(3, 3)],
    };
    assert_eq!(sound.breaches(), [""; 0]);
    type Flaw = fn(&mut History);
    let flaws: [(Flaw, &str); 12] = [
        (|h| h.in_order[0].swap(0, 1), "a has overtaken b"),
        (|h| h.by_subject.values_mut().for_each(|seqs| seqs.swap(1, 2)), "workers has 3 before 1"),
        (
            |h| h.by_subject.values_mut().for_each(|seqs| drop(seqs.remove(0))),
            "workers has 3 in place of 2",
        ),
        (|h| h.accepted.push("d".into()), "d was accepted, and is not in the log"),
        (|h| (h.log[2].1, h.accepted) = ("a".into(), Vec::new()), "a is in the log 2 times"),
        (|h| (h.log.remove(1), h.accepted.clear()).1, "the log has 3 in place of 2"),
        (|h| h.feed = vec![1, 2, 2, 3], "the feed has 2 in place of 3"),
        (|h| h.feed = vec![1, 2], "the feed has null in place of 3"),
        (|h| h.feed.push(3), "the feed has 3 in place of null"),
        (
            |h| drop(h.subscribers.insert("hook".into(), vec![1, 3, 2, 3])),
            "hook has 3 in place of 2",
        ),
        (|h| h.dead_letters = 1, "1 messages were parked"),
        (|h| h.totals.push((3, 4)), "a node's totals are (3, 4), and the head is 3"),
    ];
    for (flaw, breach) in flaws {
        let mut history = sound.clone();
        flaw(&mut history);
        assert_eq!(history.breaches(), [breach]);
    }
}

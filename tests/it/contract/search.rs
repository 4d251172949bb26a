use std::sync::Arc;

use jiff::Timestamp;
use proptest::{collection::vec, option, prelude::*};
use serde_json::json;
use throughline::{
    event::{Classification, Entry, Filter},
    runtime::memory::MemoryBudget,
    storage::{Order, log::index::Index},
};
use tokio_util::task::AbortOnDropHandle;

use super::{draft, log::append, samples};
use crate::support::{events::*, site::Site, until};

crate::on_both_backends!(a_search_finds_what_a_scan_would);

fn second(second: i64) -> Timestamp {
    Timestamp::from_second(1_700_000_000 + second).unwrap()
}

/// Low numbers are common, and high ones rare.
fn names(prefix: &'static str) -> impl Strategy<Value = Vec<String>> {
    prop_oneof![3 => Just(Vec::new()), 1 => vec((0..14).prop_map(move |n| format!("{prefix}{n}")), 1..3)]
}

async fn a_search_finds_what_a_scan_would(site: Site) {
    let backend = site.backend().await;
    let index = Arc::new(Index::new(
        backend.store.clone(),
        backend.tail.clone(),
        MemoryBudget::default().unsaved_index(),
    ));
    let indexing = AbortOnDropHandle::new(tokio::spawn(index.clone().run()));
    let (mut random, mut all) = (fastrand::Rng::with_seed(1), Vec::<Entry>::new());
    let mut add = async |count: i64| {
        let events = (0..count).map(|n| {
            let [a, b, c, d] = [(); 4].map(|()| random.u32(1..).trailing_zeros());
            let event = match a {
                1 => event(
                    "pipeline",
                    json!({ "pipelineId": format!("u{c}"), "step": "s", "status": "failed" }),
                ),
                2 => event("app", json!({ "action": format!("t{d}") })),
                _ => with(event(&format!("t{a}"), json!({})), "subject", format!("u{c}")),
            };
            let at = if d == 6 { random.i64(0..1000) } else { (all.len() as i64 + n) / 10 };
            let at = second(at) + jiff::SignedDuration::from_millis(random.i64(0..1000));
            with(with(event, "source", format!("s{b}")), "timestamp", at.to_string())
        });
        let events: Vec<_> = events.collect();
        append(&backend, &events).await;
        all.extend(events.iter().map(|event| draft(event).entry));
    };
    // Two stored segments; after a restart, a full one and an open one that are not yet saved; and
    // entries that the index has not reached.
    add(9500).await;
    index.totals_through(9500).await;
    until("two segments", async || backend.store.last_segment().await.unwrap() == Some(1)).await;
    drop(indexing);
    add(4000).await;
    tokio::select! {
        ended = index.clone().run() => panic!("{ended:?}"),
        _ = index.totals_through(13_500) => {}
    }
    add(500).await;

    let time = || {
        option::weighted(
            0.3,
            (0..1000_i64).prop_map(|at| second(at) + jiff::SignedDuration::from_millis(500)),
        )
    };
    let classifications = vec(prop::sample::select(&Classification::ALL[..]), 0..2);
    let types = prop_oneof![4 => names("t"), 1 => prop::sample::select(&["t*", "t1*", "p*", "*"][..]).prop_map(|prefix| vec![prefix.into()])];
    let filters = (types, names("s"), names("u"), names("t"), classifications, time(), time())
        .prop_map(|(types, sources, subjects, tags, classifications, since, until)| Filter {
            types,
            sources,
            subjects,
            classifications,
            tags,
            since,
            until,
            condition: None,
            words: None,
            within: None,
        });
    let mut with_matches = 0;
    for (filter, first, last, newest_first, limit) in
        samples((filters, 1..7000_u64, 5000..15_000_u64, any::<bool>(), 1..60_usize), 250)
    {
        let order = if newest_first { Order::NewestFirst } else { Order::OldestFirst };
        let scanned = all
            .iter()
            .zip(1..)
            .filter(|(entry, seq)| (first..=last).contains(seq) && filter.matches(entry));
        let scanned = order.arrange(scanned.map(|(_, seq)| seq).collect());
        let found = index.search(&filter, first..=last, order, limit).await.unwrap();
        let seqs: Vec<_> = found.entries.iter().map(Entry::seq).collect();
        assert_eq!(
            (&seqs[..], found.more),
            (&scanned[..scanned.len().min(limit)], scanned.len() > limit),
            "{filter:?}"
        );
        with_matches += usize::from(!seqs.is_empty());
    }
    assert!(with_matches > 80);
}

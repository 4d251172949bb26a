use std::{collections::HashMap, sync::Arc};

use futures_util::future::join_all;
use mongodb::{
    IndexModel,
    bson::{Document, doc},
    options::IndexOptions,
};
use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::{Value, json};
use throughline::{
    app::Backend,
    runtime::memory::MemoryBudget,
    storage::{
        Clash, Inserted, LogStore, Order, Select,
        log::{
            Appender, Batch, LogRead,
            Outcome::{self, *},
            Tail,
        },
        state,
    },
};
use uuid::Uuid;

use super::{draft, samples};
use crate::inputs::json_text;
use crate::support::{
    events::*,
    site::{Kind, Site},
    until,
};

crate::on_both_backends!(
    a_duplicate_in_the_middle_of_a_batch_loses_nothing,
    a_large_batch_with_duplicates_keeps_its_order,
    a_repeat_is_equal_as_json_values_and_anything_else_conflicts,
    only_a_clash_on_the_id_counts_as_a_duplicate,
    an_insert_stops_at_a_seq_that_is_taken,
    any_batches_make_the_log_that_a_list_would,
    a_reader_catches_up_whole_from_any_cursor,
    an_event_that_lies_below_the_trim_mark_is_appended_again,
    a_page_is_bounded_in_bytes,
    entries_are_removed_and_put_back_in_any_order,
    frames_from_the_store_follow_each_other_whatever_their_size,
    a_frame_from_the_store_is_the_one_that_went_out_live,
    state_only_moves_forward,
    a_newer_format_is_refused_untouched,
);
crate::on_backend!(services:
    two_nodes_appending_at_once_leave_no_hole,
    the_change_stream_tells_of_another_nodes_commit,
    a_payload_is_a_native_document,
);

pub async fn append(backend: &Backend, events: &[Value]) -> Vec<Outcome> {
    let mut batch = Batch::new(events.iter().map(draft));
    Appender::new(backend.store.clone(), backend.tail.clone()).append(&mut batch).await.unwrap();
    batch.into_outcomes().collect()
}

async fn stored_ids(backend: &Backend) -> Vec<Uuid> {
    let entries =
        backend.store.read(Select::Range(1..=1 << 40), Order::OldestFirst, 100_000).await.unwrap();
    assert!(entries.iter().map(|entry| entry.seq()).eq(1..=backend.store.head().await.unwrap()));
    entries.iter().map(|entry| entry.raw.id).collect()
}

async fn a_duplicate_in_the_middle_of_a_batch_loses_nothing(site: Site) {
    let backend = site.backend().await;
    let [a, b, c, d] = ["a", "b", "c", "d"].map(app);
    assert_eq!(append(&backend, std::slice::from_ref(&b)).await, [Stored(1)]);
    let outcomes = append(&backend, &[a.clone(), b.clone(), c.clone(), a.clone(), d.clone()]).await;
    assert_eq!(outcomes, [Stored(2), Duplicate(1), Stored(3), Duplicate(2), Stored(4)]);
    assert_eq!(json!(stored_ids(&backend).await), column([&b, &a, &c, &d], "/id"));
}

async fn a_large_batch_with_duplicates_keeps_its_order(site: Site) {
    let (backend, events) = (site.backend().await, apps(6500));
    let mut batch = items(&events).to_vec();
    batch.insert(6000, events[5].clone());
    batch.insert(2000, events[0].clone());
    let mut expected: Vec<_> = (1..=6500).map(Stored).collect();
    expected.insert(6000, Duplicate(6));
    expected.insert(2000, Duplicate(1));
    assert_eq!(append(&backend, &batch).await, expected);
    let found = (&*backend.store as &dyn LogStore)
        .find(events[6499]["id"].as_str().unwrap().parse().unwrap())
        .await;
    assert_eq!(found.unwrap().unwrap().seq(), 6500);
    assert_eq!(backend.store.head().await.unwrap(), 6500);
}

async fn a_repeat_is_equal_as_json_values_and_anything_else_conflicts(site: Site) {
    let backend = site.backend().await;
    let first = with(event("t", json!({ "n": 1 })), "timestamp", "2026-01-01T00:00:00.000000001Z");
    let changed = |name, value: Value| with(first.clone(), name, value);
    let events = [
        first.clone(),
        changed("payload", json!({ "n": 1.0 })),
        changed("timestamp", json!("2026-01-01T01:00:00.000000001+01:00")),
        without(first.clone(), "timestamp"),
        changed("payload", json!({ "n": 2 })),
        changed("timestamp", json!("2026-01-01T00:00:00Z")),
        changed("source", json!("other")),
        changed("region", json!("eu")),
    ];
    let outcomes = append(&backend, &events).await;
    assert_eq!(outcomes, [vec![Stored(1)], vec![Duplicate(1); 3], vec![Conflict(1); 4]].concat());
}

async fn only_a_clash_on_the_id_counts_as_a_duplicate(site: Site) {
    let backend = site.backend().await;
    if site.kind == Kind::Services {
        let unique = IndexOptions::builder().unique(true).build();
        let index = IndexModel::builder().keys(doc! { "raw.source": 1 }).options(unique).build();
        site.mongo().await.collection::<Document>("events").create_index(index).await.unwrap();
    } else {
        let index =
            "CREATE UNIQUE INDEX mine ON blocks ((instr(bytes, CAST('dup key' AS BLOB)) > 0))";
        site.sqlite().execute_batch(index).unwrap();
    }
    // The text that names our own index in an error is, here, a user's.
    let from = |source| with(app("a"), "source", source);
    let lookalike = " index: raw_id dup key: events.id";
    let mut outcomes = append(&backend, &[from(lookalike)]).await;
    outcomes.extend(append(&backend, &[from(lookalike), from("other")]).await);
    assert!(matches!(outcomes[..], [Stored(1), Refused(_), Stored(2)]), "{outcomes:?}");
}

async fn an_insert_stops_at_a_seq_that_is_taken(site: Site) {
    let backend = site.backend().await;
    let entries = [1, 2, 2, 3].map(|seq| {
        let mut entry = draft(app("a")).entry;
        entry.renumber(seq);
        entry
    });
    let inserted = backend.store.insert(&entries.each_ref()).await.unwrap();
    assert_eq!(inserted, Inserted { count: 2, stopped_by: Some(Clash::Seq) });
    let inserted = backend.store.insert(&[&entries[2], &entries[3]]).await.unwrap();
    assert_eq!(inserted, Inserted { count: 0, stopped_by: Some(Clash::Seq) });
    assert_eq!(backend.store.head().await.unwrap(), 2);
}

async fn any_batches_make_the_log_that_a_list_would(site: Site) {
    let backend = site.backend().await;
    site.refuse_source(Some("poison")).await;
    let (mut list, mut contents) = (Vec::new(), HashMap::new());
    for batch in samples(vec((0..300_u128, 0..8_u8), 1..40), 25) {
        let source =
            |variant| ["poison", "other"].get(usize::from(variant)).copied().unwrap_or("test");
        let sent = |&(id, variant)| {
            with(with(app("a"), "id", Uuid::from_u128(id).to_string()), "source", source(variant))
        };
        let outcomes = append(&backend, &batch.iter().map(sent).collect::<Vec<_>>()).await;

        // A repeat within a batch is settled after the rest, so the outcomes give the order.
        let mut in_order: Vec<_> = batch.iter().zip(outcomes).collect();
        in_order
            .sort_by_key(|(_, outcome)| if let Stored(seq) = outcome { *seq } else { u64::MAX });
        for (&(id, variant), outcome) in in_order {
            let expected = match contents.get(&id) {
                _ if source(variant) == "poison" && matches!(outcome, Refused(_)) => continue,
                Some(&(seq, stored)) if stored == source(variant) => Duplicate(seq),
                Some(&(seq, _)) => Conflict(seq),
                None => {
                    list.push(Uuid::from_u128(id));
                    contents.insert(id, (list.len() as u64, source(variant)));
                    Stored(list.len() as u64)
                }
            };
            assert_eq!(outcome, expected);
        }
    }
    assert!(list.len() > 200);
    assert_eq!(stored_ids(&backend).await, list);
}

async fn a_reader_catches_up_whole_from_any_cursor(site: Site) {
    let backend = site.backend().await;
    let (mut head, mut readers) = (0, Vec::new());
    // Some entries are large, so that the ring turns over and pages are cut by their size.
    for (sizes, back) in
        samples((vec(prop_oneof![9 => 0..100_usize, 1 => 0..500_000_usize], 1..40), 0.0..1.0), 30)
    {
        let events: Vec<_> =
            sizes.iter().map(|size| event("t", json!({ "text": "x".repeat(*size) }))).collect();
        append(&backend, &events).await;
        head += events.len() as u64;
        readers.push((head as f64 * back) as u64);
    }
    let restarted =
        Tail::open(backend.store.clone(), MemoryBudget::default().tail()).await.unwrap();
    for (mut cursor, tail) in
        readers.into_iter().step_by(3).zip([&*backend.tail, &restarted].into_iter().cycle())
    {
        while cursor < head {
            let LogRead::Entries { entries, .. } = tail.next(cursor, usize::MAX).await.unwrap()
            else {
                panic!("a gap")
            };
            assert!(
                entries
                    .iter()
                    .map(|entry| entry.seq())
                    .eq(cursor + 1..=cursor + entries.len() as u64)
            );
            cursor += entries.len() as u64;
        }
        assert_eq!(cursor, head);
    }
}

/// As one does that a frozen node wrote into a seq that retention had freed.
async fn an_event_that_lies_below_the_trim_mark_is_appended_again(site: Site) {
    let (backend, events) = (site.backend().await, apps(2));
    append(&backend, items(&events)).await;
    state::Trimmed { through: 1, bytes: 0, removed: 1 }.save(&*backend.store).await.unwrap();
    assert_eq!(append(&backend, items(&events)).await, [Stored(3), Duplicate(2)]);
}

async fn entries_are_removed_and_put_back_in_any_order(site: Site) {
    const HEAD: u64 = 600;
    let (backend, mut random) = (site.backend().await, fastrand::Rng::with_seed(1));
    append(&backend, items(&apps(HEAD as usize))).await;
    let read = async || {
        backend.store.read(Select::Range(1..=HEAD), Order::OldestFirst, 1000).await.unwrap()
    };
    let all = read().await;
    let mut present = std::collections::BTreeSet::from_iter(1..=HEAD);
    for round in 0..30 {
        let (first, share) = (random.u64(1..HEAD), random.f64());
        let chosen: Vec<_> =
            (first..HEAD.min(first + 300)).filter(|_| random.f64() < share).collect();
        if round % 3 == 2 {
            backend
                .store
                .put_back(chosen.iter().map(|seq| all[*seq as usize - 1].clone()).collect())
                .await
                .unwrap();
            present.extend(chosen);
        } else {
            present.retain(|seq| !chosen.contains(seq));
            backend.store.remove_entries(chosen).await.unwrap();
        }
        let wanted = present.iter().map(|seq| all[*seq as usize - 1].json());
        assert!(read().await.iter().map(|entry| entry.json()).eq(wanted), "round {round}");
    }
}

async fn a_page_is_bounded_in_bytes(site: Site) {
    let backend = site.backend().await;
    let events: Vec<_> =
        (0..8).map(|_| event("t", json!({ "text": "x".repeat(900_000) }))).collect();
    append(&backend, &events).await;
    let page = backend.store.read(Select::Range(1..=8), Order::NewestFirst, 1000).await.unwrap();
    assert_eq!(page.iter().map(|entry| entry.seq()).collect::<Vec<_>>(), [8, 7, 6]);
    assert_eq!(append(&backend, &events).await, (1..=8).map(Duplicate).collect::<Vec<_>>());
}

async fn frames_from_the_store_follow_each_other_whatever_their_size(site: Site) {
    let backend = site.backend().await;
    let size = |n| if (2100..2110).contains(&n) { 900_000 } else { 0 };
    let events: Vec<_> =
        (0..5000).map(|n| event("t", json!({ "text": "x".repeat(size(n)) }))).collect();
    append(&backend, &events).await;
    let (restarted, mut seqs) = (
        Tail::open(backend.store.clone(), MemoryBudget::default().tail()).await.unwrap(),
        Vec::new(),
    );
    while seqs.len() < events.len() {
        let LogRead::Entries { entries: frames, .. } =
            restarted.next_json(seqs.len() as u64, usize::MAX).await.unwrap()
        else {
            panic!("a gap")
        };
        seqs.extend(frames.iter().map(|frame| frame.seq));
    }
    assert!(seqs.into_iter().eq(1..=5000));
}

async fn a_frame_from_the_store_is_the_one_that_went_out_live(site: Site) {
    let store = site.backend().await.store;
    let times = select(
        &["0000-01-01T00:00:00Z", "1969-12-31T23:59:59.5Z", "2026-01-01T00:00:00.000000001Z"][..],
    );
    let others = prop_oneof![
        Just(String::new()),
        json_text().prop_map(|value| format!(r#","subject":{value}"#))
    ];
    let traceparent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let mut entries = Vec::new();
    for ((time, value, other), seq) in
        samples((times, json_text(), others), 300).into_iter().zip(1..)
    {
        let id = Uuid::from_u128(seq.into());
        let mut entry = draft(format!(
            r#"{{"id":"{id}","timestamp":"{time}","source":"\"é\n","type":"t","payload":{{"timestamp":{value}}}{other}}}"#
        ))
        .entry;
        entry.processed.traceparent = (seq % 2 == 0).then(|| traceparent.into());
        entry.renumber(seq);
        entries.push(entry);
    }
    store.insert(&entries.iter().collect::<Vec<_>>()).await.unwrap();
    let frames = store.read_json(1..=300, 300).await.unwrap();
    assert_eq!(frames.len(), entries.len());
    for (frame, entry) in frames.iter().zip(&entries) {
        assert_eq!((frame.seq, &frame.text), (entry.seq(), entry.json()));
    }
}

async fn state_only_moves_forward(site: Site) {
    let backend = site.backend().await;
    for (version, stored) in [(5, 5), (3, 5), (9, 9)] {
        state::RELAYED.save(&*backend.store, version, &version).await.unwrap();
        assert_eq!(state::RELAYED.load(&*backend.store).await.unwrap(), stored);
    }
    assert_eq!(state::LOG_ID.load_or_create(&*backend.store).await.unwrap(), backend.tail.log());
}

async fn a_newer_format_is_refused_untouched(site: Site) {
    if site.kind == Kind::Services {
        let database = site.mongo().await;
        database.collection("migrations").insert_one(doc! { "_id": 99 }).await.unwrap();
        site.run(&[]).await.expect(78, &["format 99", "newer release"]);
        assert_eq!(database.list_collection_names().await.unwrap(), ["migrations"]);
    } else {
        std::fs::create_dir(site.path("data")).unwrap();
        site.sqlite().execute_batch("CREATE TABLE future (x); PRAGMA user_version = 99").unwrap();
        let before = std::fs::read(site.path("data/throughline.db")).unwrap();
        site.run(&[]).await.expect(78, &["format 99", "newer release"]);
        assert_eq!(std::fs::read(site.path("data/throughline.db")).unwrap(), before);
    }
}

async fn two_nodes_appending_at_once_leave_no_hole(site: Site) {
    // They also migrate the empty database at once.
    let nodes = join_all([site.backend(), site.backend(), site.backend()]).await;
    assert!(nodes.iter().all(|node| node.tail.log() == nodes[0].tail.log()));
    let shared = apps(50);
    let outcomes = join_all(nodes.iter().map(async |node| {
        let (appender, mut outcomes) =
            (Appender::new(node.store.clone(), node.tail.clone()), Vec::new());
        for same in items(&shared) {
            let mut batch = Batch::new(
                items(&apps(10)).iter().chain([same]).chain(items(&apps(10))).map(draft),
            );
            appender.append(&mut batch).await.unwrap();
            outcomes.extend(batch.into_outcomes());
        }
        outcomes
    }))
    .await;
    let mut stored: Vec<_> = outcomes
        .concat()
        .iter()
        .filter_map(|o| if let Stored(seq) = o { Some(*seq) } else { None })
        .collect();
    stored.sort_unstable();
    assert!(stored.into_iter().eq(1..=3 * 50 * 20 + 50));
    assert_eq!(stored_ids(&nodes[0]).await.len(), 3 * 50 * 20 + 50);
}

async fn the_change_stream_tells_of_another_nodes_commit(site: Site) {
    let (writer, listener) = (site.backend().await, site.backend().await);
    let heard = Arc::new(parking_lot::Mutex::new(Vec::new()));
    let hear = |seq| heard.lock().push(seq);
    let told = until("the change stream", async || {
        append(&listener, items(&apps(1))).await;
        append(&writer, items(&apps(2))).await;
        heard.lock().len() >= 2
    });
    tokio::select! {
        () = listener.store.watch(&hear) => unreachable!(),
        () = told => assert!(heard.lock().iter().all(|seq| seq % 3 == 0), "{heard:?}"),
    }
}

async fn a_payload_is_a_native_document(site: Site) {
    let sent = event("t", json!({ "nested": { "n": 7, "big": u64::MAX } }));
    append(&site.backend().await, std::slice::from_ref(&sent)).await;
    let query = doc! { "_id": 1, "raw.id": sent["id"].as_str(), "raw.payload.nested.n": 7, "raw.payload.nested.big": { "$gt": 1e19 } };
    assert_eq!(
        site.mongo().await.collection::<Document>("events").count_documents(query).await.unwrap(),
        1
    );
}

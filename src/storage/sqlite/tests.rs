//! Crashes the store after every transaction of its work, and compares what is left with a model.

use std::{collections::BTreeMap, fs, path::Path, pin::pin};

use serde_json::json;
use tempfile::TempDir;
use uuid::Uuid;

use super::*;
use crate::{
    event::{Entry, RECORD_TYPE, Seq, example},
    storage::{Clash, LogStore, Select, state::Trimmed},
};

type Model = BTreeMap<Seq, Entry>;

fn open(folder: &Path) -> SqliteStore {
    let sizes = Sizes { block_bytes: 2000, recent_ids: 25 };
    SqliteStore {
        sizes,
        ..SqliteStore::new(Arc::new(Database::open(folder).unwrap()), &Default::default())
    }
}

fn entry(seq: Seq, random: &mut fastrand::Rng) -> Entry {
    let is_record = random.u8(..12) == 0;
    let mut entry = example(match is_record {
        true => json!({ "kind": "order", "id": format!("r{seq}"), "value": seq }),
        false => json!({ "text": "é".repeat(if random.u8(..40) == 0 { 3000 } else { 9 }) }),
    });
    if is_record {
        entry.raw.type_name = RECORD_TYPE.into();
    }
    entry.raw.id = Uuid::from_u128(random.u128(..));
    entry.renumber(seq);
    assert_eq!(entry.record_change().is_some(), is_record);
    entry
}

/// Runs `work`, and returns the files as a kill after each of its transactions would leave them.
async fn crashes_during(store: &SqliteStore, folder: &Path, work: impl Future) -> Vec<TempDir> {
    let observer = Connection::open(folder.join("throughline.db")).unwrap();
    let version = || observer.pragma_query_value(None, "data_version", |row| row.get::<_, i64>(0));
    let (mut work, mut crashes, mut seen) = (pin!(work), Vec::new(), version().unwrap());
    // The work waits for each write, so it can begin only one in each poll.
    while futures_util::poll!(&mut work).is_pending() {
        store.database.flush().await.unwrap();
        if std::mem::replace(&mut seen, version().unwrap()) != seen {
            let copy = crashes.push_mut(tempfile::tempdir().unwrap());
            for file in ["throughline.db", "throughline.db-wal"] {
                fs::copy(folder.join(file), copy.path().join(file)).unwrap();
            }
        }
    }
    crashes
}

async fn count(store: &SqliteStore, sql: &'static str) -> u64 {
    store.database.read(move |db| db.query_row(sql, [], |row| row.get(0))).await.unwrap()
}

const ORPHANS: &str =
    "SELECT count(*) FROM id_buckets WHERE key >> 32 NOT IN (SELECT number FROM id_runs)";

/// Each entry must be as in one of the two models, and be found in every way.
async fn assert_between(store: &SqliteStore, before: &Model, after: &Model) {
    let all = || Select::Range(0..=Seq::MAX);
    let log = store.read(all(), Order::OldestFirst, usize::MAX).await.unwrap();
    let texts = |entries: &[Entry]| Vec::from_iter(entries.iter().map(|e| e.json().clone()));
    let stored: Model = log.iter().map(|entry| (entry.seq(), entry.clone())).collect();
    for seq in before.keys().chain(after.keys()).chain(stored.keys()) {
        let [stored, before, after] = [&stored, before, after].map(|m| m.get(seq).map(Entry::json));
        assert!(stored == before || stored == after, "{seq}: {stored:?}");
    }
    assert!(log.iter().map(Entry::seq).eq(stored.keys().copied()));

    let newest_first = store.read(all(), Order::NewestFirst, usize::MAX).await.unwrap();
    assert_eq!(texts(&Order::NewestFirst.arrange(newest_first)), texts(&log));
    let ids = before.values().chain(after.values()).map(|entry| entry.raw.id).collect();
    let by_id = store.read(Select::Ids(ids), Order::OldestFirst, usize::MAX).await.unwrap();
    assert_eq!(texts(&by_id), texts(&log));

    let head = store.head().await.unwrap();
    assert_eq!(head, log.last().map_or(0, Entry::seq));
    for mut repeat in log.into_iter().step_by(17) {
        repeat.renumber(head + 1);
        assert_eq!(store.insert(&[&repeat]).await.unwrap().stopped_by, Some(Clash::Id));
    }
}

#[tokio::test]
async fn a_kill_at_any_step_of_appending_sealing_merging_trimming_or_erasing_loses_nothing() {
    let (mut cut_merges, mut compaction_steps) = (0, 0);
    for seed in 1..=2 {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let (store, mut model) = (open(folder.path()), Model::new());
        let (mut head, mut trimmed) = (0, 0);
        for step in 1..=48 {
            let before = model.clone();
            let work = async {
                if step % 4 == 0 {
                    store.compact().await.unwrap();
                } else if step % 14 == 0 {
                    let range = trimmed + 1..=random.u64(trimmed..head);
                    trimmed = *range.end();
                    model.retain(|seq, entry| {
                        !range.contains(seq) || entry.record_change().is_some()
                    });
                    store.remove_events(range).await.unwrap();
                    Trimmed { through: trimmed, bytes: 0, removed: trimmed }
                        .save(&store)
                        .await
                        .unwrap();
                } else if step % 11 == 0 {
                    let chosen = model.range(trimmed + 1..).filter(|_| random.u8(..3) == 0);
                    let erased: Vec<_> = chosen.map(|(_, entry)| entry.erased()).collect();
                    model.extend(erased.iter().map(|entry| (entry.seq(), entry.clone())));
                    store.replace(erased).await.unwrap();
                } else {
                    let count = if random.bool() { random.u64(1..4) } else { random.u64(4..40) };
                    let new: Vec<_> = (1..=count).map(|n| entry(head + n, &mut random)).collect();
                    let inserted = store.insert(&Vec::from_iter(&new)).await.unwrap();
                    assert_eq!((inserted.count, inserted.stopped_by), (new.len(), None));
                    head += count;
                    model.extend(new.into_iter().map(|entry| (entry.seq(), entry)));
                }
            };
            for crash in crashes_during(&store, folder.path(), work).await {
                let restarted = open(crash.path());
                cut_merges += u64::from(count(&restarted, ORPHANS).await > 0);
                compaction_steps += u64::from(step % 4 == 0);
                assert_between(&restarted, &before, &model).await;
                restarted.compact().await.unwrap();
                assert_eq!(count(&restarted, ORPHANS).await, 0);
                assert_between(&restarted, &before, &model).await;
            }
            assert_between(&store, &model, &model).await;
        }
        let unsealed = "SELECT coalesce(sum(length(bytes)), 0) FROM blocks WHERE NOT is_sealed";
        assert!(count(&store, unsealed).await < 4000);
        assert!(count(&store, "SELECT sum(ids) FROM id_runs").await <= 2 * model.len() as u64);
    }
    assert!(cut_merges > 10 && compaction_steps > cut_merges, "{cut_merges} {compaction_steps}");
}

async fn filled(folder: &Path) -> (SqliteStore, Model) {
    let (store, mut random) = (open(folder), fastrand::Rng::with_seed(1));
    let model: Model = (1..=300).map(|seq| (seq, entry(seq, &mut random))).collect();
    for batch in Vec::from_iter(model.values()).chunks(30) {
        store.insert(batch).await.unwrap();
    }
    store.compact().await.unwrap();
    (store, model)
}

#[tokio::test]
async fn an_insert_stops_before_an_old_id_wherever_that_lies_in_it() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
    let (store, mut model) = filled(folder.path()).await;
    for place in [0, 1, 17, 39] {
        let seqs = model.len() as Seq + 1..;
        let mut batch = Vec::from_iter(seqs.take(40).map(|seq| entry(seq, &mut random)));
        batch[place].raw.id = model[&7].raw.id;
        let inserted = store.insert(&Vec::from_iter(&batch)).await.unwrap();
        assert_eq!((inserted.count, inserted.stopped_by), (place, Some(Clash::Id)));
        model.extend(batch.into_iter().take(place).map(|entry| (entry.seq(), entry)));
    }
    assert_between(&store, &model, &model).await;
}

#[tokio::test]
async fn a_damaged_run_of_ids_is_rebuilt_from_the_log() {
    for damage in [
        "UPDATE id_buckets SET bytes = zeroblob(length(bytes)) WHERE length(bytes) > 8",
        "DELETE FROM id_buckets WHERE key % 2 = 0",
        "UPDATE id_runs SET seed = seed + 1",
        "UPDATE id_runs SET first_seq = first_seq + 1",
        "UPDATE id_runs SET last_seq = 9999, bucket_bits = 99",
        "DELETE FROM id_runs",
    ] {
        for is_restarted in [false, true] {
            let folder = tempfile::tempdir().unwrap();
            let (mut store, model) = filled(folder.path()).await;
            Connection::open(folder.path().join("throughline.db"))
                .unwrap()
                .execute_batch(damage)
                .unwrap();
            if is_restarted {
                store.close().await;
                store = open(folder.path());
            }
            assert_between(&store, &model, &model).await;
        }
    }
}

#[tokio::test]
async fn a_changed_byte_costs_one_block_and_no_record_within_it() {
    let folder = tempfile::tempdir().unwrap();
    let (store, model) = filled(folder.path()).await;
    let file = Connection::open(folder.path().join("throughline.db")).unwrap();
    let sql =
        "SELECT first_seq, last_seq, bytes FROM blocks WHERE last_seq - first_seq > 3 LIMIT 3, 1";
    let (first, last, mut bytes): (Seq, Seq, Vec<u8>) =
        file.query_row(sql, [], |row| row.try_into()).unwrap();
    bytes[20] ^= 1;
    file.execute("UPDATE blocks SET bytes = ? WHERE last_seq = ?", (bytes, last)).unwrap();
    for (seq, entry) in model {
        for (range, order) in [(seq..=300, Order::OldestFirst), (1..=seq, Order::NewestFirst)] {
            let read = store.read(Select::Range(range), order, 1).await;
            if (first..=last).contains(&seq) && entry.record_change().is_none() {
                assert!(matches!(read, Err(StoreError::Damaged(_))), "{seq}");
            } else {
                assert_eq!(read.unwrap()[0].json(), entry.json());
            }
        }
    }
}

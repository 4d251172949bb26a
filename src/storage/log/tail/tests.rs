use std::{
    pin::pin,
    task::{Context, Wake, Waker},
};

use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::{
    event::example,
    runtime::memory::MemoryBudget,
    storage::sqlite::{SqliteStore, database::Database},
};

async fn empty_log() -> (Arc<Tail>, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let store =
        SqliteStore::new(Arc::new(Database::open(folder.path()).unwrap()), &Default::default());
    (Arc::new(Tail::open(Arc::new(store), MemoryBudget::default().tail()).await.unwrap()), folder)
}

/// A reader on another thread may run at the very moment that it is woken.
struct EagerReader(Arc<Tail>, Mutex<Vec<(Seq, Seq)>>);

impl Wake for EagerReader {
    fn wake(self: Arc<Self>) {
        self.1.lock().push((self.0.head(), self.0.committed()));
    }
}

#[tokio::test]
async fn a_reader_can_search_as_far_as_the_head_that_wakes_it() {
    let (tail, _folder) = empty_log().await;
    let reader = Arc::new(EagerReader(tail.clone(), Mutex::default()));
    let (waker, mut waiting) = (Waker::from(reader.clone()), pin!(tail.wait_past(0)));
    assert!(waiting.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    tail.extend([example(json!({}))]);
    assert_eq!(*reader.1.lock(), [(1, 1)]);
}

#[tokio::test]
async fn a_write_below_the_retention_mark_reaches_no_reader() {
    let (tail, _folder) = empty_log().await;
    let entries = [1, 3].map(|seq| {
        let mut entry = example(json!({}));
        entry.raw.id = Uuid::new_v4();
        entry.renumber(seq);
        entry
    });
    state::Trimmed { through: 2, bytes: 0, removed: 2 }.save(&*tail.store).await.unwrap();
    tail.store.insert(&entries.each_ref()).await.unwrap();
    tokio::spawn(tail.clone().follow());
    assert!(matches!(tail.next(0, 10).await.unwrap(), LogRead::Trimmed(2)));
}
